"""What the compiler makes of every agent's loop."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import replay
from tests.agents.cases import CASES, OFF_POLICY, over
from tests.helpers import KEY, compilations, large_copies


def first_state(agent, env):
    return jaxrl.start(KEY, agent, env, steps=1000)


@over({name: CASES[name] for name in ("dqn", "ddpg", "td3", "sac", "ppo-discrete")})
def test_seeds_and_learning_rates_run_as_one_program(case):
    env = case.env(base=1.0)

    def learned(key, rate):
        agent = case.agent.replace(learning_rate=rate)
        state = jaxrl.start(key, agent, env, steps=1000)
        after, _ = jaxrl.run(agent, env, state, iterations=30)
        return jnp.stack([agent.value(s.learner, jnp.array([1.0, 0.0])) for s in (state, after)])

    sweep = jax.jit(jax.vmap(jax.vmap(learned, (None, 0)), (0, None)))
    keys = jax.random.split(KEY, 2)
    before, after = np.moveaxis(sweep(keys, np.array([0.0, 1e-2], "f")), -1, 0)
    assert before[0, 0] != before[1, 0]
    np.testing.assert_allclose(after[:, 0], before[:, 0], atol=1e-6)
    np.testing.assert_allclose(after[:, 1], 1.0, atol=0.3)
    with compilations() as compiled:
        sweep(keys, np.array([1e-4, 1e-3], "f"))
    assert compiled == []


@over(CASES)
def test_the_loop_lowers_for_accelerators_with_no_callback(case):
    agent = case.agent.replace(sampler=replay.Prioritized()) if case in OFF_POLICY.values() else case.agent
    env = case.env()
    whole = jax.jit(lambda: jaxrl.run(agent, env, first_state(agent, env), iterations=3)[1])
    program = jax.export.export(whole, platforms=["cuda", "tpu"])().mlir_module()
    assert "stablehlo.while" in program
    assert not re.search(r"@\w*callback|stablehlo\.(send|recv|infeed|outfeed)", program)


@pytest.mark.parametrize("sampler", [replay.Uniform(), replay.Prioritized()], ids=["uniform", "prioritized"])
@pytest.mark.parametrize(("name", "mapped"), [("dqn", False), ("dqn", True), ("td3", True), ("sac", False)])
def test_no_iteration_copies_the_buffer(name, mapped, sampler):
    agent, env = CASES[name].agent.replace(buffer_size=2**20, n_step=2, updates=2, sampler=sampler), CASES[name].env()

    def start():
        return first_state(agent, env)

    def run(state):
        return jaxrl.run(agent, env, state, iterations=3)

    if mapped:
        start, run = jax.vmap(start, axis_size=2), jax.vmap(run)
    assert large_copies(jax.jit(run, donate_argnums=0).lower(jax.eval_shape(start)), 2**20) == []
