"""A user's own dense layers on the MLP kernel, beside the same network in plain JAX."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings, strategies as st

import jaxrl
from jaxrl import networks
from jaxrl.kernels.mlp import ACTIVATIONS
from jaxrl.network_state import in_training
from jaxrl.networks import heads
from jaxrl.networks.model import Model
from tests.helpers import KEY
from tests.kernels.test_mlp import assert_alike

pytestmark = pytest.mark.usefixtures("native")
SPEC = jaxrl.Spec(observation_space=Box(-9.0, 9.0, (6,)), action_space=Discrete(3))
OBS = np.random.default_rng(0).standard_normal((33, 6), "f")


class Network(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(x)


class Doubled(nn.Dense):
    def __call__(self, x):
        return 2 * super().__call__(x)


class ByHand(nn.Module):
    @nn.compact
    def __call__(self, x):
        weights, biases = self.param("w", nn.initializers.ones, (6, 6)), self.param("b", nn.initializers.ones, (6,))
        return jnp.tanh(jnp.tanh(x @ weights + biases) @ weights + biases)


class Stateful(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.5, deterministic=not train)(nn.relu(nn.Dense(5)(x)))
        return nn.relu(nn.BatchNorm(use_running_average=not train)(nn.Dense(5)(x)))


@jax.custom_jvp
def relu(x):
    """With the name and the values of JAX's, and another slope."""
    return jax.nn.relu.fun(x)


relu.defjvps(lambda tangent, *_: tangent)


def two_layers(between=nn.relu, layer=nn.Dense, **options):
    return Network(lambda x: nn.relu(layer(5, **options)(between(layer(7, **options)(x)))))


def straight_through(x):
    activate = jax.custom_jvp(jax.nn.relu.fun)
    activate.defjvps(lambda tangent, *_: tangent)
    return activate(x)


def scale_gradient(x):
    scales, identity = jnp.linspace(0, 1, x.shape[-1])[None], jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent * scales,))
    return identity(x)


def prepare(network):
    model = Model(spec=SPEC, head=heads.QValues(actions=3), mlp=networks.MLP(), network=network)
    shapes, random = jax.eval_shape(model.init_params, KEY), np.random.default_rng(1)
    return model, jax.tree.map(lambda x: random.uniform(-0.7, 0.7, x.shape).astype(x.dtype), shapes)


def unfused(model, params, obs):
    return nn.Module.apply(model, {"params": params}, obs)


def compare(network):
    """Checks the outputs and gradients. Gives the number of kernel calls, and of products that are left."""
    model, params = prepare(network)

    def both_passes(run):
        def loss(params, obs):
            outputs = run(model, params, obs)
            return jnp.sin(outputs).sum(), outputs

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, OBS)

    assert_alike(both_passes(Model.run), both_passes(unfused))
    text = jax.jit(model.run).lower(params, OBS).as_text()
    calls = str(jax.make_jaxpr(model.run)(params, OBS)).count("name=_run")
    assert ("@jaxrl_mlp_forward" in text) == (calls > 0)
    return calls, text.count("dot_general")


@settings(max_examples=5)
@given(
    st.lists(
        st.tuples(st.integers(2, 20), st.booleans(), st.sampled_from([None, *ACTIVATIONS])), min_size=1, max_size=4
    )
)
def test_any_stack_of_known_layers_leaves_no_product_to_xla(layers):
    def body(x):
        for size, has_norm, activation in layers:
            x = nn.LayerNorm()(nn.Dense(size + 2)(x)) if has_norm else nn.Dense(size)(x)
            x = x if activation is None else getattr(nn, activation)(x)
        return x

    assert compare(Network(body))[1] == 0


