"""Random rotations. Users store the results, so the maps are pinned."""

import functools
import hashlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding

from ffbjax import rotate, unrotate, wht
from ffbjax.hadamard import lengths
from tests.hadamard import oracles
from tests.hadamard.forms import every_form
from tests.helpers import assert_close, collectives_in, kernels_in, normal
from tests.oracles import sylvester

KEY = jax.random.key(3)
SKEW = np.array([[1, 1, 1, 1], [-1, 1, -1, 1], [-1, 1, 1, -1], [-1, -1, 1, 1]])


def expected(x, rounds, block=None, factor=None, key=KEY):
    n = block or x.shape[-1]
    if factor is None and rounds == 1 and lengths.has_transform(n) and n & (n - 1):
        factor = lengths.built_in_factor(n).matrix
    return oracles.rotate(key, x, rounds, block, factor)


def there_and_back(x, key=KEY, **options):
    return (y := rotate(key, x, **options)), unrotate(key, y, **options)


def check(x, rounds, **options):
    with jax.enable_x64(jnp.finfo(x.dtype).bits == 64):
        y, back = there_and_back(x, rounds=rounds, **options)
    assert y.dtype == back.dtype == x.dtype
    assert_close(y, expected(x, rounds, options.get("block"), options.get("factor")), steps=64)
    assert np.abs(np.asarray(back) - x).max() <= 64 * jnp.finfo(x.dtype).eps


@every_form
@settings(max_examples=6)
@given(data=st.data())
def test_any_options_match_the_definition_and_invert(backend, data):
    def choose(*values):
        return data.draw(st.sampled_from(values))

    n, blocks = choose(1, 3, 12, 16, 17, 31, 32, 33, 48, 100, 128), choose(1, 3)
    dtype = choose("float32", "float64", "bfloat16", "float16", "complex64")
    factor = choose(None, SKEW) if n in (16, 32, 128) else None
    x = normal(*choose((), (2, 3)), blocks * n, dtype=dtype)
    check(x, choose(1, 2, 3), block=n if blocks > 1 else None, factor=factor, backend=backend)


@pytest.mark.parametrize(
    ("shape", "rounds", "options", "dtype"),
    [
        ((300, 16), 1, {}, "float32"),
        ((3, 8), 1, {}, "float64"),
        ((9, 5 * 23), 3, {"block": 23}, "float64"),
        ((70, 64), 3, {}, "bfloat16"),
        ((5, 3 * 100), 1, {"block": 100}, "float32"),
        ((3, 32), 2, {"factor": SKEW}, "complex64"),
        ((131, 1001), 3, {}, "float32"),
        ((3, 13696), 1, {}, "float16"),
        ((2**17 + 5,), 2, {}, "float32"),
        ((2**17,), 2, {}, "float32"),
        ((3, 2**17), 3, {}, "float32"),
    ],
)
def test_each_path_of_the_kernel(variant, shape, rounds, options, dtype):
    check(normal(*shape, dtype=dtype), rounds, backend="cpu", **options)


@pytest.mark.parametrize("n", [1024, 2**14])
def test_tiny_numbers_are_not_flushed_to_zero(n):
    x = np.sign(normal(n)) * np.float32(2e-37)
    for y in (rotate(KEY, x), unrotate(KEY, x)):
        assert np.linalg.norm(np.float64(y)) == pytest.approx(2e-37 * np.sqrt(n), rel=1e-3, abs=0)


@pytest.mark.parametrize("name", [None, "matmul"])
@pytest.mark.parametrize(("n", "size"), [(128, 1e37), (96, 1e37), (2**14, 1e36)])
def test_huge_numbers_that_line_up_do_not_overflow(name, n, size):
    one_hot = np.float32(np.arange(n) == 3)
    x = np.sign(unrotate(KEY, one_hot)) * np.float32([[size], [2e-37]])
    for y in (
        rotate(KEY, x, backend=name),
        unrotate(KEY, np.sign(rotate(KEY, one_hot)) * abs(x), backend=name),
    ):
        assert_close(y / abs(x), np.tile(one_hot * n**0.5, (2, 1)), steps=64)


@pytest.mark.parametrize(("rounds", "options"), [(2, {"block": 20}), (1, {"factor": SKEW, "block": 8})])
def test_the_pure_form(rounds, options):
    check(normal(3, 40, dtype="bfloat16"), rounds, backend="matmul", **options)


