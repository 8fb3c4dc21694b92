import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxrl
from jaxrl import replay
from tests.helpers import KEY, close

add = jax.jit(lambda buffer, state, rollout: buffer.add(state, rollout))
draw = jax.jit(lambda buffer, state: buffer.sample(KEY, state, batch_size=4000))


def stored(buffer, *steps):
    """The distinct (obs, reward, discount, next_obs) after adding (obs, reward, next_obs, flag) steps one by one."""
    state = buffer.init(obs=0, action=0)
    for obs, reward, next_obs, flag in steps:
        fields = {"obs": obs, "actions": 0, "rewards": float(reward), "next_obs": next_obs}
        fields |= {"terminated": flag == "terminated", "truncated": flag == "truncated"}
        state = add(buffer, state, jaxrl.Rollout(**{name: np.array([[value]]) for name, value in fields.items()}))
    data = draw(buffer, state).data
    return set(zip(*(x.tolist() for x in (data.obs, data.rewards, data.discounts, data.next_obs)), strict=True))


def test_the_successor_at_a_time_limit_is_the_final_observation():
    buffer = replay.TransitionBuffer(capacity=8, gamma=0.5)
    assert stored(buffer, (1, 0, 2, "truncated"), (0, 0, 1, None)) == {(1, 0, 0.5, 2), (0, 0, 0.5, 1)}


@pytest.mark.parametrize(("flag", "discounts"), [("truncated", (0.25, 0.5)), ("terminated", (0, 0))])
def test_windows_stop_at_the_end_of_an_episode_with_the_matching_discount(flag, discounts):
    buffer = replay.TransitionBuffer(capacity=8, n_step=3, gamma=0.5)
    found = stored(buffer, (0, 1, 1, None), (1, 2, 2, flag), (10, 100, 11, None))
    assert found == {(0, 2, discounts[0], 2), (1, 2, discounts[1], 2), (10, 100, 0.5, 11)}


def test_no_window_crosses_the_write_head():
    buffer = replay.TransitionBuffer(capacity=4, n_step=2, gamma=1.0)
    found = stored(buffer, *((t, 10**t, t + 1, None) for t in range(6)))
    assert found == {(2, 1100, 1, 4), (3, 11000, 1, 5), (4, 110000, 1, 6), (5, 100000, 1, 6)}


def test_episodes_of_one_step_take_two_rows_each():
    found = stored(replay.TransitionBuffer(capacity=4, gamma=1.0), *((t, 0, t + 50, "truncated") for t in range(5)))
    assert found == {(3, 0, 1, 53), (4, 0, 1, 54)}


def test_each_observation_is_stored_once():
    buffer = replay.TransitionBuffer(capacity=1000, n_step=3)
    state = jax.eval_shape(lambda: buffer.init(obs=jnp.zeros(5000, jnp.uint8), action=0, num_envs=4))
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state)) < 1.01 * 1000 * 5000


def simulate(rng, length, envs, end_chance):
    """A rollout in which every observation is a different number, with filler steps that hold nonsense."""
    terminated, truncated = rng.random((2, length, envs)) < end_chance
    valid = rng.random((length, envs)) < 0.85
    obs, next_obs = np.full((2, length, envs), -1)
    for env in range(envs):
        now = 1000 * env
        for t in np.flatnonzero(valid[:, env]):
            obs[t, env], next_obs[t, env] = now, now + 1
            now += 2 if terminated[t, env] or truncated[t, env] else 1
    return jaxrl.Rollout(
        obs={"n": obs},
        actions=obs + 7,
        rewards=np.where(valid, rng.normal(size=obs.shape), np.nan),
        terminated=terminated,
        truncated=truncated,
        next_obs={"n": next_obs},
        valid=valid,
        info={"kept": -obs, "ignored": obs},
    )


def plain_transitions(rollout, env, rows, n, gamma):
    """By observation: the reward, discount and successor of each step that still fits into `rows` rows."""
    steps, expected = np.flatnonzero(rollout.valid[:, env]), {}
    ended = (rollout.terminated | rollout.truncated)[:, env]
    for position, t in enumerate(steps):
        if len(steps[position:]) + ended[steps[position:]].sum() > rows:
            continue
        reward, discount = 0.0, 1.0
        for u in steps[position : position + n]:
            reward += discount * rollout.rewards[u, env]
            discount *= gamma * (not rollout.terminated[u, env])
            if ended[u]:
                break
        expected[rollout.obs["n"][t, env]] = (reward, discount, rollout.next_obs["n"][u, env])
    return expected


@pytest.mark.parametrize("sampler", [replay.Uniform(), replay.Prioritized()], ids=["uniform", "prioritized"])
@pytest.mark.parametrize(("n", "length", "envs", "rows"), [(1, 1, 2, 5), (3, 4, 3, 8), (4, 2, 40, 5)])
@given(seed=st.integers(0, 2**32 - 1), adds=st.integers(1, 14), end_chance=st.sampled_from([0.0, 0.15, 1.0]))
def test_samples_match_a_plain_loop_over_the_same_steps(sampler, n, length, envs, rows, seed, adds, end_chance):
    rollout = simulate(np.random.default_rng(seed), length * adds, envs, end_chance)
    buffer = replay.TransitionBuffer(capacity=rows * envs, sampler=sampler, n_step=n, gamma=0.9)
    state = buffer.init(obs={"n": 0}, action=0, num_envs=envs, info={"kept": 0})
    for t in range(0, length * adds, length):
        state = add(buffer, state, jax.tree.map(lambda x, t=t: x[t : t + length], rollout))

    expected = {obs: x for env in range(envs) for obs, x in plain_transitions(rollout, env, rows, n, 0.9).items()}
    sample = jax.device_get(draw(buffer, state))
    assert buffer.size(state) == len(expected)
    assert (sample.valid == bool(expected)).all()
    if expected:
        data, starts = sample.data, sample.data.obs["n"]
        assert set(starts) == set(expected)
        close(np.stack([data.rewards, data.discounts, data.next_obs["n"]], 1), [expected[obs] for obs in starts])
        close([data.actions, data.info["kept"]], [starts + 7, -starts])
        assert len(set(zip(sample.ids, starts, strict=True))) == len(set(sample.ids)) == len(expected)


def test_a_jitted_window_equals_the_eager_one():
    buffer = replay.TransitionBuffer(capacity=48, n_step=4)
    rollout = simulate(np.random.default_rng(0), 8, 3, 0.1)

    def round_trip():
        state = buffer.init(obs={"n": 0}, action=0, num_envs=3)
        return buffer.sample(KEY, buffer.add(state, rollout), batch_size=32)

    jax.tree.map(close, jax.jit(round_trip)(), round_trip())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rewards": np.zeros((2, 3, 1))}, r"rewards has \(2, 3, 1\)"),
        ({"actions": np.zeros((2, 3))}, r"rollout\['actions'\].*float32"),
        ({"next_obs": {"n": np.zeros((2, 3, 2), int)}}, r"next_obs\['n'\] has shape \(2, 3, 2\)"),
        ({"truncated": np.zeros((2, 4))}, r"rollout.truncated has shape \(2, 4\)"),
    ],
)
def test_a_rollout_that_does_not_fit_is_named(change, message):
    buffer = replay.TransitionBuffer(capacity=48)
    state = buffer.init(obs={"n": 0}, action=0, num_envs=3)
    with pytest.raises(ValueError, match=message):
        buffer.add(state, simulate(np.random.default_rng(0), 2, 3, 0.1).replace(**change))