WHOLE = {
    **{name: Network(lambda x, name=name: getattr(nn, name)(nn.Dense(5)(x))) for name in ACTIVATIONS},
    "linen": two_layers(),
    "layer norm": networks.MLP(hidden=(7, 5), layer_norm=True),
    "by hand, with tied weights": ByHand(),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_network_and_its_head_are_one_call(name):
    assert compare(WHOLE[name]) == (1, 0)


def test_so_are_those_of_other_libraries():
    import equinox as eqx
    from flax import nnx

    def nnx_mlp(rngs):
        return nnx.Sequential(nnx.Linear(6, 7, rngs=rngs), nnx.relu, nnx.Linear(7, 5, rngs=rngs), nnx.relu)

    assert compare(networks.from_nnx(nnx_mlp)) == (1, 0)
    no_last_activation = networks.from_equinox(lambda key: eqx.nn.MLP(6, 5, 7, 2, key=key))
    assert compare(no_last_activation) == (2, 0)


PARTLY = {
    "another activation": (two_layers(nn.tanh), 2, 0),
    "an unknown activation": (two_layers(jnp.sin), 2, 0),
    "another slope": (two_layers(functools.partial(nn.leaky_relu, negative_slope=0.3)), 2, 0),
    "another derivative": (two_layers(relu), 0, 3),
    "another derivative of JAX's own function": (two_layers(straight_through), 2, 0),
    "a derivative that closes over an array": (two_layers(scale_gradient), 0, 3),
    "a stopped gradient": (two_layers(lambda x: jax.lax.stop_gradient(nn.relu(x))), 2, 0),
    "another epsilon": (Network(lambda x: nn.relu(nn.LayerNorm(epsilon=0.1)(nn.Dense(5)(x)))), 2, 0),
    "a subclass": (two_layers(layer=Doubled), 3, 0),
    "a sum that is read twice": (two_layers(lambda x: nn.relu(x) + x), 2, 0),
    "features that are read twice": (Network(lambda x: nn.relu(nn.Dense(5)(y := nn.relu(nn.Dense(5)(x)))) + y), 3, 0),
    "several batch axes": (Network(lambda x: nn.relu(nn.Dense(5)(x.reshape(-1, 2, 3))).sum(1)), 2, 0),
    "residual blocks": (networks.SimBa(features=8, blocks=2), 4, 0),
    "no biases": (two_layers(use_bias=False), 1, 2),
    "bfloat16": (two_layers(dtype=jnp.bfloat16), 1, 2),
    "a precision": (two_layers(precision="highest"), 1, 2),
    "too many weights": (Network(lambda x: nn.Dense(200)(nn.relu(nn.Dense(200)(x))) / 20), 2, 1),
}


@pytest.mark.parametrize("name", PARTLY)
def test_what_the_kernel_would_compute_otherwise_stays_as_it_was_written(name):
    network, calls, products = PARTLY[name]
    assert compare(network) == (calls, products)


@pytest.mark.parametrize(("between", "products"), [(nn.relu, 0), (jnp.sin, 1)])
def test_with_few_rows_a_lone_product_is_left_to_xla(between, products):
    model, params = prepare(two_layers(between))
    assert jax.jit(model.run).lower(params, OBS[:2]).as_text().count("dot_general") == products


def test_dropout_and_batch_statistics_are_those_of_plain_jax():
    model, params = prepare(Stateful())

    def run(params):
        return in_training(lambda params: model.run(params, OBS), params, KEY)

    assert "@jaxrl_mlp_forward" in jax.jit(run).lower(params).as_text()
    with jax.disable_jit():
        expected = run(params)
    assert_alike(jax.jit(run)(params), expected)


def test_sweeps_higher_derivatives_and_exports_agree():
    model, params = prepare(two_layers(nn.tanh))
    stacked = jax.tree.map(lambda x: jnp.stack([x, -x]), params)

    def transformed(run):
        hessian = jax.hessian(lambda obs: jnp.square(run(model, params, obs)).sum())
        return jax.jit(lambda: (jax.vmap(run, (None, 0, None))(model, stacked, OBS), hessian(OBS[:2])))()

    assert_alike(transformed(Model.run), transformed(unfused))
    exported = jax.export.export(jax.jit(model.run))(params, OBS)
    assert "@jaxrl" not in exported.mlir_module()
    assert_alike(exported.call(params, OBS), jax.jit(model.run)(params, OBS))
