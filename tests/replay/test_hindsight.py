"""Relabelled goals. What a step achieves is its lane and its time, so a goal tells where it came from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl import replay
from tests.helpers import KEY, close

LENGTH, KEPT = 150, 100
ENDS = np.array([[59, 62, 140], [9, 99, 100]])  # One episode takes three strides of the search for its end.
HINDSIGHT = replay.Hindsight(reward=lambda achieved, desired: -jnp.abs(achieved - desired).sum())


def sampled(hindsight, n_step=1):
    achieved = (np.arange(LENGTH)[:, None] + [0.0, 1000.0])[..., None]
    ended = np.stack([np.isin(np.arange(LENGTH), ends) for ends in ENDS], 1)
    rollout = jaxrl.Rollout(
        obs={"achieved_goal": achieved, "desired_goal": 0 * achieved - 1},
        next_obs={"achieved_goal": achieved + 1, "desired_goal": 0 * achieved - 1},
        actions=np.zeros((LENGTH, 2), int),
        rewards=np.full((LENGTH, 2), 7.0),
        terminated=np.zeros_like(ended),
        truncated=ended,
        first=np.vstack([[True, True], ended[:-1]]),
    )
    buffer = replay.HindsightBuffer(capacity=2 * KEPT, hindsight=hindsight, n_step=n_step, gamma=0.5)
    state = buffer.init(obs=jax.tree.map(lambda x: x[0, 0], rollout.obs), action=0, num_envs=2)
    chunks = jax.tree.map(lambda x: x.reshape(15, 10, *x.shape[1:]), rollout)
    state = jax.lax.scan(lambda state, chunk: (buffer.add(state, chunk), None), state, chunks)[0]
    steps = jax.device_get(jax.jit(buffer.sample, static_argnums=2)(KEY, state, 20_000).data)
    now, goal = (steps.obs[name][:, 0] for name in ("achieved_goal", "desired_goal"))
    close(steps.next_obs["desired_goal"][:, 0], goal)
    return steps, now, goal


def test_goals_are_drawn_evenly_from_the_rest_of_the_stored_episode():
    steps, now, goal = sampled(HINDSIGHT)
    kept = goal == -1
    close(kept.mean(), 0.2, 0.01)
    assert (steps.rewards[kept] == 7).all()
    close(steps.rewards[~kept], (now + 1 - goal)[~kept])

    now, goal = now[~kept].astype(int), goal[~kept]
    left = np.array([min(end for end in [*ENDS[x // 1000], LENGTH - 1] if end >= x % 1000) + 1 - x % 1000 for x in now])
    assert ((goal > now) & (goal <= now + left)).all()
    close(np.mean((goal - now - 0.5) / left), 0.5, 0.01)
    assert (goal == now + left)[left > 64].any()


def test_n_step_returns_are_summed_after_relabelling_and_stop_at_the_goal():
    hindsight = HINDSIGHT.replace(share=1.0, terminated=lambda achieved, desired: (achieved == desired).all())
    steps, now, goal = sampled(hindsight, n_step=3)
    distance = goal - now
    assert {1, 2, 3, 4} <= set(distance)
    close(steps.rewards, -sum(0.5**k * np.maximum(distance - 1 - k, 0) for k in range(3)))
    close(steps.discounts, 0.125 * (distance > 3))
    close(steps.next_obs["achieved_goal"][:, 0], now + np.minimum(distance, 3))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: replay.Hindsight(share=2.0), "share must be"),
        (lambda: replay.Hindsight(reward=1.0), "must be a function"),
        (lambda: replay.Hindsight(terminated=max), "needs reward too"),
        (lambda: sampled(replay.Hindsight()), "no environment here"),
        (lambda: sampled(replay.Hindsight(reward=lambda a, b: jnp.zeros(2))), "must give one number"),
        (lambda: jaxrl.DQN(hindsight=HINDSIGHT, memory="gru"), "rules out memory"),
        (lambda: jaxrl.train(jaxrl.DQN(hindsight=HINDSIGHT), jaxrl.make("Chain-v0"), steps=2000), "achieved_goal"),
        (
            lambda: jaxrl.train(jaxrl.DQN(hindsight=replay.Hindsight()), jaxrl.make("Chain-v0"), steps=2000),
            "compute_reward",
        ),
    ],
)
def test_bad_use_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
