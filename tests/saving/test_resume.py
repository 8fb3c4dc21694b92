"""Run folders and checkpoints, through `train` and `load`."""

import asyncio
import csv
import json
import os
import shutil
import signal
import types
from functools import partial

import flax.linen as nn
import gymnasium
import jax
import numpy as np
import optax
import pytest

import jaxrl
from jaxrl import replay
from jaxrl.envs import from_gymnasium
from jaxrl.storage import archive, array_names
from tests import contract
from tests.agents.cases import CASES, PRIORITIZED, over
from tests.helpers import KEY, assert_identical, contents, differ, stop_at
from tests.host import python_envs
from tests.host.python_envs import Counter, Walk
from tests.saving.small_run import AGENT, ENV, shared, train

EVERY_AGENT = PRIORITIZED | {name: CASES[name] for name in ("ppo", "appo")}


def logged_steps(folder):
    with open(folder / "metrics.csv") as file:
        return [int(row["step"]) for row in csv.DictReader(file)]


@over(EVERY_AGENT)
def test_a_resumed_run_is_the_uninterrupted_one(case, tmp_path):
    env, options = case.env(length=3.0, by_match=1.0), {"steps": 4096, "log_every": 512}
    whole = jaxrl.train(case.agent, env, **options)
    # The checkpoint that survives lies within a row, and later rows have been written already.
    jaxrl.train(case.agent, env, **options, out=tmp_path, checkpoint_every=2304, callbacks=[stop_at(3072)])
    shutil.rmtree(tmp_path / "checkpoints" / "3072")
    assert jaxrl.load(tmp_path, env=env).steps == 2304
    resumed = jaxrl.train(case.agent, env, **options, out=tmp_path)
    assert_identical((resumed.state, resumed.history), (whole.state, whole.history))
    assert logged_steps(tmp_path) == list(range(512, 4097, 512))
    assert_identical(jaxrl.load_policy(tmp_path), whole.policy)


@shared
def test_load_needs_only_the_folder_and_a_finished_run_is_left_alone(tmp_path):
    env = jaxrl.make("CartPole-v1", gravity=5.0)
    result = train(tmp_path, env=env, eval_every=20)
    before = contents(tmp_path)
    for again in (jaxrl.load(tmp_path), train(tmp_path, env=env), train(tmp_path, env=env, steps=40)):
        assert (again.agent, again.env.task.gravity, again.steps) == (AGENT, 5.0, 100)
        assert_identical(*((r.state, r.policy, r.best_policy, r.history) for r in (again, result)))
    assert contents(tmp_path) == before
    assert json.loads((tmp_path / "settings.json").read_text())["record"]["versions"]["jax"] == jax.__version__


@shared
def test_the_best_policy_is_the_one_that_scored_highest_also_across_a_resume(tmp_path):
    reports = []
    train(tmp_path, steps=400, eval_every=20, callbacks=[reports.append, stop_at(200)])
    train(tmp_path, steps=400, eval_every=20, callbacks=[reports.append])
    best = max(reports, key=lambda report: report.metrics["eval_return"])
    assert differ(best.policy, reports[-1].policy)
    assert_identical(jaxrl.load_policy(tmp_path, best=True), best.policy)


@shared
def test_a_larger_steps_extends_the_run_on_its_first_horizon(tmp_path):
    agent = AGENT.replace(epsilon=jaxrl.schedules.Linear(start=1.0, end=0.5))
    train(tmp_path, agent)
    with pytest.warns(UserWarning, match="extending the run to 200 steps.*first horizon of 100"):
        history = train(tmp_path, agent, steps=200, log_every=50, eval_every=100).history
    assert logged_steps(tmp_path) == history["step"].tolist() == [20, 40, 60, 80, 100, 150, 200]
    assert history["epsilon"][-2:].tolist() == [0.5, 0.5]
    assert np.isnan(jaxrl.load(tmp_path).history["eval_return"]).tolist() == [True] * 6 + [False]


