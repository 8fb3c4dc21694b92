"""A dueling head that is folded into the MLP's kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import jaxrl
from jaxrl.networks import MLP, heads
from jaxrl.networks.model import Model
from tests.helpers import KEY
from tests.kernels.test_mlp import assert_alike

pytestmark = pytest.mark.usefixtures("native")
SPEC = jaxrl.Spec(observation_space=Box(-9.0, 9.0, (4,)), action_space=Discrete(3))


def affine(x, layer):
    return x @ layer["kernel"] + layer["bias"]


@pytest.mark.parametrize(
    "head", [heads.QValues(actions=3, dueling=True), heads.CategoricalQ(actions=3, atoms=5, dueling=True)]
)
def test_a_dueling_network_is_one_call_with_the_papers_outputs_and_gradients(head):
    model, random = Model(spec=SPEC, head=head, mlp=MLP(hidden=(7,))), np.random.default_rng(0)
    shapes = jax.eval_shape(model.init_params, KEY), jax.ShapeDtypeStruct((40, 4), "f")
    params, obs = jax.tree.map(lambda x: random.standard_normal(x.shape, "f"), shapes)

    def ours(params):
        return jax.tree.leaves(model.run(params, obs))[-1].reshape(40, 3, -1)

    def by_the_paper(params):
        x, layers = jnp.tanh(affine(obs, params["mlp"]["Dense_0"])), params["head"]
        value = affine(x, layers["Dense_1"] if "Dense_1" in layers else layers["Value_0"]["Dense_0"])
        advantages = affine(x, layers["Dense_0"]).reshape(40, 3, -1)
        return value[:, None] + advantages - advantages.mean(1, keepdims=True)

    def both_passes(function):
        return jax.jit(lambda params: (function(params), jax.grad(lambda x: jnp.sin(function(x)).sum())(params)))

    assert_alike(both_passes(ours)(params), both_passes(by_the_paper)(params))
    text = jax.jit(ours).lower(params).as_text()
    assert (text.count("@jaxrl_mlp_forward"), text.count("dot_general")) == (1, 0)
