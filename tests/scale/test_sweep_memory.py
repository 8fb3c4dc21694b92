"""A sweep over two CPU devices resumes in the memory that it started in."""

import collections
import gc

import jax
import pytest

import jaxrl
from jaxrl.storage import archive
from tests.helpers import assert_identical

AGENT = jaxrl.DQN(hidden=(4,), buffer_size=100_000, warmup_steps=8, batch_size=2)
ENV = jaxrl.make("CartPole-v1", num_envs=2)


def large_bytes():
    """On each device. Views of one buffer count once."""
    buffers = {
        (shard.device, shard.data.unsafe_buffer_pointer()): shard.data.nbytes
        for array in jax.live_arrays()
        if not jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key) and array.nbytes > 50_000
        for shard in array.addressable_shards
    }
    found = collections.Counter()
    for (device, _), size in buffers.items():
        found[device] += size
    return found


def test_a_device_holds_its_share_and_one_state_on_the_way(tmp_path, monkeypatch):
    def read(folder, read=archive.read):
        found = read(folder)
        seen.append(max((large_bytes() - before).values()))
        return found

    jaxrl.sweep(AGENT, ENV, steps=16, seeds=6, out=tmp_path, eval_episodes=1)
    saved = jaxrl.load(tmp_path / "seed=5").state
    one = sum(leaf.nbytes for leaf in jax.tree.leaves(saved.agent.replay))
    gc.collect()
    seen, before = [], large_bytes()
    monkeypatch.setattr(archive, "read", read)
    with pytest.warns(UserWarning, match="extending"):
        jaxrl.sweep(AGENT, ENV, steps=24, seeds=6, out=tmp_path, eval_episodes=1)
    assert one * 0.9 < max(seen) <= (3 + 1) * one
    # The last slot of the second device got its own member's replay.
    ours, theirs = (
        max(jax.tree.leaves(s.agent.replay), key=lambda x: x.nbytes)
        for s in (saved, jaxrl.load(tmp_path / "seed=5").state)
    )
    assert_identical(ours[ours != 0], theirs[ours != 0])
