"""The main agents' loops, as XLA compiles them for a GPU. Run these with `make test-cuda`."""

import jax
import jax.numpy as jnp
import pytest

import jaxrl
from jaxrl import replay
from tests.cuda.programs import compiled_text, faults
from tests.envs.test_restarts import Settling
from tests.helpers import KEY

LARGE = 2**20
REPLAY = {"hidden": (16,), "buffer_size": 2 * LARGE, "batch_size": 32, "warmup_steps": 0}
PRIORITIZED = REPLAY | {"sampler": replay.Prioritized()}
PPO = jaxrl.PPO(hidden=(16,), rollout_length=100, epochs=2, minibatches=2)
RUNS = {
    "ppo": (PPO, jaxrl.envs.from_jax(Settling(), num_envs=48)),
    "dqn": (jaxrl.DQN(**PRIORITIZED, n_step=3), jaxrl.make("CartPole-v1", num_envs=8)),
    "sac": (jaxrl.SAC(**REPLAY), jaxrl.make("Pendulum-v1")),
    "td3": (jaxrl.TD3(**PRIORITIZED, updates=2), jaxrl.make("Pendulum-v1")),
}


@pytest.mark.parametrize(("agent", "env"), RUNS.values(), ids=RUNS)
def test_a_run_neither_waits_for_the_host_nor_copies_its_buffer(agent, env):
    text = compiled_text(
        lambda state: jaxrl.run(agent, env, state, iterations=3), lambda: jaxrl.start(KEY, agent, env, steps=10**6)
    )
    assert faults(text, LARGE) == []


def test_each_fault_is_found():
    def wasteful(x):
        x = jax.lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, x)
        return jax.lax.while_loop(lambda y: y.sum() < 9, lambda y: y + 1, x), x

    found = faults(compiled_text(wasteful, lambda: jnp.zeros(64)), 64)
    assert {each.split()[0] for each in found} == {"conditional", "dynamic", "copy"}
