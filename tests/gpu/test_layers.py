"""The layers of `ffbjax.nn`, as compiled for H100s."""

import jax
import jax.numpy as jnp
import pytest

from ffbjax import nn

pytestmark = pytest.mark.optimised
ROWS = 4096


@pytest.mark.parametrize(
    ("layer", "arrays"),
    [(nn.FeedForward(dim=768), 32), (nn.Linear(in_dim=768, out_dim=3072), 6)],
    ids=["FeedForward", "Linear"],
)
def test_a_gradient_loops_only_over_stages_and_exchanges_only_sums(four, backend_name, layer, arrays):
    layer = type(layer)(**vars(layer) | {"backend": backend_name})
    params = four.like(jax.eval_shape(layer.init, jax.random.key(0)))
    x = four.array(4 * ROWS, 768, dtype="bfloat16", sharded=True)
    program = four.compile(
        jax.grad(lambda params, x: jnp.sum(layer.apply(params, x) ** 2), (0, 1)), params, x
    )
    assert set(program.main.all_turns) <= {3, 4} and not program.main.waits_for_host
    assert set(program.collectives) == {"all-reduce"}
    assert program.scratch <= arrays * ROWS * layer.width * 4
