"""`precision=`, on a task with a matrix product of its own."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import jaxrl
from jaxrl.accel import precision
from jaxrl.envs import Step, from_jax
from tests.helpers import KEY, close, differ

AGENT = jaxrl.PPO(hidden=(16,), rollout_length=8, epochs=1, minibatches=1)
TURN = np.float32([[0.6, 0.8], [-0.8, 0.6]])


class Turning(jaxrl.Record):
    """A unit vector that turns. Its squared length is the reward."""

    observation_space, action_space = Box(-2.0, 2.0, (2,)), Box(-1.0, 1.0, (1,))

    def reset(self, key):
        return (state := jnp.array([1.0, 0.0])), state

    def step(self, key, state, action):
        return (state := state @ TURN), Step(obs=state, reward=jnp.square(state).sum(), terminated=False)


ENV = from_jax(Turning(), num_envs=2, max_episode_steps=8)


def test_bfloat16_changes_the_networks_but_not_the_simulator():
    plain, rounded = (jaxrl.train(AGENT, ENV, steps=32, precision=each) for each in (None, "bfloat16"))
    close(rounded.history["episode_return"], [8, 8])
    assert differ(plain.policy, rounded.policy)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(rounded.policy)} == {"float32"}
    jax.tree.map(lambda a, b: close(a, b, 1e-2), plain.policy, rounded.policy)


@pytest.mark.parametrize("memory", [None, "gru"])
@pytest.mark.parametrize(("chosen", "mark"), [("float32", "HIGHEST"), ("bfloat16", "lhs_precision_type = bf16")])
def test_every_product_of_a_gpus_program_has_the_precision(memory, chosen, mark):
    agent = AGENT.replace(memory=memory, sequence_length=8) if memory else AGENT
    state = jax.eval_shape(lambda: jaxrl.start(KEY, agent, ENV, steps=32))
    with precision.applied(chosen):
        run = jax.jit(lambda state: jaxrl.run(agent, ENV, state, iterations=1))
        products = re.findall(r"dot_general.*", run.trace(state).lower(lowering_platforms=("cuda",)).as_text())
    (simulators,) = [line for line in products if "(tensor<2x2xf32>, tensor<2x2xf32>)" in line]
    assert "HIGHEST" in simulators
    assert len(products) > 6
    assert [line for line in products if line != simulators and mark not in line] == []


def test_by_default_only_the_simulators_product_is_in_full_float32_on_a_gpu():
    state = jax.eval_shape(lambda: jaxrl.start(KEY, AGENT, ENV, steps=32))
    run = jax.jit(lambda state: jaxrl.run(AGENT, ENV, state, iterations=1))
    products = re.findall(r"dot_general.*HIGHEST.*", run.trace(state).lower(lowering_platforms=("cuda",)).as_text())
    assert ["(tensor<2x2xf32>, tensor<2x2xf32>)" in line for line in products] == [True]


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match=r"precision.*bfloat16"):
        jaxrl.train(AGENT, ENV, steps=32, precision="bf16")
