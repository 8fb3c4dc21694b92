"""What a user sees of the package's types. `make lint` has mypy check typed_program.py."""

from typing import get_args

import jax
import jax.numpy as jnp

import jaxrl
from jaxrl.envs import registry
from jaxrl.loop import state_shapes
from tests.helpers import KEY


def test_the_overloads_of_make_name_every_task_and_backend():
    assert list(get_args(registry.BuiltIn)) == jaxrl.envs.tasks()
    assert {*get_args(registry.JaxBackend), *get_args(registry.PythonBackend)} == set(registry.BACKENDS)


def test_states_and_policies_print_as_a_short_summary():
    agent, env = jaxrl.DQN(hidden=(8,), layer_norm=False), jaxrl.make("CartPole-v1")
    state, policy = state_shapes.state(agent, env), state_shapes.policy(agent, env.spec)
    assert "params=<dict of 58 numbers>" in repr(policy)  # 4 x 8 + 8 + 8 x 2 + 2.
    for each in (state, state.agent, state.learner, state.agent.replay, policy):
        assert len(repr(each)) < 300
        assert "\n" not in repr(each)


def test_settings_print_in_full_and_batches_as_their_shapes():
    assert repr(jaxrl.schedules.Linear(end=0.5)) == "Linear(start=1.0, end=0.5, begin=0.0, until=1.0)"
    assert repr(jaxrl.agents.Decision(action=jax.random.normal(KEY, (64, 2)))) == "Decision(action=float32[64, 2])"
    assert "0.5" in repr(jaxrl.agents.Decision(action=jnp.full(2, 0.5)))