@every_form
@pytest.mark.parametrize(
    "options", [{"axis": 0}, {"axis": 0, "block": 12}, {"axis": 1, "factor": SKEW}, {}], ids=str
)
def test_one_round_is_the_first_releases_map(backend, options):
    x, axis = normal(24, 8, 20), options.get("axis", 2)
    words = jax.random.bits(KEY, (x.shape[axis],), jnp.uint32)
    signs = np.expand_dims(np.where(words >> 31, -1, 1), [other for other in range(3) if other != axis])
    y, back = there_and_back(x, backend=backend, **options)
    assert_close(y, wht(signs * x, **options))
    assert_close(back, x)


@pytest.mark.parametrize(
    ("n", "rounds", "fingerprint"),
    [
        (16, 1, "37f3bd619dbc"),
        (768, 1, "6a1e89e8a089"),
        (7, 1, "bd4fc42a21f1"),
        (50257, 1, "18fb857a460f"),
        (16, 3, "4a89615f2a9b"),
        (17, 3, "b15ac7b666d3"),
        (768, 2, "95e5e140df4f"),
        (1024, 3, "19d60836f689"),
        (13696, 3, "aaee44b9643e"),
    ],
)
def test_a_keys_map_never_changes(n, rounds, fingerprint):
    y = np.asarray(rotate(jax.random.key(0), np.sqrt(np.arange(n)), rounds=rounds))[:256]
    assert np.abs(y).min() > 1e-5 * np.abs(y).max()  # so that rounding changes no sign
    assert hashlib.sha256(np.packbits(y < 0)).hexdigest()[:12] == fingerprint


@pytest.mark.parametrize("n", [127, 128, 129, 768, 1023])
def test_three_rounds_spread_like_a_uniform_rotation(n):
    """Every one-hot input, and the inputs that a transform alone would make one-hot."""
    t = 2 ** int(np.log2(n))
    basis = np.pad(sylvester(t), ((0, 0), (0, n - t))) / np.sqrt(t)
    for x in (np.eye(n), basis):
        z = np.asarray(rotate(KEY, x, rounds=3)) * np.sqrt(n)
        assert np.abs(z).max() < np.sqrt(4 * np.log(n)) + 1
        assert np.mean(z**4) == pytest.approx(3 * n / (n + 2), rel=0.05)
        assert np.mean(z**4, axis=1).max() < 3 + 70 / np.sqrt(n)