@shared
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"agent": AGENT.replace(gamma=0.5)}, "gamma is 0.99 there, but 0.5 here"),
        ({"agent": AGENT.replace(sampler=replay.Prioritized())}, "sampler is 'uniform' there"),
        ({"agent": AGENT.replace(optimizer=optax.lion)}, "optimizer is 'adam' there"),
        ({"agent": jaxrl.PPO(hidden=())}, "algorithm is 'dqn' there, but 'ppo' here"),
        ({"seed": 1}, "seed is 0 there"),
        ({"env": jaxrl.make("CartPole-v1", num_envs=2)}, "num_envs is 1 there"),
        ({"env": jaxrl.make("CartPole-v1", backend="gymnasium")}, "backend is 'jaxrl' there"),
        ({"env": ENV.replace(task=ENV.task.replace(gravity=1.0))}, "gravity is 9.8 there, but 1.0 here"),
    ],
)
def test_other_settings_are_named_and_nothing_is_overwritten(tmp_path, change, message):
    train(tmp_path, steps=20)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=message):
        train(tmp_path, **change)
    assert contents(tmp_path) == before


@shared
def test_folders_that_are_not_ours_or_are_in_use_are_refused(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    for out, message in ((tmp_path, "not empty and holds no run"), (tmp_path / "thesis.tex", "is a file")):
        with pytest.raises(ValueError, match=message):
            train(out)
    (tmp_path / "settings.json").write_text('{"editor": "vi"}')
    with pytest.raises(ValueError, match="not written by jaxrl"):
        train(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["settings.json", "thesis.tex"]
    with pytest.raises(ValueError, match="in use by another run"):
        train(tmp_path / "a", callbacks=[lambda _: train(tmp_path / "a")])
    assert train(tmp_path / "a").steps == 100


@shared
def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "settings.json").write_text('{"format": 3}')
    with pytest.raises(ValueError, match="upgrade jaxrl"):
        jaxrl.load(tmp_path)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def damage_data(checkpoint, harm):
    for path in checkpoint.glob("0/**/d/*"):
        harm(path)


@shared
@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(partial(damage_data, harm=flip_a_bit), id="bit"),
        pytest.param(partial(damage_data, harm=lambda path: os.truncate(path, 10)), id="cut"),
        pytest.param(lambda checkpoint: shutil.rmtree(checkpoint / "0"), id="part"),
        pytest.param(lambda checkpoint: flip_a_bit(checkpoint / "manifest.json"), id="manifest"),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_it_used(tmp_path, damage):
    whole = train(tmp_path, checkpoint_every=30)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["100", "90"]
    damage(tmp_path / "checkpoints" / "100")
    with pytest.warns(UserWarning, match=r"checkpoints/100 is damaged.*using the one at step 90"):
        assert jaxrl.load(tmp_path).history["step"][-1] == 80
    with pytest.warns(UserWarning, match="is damaged"):
        assert_identical(train(tmp_path).state, whole.state)
    assert (tmp_path / "checkpoints" / "100.damaged").exists()

    for step in ("90", "100"):
        damage(tmp_path / "checkpoints" / step)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="there is no earlier one"):
        train(tmp_path)
    assert contents(tmp_path) == before


@shared
def test_a_torn_row_and_a_damaged_policy_are_mended(tmp_path):
    train(tmp_path, callbacks=[stop_at(60)])
    with open(tmp_path / "metrics.csv", "a") as file:
        file.write("80,1.")
    flip_a_bit(tmp_path / "policy.npz")
    with pytest.raises(ValueError, match=r"policy\.npz is damaged"):
        jaxrl.load_policy(tmp_path)
    with pytest.warns(UserWarning, match=r"policy\.npz is damaged"):
        result = train(tmp_path)
    assert logged_steps(tmp_path) == [20, 40, 60, 80, 100]
    assert_identical(jaxrl.load_policy(tmp_path), result.policy)


