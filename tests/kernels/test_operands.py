"""A call whose arrays do not fit each other is an error, and touches none of them."""

import jax
import numpy as np
import pytest

pytestmark = pytest.mark.usefixtures("native")

# GELU, which keeps slopes too.
NETWORK = {"activation": 1, "layers": 1, "activated": 1, "stride": 0, "layer_norm": True, "dropout": True}
PRIMALS, MASK, RESIDUALS = [(5, 3), (3, 4), *[(4,)] * 3], (5, 4), [*[(5, 4)] * 3, (5, 1)]
BOTH = {"of_inputs": True, "of_parameters": True}
LSTM, STATES = [(2, 5, 12), (2, 5), (3, 12)], [(2, 5, 3)] * 2
BATCH, NORM = [(5, 3), *[(3,)] * 4], {"activation": 1, "epsilon": 1.0, "are_own": True}
# The arguments, the results and the attributes of a sound call.
CALLS = {
    "jaxrl_mlp_forward": ([*PRIMALS, MASK], RESIDUALS, NETWORK | {"keeps_residuals": True}),
    "jaxrl_mlp_backward": ([*PRIMALS, MASK, *RESIDUALS, (5, 4)], PRIMALS, NETWORK | BOTH),
    "jaxrl_moments": (BATCH[:1], BATCH[1:3], {}),
    "jaxrl_batch_norm_forward": (BATCH, BATCH[:1], NORM),
    "jaxrl_batch_norm_backward": ([*BATCH, BATCH[0]], BATCH[:3], NORM),
    "jaxrl_recurrent_forward": (
        [*LSTM, (12,), (5, 3), (5, 3)],
        [*STATES, LSTM[0], *STATES],
        {"is_lstm": True, "keeps_residuals": True},
    ),
    "jaxrl_recurrent_backward": ([*LSTM, LSTM[0], *STATES * 2], [LSTM[0], LSTM[0], (5, 3), (5, 3)], {"is_lstm": True}),
    "jaxrl_adam": (
        [(), (1,), ()] + [(3,)] * 4,
        [()] * 2 + [(3,)] * 3,
        {"b1": 0.9, "b2": 0.9, "eps": 1.0, "clips": True},
    ),
    "jaxrl_threefry": ([(3, 2)], [(3, 10)], {"per_key": 5, "keeps_pairs": True}),
}


def call(name, arguments, results, attributes, dtype=None):
    def arrays(shapes):
        usual = dtype or ("uint32" if name == "jaxrl_threefry" else "float32")
        return [np.ones(s, "int32" if name == "jaxrl_adam" and i == 0 else usual) for i, s in enumerate(shapes)]

    attributes = {key: np.asarray(value)[()] for key, value in attributes.items()}
    jax.block_until_ready(jax.ffi.ffi_call(name, arrays(results))(*arrays(arguments), **attributes))


def changed(shapes):
    for i, shape in enumerate(shapes):
        yield [*shapes[:i], (*shape[:-1], shape[-1] - 1) if shape else (2,), *shapes[i + 1 :]]
    yield from (shapes[:-1], [*shapes, ()], [(2, *shape) for shape in shapes])


@pytest.mark.parametrize("name", CALLS)
def test_each_wrong_shape_count_or_dtype_is_refused(name):
    arguments, results, attributes = CALLS[name]
    call(name, arguments, results, attributes)
    wrong = [(each, results, attributes) for each in changed(arguments) if each]
    wrong += [(arguments, each, attributes) for each in changed(results) if each]
    for each in [*wrong, (arguments, results, attributes, "float16")]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="jaxrl's kernel"):
            call(name, *each)


@pytest.mark.parametrize("wrong", [{"layers": 0}, {"layers": 17, "activated": 17}, {"activated": 2}, {"activation": 6}])
@pytest.mark.parametrize("name", ["jaxrl_mlp_forward", "jaxrl_mlp_backward"])
def test_an_attribute_out_of_range_is_refused(name, wrong):
    arguments, results, attributes = CALLS[name]
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of range"):
        call(name, arguments, results, attributes | wrong)


@pytest.mark.parametrize("activation", [-1, 7])
def test_batch_normalisation_refuses_an_unknown_activation(activation):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="out of range"):
        call("jaxrl_batch_norm_forward", BATCH, BATCH[:1], NORM | {"activation": activation})


def test_each_wrong_shape_of_a_convolution_is_refused():
    primals, outputs = [(2, 7, 5, 3), (3, 3, 3, 4), (4,)], (2, 3, 2, 4)
    network = NETWORK | {"stride": 2, "layer_norm": False, "dropout": False}
    for name, arguments, results, attributes in [
        ("jaxrl_mlp_forward", primals, [outputs] * 2, network | {"keeps_residuals": True}),
        ("jaxrl_mlp_backward", primals + [outputs] * 3, primals, network | BOTH),
    ]:
        call(name, arguments, results, attributes)
        wrong = [(each, results, attributes) for each in changed(arguments)]
        wrong += [(arguments, each, attributes) for each in changed(results)]
        wrong += [
            ([shape, *arguments[1:]], results, attributes) for shape in [(2, 2, 5, 3), (2, 9, 5, 3), (2, 7, 3, 3)]
        ]
        if attributes.get("keeps_residuals"):
            wrong += [([*arguments, outputs], results, attributes | {"dropout": True})]
        for each in [*wrong, *((arguments, results, attributes | {"stride": s}) for s in (1, -2))]:
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="jaxrl's kernel"):
                call(name, *each)
