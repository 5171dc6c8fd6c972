"""`Local` beside Flax's `ConvLocal` and `Conv`."""

import jax
import numpy as np
import pytest
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st

from ffbjax import nn
from tests.helpers import assert_close, normal

KEY = jax.random.key(3)


def check_beside_flax(sizes, shared, **options):
    """Flax gets our weights, copied along each shared axis."""
    layer = nn.Local(input_shape=(*sizes, 2), features=3, shared=shared, **options)
    params = {name: normal(*shape) for name, shape in layer.shapes.items()}
    x, positions = normal(2, 3, *sizes, 2), layer.output_shape[:-1]
    kernel = np.moveaxis(params["kernel"], [-1, len(sizes)], [len(sizes), -1]).reshape(
        *params["bias"].shape[:-1], -1, 3
    )
    theirs = {
        "kernel": np.broadcast_to(kernel, (*positions, *kernel.shape[-2:])),
        "bias": np.broadcast_to(params["bias"], layer.output_shape),
    }
    assert_close(layer.apply(params, x), linen.ConvLocal(3, **options).apply({"params": theirs}, x), steps=64)


@settings(max_examples=10)
@given(data=st.data())
def test_any_geometry_matches_flax(data):
    rank = data.draw(st.sampled_from([2, 1, 3]))

    def each(values):
        return data.draw(st.tuples(*[values] * rank))

    pairs = st.tuples(*[st.integers(0, 2) | st.tuples(st.integers(0, 2), st.integers(0, 2))] * rank)
    options = {"kernel_size": each(st.integers(1, 3)), "strides": each(st.integers(1, 3))}
    options |= {"kernel_dilation": each(st.integers(1, 2)), "padding": data.draw(pairs | st.integers(0, 2))}
    check_beside_flax(each(st.integers(5, 7)), each(st.booleans()), **options)


@pytest.mark.parametrize("padding", ["SAME", "VALID", "CIRCULAR", "REFLECT", "CAUSAL"])
def test_named_padding_matches_flax(padding):
    sizes = (9,) if padding == "CAUSAL" else (9, 8)
    options = {"kernel_size": (4, 3)[: len(sizes)], "strides": 2, "kernel_dilation": (1, 2)[-len(sizes) :]}
    check_beside_flax(sizes, False, padding=padding, **options)


def test_defaults_are_flaxs_and_outputs_start_as_large_as_inputs():
    check_beside_flax((6, 5), False, kernel_size=(3, 2))
    x = normal(4, 12, 12, 8)
    for shared, theirs in ((False, linen.ConvLocal), (True, linen.Conv)):
        layer = nn.Local(input_shape=[12, 12, 8], features=16, kernel_size=3, shared=shared)
        shapes = jax.eval_shape(theirs(16, (3, 3)).init, KEY, x)
        assert layer.size == sum(leaf.size for leaf in jax.tree.leaves(shapes))
        assert layer.apply(layer.init(KEY), x)[:, 1:-1, 1:-1].std() == pytest.approx(1, abs=0.1)


def test_equal_options_make_equal_layers():
    one = nn.Local(
        input_shape=np.array([6, 6, 1]), features=2, kernel_size=3, padding=[1, [1, 1]], shared=[1, 1]
    )
    assert {one} == {nn.Local(input_shape=(6, 6, 1), features=2, kernel_size=(3, 3), padding=1, shared=True)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_shape": 28}, "and then the channels"),
        ({"input_shape": (28, 28)}, "kernel_size needs one entry for each of the input's 1 axes"),
        ({"features": 0}, "features must be at least 1"),
        ({"strides": (1, 0)}, "strides must be at least 1"),
        ({"padding": "FULL"}, "padding='FULL' is unknown"),
        ({"padding": "CAUSAL"}, "is for one axis"),
        ({"padding": [1, 2, 3]}, "padding needs one entry"),
        ({"padding": "VALID", "kernel_size": 9}, "spans 9 cells along axis 0"),
        ({"shared": (True, "yes")}, "shared takes True or False"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        nn.Local(**{"input_shape": (8, 8, 1), "features": 2, "kernel_size": (3, 3)} | options)
