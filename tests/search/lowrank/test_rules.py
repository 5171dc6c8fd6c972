"""A child that is never formed gives what the same child gives in full, whatever the loss does with it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from ffbjax.run import tracing
from ffbjax.search.lowrank import moves
from ffbjax.search.lowrank.factored import Factored
from ffbjax.search.lowrank.interpreter import Interpreter
from tests.trees import assert_close

CHILDREN = 3


def numbers(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def check(function, *shapes, rank=2, tolerance=2e-4):
    """The reasons for forming each leaf. NumPy forms the children that are the oracle."""
    bases = [numbers(*shape, seed=index) for index, shape in enumerate(shapes)]
    terms = [
        [numbers(CHILDREN, *factor, seed=9 + index) / 2 for factor in moves.factor_shapes(shape, rank)]
        for index, shape in enumerate(shapes)
    ]
    whole = [
        base + np.prod(np.broadcast_arrays(*term), 0).sum(1) for base, term in zip(bases, terms, strict=True)
    ]
    interpreter = Interpreter()

    def factored(bases, terms):
        leaves = [
            Factored(x, [term], frozenset([i])) for i, (x, term) in enumerate(zip(bases, terms, strict=True))
        ]
        return interpreter(traced, *leaves)

    traced, scoring = tracing.trace(function, {}, *bases), jax.vmap(factored, (None, 0))
    found, expected = jax.jit(lambda: (scoring(bases, terms), jax.vmap(function)(*map(jnp.asarray, whole))))()
    wide = jax.tree.map(np.float64, (found, expected))
    assert jax.tree.map(jnp.result_type, found) == jax.tree.map(jnp.result_type, expected)
    assert_close(*wide, rtol=tolerance, atol=tolerance)
    if not interpreter.formed and moves.is_matrix(shapes[0]):  # then no array holds every child's weights
        jaxpr = jax.make_jaxpr(scoring)(bases, terms).jaxpr
        made = [var.aval.shape for equation in tracing.equations(jaxpr) for var in equation.outvars]
        assert (CHILDREN, *shapes[0]) not in made
    return interpreter.formed


def use(w):
    """A layer along the last axis, at two inputs."""
    return jnp.tanh(jnp.einsum("...i,ji->...j", w, numbers(7, w.shape[-1])))


@jax.custom_vjp
def straight_through(x, w):
    return jnp.sin(x @ w)


straight_through.defvjp(lambda x, w: (straight_through(x, w), w), lambda w, g: (g @ w.T, w))


@jax.custom_jvp
def identity(w):
    return w


identity.defjvp(lambda primals, tangents: (identity(*primals), *tangents))
X, ROWS = numbers(2, 6), np.array([[5, 0], [0, 2]])


def recurrent(w):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x), h), X, numbers(4, 2, 6), reverse=True)


def carried(w):
    return lax.scan(lambda c, _: ((jnp.tanh(c[0] @ c[1]), c[1]), None), (X, w), length=3)[0][0]


def until_large(w):
    return lax.while_loop(
        lambda c: (c[0] < 3) & ((c[1] @ w)[0, 0] < 0), lambda c: (c[0] + 1, c[1] @ w / 4), (0, X)
    )


FACTORED = {
    "dense": (lambda w: X @ w, (6, 4)),
    "from the left": (lambda w: w @ X[0], (4, 6)),
    "twice": (lambda w: jnp.tanh(X @ w) @ w.T, (6, 4)),
    "attention, in": (lambda w: jnp.einsum("bi,ihd->bhd", X, w), (6, 2, 4)),
    "attention, out": (lambda w: jnp.einsum("bhd,hdo->bo", X.reshape(2, 2, 3), w), (2, 3, 5)),
    "a batch of matrices": (lambda w: jnp.einsum("hi,hio->oh", X, w), (2, 6, 4)),
    "under vmap": (
        lambda w: jax.vmap(lambda x, w: jax.vmap(lambda x: w @ x)(x))(numbers(2, 5, 6), w),
        (2, 4, 6),
    ),
    "embedding": (lambda w: w[ROWS], (6, 4)),
    "tied": (lambda w: jnp.take(w, ROWS, 0) @ w.T, (6, 4)),
    "rows out of range": (lambda w: w.at[ROWS + 2].get(mode="fill", fill_value=7), (6, 4)),
    "rows clipped": (lambda w: jnp.take(w, ROWS + 2, 1, mode="clip"), (4, 6)),
    "single entries": (
        lambda w: (w[ROWS, ROWS.T // 2], jnp.take_along_axis(w, ROWS.T.repeat(3, 0) // 2, 1)),
        (6, 4),
    ),
    "one row by gather": (lambda w: use(jnp.take(w, np.array([1]), 0)), (2, 4, 6)),
    "casts": (lambda w: X @ w.astype(jnp.float32).astype(float), (6, 4)),
    "heads split": (lambda w: use(w.reshape(6, 2, 2)), (6, 4)),
    "heads merged": (lambda w: use(w.reshape(1, 8, 6, 1)[..., 0]), (2, 4, 6)),
    "slices": (lambda w: use(w[1, ::2, 1:5]), (2, 4, 6)),
    "a traced index": (lambda w: use(lax.dynamic_slice(w, (jnp.int32(9), 1, 0), (1, 2, 6))), (2, 4, 6)),
    "split": (lambda w: [*map(use, jnp.split(w, [1, 3], 1))], (4, 6)),
    "unstacked": (lambda w: [*map(use, jnp.unstack(w, axis=1))], (4, 2, 6)),
    "joined": (lambda w: use(jnp.concatenate([w, numbers(1, 6), -w])) + use(jnp.hstack([w, w]))[:1], (4, 6)),
    "stacked": (lambda w: use(jnp.stack([w, 2 * w], 1)), (4, 6)),
    "scaled": (lambda w: use(jnp.flip(w / 4 * jnp.cos(1.0), 0)[None]), (4, 6)),
    "marked": (lambda w: use(checkpoint_name(lax.stop_gradient(jnp.copy(w)), "w")), (4, 6)),
    "jit": (lambda w: use(jax.jit(jnp.transpose)(w)), (4, 6)),
    "remat": (jax.checkpoint(use), (4, 6)),
    "custom derivatives": (lambda w: straight_through(X, identity(w)), (6, 4)),
    "a gradient inside": (lambda w: jax.grad(lambda x: straight_through(x, w).sum())(X), (6, 4)),
    "scan": (recurrent, (6, 6)),
    "carried through a scan": (carried, (6, 6)),
    "stacked layers": (lambda w: lax.scan(lambda h, w: (jnp.tanh(h @ w), h), X, w, reverse=True), (4, 6, 6)),
    "fori_loop": (lambda w: lax.fori_loop(0, 4, lambda i, h: jnp.tanh(h @ w[i]), X), (4, 6, 6)),
    "while_loop": (until_large, (6, 6)),
    "cond": (lambda w: lax.cond(X[0, 0] > 0, use, lambda w: -use(w), w), (4, 6)),
    "a branch for each child": (
        lambda w: lax.switch(use(w).argmax() % 3, [use, lambda w: 2 * use(w), lambda w: numbers(4, 7)], w),
        (4, 6),
    ),
}
FORMED = {
    "tanh": (lambda w: use(jnp.tanh(w)), (4, 6)),
    "integer_pow": (lambda w: use(w).sum() + (w**2).sum(), (4, 6)),
    "reshape": (lambda w: use(w.reshape(6, 4)), (4, 6)),
    "mul": (lambda w: use(w * numbers(4, 6)), (4, 6)),
    "div": (lambda w: use(1 / w), (4, 6)),
    "convert_element_type": (lambda w: use(w.astype(jnp.int8).astype(float)), (4, 6)),
    "dot_general": (lambda w: jnp.tensordot(w, numbers(4, 6)) + (w @ w.T).sum(), (4, 6)),
    "scan": (lambda w: lax.scan(lambda w, _: (w.T, use(w)), w, length=2)[1], (6, 6)),
    "cond": (lambda w: use(lax.platform_dependent(w, cpu=lambda w: w, default=jnp.negative)), (4, 6)),
    "the loss returns it": (lambda w: w.T, (4, 6)),
}


@pytest.mark.parametrize(("function", "shape"), FACTORED.values(), ids=FACTORED)
def test_what_is_seen_through(function, shape):
    assert check(function, shape) == {}


@pytest.mark.parametrize("name", FORMED)
def test_any_other_use_forms_the_leaf_and_says_why(name):
    assert check(FORMED[name][0], FORMED[name][1])[0].startswith(name)


def test_of_two_matrices_in_a_product_one_is_formed():
    assert [*check(lambda a, b: use(a @ b), (4, 2), (2, 6))] == [0]


def test_sixteen_bits_differ_only_by_rounding():
    def layer(w):
        return jnp.bfloat16(X) @ w.astype(jnp.bfloat16)

    assert check(layer, (6, 4), tolerance=0.05) == {}


@given(data=st.data())
def test_any_contraction(data):
    roles = data.draw(st.lists(st.sampled_from(["summed", "batch", "free"]), min_size=2, max_size=4))
    shape = data.draw(st.lists(st.sampled_from([1, 2, 4, 5]), min_size=len(roles), max_size=len(roles)))
    summed, batch = (
        data.draw(st.permutations([i for i, x in enumerate(roles) if x == role]))
        for role in ("summed", "batch")
    )
    x = numbers(7, *(shape[axis] for axis in (*summed, *batch)))
    theirs = range(1, 1 + len(summed)), range(1 + len(summed), x.ndim)

    def both_sides(w):
        from_left = lax.dot_general(w, x, ((summed, theirs[0]), (batch, theirs[1])))
        return from_left, lax.dot_general(x, w, ((theirs[0], summed), (theirs[1], batch)))

    check(both_sides, tuple(shape), rank=data.draw(st.integers(1, 3)))


@given(data=st.data())
def test_any_chain_of_views(data):
    """Each step is drawn for the shape that the last one left."""
    shape, steps = (4, 6, 2), []
    for _ in range(data.draw(st.integers(1, 4))):
        axis, order = data.draw(st.integers(0, len(shape) - 1)), data.draw(st.permutations(range(len(shape))))
        start, part = data.draw(st.integers(0, shape[axis] - 1)), 2 - shape[axis] % 2
        choices = [
            lambda w, order=order: w.transpose(order),
            lambda w, order=order: w.reshape([w.shape[i] for i in order]),
            lambda w, axis=axis: w.reshape(*w.shape[: max(axis - 1, 0)], -1, *w.shape[axis + 1 :]),
            lambda w, axis=axis, part=part: w.reshape(*w.shape[:axis], part, -1, *w.shape[axis + 1 :]),
            lambda w, axis=axis, start=start: lax.slice_in_dim(w, start, None, 2, axis),
            lambda w, axis=axis, start=start: jnp.take(w, np.array([start]), axis),
            lambda w, axis=axis: jnp.concatenate([w, -w], axis),
            lambda w, axis=axis: jnp.repeat(w, 2, axis),
            lambda w, axis=axis: jnp.flip(w, axis),
        ]
        steps.append(choices[data.draw(st.integers(0, len(choices) - 1))])
        shape = jax.eval_shape(steps[-1], np.zeros(shape, np.float32)).shape

    def function(w):
        for step in steps:
            w = step(w)
        return use(w)

    check(function, (4, 6, 2))


@settings(max_examples=12)
@given(data=st.data())
def test_any_convolution(data):
    spatial = "XY"[: data.draw(st.integers(1, 2))]
    layouts = tuple("".join(data.draw(st.permutations(names + spatial))) for names in ("NC", "IO", "NC"))
    groups = data.draw(st.sampled_from([1, 1, 1, 2]))
    sizes = {"N": 2, "C": (inputs := data.draw(st.sampled_from([1, 4]))) * groups, "X": 7, "Y": 6}
    kernel = {"I": inputs, "O": 6, "X": 2, "Y": data.draw(st.sampled_from([1, 4]))}
    strides, gaps, holes = (data.draw(st.tuples(*[st.integers(1, 2)] * len(spatial))) for _ in range(3))
    padding = data.draw(st.tuples(*[st.tuples(st.integers(-1, 2), st.integers(2, 3))] * len(spatial)))
    x = numbers(*map(sizes.get, layouts[0]))

    def convolve(w):
        return lax.conv_general_dilated(x, w, strides, padding, gaps, holes, layouts, groups)

    assert bool(check(convolve, tuple(map(kernel.get, layouts[1])))) == (groups > 1)
