import jax
import jax.numpy as jnp
import pytest

from jaxrl import targets
from tests.helpers import close


def test_a_soft_sync_mixes_by_tau():
    def move(tau):
        return targets.sync(online={"w": jnp.float32(10)}, target={"w": jnp.float32(2)}, tau=tau)["w"]

    close(jax.jit(jax.vmap(move))(jnp.array([0.0, 0.25, 1.0])), [2, 4, 10])
    close(jax.grad(move)(0.5), 8.0)


def test_a_hard_sync_copies_exactly_once_per_period():
    moved = jax.vmap(lambda step: targets.sync(online=0.1, target=1e6, step=step, period=3))(jnp.arange(1, 7))
    assert (moved == jnp.array([1e6, 1e6, 0.1] * 2)).all()


def test_mismatched_weights_are_named():
    with pytest.raises(ValueError, match=r"target\['w'\] has shape \(2, 1\) but online\['w'\] has \(2,\)"):
        targets.sync(online={"w": jnp.zeros(2)}, target={"w": jnp.zeros((2, 1))})
