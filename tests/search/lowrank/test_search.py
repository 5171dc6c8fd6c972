"""Searches whose children are never formed, from outside."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from scipy import stats

import ffbjax
from ffbjax import Status, search
from ffbjax.search.lowrank import moves
from tests.trees import assert_close, assert_identical

KEY, RANDOM = jax.random.key(0), np.random.default_rng(0)
X, GOAL = (RANDOM.normal(size=shape).astype(np.float32) for shape in [(16, 6), (6, 4)])
START = {"w": np.full((6, 4), 0.25, np.float32), "b": np.zeros(4, np.float32)}
RANKED = search.Mirrored(population=24, rank=2)


def error(params, goal=GOAL):
    return jnp.mean((X @ params["w"].astype(float) + params["b"][None] - X @ goal) ** 2)


def solve(loss=error, start=START, **options):
    return search.minimize(loss, start, **{"key": KEY, "generations": 20, "strategy": RANKED} | options)


def in_linen():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            embed = linen.Embed(5, 8)
            x = linen.Conv(8, (2,))(embed(tokens))
            x = linen.remat(linen.MultiHeadAttention)(2)(x)
            return embed.attend(linen.RNN(linen.OptimizedLSTMCell(8))(x))

    tokens = np.array([[1, 4, 0]])
    shapes = jax.eval_shape(Model().init, KEY, tokens)
    params = jax.tree.map(lambda x: RANDOM.normal(size=x.shape).astype(np.float32), shapes)
    return lambda params: Model().apply(params, tokens).var(), params


def in_nnx():
    layer = nnx.Linear(6, 6, rngs=nnx.Rngs(0))
    return lambda model: model(X).var(), nnx.Sequential(layer, jnp.tanh, layer)


def in_equinox():
    model = eqx.nn.Conv1d(6, 4, 3, use_bias=False, key=KEY), eqx.nn.MLP(4, 2, 5, 1, key=KEY)
    return lambda model: jax.vmap(model[1], 1)(model[0](X.T)).var(), model


@pytest.mark.parametrize("model", [in_linen, in_nnx, in_equinox])
def test_every_childs_loss_is_that_of_the_child_formed_in_full(model):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        loss, params = model()
        children, _ = RANKED.ask(RANKED.init(KEY, params, np.inf))
        expected = eqx.filter_jit(eqx.filter_vmap(loss))(children)
        assert_close(solve(loss, params, generations=1).info.losses, expected, rtol=1e-3)
        assert len(set(expected.tolist())) == 23
        formed = search.formed_leaves(loss, params, strategy=RANKED)
    assert formed and all("bias" in path for path in formed)


def test_a_move_has_its_rank_and_uncorrelated_entries_of_size_sigma():
    strategy = search.Mirrored(population=4002, rank=2, sigma=0.5)
    children, state = strategy.ask(strategy.init(KEY, START, 1.0))
    changes = np.float64(children["w"][:-2]) - 0.25
    assert np.linalg.matrix_rank(changes, tol=1e-5).max() == 2
    flat = np.hstack([changes.reshape(4000, -1), children["b"][:-2]])
    np.testing.assert_allclose(flat.T @ flat / 4000, 0.25 * np.eye(28), atol=0.02)
    assert state.info.sigma == pytest.approx(0.5) and (children["w"][-2:] == 0.25).all()


@pytest.mark.parametrize("block", [moves.BLOCK, 0], ids=["at once", "in blocks"])
def test_the_step_follows_the_normal_scores_of_the_childrens_ranks(block, monkeypatch):
    monkeypatch.setattr(moves, "BLOCK", block)
    count, start = 133 + bool(block), RANDOM.normal(size=(2, 3, 1, 4)).astype(np.float32)
    strategy = search.Mirrored(population=count + 2, rank=2, rate=0.01)
    children, state = strategy.ask(strategy.init(KEY, start, 0.5))
    losses = RANDOM.random(count)
    scores = -stats.norm.ppf((stats.rankdata(losses) - 0.5) / count)
    expected = np.tensordot(scores / np.linalg.norm(scores), children[:-2] - start[None], 1) * 0.01 / 0.1
    state = strategy.tell(state, children, [*losses, 0.5, 0.5])
    assert_close(state.info.centre - start, expected, rtol=0.02)


def test_it_converges_and_reports_the_exact_loss():
    result = solve(generations=1500, target=1e-6)
    assert result.status == Status.TARGET and (np.diff(result.history) <= 0).all()
    assert_close(result.params["w"], GOAL, atol=0.01)
    assert result.evaluations == 1 + 24 * result.generations


def test_ask_and_tell_converge_too():
    state, score = RANKED.init(KEY, START, error(START)), jax.jit(jax.vmap(error))
    for _ in range(500):
        children, state = RANKED.ask(state)
        state = RANKED.tell(state, children, score(children))
    assert state.loss == pytest.approx(float(error(state.params)), rel=0.01) and state.loss < 1e-3


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_the_optimum_may_be_of_another_scale(factor):
    assert_close(solve(args=(factor * GOAL,), generations=1500).params["w"] / factor, GOAL, atol=0.02)


def test_a_start_at_the_optimum_or_on_a_plateau_stays_finite():
    best = {"w": GOAL, "b": START["b"]}
    assert_close(solve(start=best, args=(GOAL,), generations=1500).params, best)
    flat = solve(lambda params: 0 * error(params), generations=1500)
    assert_identical((flat.params, flat.info.centre), (START, START))
    assert flat.info.sigma == pytest.approx(1)


def test_the_centre_comes_back_from_where_the_loss_fails():
    def walled(params):
        outputs = X @ params["w"]
        return jnp.where(outputs[0, 0] < (X @ START["w"])[0, 0] + 1, -outputs[0, 0], jnp.nan)

    assert solve(walled, generations=300).loss == pytest.approx(float(walled(START)) - 1, abs=0.01)


def test_narrow_leaves_report_the_loss_of_the_rounded_params():
    result = solve(start=START | {"w": jnp.bfloat16(START["w"])}, generations=300)
    assert result.params["w"].dtype == jnp.bfloat16 and result.loss < 0.01
    assert_close(result.loss, error(result.params), atol=0, rtol=1e-4)


def test_a_leaf_with_bounds_is_formed_and_keeps_to_them():
    def loss(params):
        return jnp.where(params["w"].max() <= 0.5, error(params), -9) + jnp.abs(X @ params["free"]).mean()

    start, bounds = START | {"free": GOAL}, (None, {"w": 0.5, "b": None, "free": None})
    strategy = search.Mirrored(population=24, rank=1, bounds=bounds)
    result = solve(loss, start, strategy=strategy, generations=300)
    assert result.info.losses.min() > 0 and 0.49 < result.params["w"].max() <= 0.5
    formed = search.formed_leaves(loss, start, strategy=strategy)
    assert formed == {"['b']": "it has fewer than two axes", "['w']": "it has bounds"}


def test_state_noise_and_aux_are_the_same_in_chunks_on_a_mesh_and_after_resuming(mesh_of, tmp_path):
    def loss(params, seen, key):
        value = error(params, GOAL + jax.random.normal(key, GOAL.shape) / 8)
        return value, seen + (X @ params["w"]).mean(), 2 * value

    options = {"loss": loss, "noisy": True, "state": 0.0, "has_aux": True, "generations": 8}
    whole = solve(**options)
    assert_close(solve(**options, chunk=4, mesh=mesh_of(2)), whole, rtol=1e-3, atol=1e-3)
    solve(**options | {"generations": 3}, checkpoint=tmp_path / "run")
    assert_identical(solve(**options, checkpoint=tmp_path / "run"), whole)
    assert_close(whole.aux, 2 * whole.history)
    assert whole.state != 0 and whole.history[-1] < error(START)


def test_a_sweep_over_sigma_under_vmap():
    def run(sigma):
        return solve(strategy=search.Mirrored(population=24, rank=2, sigma=sigma), generations=1).info.losses

    narrow, wide = jax.jit(jax.vmap(run))(jnp.array([0.001, 0.1]))
    assert_close(wide, solve(generations=1).info.losses)
    assert 50 < wide.std() / narrow.std() < 200


def layer(w):
    return jnp.sum(jnp.ones(len(w)) @ w)


@pytest.mark.parametrize(
    ("loss", "shape", "options", "reason"),
    [
        (layer, (256, 128), {}, None),
        (layer, (8, 8), {"rank": 3}, None),
        (layer, (256, 127), {}, "would not pay"),
        (layer, (256, 128), {"population": 8}, "would not pay"),
        (layer, (256, 128), {"rank": 0}, "rank is 0"),
        (layer, (256, 128), {"bounds": (-1, 1)}, "it has bounds"),
        (lambda w: layer(jnp.tanh(w)), (256, 128), {}, f"tanh needs it whole, at {__file__}:"),
    ],
)
def test_low_rank_is_chosen_where_it_pays(loss, shape, options, reason):
    formed = search.formed_leaves(loss, np.zeros(shape), strategy=search.Mirrored(**options))
    assert reason in formed[""] if reason else formed == {}


def test_aux_forms_no_leaf():
    def loss(w):
        return layer(w), {"norm": jnp.linalg.norm(w), "w": w}

    assert search.formed_leaves(loss, np.zeros((256, 128)), has_aux=True) == {}


def test_a_subclass_keeps_its_own_rules():
    assert search.formed_leaves(layer, np.zeros((256, 128)), strategy=type("Mine", (search.Mirrored,), {})())


def test_float64_is_searched_in_float64():
    def loss(w):
        return jnp.mean((np.float64(X) @ w - np.float64(X) @ (np.float64(GOAL) / 3)) ** 2)

    with jax.enable_x64():
        result = solve(loss, np.float64(START["w"]), generations=3000, target=1e-20)
    assert result.status == Status.TARGET and result.params.dtype == np.float64


def test_an_ffb_net_is_searched_as_ever():
    net = ffbjax.FFBNet(in_dim=2, out_dim=1, depth=4, width=4096)
    params = {name: np.zeros(shape) for name, shape in net.shapes.items()}
    assert len(search.formed_leaves(lambda params: net.apply(params, jnp.ones(2))[0], params)) == len(params)


@pytest.mark.parametrize("population", [64, 4096])
def test_memory_does_not_grow_with_the_population(population):
    def run(w):
        strategy = search.Mirrored(population=population)
        return search.minimize(layer, w, key=KEY, strategy=strategy, chunk=64, throw=False).params

    w = jax.ShapeDtypeStruct((2048, 2048), np.float32)
    plan = jax.jit(run).lower(w).compile().memory_analysis()
    assert (
        plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes < 8.05 * 4 * w.size
    )


def test_a_run_that_formed_its_children_goes_on_from_its_best(tmp_path, monkeypatch):
    """As one that an earlier release saved does."""
    options = {"strategy": search.Mirrored(population=24), "checkpoint": tmp_path / "run"}
    before = solve(**options)
    monkeypatch.setattr("ffbjax.search.lowrank.strategy.FEWEST_FACTORED", 1)
    after = solve(**options, generations=60)
    assert_identical(after.history[:20], before.history)
    assert after.loss < before.loss and ffbjax.load(tmp_path / "run")["state"].scale.shape == (1,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": -1}, "rank must be at least 0"),
        ({"rank": True}, "rank must be an integer"),
        ({"rank": 1, "population": 3}, "population must be at least 4"),
    ],
)
def test_bad_ranks_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        search.Mirrored(**options)
