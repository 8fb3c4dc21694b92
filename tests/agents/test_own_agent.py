"""What an agent from outside the package gets. test_contract.py and scale/test_devices.py run these agents too."""

import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import agents, presets, replay
from jaxrl.agents import checks, setting
from jaxrl.cli import main
from tests.agents.own_agents import CURIOUS_PPO, SOFT_Q, CuriousPPO, SoftQ, own_registry
from tests.api.test_public_parts import private_names
from tests.helpers import KEY, Probe, assert_identical, close, differ, stop_at

SMALL = SoftQ(epsilon=1.0, hidden=(32,), gamma=0.5, tau=0.1, batch_size=32, buffer_size=1024, warmup_steps=64)
SMALL = SMALL.replace(learning_rate=jaxrl.schedules.Linear(start=1e-2, end=0.0), n_step=2, sampler=replay.Prioritized())
OPTIONS = {"steps": 8192, "log_every": 2048}
STARTS = np.float32([[1, 0], [-1, 0]])


@pytest.fixture(autouse=True)
def _registry():
    with own_registry():
        yield


def probe(**settings):
    return jaxrl.envs.from_jax(Probe(discrete=True, **settings), num_envs=8)


def test_the_page_is_short_and_uses_public_names_alone():
    assert len(SOFT_Q.splitlines()) < 100
    assert private_names((SOFT_Q + CURIOUS_PPO).replace("import jaxrl\n", "")) == []


@pytest.mark.parametrize("alpha", [0.01, 2.0])
def test_it_learns_soft_values_from_two_step_returns(alpha):
    """Of three steps, only the last pays: 1 or -1. With one-step returns, the middle step's entropy would count too."""
    result = jaxrl.train(SMALL.replace(alpha=alpha), probe(length=3.0, by_match=1.0), **OPTIONS)
    soft_value = alpha * np.logaddexp(1 / alpha, -1 / alpha)
    close(result.policy.output(STARTS), np.full((2, 2), 0.25 * soft_value), 0.05)
    assert result.policy(STARTS + np.float32([0, 2])).tolist() == [4, 3]


def test_it_resumes_loads_by_its_name_exports_and_sweeps(tmp_path):
    agents.register(SoftQ)
    env = probe(length=3.0, by_match=1.0)
    whole = jaxrl.train(SMALL, env, **OPTIONS)
    jaxrl.train(SMALL, env, **OPTIONS, out=tmp_path / "run", callbacks=[stop_at(2048)])
    assert_identical(jaxrl.train(SMALL, env, **OPTIONS, out=tmp_path / "run").state, whole.state)
    loaded = jaxrl.load(tmp_path / "run", env=env)
    assert (loaded.agent, loaded.settings["algorithm"], loaded.settings["alpha"]) == (SMALL, "softq", 0.01)

    jaxrl.export(loaded.policy, tmp_path / "policy.jax")
    exported = jax.export.deserialize(bytearray((tmp_path / "policy.jax").read_bytes()))
    assert exported.call(STARTS + np.float32([0, 2])).tolist() == [4, 3]

    swept = jaxrl.sweep(SMALL, env, **OPTIONS, seeds=1, grid={"alpha": [0.01, 2.0]})
    cold, warm = (swept.policy(alpha=alpha, seed=0).output(STARTS).mean() for alpha in (0.01, 2.0))
    close([cold, warm], [0.25, 0.5 * np.logaddexp(0.5, -0.5)], 0.05)


def test_an_installed_agent_gets_the_command_line_and_its_preset(tmp_path, capsys):
    (tmp_path / "soft_q.py").write_text(SOFT_Q)
    (info := tmp_path / "soft_q-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: soft_q\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[jaxrl.agents]\nsoftq = soft_q:SoftQ\n")

    def command(line):
        paths = os.pathsep.join([str(tmp_path), *sys.path])
        arguments = [sys.executable, "-m", "jaxrl", *line.split()]
        return subprocess.run(
            arguments, cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True, check=True
        ).stdout

    assert "mean return" in command("train softq CartPole-v1 --alpha 0.05 --steps 1200 --hidden 8 --out run")
    with pytest.raises(ValueError, match="register it, or pass it as agent="):
        jaxrl.load(tmp_path / "run")
    agents.register(SoftQ)
    assert jaxrl.load(tmp_path / "run").agent == SoftQ(alpha=0.05, hidden=(8,), n_step=3)
    with pytest.raises(SystemExit, match="0"):
        main(["train", "softq", "--help"])
    assert re.search(r"--alpha .*The temperature of the soft", capsys.readouterr().out, re.DOTALL)


def test_the_bonus_is_learned_away_reaches_ppo_and_survives_a_resume(tmp_path):
    agent = CuriousPPO(hidden=(8,), rollout_length=8, epochs=1, minibatches=1, learning_rate=1e-2)
    env = probe(length=3.0)  # It pays nothing.
    whole = jaxrl.train(agent, env, **OPTIONS)
    assert whole.history["bonus"][-1] < 0.1 * whole.history["bonus"][0]
    assert differ(whole.policy, jaxrl.train(agent.replace(bonus_coef=0.0), env, **OPTIONS).policy)
    jaxrl.train(agent, env, **OPTIONS, out=tmp_path, callbacks=[stop_at(2048)])
    assert_identical(jaxrl.train(agent, env, **OPTIONS, out=tmp_path).state, whole.state)


def test_a_folder_opens_after_its_agent_has_gained_a_setting(tmp_path):
    def defined(**fields):
        return type("Mine", (SoftQ,), {"__annotations__": dict.fromkeys(fields, float), **fields})

    env, settings = probe(length=3.0), {"hidden": (), "warmup_steps": 0, "buffer_size": 256}
    jaxrl.train(defined()(**settings), env, steps=32, out=tmp_path)
    newer = defined(extra=setting(1.0))
    assert jaxrl.load(tmp_path, agent=newer(**settings), env=env).steps == 32
    with pytest.raises(ValueError, match=r"extra is 1.0 there, but 2.0 here"):
        jaxrl.load(tmp_path, agent=newer(**settings, extra=2.0), env=env)


def test_a_subclass_has_its_own_checks_and_keeps_its_own_state():
    class State(agents.AgentState):
        visits: int

    class Mine(jaxrl.PPO):
        alpha: float = setting(-1.0, check=checks.number(high=0.0))  # SAC's must be positive.

    with pytest.raises(ValueError, match="alpha must be"):
        Mine(alpha=1.0)
    learner = jax.eval_shape(lambda: Mine().init_learner(KEY, probe().spec))
    assert Mine().end_episodes(State(learner=learner, visits=3)).visits == 3


def test_a_misspelt_setting_gets_a_suggestion():
    with pytest.raises(TypeError, match=r"'epsilom'.*did you mean 'epsilon'"):
        SoftQ(epsilom=0.1)


def test_presets_are_found_by_task_and_a_name_is_taken_once():
    agents.register(SoftQ, name="soft", presets={"CartPole-*": {"steps": 7, "alpha": 0.5}})
    assert presets.load("soft", "CartPole-v1").agent == SoftQ(alpha=0.5)
    with pytest.raises(ValueError, match=r"'ppo' is the name of jaxrl.agents.ppo.PPO already"):
        agents.register(CuriousPPO, name="ppo")
