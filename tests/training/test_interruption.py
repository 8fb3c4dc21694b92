"""Ctrl-C in a run that has no folder."""

import signal
from functools import partial

import pytest

import jaxrl
from jaxrl.envs import from_gymnasium
from jaxrl.storage.history import RunHistory
from tests import contract
from tests.helpers import assert_identical, stop_at
from tests.host.python_envs import Counter
from tests.saving.small_run import AGENT, ENV, shared, train

pytestmark = pytest.mark.usefixtures("as_in_a_terminal")


def press(times=1):
    for _ in range(times):
        signal.raise_signal(signal.SIGINT)


@shared
@pytest.mark.parametrize("times", [1, 2])
def test_the_result_so_far_is_kept_and_the_error_says_where(times):
    expected = train(None, callbacks=[stop_at(40)])
    with pytest.raises(KeyboardInterrupt) as caught:
        train(None, callbacks=[lambda report: report.step == 40 and press(times)])
    assert "jaxrl.last_interrupted()" in caught.value.__notes__[0]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    kept = jaxrl.last_interrupted()
    assert kept.steps == 40
    assert_identical(*((r.state, r.policy, r.history) for r in (kept, expected)))
    train(None)
    with pytest.raises(ValueError, match="did not end the latest run"):
        jaxrl.last_interrupted()


def test_an_environment_that_is_broken_off_leaves_the_iterations_before():
    def hang(env, result):
        if env.steps == 8:
            press()
        return *result[:3], False, {}

    with pytest.raises(KeyboardInterrupt):
        jaxrl.train(contract.Recorder(), from_gymnasium(partial(Counter, hang)), steps=10)
    assert jaxrl.last_interrupted().steps == jaxrl.last_interrupted().state.steps == 5


@shared
def test_a_sweep_keeps_every_members_policy(monkeypatch):
    def close_and_press(history, step, close_row=RunHistory.close_row, **measured):
        close_row(history, step, **measured)
        press(step == 40 and not pressed and not pressed.append(step))

    pressed = []
    monkeypatch.setattr(RunHistory, "close_row", close_and_press)
    with pytest.raises(KeyboardInterrupt):
        jaxrl.sweep(AGENT, ENV, steps=10**6, seeds=4, log_every=20)
    members = [jaxrl.last_interrupted().member(seed=seed) for seed in range(4)]
    assert all(40 <= member.steps < 10**6 and member.policy is not None for member in members)


@shared
def test_a_handler_of_the_users_own_still_decides():
    seen = []
    signal.signal(signal.SIGINT, lambda *_: seen.append("Ctrl-C"))
    assert (train(None, callbacks=[lambda report: report.step == 40 and press()]).steps, seen) == (100, ["Ctrl-C"])
