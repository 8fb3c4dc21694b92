"""Windows and whole episodes, against plain lists."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, strategies as st

import jaxrl
from jaxrl import replay
from jaxrl.interfaces.random_policy import RandomPolicy
from tests.agents.cases import rollout_of
from tests.helpers import close
from tests.replay.test_transitions import add, draw, simulate


def steps(obs, ends=(), **more):
    """One environment. Each successor is its observation plus one."""
    obs, last = np.float32(obs)[:, None], np.isin(obs, ends)[:, None]
    return jaxrl.Rollout(
        obs=obs, actions=obs, rewards=obs, terminated=last, truncated=last & False, next_obs=obs + 1, **more
    )


def filled(buffer, obs, ends=()):
    state = buffer.init(obs=0.0, action=0.0)
    for number in obs:
        state = add(buffer, state, steps([number], ends))
    return state


def windows(buffer, state):
    data = jax.device_get(draw(buffer, state).data)
    return {tuple(column[real].tolist()) for column, real in zip(data.actions.T, data.mask.T, strict=True)}


def test_no_window_crosses_the_write_head():
    buffer = replay.SequenceBuffer(capacity=4, length=2)
    assert windows(buffer, filled(buffer, range(6))) == {(2, 3), (3, 4), (4, 5)}


def test_cutting_the_running_episodes_gives_their_last_steps_a_window():
    buffer = replay.SequenceBuffer(capacity=16, length=2, stride=2)
    state = buffer.end_episodes(buffer.end_episodes(filled(buffer, range(3))))
    state = buffer.end_episodes(add(buffer, state, steps([10, 11])))
    assert buffer.size(state) == 3
    assert windows(buffer, state) == {(0, 1), (2,), (10, 11)}
    data = draw(buffer, state).data
    assert set(data.next_obs[data.truncated].tolist()) == {3, 12}


def test_an_episode_that_never_ends_keeps_its_stride_past_the_range_of_its_counter():
    buffer = replay.SequenceBuffer(capacity=16, length=3, stride=3)
    state = filled(buffer, range(3))
    rows = state.storage.rows.replace(ages=jnp.array([2**30 - 1], jnp.int32))
    state = state.replace(storage=state.storage.replace(rows=rows))
    for number in range(3, 9):
        state = add(buffer, state, steps([number]))
    assert state.storage.rows.ages < 2**30
    assert windows(buffer, state) == {(0, 1, 2), (3, 4, 5), (6, 7, 8)}


def expected_items(buffer, rollout, env, rows):
    """(episode, start, stop) of each item that still fits in the lane, where an episode is a list of times."""
    episodes, row_of, row = [[]], {}, 0
    for t in np.flatnonzero(rollout.valid[:, env]):
        episodes[-1].append(t)
        row_of[t], row = row, row + 1 + bool(rollout.ended[t, env])
        episodes += [[]] * bool(rollout.ended[t, env])
    items = []
    for episode in episodes:
        size, is_over = len(episode), episode is not episodes[-1]
        if isinstance(buffer, replay.EpisodeBuffer):
            items += [(episode, 0, size)] * (is_over and size <= buffer.max_length)
            continue
        starts = list(range(0, size - buffer.length + 1, buffer.stride))
        if is_over and (not starts or starts[-1] + buffer.length < size):
            starts.append(starts[-1] + buffer.stride if starts else 0)
        items += [(episode, start, min(start + buffer.length, size)) for start in starts]
    burn_in = getattr(buffer, "burn_in", 0)
    return [item for item in items if row - row_of[item[0][max(item[1] - burn_in, 0)]] <= rows]


@pytest.mark.parametrize(
    "buffer",
    [
        replay.SequenceBuffer(capacity=36, length=3),
        replay.SequenceBuffer(capacity=36, length=4, stride=3, burn_in=2, sampler=replay.Prioritized()),
        replay.SequenceBuffer(capacity=36, length=1, burn_in=5),
        replay.EpisodeBuffer(capacity=36, max_length=6, sampler=replay.Prioritized()),
    ],
    ids=["stride-1", "r2d2", "long-burn-in", "episodes"],
)
@given(seed=st.integers(0, 999), adds=st.integers(1, 14), end_chance=st.sampled_from([0.02, 0.15, 0.7]))
def test_it_holds_what_lists_would(buffer, seed, adds, end_chance):
    rollout = simulate(np.random.default_rng(seed), 3 * adds, 3, end_chance)
    rollout = rollout.replace(memory=10 * rollout.actions)
    state = buffer.init(obs={"n": 0}, action=0, num_envs=3, memory=0, info={"kept": 0})
    for start in range(0, 3 * adds, 3):
        state = add(buffer, state, jax.tree.map(lambda x, start=start: x[start : start + 3], rollout))
    sample = jax.device_get(draw(buffer, state))
    data, burn_in = sample.data, sample.data.burn_in

    expected = set()
    for env in range(3):
        for episode, start, stop in expected_items(buffer, rollout, env, rows=12):
            times = episode[max(start - burn_in, 0) : stop]
            columns = (rollout.obs["n"], rollout.next_obs["n"], rollout.info["kept"], rollout.terminated)
            real = [(*(int(column[t, env]) for column in columns), t == episode[0]) for t in times]
            expected.add((max(burn_in - start, 0), int(rollout.memory[times[0], env]), *real))
    found = set()
    for b in np.unique(sample.ids, return_index=True)[1] if sample.valid.any() else []:
        columns = (data.obs["n"][:-1], data.next_obs["n"], data.info["kept"], data.terminated, data.first)
        real = [tuple(int(column[t, b]) for column in columns) for t in np.flatnonzero(data.mask[:, b])]
        found.add((int(data.mask[:, b].argmax()), int(data.memory[b]), *real))
    assert found == expected
    assert buffer.size(state) == len(expected)
    assert not any(column[~data.mask].any() for column in (data.rewards, data.terminated, data.first))
    assert (data.obs["n"] >= 0).all()


def test_episodes_are_drawn_evenly_whatever_their_length_and_long_ones_are_counted():
    buffer = replay.EpisodeBuffer(capacity=32, max_length=4)
    state = filled(buffer, [0, *range(10, 14), *range(20, 25), 30, 31], ends=(0, 13, 24))
    assert windows(buffer, state) == {(0,), (10, 11, 12, 13)}
    close((draw(buffer, state).data.obs[0] == 0).mean(), 0.5, 0.02)
    assert buffer.skipped_episodes(state) == 1
    assert (31,) not in windows(buffer, state)
    assert (30, 31) in windows(buffer, buffer.end_episodes(state))


class TestReadingAndWriting:
    buffer = replay.SequenceBuffer(capacity=18, length=2)

    def state(self):
        """An episode of 6 steps, and 2 steps of the next, whose window has the id 5."""
        rollout = steps([*range(6), 10, 11], ends=(5,))
        zeros = np.zeros_like(rollout.obs)
        stored = {name: {"o": getattr(rollout, name), "m": zeros, "g": zeros} for name in ("obs", "next_obs")}
        state = self.buffer.init(obs={"o": 0.0, "m": 0.0, "g": 0.0}, action=0.0)
        return add(self.buffer, state, rollout.replace(**stored))

    def read(self, state, ids, key, shift=0):
        return self.buffer.read(state, np.array(ids), "obs", shift=shift)[0][key].T.tolist()

    def test_saved_gradients_are_read_one_step_on(self):
        values = {"g": np.float32([[1, 2], [3, 4]]).T}
        state = self.buffer.write(self.state(), np.array([0, 3]), "obs", values)
        assert self.read(state, range(4), "g", shift=1) == [[2, 0], [0, 3], [3, 4], [4, 0]]

    def test_where_windows_overlap_the_value_of_the_later_step_is_kept(self):
        values = {"g": np.float32([[1, 2], [3, 4], [5, 6]]).T}
        state = self.buffer.write(self.state(), np.array([0, 1, 1]), "obs", values)
        assert self.read(state, [0, 1], "g") == [[1, 2], [2, 6]]

    def test_writes_change_the_next_memories_and_nothing_else(self):
        before = self.state()
        after = self.buffer.write(before, np.array([4]), "obs", {"m": np.float32([[7], [8]])}, shift=1)
        assert self.read(after, [0, 2, 4, 5], "m") == [[0, 0], [0, 0], [0, 7], [0, 0]]
        assert self.read(after, [4], "m", shift=1) == [[7, 8]]
        assert sum((a != b).sum() for a, b in zip(*map(jax.tree.leaves, (before, after)), strict=True)) == 2

    @pytest.mark.parametrize(
        ("shift", "rewards", "obs"),
        [
            (-1, [[None, 0], [3, 4], [None, 10]], [[None, 0], [3, 4], [None, 10]]),
            (1, [[1, 2], [5, None], [11, None]], [[1, 2], [5, 6], [11, 12]]),
            (5, [[5, None], [None] * 2, [None] * 2], [[5, 6], [None] * 2, [None] * 2]),
        ],
    )
    def test_a_read_stops_at_the_episodes_ends_and_at_the_write_head(self, shift, rewards, obs):
        for field, expected in (("rewards", rewards), ("obs", obs)):
            values, exists = self.buffer.read(self.state(), np.array([0, 4, 5]), field, shift=shift)
            values = values["o"] if field == "obs" else values
            assert np.where(exists, np.asarray(values), None).T.tolist() == expected
            assert not values[~exists].any()

    def test_what_has_been_overwritten_is_neither_read_nor_written(self):
        buffer = replay.SequenceBuffer(capacity=4, length=2)
        state = filled(buffer, range(6))
        assert buffer.read(state, np.array([0, 2, -1]), "rewards", shift=-1)[1].T.tolist() == [[0, 0], [0, 1], [0, 0]]
        state = buffer.write(state, np.array([0, -1, 4]), "actions", np.full((2, 3), 9, "f"))
        assert windows(buffer, state) == {(2, 3), (3, 9), (9, 9)}

    @pytest.mark.parametrize("parts", [1, 5])
    def test_rewriting_passes_each_result_on_to_the_next_row(self, parts):
        def running_sum(before, now):
            return {"m": jnp.where(now["o"] % 10 == 0, 0.0, before["m"] + before["o"])}

        state = self.state()
        for part in range(parts):
            state = self.buffer.rewrite(state, running_sum, part=part, parts=parts)
        assert self.read(state, [0, 2, 4, 5], "m", shift=1) == [[0, 1], [3, 6], [10, 15], [10, 21]]

    def test_rewriting_begins_at_the_oldest_row_of_a_ring_that_has_wrapped(self):
        buffer = replay.SequenceBuffer(capacity=8, length=1)
        state = buffer.rewrite(filled(buffer, range(12)), lambda before, now: before + 10)
        assert buffer.read(state, np.arange(4, 12), "obs", shift=1)[0].tolist() == [list(range(14, 94, 10))]

    def test_bad_requests_are_named(self):
        state, ids, values = self.state(), np.array([0]), np.zeros((2, 1), "f")
        with pytest.raises(ValueError, match="did you mean 'rewards'"):
            self.buffer.read(state, ids, "reward")
        with pytest.raises(ValueError, match="unknown field to write 'terminated'"):
            self.buffer.write(state, ids, "terminated", values > 0)
        with pytest.raises(ValueError, match=r"obs\['m'\] has shape \(1, 2\)"):
            self.buffer.write(state, ids, "obs", {"m": values.T})
        with pytest.raises(ValueError, match="stacked frames"):
            self.buffer.write(self.buffer.init(obs=np.zeros(3), action=0, stack_axes=0), ids, "obs", values)
        with pytest.raises(ValueError, match="would skip steps"):
            self.buffer.replace(stride=3)


def test_replayed_frame_stacks_are_those_that_were_acted_on():
    env = jaxrl.envs.wrappers.frame_stack(jaxrl.make("CartPole-v1", num_envs=8, max_episode_steps=3), 3)
    rollout = rollout_of(RandomPolicy(spec=env.spec), env)
    buffer = replay.EpisodeBuffer(capacity=400, max_length=3)
    state = buffer.init(obs=rollout.obs[0, 0], action=rollout.actions[0, 0], num_envs=8, stack_axes=0)
    sample = draw(buffer, add(buffer, state, rollout))
    close(sample.data.obs[:-1], rollout.obs[:3, sample.ids // 50], 0)
    close(sample.data.next_obs, rollout.next_obs[:3, sample.ids // 50], 0)
