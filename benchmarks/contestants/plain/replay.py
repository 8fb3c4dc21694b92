"""Prioritised replay with no tree: each draw searches the cumulative sum of all priorities."""

import jax
import jax.numpy as jnp

from contestants import rounds


def prepare(w):
    def init(item):
        return jnp.zeros((w["capacity"], *item.shape)), jnp.zeros(w["capacity"]), 0, 1.0

    def add(state, new):
        items, priorities, count, highest = state
        ids = (count + jnp.arange(len(new))) % w["capacity"]
        return items.at[ids].set(new), priorities.at[ids].set(highest), count + len(new), highest

    def sample(key, state):
        sums = state[1].cumsum()
        points = sums[-1] * jax.random.uniform(key, (w["batch_size"],))
        ids = jnp.searchsorted(sums, points, method="scan_unrolled")
        return state[0][ids], ids

    def set_priorities(state, ids, new):
        (items, priorities, count, highest), new = state, new ** w["alpha"]
        return items, priorities.at[ids].set(new), count, jnp.maximum(highest, new.max())

    return rounds.prepare(w, init=init, add=add, sample=sample, set_priorities=set_priorities)