@shared
def test_without_checkpoints_the_policy_loads_and_is_not_trained_over(tmp_path):
    result = train(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    assert_identical(jaxrl.load(tmp_path).policy, result.policy)
    with pytest.raises(ValueError, match="no checkpoint to go on from"):
        train(tmp_path)


@shared
def test_a_run_that_diverges_leaves_its_last_good_checkpoint(tmp_path):
    agent = AGENT.replace(learning_rate=jaxrl.schedules.Linear(start=0.0, end=1e30, begin=0.5, until=0.5))
    with pytest.raises(jaxrl.TrainingError):
        train(tmp_path, agent, checkpoint_every=20)
    assert (jaxrl.load(tmp_path).steps, jaxrl.load(tmp_path).state.diverged) == (40, False)


@shared
def test_a_nearly_full_disk_is_named_and_the_run_goes_on_once_there_is_room(tmp_path, monkeypatch):
    def fill(report):
        if report.step == 60:
            monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=100_000))

    with pytest.raises(OSError, match=r"checkpoints/60: the disk has only 0\.1 MB left"):
        train(tmp_path, checkpoint_every=20, callbacks=[fill])
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["20", "40"]
    monkeypatch.undo()
    assert_identical(train(tmp_path).history, train(None).history)


@shared
def test_saving_works_within_an_event_loop_as_in_a_notebook(tmp_path):
    async def cell():
        return train(tmp_path), jaxrl.load(tmp_path)

    assert_identical(*(result.state for result in asyncio.run(cell())))


@shared
def test_ctrl_c_and_a_failing_callback_leave_a_checkpoint(tmp_path):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(tmp_path, callbacks=[lambda report: report.step == 40 and signal.raise_signal(signal.SIGINT)])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, usual)
    assert jaxrl.load(tmp_path).steps == 40
    with pytest.raises(KeyError):
        train(tmp_path, callbacks=[stop_at(80, KeyError)])
    assert jaxrl.load(tmp_path).steps == 80
    assert_identical(train(tmp_path).history, train(None).history)


def test_on_a_python_environment_all_but_its_own_state_resumes(tmp_path):
    """The buffer must not take the first observation after the resume for the successor of the last one before."""

    def count_on(env, result):
        if env.steps == 8 and crashes:
            raise OverflowError(crashes.pop())
        return *result[:3], False, {}

    agent, env, crashes = contract.Recorder(), from_gymnasium(partial(Counter, count_on)), ["once"]
    with pytest.raises(OverflowError):
        jaxrl.train(agent, env, steps=10, out=tmp_path)
    result = jaxrl.train(agent, env, steps=10, out=tmp_path)
    data = agent.make_buffer().sample(KEY, result.state.agent.replay, 300)
    stored = sorted(
        set(zip(data.ids.tolist(), *(x[:, 0].tolist() for x in (data.data.obs, data.data.next_obs)), strict=True))
    )
    assert [pair for _, *pair in stored] == [[n, n + 1] for n in range(5)] * 2
    assert logged_steps(tmp_path) == [5, 10]


