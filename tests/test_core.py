import dataclasses
import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given, strategies as st

import jaxrl
from jaxrl.core.counter import Counter
from jaxrl.networks.encoders import Encoder
from jaxrl.networks.matmul import matmul
from jaxrl.spaces import actions
from tests.helpers import KEY, close


def test_importing_loads_only_what_is_asked_for_and_starts_no_backend():
    script = """
import sys, jaxrl, jaxrl.cli
assert "jax" not in sys.modules
import jax
before = dict(jax.config.values)
from jaxrl import losses, replay, returns
assert not {"flax", "orbax", "optax", "gymnasium"} & set(sys.modules)
for name in jaxrl.__all__:
    getattr(jaxrl, name)
assert not jax._src.xla_bridge.backends_are_initialized()
assert before.items() <= jax.config.values.items()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_records_are_frozen_and_keyword_only_and_check_only_what_users_pass():
    agent = jaxrl.PPO()
    with pytest.raises(dataclasses.FrozenInstanceError):
        agent.gamma = 0.5
    with pytest.raises(TypeError):
        jaxrl.PPO(1e-3)
    with pytest.raises(ValueError, match="gamma"):
        agent.replace(gamma=2.0)
    assert jax.tree.map(lambda leaf: "anything", agent).gamma == "anything"


@given(st.integers(0, 2**40), st.integers(0, 2**31 - 1), st.sampled_from([1, 6, 4096]))
def test_the_counter_matches_python_integers(start, amount, factor):
    assert Counter.of(start).add(amount).exact() == start + amount
    assert Counter.of(start).add_product(jnp.int32(amount), factor).exact() == start + amount * factor
    assert Counter.of(start).approximate() == pytest.approx(start, rel=1e-6)


def test_specs_are_equal_only_for_exactly_equal_spaces():
    def spec(high):
        return jaxrl.Spec(observation_space=Dict(x=Box(0.0, high, (2,))), action_space=Discrete(2))

    assert len({spec(1.0), spec(1.0), spec(1.000001)}) == 2


def test_an_unsupported_space_is_named():
    with pytest.raises(TypeError, match=r"observation_space\['note'\] is Text"):
        jaxrl.Spec(observation_space=Dict(note=Text(5)), action_space=Discrete(2))


def test_actions_are_scaled_to_uneven_bounds_and_clipped():
    space = Box(np.array([[0, -np.inf, 2]], "f"), np.array([[10, np.inf, 2]], "f"))
    close(actions.to_env(space, jnp.array([[-0.5, 7.0, 0.3], [3.0, -7.0, 0.0]])), [[[2.5, 7, 2]], [[10, -7, 2]]])


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3, start=-1),
        Box(-1.0, 3.0, ()),
        Tuple([MultiDiscrete([[2, 3]], start=[[1, -2]]), Dict(a=MultiBinary((2, 2)), b=Box(0.0, 4.0, (2, 1)))]),
    ],
)
def test_random_actions_lie_in_their_space_and_convert_back(space):
    drawn = actions.uniform(KEY, space, 20)
    converted = jax.device_get(actions.to_env(space, drawn))
    assert all(space.contains(jax.tree.map(lambda x, i=i: np.asarray(x[i]), converted)) for i in range(20))
    jax.tree.map(close, actions.from_env(space, converted), drawn)


def test_observations_are_flattened_with_one_hot_categories():
    space = Dict(a=Discrete(3, start=1), b=Box(0, 255, (1, 2), np.uint8), c=MultiDiscrete([2, 2]))
    obs = {"a": jnp.array([3, 4]), "b": jnp.full((2, 1, 2), 51, jnp.uint8), "c": jnp.array([[1, 0], [0, 0]])}
    good, out_of_range = Encoder(spec=jaxrl.Spec(observation_space=space, action_space=Discrete(2))).apply({}, obs)
    close(good, [0, 0, 1, 0.2, 0.2, 0, 1, 1, 0])
    assert np.isnan(out_of_range).any()


@pytest.mark.parametrize("shape", [(2, 6), (6, 2), (3, 1), (6, 5), (1, 2)])
def test_the_tuned_matmul_has_the_derivatives_of_the_plain_one(shape):
    rng = np.random.default_rng(0)
    inputs, kernels = rng.normal(size=(4, shape[0])), rng.normal(size=(2, *shape))

    def derivatives(product):
        def loss(x, w):
            return jnp.tanh(product(x, w)).sum()

        every = (jax.grad(loss, (0, 1)), jax.jacfwd(loss, 1), jax.jacrev(jax.grad(loss, 1), 1))
        return jax.jit(jax.vmap(lambda w: [derive(inputs, w) for derive in every]))(kernels)

    jax.tree.map(close, derivatives(matmul), derivatives(jnp.matmul))


def test_a_space_that_jax_cannot_flatten_is_named():
    mixed = Dict(arm=Dict({1: Discrete(2), "a": Discrete(2)}))
    with pytest.raises(TypeError, match=r"observation_space\['arm'\] has the keys \[1, 'a'\]"):
        jaxrl.Spec(observation_space=mixed, action_space=Discrete(2))
    deep = functools.reduce(lambda inner, _: Tuple([inner]), range(2000), Discrete(2))
    with pytest.raises(ValueError, match="action_space is nested more than 50"):
        jaxrl.Spec(observation_space=Discrete(2), action_space=deep)
