"""What the compiler makes of every agent's loop."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import replay
from tests.agents.cases import CASES, OFF_POLICY, over
from tests.helpers import KEY, RAW, compilations, large_copies

CALLBACK = r"@\w*callback|stablehlo\.(send|recv|infeed|outfeed)"


def first_state(agent, env):
    return jaxrl.start(KEY, agent, env, steps=1000)


@over({name: CASES[name] for name in ("dqn", "ddpg", "td3", "sac", "ppo-discrete")})
def test_seeds_and_learning_rates_run_as_one_program(case):
    env = case.env(base=1.0)

    def learned(key, rate):
        agent = case.agent.replace(learning_rate=rate, **RAW)  # Or values would move at a rate of 0.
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
    assert not re.search(CALLBACK, program)


@pytest.mark.parametrize(
    ("agent", "task"),
    [
        (jaxrl.DADS(hidden=(4,), continuous_skills=True), "PointGoal-v0"),
        (jaxrl.MADDPG(hidden=(4,)), "Spread-v0"),
        (jaxrl.MAML(hidden=(4,), tasks=2), "PointGoal-v0"),
        (jaxrl.DQN(hidden=(4,), parameter_noise=0.1), "Chain-v0"),
    ],
    ids=["dads", "maddpg", "maml", "parameter-noise"],
)
def test_the_other_agents_lower_for_accelerators_as_a_sweep(agent, task):
    env = jaxrl.make(task, num_envs=4)

    def whole(rate):
        own = agent.replace(learning_rate=rate)
        return jaxrl.run(own, env, first_state(own, env), iterations=3)[1]

    program = jax.export.export(jax.jit(jax.vmap(whole)), platforms=["cuda", "tpu"])(jnp.ones(2)).mlir_module()
    assert "stablehlo.while" in program
    assert not re.search(CALLBACK, program)


def test_a_run_compiles_its_start_and_its_loop_once_whatever_its_length():
    agent, env = jaxrl.DQN(hidden=(3,), warmup_steps=8, batch_size=2), jaxrl.make("CartPole-v1", num_envs=2)
    with compilations() as compiled:
        jaxrl.train(agent, env, steps=3000, log_every=7, progress=False)
    assert (compiled.count("jit(init_run)"), compiled.count("jit(advance)")) == (1, 1)
    with compilations() as compiled:
        jaxrl.train(agent, env, steps=50, seed=1, progress=False)
    assert compiled == []


@pytest.mark.parametrize("sampler", [replay.Uniform(), replay.Prioritized()], ids=["uniform", "prioritized"])
@pytest.mark.parametrize(
    ("name", "mapped", "num_envs", "count"),
    [("dqn", False, 8, 2), ("dqn", True, 8, 2), ("td3", True, 8, 2), ("sac", False, 1, 1)],
)
def test_no_iteration_copies_the_buffer(name, mapped, num_envs, count, sampler):
    agent = CASES[name].agent.replace(buffer_size=2**20, n_step=count, updates=count, sampler=sampler)
    env = CASES[name].env().resized(num_envs)

    def start():
        return first_state(agent, env)

    def run(state):
        return jaxrl.run(agent, env, state, iterations=3)

    if mapped:
        start, run = jax.vmap(start, axis_size=2), jax.vmap(run)
    assert large_copies(jax.jit(run, donate_argnums=0).lower(jax.eval_shape(start)), 2**20) == []
