"""The layers as modules of Flax Linen, Flax NNX and Equinox."""

import functools
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding

import ffbjax
from ffbjax import nn
from tests.helpers import assert_close, collectives_in, normal

KEY = jax.random.key(3)
BLOCK = nn.FeedForward(dim=6, depth=2, taps=1)
LAYERS = [
    BLOCK,
    nn.Linear(in_dim=6, out_dim=3),
    nn.Local(input_shape=(4, 6), features=2, kernel_size=2, padding="CIRCULAR"),
    ffbjax.FFBNet(in_dim=6, out_dim=2, depth=2),
]
X = jnp.asarray(normal(8, 4, 6))
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)


@pytest.fixture(params=["linen", "nnx", "equinox"])
def adapt(request):
    """Gives what is trained, a function that runs it, and one that finds the layer's parameters in it."""

    def build(layer, seed=0, **options):
        if request.param == "linen":
            module = nn.to_linen(layer, **options)
            return module.init(jax.random.key(seed), X), module.apply, lambda model: model["params"]
        if request.param == "nnx":
            model = nn.to_nnx(layer, rngs=nnx.Rngs(seed), **options)
            return model, type(model).__call__, lambda model: nnx.to_pure_dict(nnx.state(model, nnx.Param))
        model = nn.to_equinox(layer, key=jax.random.key(seed), **options)
        return model, type(model).__call__, lambda model: model.params

    return build


@each_layer
def test_a_module_is_its_layer_and_can_be_saved(adapt, layer, tmp_path):
    model, run, params = adapt(layer, param_dtype=jnp.bfloat16)
    assert {name: (w.shape, w.dtype) for name, w in params(model).items()} == {
        name: (shape, jnp.bfloat16) for name, shape in layer.shapes.items()
    }
    np.testing.assert_array_equal(y := run(model, X), layer.apply(params(model), X))
    other = adapt(layer, 1, param_dtype=jnp.bfloat16)[0]
    assert (run(other, X) != y).any()
    ffbjax.save(tmp_path / "model.npz", model)
    np.testing.assert_array_equal(run(ffbjax.load(tmp_path / "model.npz", like=other), X), y)


def test_fit_and_minimize_train_a_module(adapt):
    model, run, _ = adapt(BLOCK)

    def loss(model, x):
        return jnp.mean((run(model, x) - abs(x)) ** 2)

    fitted = ffbjax.fit(loss, model, (X,), key=KEY, epochs=100)
    searched = ffbjax.search.minimize(loss, model, args=(X,), key=KEY, generations=60)
    assert max(loss(fitted.params, X), loss(searched.params, X)) < 0.5 * loss(model, X)


@each_layer
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_a_sharded_batch_exchanges_only_sums(layer, kind):
    model, mesh = (
        nn.to_equinox(layer, key=KEY),
        jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu")[:4]),
    )
    gradient = jax.jit(jax.grad(lambda model, x: jnp.sum(model(x) ** 2)))
    expected = gradient(model, X)
    placed = jax.device_put((model, X), (NamedSharding(mesh, jax.P()), NamedSharding(mesh, jax.P("a"))))
    with jax.set_mesh(mesh):
        lowered = gradient.lower(*placed)
        assert collectives_in(lowered) == {"all-reduce"}
        jax.tree.map(functools.partial(assert_close, steps=64), lowered.compile()(*placed), expected)


def check_stack(total, stacked, params):
    """`total(stacked)` and its gradient are those of three blocks in a row, each inside a skip."""

    def plain(params):
        x = X
        for index in range(3):
            x += BLOCK.apply({name: w[index] for name, w in params.items()}, x)
        return jnp.sum(x**2)

    assert (params(stacked)["up"][0] != params(stacked)["up"][1]).all()
    value, gradient = jax.jit(jax.value_and_grad(total))(stacked)
    expected = jax.jit(jax.value_and_grad(plain))(params(stacked))
    jax.tree.map(functools.partial(assert_close, steps=64), (value, params(gradient)), expected)


def test_linen_scans_and_remats():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return x + nn.to_linen(BLOCK, name="block")(x), None

    stack = linen.scan(
        linen.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
    )()
    variables = stack.init(KEY, X, None)
    check_stack(lambda v: jnp.sum(stack.apply(v, X, None)[0] ** 2), variables, lambda v: v["params"]["block"])


def test_nnx_scans_and_remats():
    stack = nnx.vmap(lambda key: nn.to_nnx(BLOCK, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 3))
    graph, state = nnx.split(stack)
    step = nnx.scan(nnx.remat(lambda x, block: x + block(x)), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    check_stack(lambda state: jnp.sum(step(X, nnx.merge(graph, state)) ** 2), state, nnx.to_pure_dict)


def test_equinox_scans_and_remats():
    stack = eqx.filter_vmap(lambda key: nn.to_equinox(BLOCK, key=key))(jax.random.split(KEY, 3))
    step = jax.checkpoint(lambda x, block: (x + eqx.nn.Sequential([block])(x), None))
    check_stack(
        lambda stack: jnp.sum(jax.lax.scan(step, X, stack)[0] ** 2), stack, lambda stack: stack.params
    )


def test_what_is_no_layer_is_refused(adapt):
    with pytest.raises(TypeError, match="layer must be an FFBNet or a layer"):
        adapt(nn.FeedForward)


def test_a_key_is_not_taken_for_rngs():
    with pytest.raises(TypeError, match=r"such as nnx\.Rngs\(0\)"):
        nn.to_nnx(BLOCK, rngs=KEY)


def test_the_libraries_stay_optional():
    code = "import sys, ffbjax.nn; assert not {'flax', 'equinox'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)
