"""Rotations and their codes, as compiled for H100s."""

import re

import jax
import pytest

from ffbjax import dequantize, nearest, quantize, rotate

pytestmark = pytest.mark.optimised
ROWS = 4096
KEY = jax.random.key_data(jax.random.key(0))


def compiled(cards, function, length):
    x = cards.array(cards.count * ROWS, length, sharded=True)
    program = cards.compile(lambda key, x: function(jax.random.wrap_key_data(key), x), cards.like(KEY), x)
    assert program.main.all_turns == program.collectives == [] and not program.main.waits_for_host
    assert program.scratch <= 2.5 * ROWS * length * 4
    return program


@pytest.mark.parametrize(("length", "transforms"), [(1024, 3), (1001, 6)])
def test_a_rotation_is_a_few_kernels_for_each_transform(four, backend_name, length, transforms):
    program = compiled(four, lambda key, x: rotate(key, x, rounds=3, backend=backend_name), length)
    assert program.ours == ["wht"] * transforms * bool(backend_name)
    assert program.main.launches <= 4 * transforms + 4


def test_codes_are_made_and_read_on_each_card_without_a_loop(four, backend_name, request):
    if backend_name is None and jax.__version_info__ >= (0, 12):
        request.applymarker(pytest.mark.xfail(reason="on matmul, this XLA keeps three copies of the rows"))

    def there_and_back(key, x):
        codes = quantize(key, x, bits=4, backend=backend_name)
        return codes, dequantize(codes, backend=backend_name)

    assert compiled(four, there_and_back, 1024).main.launches <= 40


def test_products_and_nearest_hold_a_chunk_and_move_no_rows(four, backend_name):
    rows = 4 * 2**20
    codes = jax.tree.map(
        lambda x: four.array(*x.shape, dtype=x.dtype, sharded=True),
        jax.eval_shape(quantize, KEY, jax.ShapeDtypeStruct((rows, 768), "float32")),
    )

    def everything(codes, q):
        weights = jax.nn.softmax(codes.matmul(q[0], backend=backend_name))
        return codes.rmatmul(weights, backend=backend_name), nearest(q, codes, backend=backend_name)

    program = four.compile(everything, codes, four.array(100, 768))
    assert None not in program.main.all_turns
    assert program.scratch <= 0.05 * rows // 4 * 768 * 4
    assert not re.search(r"= u8\[.* all-(gather|to-all)", program.text)