@pytest.mark.parametrize("n", [4, 129])
def test_over_keys_every_element_gets_its_share(n):
    keys, x = jax.random.split(KEY, 4000), np.eye(n)[[0, n // 2, n - 1]]
    z = np.asarray(jax.vmap(lambda key: rotate(key, x, rounds=3))(keys)) * np.sqrt(n)
    assert np.abs(z.mean(0)).max() < 0.08
    assert np.abs((z**2).mean(0) - 1).max() < 0.12
    assert np.mean(z**4) == pytest.approx(3 * n / (n + 2), rel=0.03)
    assert len(np.unique(z[:, 0, 0])) > 3000


@pytest.mark.parametrize("n", [129, 255, 1100])
def test_one_round_spreads_any_one_element_at_any_length(n):
    assert np.abs(rotate(KEY, np.eye(n))).max() * np.sqrt(n) < 6


@every_form
@pytest.mark.parametrize("rounds", [1, 3])
def test_the_map_depends_on_the_keys_data_alone(backend, rounds):
    x, run = normal(32), functools.partial(rotate, rounds=rounds, backend=backend)
    y = run(KEY, x)
    with jax.threefry_partitionable(False), jax.enable_x64(), jax.default_prng_impl("rbg"):
        np.testing.assert_array_equal(run(KEY, x), y)
        np.testing.assert_array_equal(run(np.array([0, 3], np.uint32), x), y)


@every_form
@pytest.mark.parametrize(
    ("n", "factor"), [(3, None), (32, None), (40, None), (48, lengths.built_in_factor(12).matrix)]
)
def test_given_signs(backend, n, factor):
    signs, x = np.sign(normal(2, n)).astype(np.int64), normal(3, n)
    y, back = there_and_back(x, None, signs=signs, rounds=2, factor=factor, backend=backend)
    assert_close(y, oracles.with_signs(x, signs, factor=factor))
    assert_close(back, x)


def test_traced_signs_and_signs_that_are_not_signs():
    signs, x = np.sign(normal(3, 24)), normal(24)
    signs[2, 5] = 0
    y = jax.vmap(lambda signs: rotate(None, x, signs=signs))(signs)
    assert_close(y[:2], wht(signs[:2] * x))
    assert np.isnan(y[2]).all()


@pytest.mark.parametrize("block", [None, 4])
def test_one_round_over_several_axes_flips_each_element_and_transforms(block):
    x, options = normal(8, 3, 12), {"axis": (2, 0), "block": block}
    signs = np.sign(normal(8, 12))
    assert_close(rotate(None, x, signs=signs, **options), wht(signs[:, None] * x, **options))
    drawn = np.asarray(wht(rotate(KEY, np.ones_like(x), **options), **options))
    assert_close(abs(drawn), np.ones_like(x))
    assert np.linalg.matrix_rank(drawn[:, 0].round()) > 1
    assert_close(there_and_back(x, **options)[1], x)


def test_several_axes_form_one_vector():
    x = normal(5, 2, 7)
    y, back = there_and_back(x, axis=(0, 2), rounds=3)
    assert_close(y[:, 1], expected(x[:, 1].ravel(), 3).reshape(5, 7))
    assert_close(back, x)
    assert_close(rotate(KEY, x, axis=0, rounds=2), expected(x.T, 2).T, steps=64)


@every_form
def test_empty_batches_and_integers(backend):
    assert rotate(KEY, np.zeros((0, 40)), rounds=2, backend=backend).shape == (0, 40)
    assert jax.vmap(lambda key: rotate(key, jnp.ones(8), backend=backend))(
        jax.random.split(KEY, 0)
    ).shape == (0, 8)
    assert abs(rotate(KEY, np.array([3_000_000_000]), backend=backend)[0]) == 3e9


@pytest.mark.parametrize(
    "options", [{"rounds": 2}, {"factor": SKEW, "block": 4}, {"rounds": 2, "block": 5}], ids=str
)
def test_it_is_linear_for_autodiff(options):
    f = functools.partial(rotate, KEY, **options)
    x, v, matrix = normal(20), normal(20, seed=1), expected(np.eye(20), **{"rounds": 1} | options).T

    @jax.jit
    def derivatives(x):
        hessian = jax.hessian(jax.checkpoint(lambda x: jnp.sum(v * f(x) ** 2)))(x)
        return jax.jvp(f, (x,), (v,))[1], jax.linear_transpose(f, x)(v)[0], hessian

    wanted = matrix @ v, matrix.T @ v, 2 * matrix.T @ np.diag(v) @ matrix
    for found, right in zip(derivatives(x), wanted, strict=True):
        assert_close(found, right, steps=64)


@every_form
@pytest.mark.parametrize("n", [40, 3])
def test_vmap_over_keys_rows_or_both(backend, n):
    keys, x = jax.random.split(KEY, 2), normal(3, 2, n)
    f = functools.partial(rotate, rounds=2, backend=backend)
    own = np.stack([expected(x[:, i], 2, key=key) for i, key in enumerate(keys)], 1)
    assert_close(jax.vmap(f, (0, 1), 1)(keys, x), own, steps=64)
    assert_close(jax.vmap(jax.vmap(f), (None, 0))(keys, x), own, steps=64)
    assert_close(jax.vmap(f, (0, None))(keys, x[:, 1])[1], own[:, 1], steps=64)


@pytest.mark.parametrize(("n", "rounds"), [(1024, 1), (768, 1), (1000, 3)])
def test_on_the_cpu_one_kernel_passes_over_the_array_in_place(on_cpu, n, rounds):
    x = jnp.ones((64, n))
    address = x.unsafe_buffer_pointer()
    lowered = jax.jit(functools.partial(rotate, rounds=rounds), donate_argnums=1).lower(KEY, x)
    assert kernels_in(lowered) == ["ffbjax_cpu_signs", "ffbjax_cpu_rotate"]
    assert lowered.compile().memory_analysis().temp_size_in_bytes < n
    assert lowered.compile()(KEY, x).unsafe_buffer_pointer() == address


def test_a_new_key_needs_no_new_trace():
    chex.clear_trace_counter()
    f = jax.jit(chex.assert_max_traces(lambda key: rotate(key, jnp.ones(32), rounds=2), n=1))
    assert not np.allclose(f(KEY), f(jax.random.key(4)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@every_form
class TestSharded:
    @pytest.mark.parametrize("own_keys", [False, True])
    def test_batch_axes_need_no_communication(self, backend, devices, kind, own_keys):
        mesh, keys = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=devices), jax.random.split(KEY, 4)
        x, f = normal(4, 6, 40), functools.partial(rotate, rounds=2, backend=backend)
        wanted = [expected(rows, 2, key=keys[i] if own_keys else KEY) for i, rows in enumerate(x)]
        x = jax.device_put(x, NamedSharding(mesh, jax.P("a", "b")))
        key = jax.device_put(keys, NamedSharding(mesh, jax.P("a"))) if own_keys else KEY
        with jax.set_mesh(mesh):
            lowered = jax.jit(jax.vmap(f) if own_keys else f).lower(key, x)
            y = lowered.compile()(key, x)
        assert collectives_in(lowered) == set()
        assert y.sharding.is_equivalent_to(x.sharding, 3)
        assert_close(y, wanted)

    def test_a_rotated_axis(self, backend, devices, kind):
        mesh, x = jax.make_mesh((2,), ("a",), (kind,), devices=devices[:2]), normal(4, 8)
        sharded = jax.device_put(x, NamedSharding(mesh, jax.P(None, "a")))
        assert_close(rotate(KEY, sharded, backend=backend), expected(x, 1))
        assert_close(
            np.ravel(jax.device_get(rotate(KEY, sharded, axis=(0, 1), backend=backend))),
            expected(x.ravel(), 1),
        )


def test_shard_map_and_its_gradient():
    mesh, x = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu")[:4]), normal(4, 33)

    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P("a"))
    def f(x):
        return rotate(jax.random.fold_in(KEY, jax.lax.axis_index("a")), x, rounds=2)

    assert_close(jax.jit(f)(x)[-4:], expected(x, 2, key=jax.random.fold_in(KEY, 3)))
    assert_close(jax.jit(jax.grad(lambda x: jnp.sum(f(x) ** 2)))(x), 8 * x)


@pytest.mark.parametrize(
    ("shape", "block"), [pytest.param("b, 40", None, marks=pytest.mark.slow), ("b, 8 * c", 8)]
)
def test_an_export_holds_no_kernel(shape, block):
    f = jax.jit(functools.partial(rotate, KEY, rounds=1 if block else 2, block=block))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    exported = jax.export.export(f, platforms=("cpu", "tpu"))(spec)
    assert "custom_call @ffbjax" not in exported.mlir_module()
    x = jax.device_put(normal(3, 40), jax.devices("cpu")[0])
    assert_close(exported.call(x), f(x))


@pytest.mark.parametrize(
    ("key", "options", "message"),
    [
        (jax.random.key(0, impl="rbg"), {}, "not a Threefry key"),
        (jax.random.PRNGKey(0, impl="unsafe_rbg"), {}, "not a Threefry key"),
        (jax.random.split(KEY), {}, "use jax.vmap"),
        (0, {}, "must be a key.*type int"),
        (np.ones(8), {}, "must be a key.*array of float64"),
        (None, {}, "must be a key"),
        (KEY, {"rounds": 0}, "rounds must be at least 1"),
        (KEY, {"rounds": 10**9}, "rounds must be at most 32"),
        (KEY, {"rounds": 1.5}, "rounds must be an integer"),
        (KEY, {"block": 3}, "block=3 must be positive and divide"),
        (KEY, {"axis": (0, 0)}, "repeated axis"),
        (KEY, {"factor": SKEW, "block": 2}, "suits lengths"),
        (KEY, {"backend": "gpu"}, "backend='gpu' is unknown"),
        (KEY, {"signs": np.ones(8)}, "pass None as the key"),
        (None, {"signs": np.ones((3, 8))}, r"shape \(8,\) for rounds=1"),
        (None, {"signs": np.ones(8), "rounds": 2}, r"shape \(2, 8\) for rounds=2"),
        (None, {"signs": np.arange(8) % 2}, "only the entries 1 and -1"),
        (None, {"signs": np.ones(8, bool)}, "only the entries 1 and -1"),
    ],
)
def test_bad_options_are_refused(key, options, message):
    with pytest.raises(ValueError, match=message):
        rotate(key, np.ones(8), **options)
