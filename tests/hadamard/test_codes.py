"""Codes are rows: whatever is done to them gives the right rows, or an error."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices
from jax.sharding import AxisType, NamedSharding

import ffbjax
from ffbjax import Codes, dequantize, quantize, zero_codes
from ffbjax.ops import codes as ops
from tests.helpers import assert_close, collectives_in, normal

KEY, OTHER = jax.random.key(5), jax.random.key(6)
FIXTURES = Path(__file__).parents[1] / "fixtures"  # never rewrite them
X = normal(4, 6, 32) + 3 * normal(4, 1, 32)
FORMS = {
    "plain": lambda: quantize(KEY, X),
    "centred": lambda: quantize(KEY, X, centre=True, unbiased=True),
    "many keys": lambda: jax.vmap(quantize)(jax.random.split(KEY, 4), X),
}


@pytest.fixture(params=FORMS)
def codes(request):
    return FORMS[request.param]()


def assert_rows(codes, expected):
    assert_close(dequantize(codes), expected, steps=64)


@pytest.mark.parametrize(
    "change",
    [
        lambda a: a[::-1],
        lambda a: a[np.array([1, 0])],
        lambda a: a[2],
        lambda a: jnp.concatenate([a, a]),
        lambda a: jnp.stack([a, a]).swapaxes(0, 2),
        np.asarray,
    ],
)
def test_tree_map_sees_rows(codes, change):
    assert_rows(jax.tree.map(change, codes), change(dequantize(codes)))


def test_two_rows_are_not_taken_for_the_keys_two_words():
    codes = quantize(KEY, X[0, :2])
    assert_rows(jax.tree.map(lambda a: a[::-1], codes), dequantize(codes)[::-1])


@pytest.mark.parametrize(
    "change",
    [
        lambda codes: jax.tree.map(jnp.add, codes, codes),
        lambda codes: jax.tree.map(lambda a: a.sum(0, a.dtype), codes),
        lambda codes: jax.tree.map(lambda a: a[::-1], codes[0, 0]),
        lambda codes: jax.tree.map(lambda a: jnp.roll(a, 1, -1), codes),
    ],
)
def test_what_makes_no_rows_is_refused_or_nan_under_jit(codes, change, tmp_path):
    broken = change(codes)
    with pytest.raises(ValueError, match="no longer codes"):
        ffbjax.save(tmp_path / "codes", {"cache": broken})
    for use in (dequantize, lambda codes: codes @ jnp.ones(32)):
        with pytest.raises(ValueError, match="no longer codes"):
            use(broken)
        assert np.isnan(jax.jit(use)(broken)).all()
        assert np.isnan(jax.jit(lambda use=use: use(change(codes)))()).all()


def test_rows_cannot_silently_lose_their_centre():
    first, second = (quantize(KEY, x, centre=True) for x in X[:2])
    cache = jax.tree.map(jnp.zeros_like, first)
    with pytest.raises(ValueError, match="another centre"):
        dequantize(jax.tree.map(lambda a, b: a.at[3].set(b), cache, first[3]))
    with pytest.raises(ValueError, match="another centre"):
        Codes.concatenate([first, second])
    with pytest.raises(ValueError, match="another centre"):
        dequantize(first.at[0].set(second[0]))
    with pytest.raises(ValueError, match=r"codes\.centre is float32\[0, 32\]"):
        dequantize(jax.tree.map(lambda a: a[2:4], first))


def test_a_cache_of_zeros_can_be_filled_either_way(codes):
    cache, expected = jax.tree.map(jnp.zeros_like, codes), np.zeros_like(X)
    expected[2] = dequantize(codes)[2]
    filled = jax.tree.map(lambda a, b: a.at[2].set(b[2]), cache, codes)
    assert_rows(filled, expected)
    assert np.abs(dequantize(filled.at[1].set(X[1]))[1] - X[1]).mean() < 0.4


def test_vmap_and_loops_see_rows(codes):
    for mapped in (jax.vmap(dequantize)(codes), jax.lax.map(dequantize, codes), [*map(dequantize, codes)]):
        assert_close(np.stack(mapped), dequantize(codes), steps=64)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_sharding_sees_rows(codes, kind):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu")[:4])
    rows, expected = NamedSharding(mesh, jax.P("a")), dequantize(codes)
    with jax.set_mesh(mesh):
        placed = jax.device_put(codes, rows)
        assert collectives_in(jax.jit(dequantize).lower(placed)) == set()
        for f in (
            dequantize,
            jax.vmap(dequantize),
            jax.shard_map(dequantize, in_specs=rows.spec, out_specs=rows.spec),
        ):
            assert_close(jax.jit(f)(placed), expected, steps=64)
        leaves = jax.tree.leaves(quantize(KEY, jax.device_put(X, rows)))
    assert all(leaf.sharding.is_equivalent_to(rows, 3) for leaf in leaves)


def test_many_short_rows_share_their_matrix_if_they_can(monkeypatch):
    monkeypatch.setattr(ops, "CHUNK", 5000)
    first, second = (quantize(key, normal(11, 8)) for key in (KEY, OTHER))
    for parts in ([first, first], [first, second]):
        joined = Codes.concatenate(parts)
        assert_rows(joined, np.concatenate([*map(dequantize, parts)]))
        assert_rows(joined.at[:].set(np.tile(normal(11, 8), (2, 1))), dequantize(joined))


ARRAYS = [
    ([],),
    (np.array([3, 0]),),
    ([1, 2], [0, -1]),
    (slice(None), [[0], [5]]),
    (X[..., 0] > 0,),
    ([True, False, True, True], 2),
]


@given(
    index=basic_indices((4, 6), allow_newaxis=True, allow_ellipsis=False) | st.sampled_from(ARRAYS),
    form=st.sampled_from([*FORMS]),
)
def test_any_index_is_numpys(index, form):
    codes = FORMS[form]()
    rows = np.array(dequantize(codes))
    assert codes[index].shape == rows[index].shape
    assert_rows(codes[index], rows[index])


def test_len_ellipses_and_traced_indices(codes):
    assert (len(codes), len(codes[0]), codes.ndim) == (4, 6, 3)
    assert_rows(codes[..., 2, :], dequantize(codes)[:, 2])
    pick = jax.jit(lambda codes, i, j: codes[i, j])
    assert_rows(pick(codes, np.array([2, 2, 0]), 5), dequantize(codes)[[2, 2, 0], 5])


def test_set_encodes_as_quantize_did(codes):
    zeroed = codes.at[:, 1:3].set(0)
    assert not np.array_equal(zeroed.packed, codes.packed)
    for filled in (
        zeroed.at[:, 1:3].set(X[:, 1:3]),
        jax.jit(lambda c, t: c.at[:, t].set(X[:, 1:3]))(zeroed, np.array([1, 2])),
        zeroed.at[:, 1:3].set(codes[:, 1:3]),
    ):
        assert_rows(filled, dequantize(codes))


@pytest.mark.parametrize("centre", [None, X.mean(1, keepdims=True)], ids=["plain", "centred"])
def test_a_loop_fills_an_empty_cache(centre):
    options = {"bits": 3, "block": 16, "centre": centre}
    empty = zero_codes(KEY, X.shape, **options)
    assert_rows(empty, np.zeros_like(X) + (0 if centre is None else centre))
    full = jax.jit(
        lambda: jax.lax.fori_loop(0, 6, lambda t, cache: cache.at[:, t].set(jnp.asarray(X)[:, t]), empty)
    )()
    assert_rows(full, dequantize(quantize(KEY, X, **options)))


@pytest.mark.parametrize("axis", [0, -2])
def test_joining(codes, axis):
    parts = [codes[:1], codes[1:]] if axis == 0 else [codes[:, :1], codes[:, 1:2], codes[:, 2:]]
    for join in (Codes.concatenate, jax.jit(Codes.concatenate, static_argnums=1)):
        assert_rows(join(parts, axis), dequantize(codes))


def test_rows_of_two_keys_each_decode():
    parts = [quantize(key, x) for key, x in zip((KEY, OTHER), X, strict=False)]
    for joined in (Codes.concatenate(parts), jax.tree.map(lambda *a: jnp.concatenate(a), *parts)):
        assert_rows(joined, np.concatenate([*map(dequantize, parts)]))


def test_the_fields_pick_rows_of_one_key():
    def pick(codes):
        return dataclasses.replace(codes, packed=codes.packed[1:3], root_scales=codes.root_scales[1:3])

    codes = quantize(KEY, X)
    np.testing.assert_array_equal(codes.key, jax.random.key_data(KEY))
    for picked in (pick(codes), pick(jax.jit(quantize)(KEY, X)), jax.jit(pick)(codes)):
        assert_rows(picked, dequantize(codes)[1:3])
    with pytest.raises(ValueError, match="several keys"):
        pick(FORMS["many keys"]())
    assert np.isnan(dequantize(jax.jit(pick)(FORMS["many keys"]()))).all()


def test_saved_codes_open_with_any_template(codes, tmp_path):
    forms = codes, jax.tree.map(jnp.array, codes)
    for saved in forms:
        ffbjax.save(tmp_path / "codes.npz", saved)
        assert_rows(ffbjax.load(tmp_path / "codes.npz"), dequantize(codes))
        for like in (*forms, jax.eval_shape(lambda: codes)):
            assert_rows(ffbjax.load(tmp_path / "codes.npz", like=like), dequantize(codes))


def test_kept_codes_open_with_a_template_and_with_a_centre():
    kept = ffbjax.load(FIXTURES / "format-1-codes.npz")
    codes, back = ffbjax.load(FIXTURES / "format-1-codes.npz", like=jax.eval_shape(lambda: kept))["4 bits"]
    assert_rows(codes[1], back[1])
    for codes, back in ffbjax.load(FIXTURES / "format-3-codes.npz"):
        assert_rows(codes, back)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda codes: codes[4], "out of bounds"),
        (lambda codes: codes[[0, 9]], "out of bounds"),
        (lambda codes: codes.at[:, 6].set(0), "out of bounds"),
        (lambda codes: codes[0, 0, 0], "last axis whole"),
        (lambda codes: codes[..., :8], "last axis whole"),
        (lambda codes: codes[True], "no indices"),
        (lambda codes: jax.jit(lambda mask: codes[mask])(np.ones(4, bool)), "traced mask"),
        (lambda codes: len(codes[0, 0]), "no len"),
        (lambda codes: np.asarray(codes), "dequantize"),
        (lambda codes: codes.at[0].set(np.ones((5, 32))), r"x has shape \(5, 32\), which does not broadcast"),
        (lambda codes: codes.at[0].set(1j), "x is complex"),
        (lambda codes: codes.at[0].set(quantize(KEY, X[0], bits=2)), "must agree in bits"),
        (lambda codes: Codes.concatenate([codes, X]), "list of Codes"),
        (lambda codes: Codes.concatenate([codes, codes], -1), "not along the vectors"),
        (lambda codes: dequantize(jax.tree.map(lambda a: a.astype(jnp.bfloat16), codes)), "call for uint8"),
        (lambda codes: quantize(KEY, {"w": X}), "not a dict; use jax.tree.map"),
        (lambda codes: quantize(KEY, X[0, 0], centre=True), "one vector"),
        (lambda codes: quantize(KEY, X, centre=np.ones(6)), "centre has shape"),
        (lambda codes: zero_codes(KEY, (4, 32), centre=True), "has no mean"),
        (lambda codes: zero_codes(KEY, (2**40, 32)), "GiB of memory"),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        call(quantize(KEY, X))
