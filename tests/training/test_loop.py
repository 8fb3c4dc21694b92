"""`start` and `run`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.core.counter import Counter
from jaxrl.envs import from_jax
from tests.helpers import KEY, Count, close, differ

AGENT = jaxrl.DQN(hidden=(8,), batch_size=4, buffer_size=256, warmup_steps=7, rollout_length=2)
pytestmark = pytest.mark.xdist_group("loop")


def counting(**task):
    return from_jax(Count(**task), num_envs=2)


def run(env, state=None, agent=AGENT):
    return jaxrl.run(agent, env, jaxrl.start(KEY, agent, env, steps=80) if state is None else state, iterations=10)


def test_the_warm_up_counts_toward_the_steps_and_the_schedules():
    agent = AGENT.replace(epsilon=jaxrl.schedules.Linear(start=1.0, end=0.0))
    assert jaxrl.start(KEY, agent, counting(), steps=80).steps == 8
    state, metrics = run(counting(), agent=agent)
    assert state.steps == 48
    close(metrics["step"], np.arange(12, 49, 4))
    close(metrics["epsilon"], 1 - np.arange(8, 45, 4) / 80)


def test_episodes_are_reported_in_the_iteration_that_ends_them():
    _, metrics = run(counting(ends_at=4))
    close(metrics["episodes"], [0, 2] * 5)
    close(metrics["episode_return"], [np.nan, 1 + 2 + 3 + 4] * 5)
    close(metrics["episode_length"], [np.nan, 4] * 5)


def test_a_state_can_be_used_again():
    state, _ = run(counting())
    assert not differ(run(counting(), state)[0].learner, run(counting(), state)[0].learner)


@pytest.mark.parametrize("limit", [2**31, 2**32])
def test_a_run_goes_on_past_the_range_of_an_integer(limit):
    before = run(counting())[0].replace(count=Counter.of(limit - 10))
    state, metrics = run(counting(), before)
    assert state.steps == limit + 30
    assert differ(before.learner.critic, state.learner.critic)
    close(metrics["epsilon"], [0.05] * 10)
    close(metrics["step"][-1], limit)


def test_the_first_bad_number_is_kept_with_its_step():
    state, _ = run(counting(bad_obs_at=9, bad_reward_at=15))
    state, _ = run(counting(), state)
    assert state.diverged
    with pytest.raises(jaxrl.TrainingError, match="observation became NaN or infinite at step 18;"):
        state.check()


def test_under_vmap_only_the_member_that_diverges_is_flagged():
    states, _ = jax.vmap(lambda at: run(counting(bad_reward_at=at)))(jnp.array([-1, 11, -1]))
    assert states.diverged.tolist() == [False, True, False]
    with pytest.raises(jaxrl.TrainingError, match=r"reward .* step 22;"):
        states.check()