def test_code_of_the_users_must_be_passed_again(tmp_path):
    class Torso(nn.Module):
        width: int

        @nn.compact
        def __call__(self, obs):
            return nn.Dense(self.width, param_dtype="bfloat16")(obs["position"])

    agent = jaxrl.PPO(network=Torso(3), optimizer=optax.lion, rollout_length=4, epochs=1, normalize_rewards=True)
    env, obs = from_gymnasium(Walk), Walk().reset(seed=0)[0]
    train(tmp_path, agent, env, steps=40, callbacks=[stop_at(20)])
    result = train(tmp_path, agent, env, steps=40)
    for passed, message in [
        ({}, "pass network=, optimizer="),
        ({"agent": agent}, "pass it as env="),
        ({"network": Torso(4), "optimizer": optax.lion, "env": env}, "network.custom.width is 3 there, but 4 here"),
        ({"agent": agent, "env": from_gymnasium(Counter)}, "other settings"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxrl.load(tmp_path, **passed)
    assert_identical(jaxrl.load(tmp_path, network=Torso(3), optimizer=optax.lion, env=env).state, result.state)
    assert jaxrl.load_policy(tmp_path, network=Torso(3))(obs) == result.policy(obs)


@shared
@pytest.mark.parametrize(
    "change",
    [
        {"task": "planted:CartPole-v1", "backend": "gymnasium"},
        {"task": "CartPole-v1", "backend": "gymnasium", "task_settings": {"env_id": "planted:CartPole-v1"}},
        {"optimizer": "planted.adam"},
        {"algorithm": "planted"},
        {"network": {"custom": {"class": "planted.Net"}}},
    ],
)
def test_loading_imports_nothing_that_a_file_names(tmp_path, monkeypatch, change):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    train(tmp_path / "run", steps=20)
    settings = tmp_path / "run" / "settings.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | change))
    with pytest.raises(ValueError, match=r"pass|unknown|cannot read"):
        jaxrl.load(tmp_path / "run")


@shared
def test_a_pickle_in_place_of_a_policy_is_not_read(tmp_path):
    train(tmp_path, steps=20)
    np.savez(tmp_path / "policy.npz", step=np.array([gymnasium.spaces.Discrete(2)], object), score=0.0)
    with pytest.raises(ValueError, match="is damaged"):
        jaxrl.load_policy(tmp_path)


def test_stored_names_do_not_depend_on_optaxs_nesting_or_on_the_sum_tree():
    def names(optimizer):
        agent = AGENT.replace(optimizer=optimizer, layer_norm=False, sampler=replay.Prioritized())
        return jax.eval_shape(array_names.flatten, jax.eval_shape(lambda: agent.init(KEY, ENV.spec)))

    plain = names(optax.adam)
    assert plain == names(lambda rate: optax.chain(optax.identity(), optax.chain(optax.clip(1.0), optax.adam(rate))))
    assert plain["learner/critic/optimizer/first_moment/mlp/Dense_0/kernel"].shape == (4, 4)
    assert plain["replay/sampler/masses"].shape == (50,)
    assert len(names(lambda rate: optax.chain(optax.scale_by_adam(), optax.adam(rate)))) == len(plain) + 9


def test_large_arrays_go_through_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_PART_BYTES", 1000)
    rng = np.random.default_rng(0)
    arrays = {"wide/x": rng.integers(256, size=(3, 701), dtype=np.uint8), "none": np.zeros((0, 2), bool)}
    arrays = jax.device_put(arrays | {"flag": np.bool(True), "half": np.ones(3, "bfloat16")})
    archive.write(tmp_path / "a", arrays, {"note": 1})
    found, notes = archive.read(tmp_path / "a")
    assert_identical(found, arrays)
    assert (notes, len(os.listdir(tmp_path / "a"))) == ({"note": 1}, 5)


def test_a_row_that_was_owed_at_the_checkpoint_is_written_once(tmp_path):
    def run(at_step=None, **options):
        eval_env = from_gymnasium(partial(Counter, at_step))
        return train(
            tmp_path, contract.Recorder(), from_gymnasium(Counter), eval_every=100, eval_env=eval_env, **options
        )

    with pytest.raises(KeyError):
        run(python_envs.fail, steps=40)
    assert logged_steps(tmp_path) == [20]
    for _ in range(2):
        assert run(steps=40).history["step"].tolist() == logged_steps(tmp_path) == [20, 40]
    with pytest.warns(UserWarning, match="extending"):
        assert run(steps=60).history["episodes"].tolist() == [10, 10, 10]


def test_other_wrappers_and_other_numbers_in_a_factory_are_named(tmp_path):
    def paying(amount):
        return lambda: Counter(lambda env, result: (result[0], amount, *result[2:]))

    train(tmp_path, contract.Recorder(), from_gymnasium(paying(1)), steps=5)
    with pytest.raises(ValueError, match=r"factory\.amount is 1 there, but 100 here"):
        train(tmp_path, contract.Recorder(), from_gymnasium(paying(100)))
    with pytest.raises(ValueError, match=r"wrappers is None there, but \['ClipReward'\] here"):
        train(tmp_path, contract.Recorder(), from_gymnasium(gymnasium.wrappers.ClipReward(Counter(), 0, 1)))
