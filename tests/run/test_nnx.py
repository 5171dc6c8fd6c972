"""Flax NNX models: only parameters are trained, state is carried, and tied weights stay tied."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import ffbjax
from ffbjax import search
from tests.trees import assert_close, assert_identical

KEY = jax.random.key(0)
X = 5 + np.random.default_rng(0).normal(size=(64, 2)).astype(np.float32)


@pytest.fixture(autouse=True)
def as_flax_expects():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def normalising():
    return nnx.Sequential(
        nnx.BatchNorm(2, momentum=0.9, rngs=nnx.Rngs(0)), nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    )


def error(model, x):
    return jnp.mean((model(x)[:, 0] - (x[:, 0] - 5)) ** 2)


def test_fit_carries_running_means_and_leaves_the_given_model_alone(tmp_path):
    def run(epochs, **options):
        return ffbjax.fit(error, model, X, key=KEY, epochs=epochs, optimizer=optax.adam(0.05), **options)

    model = normalising()
    trained = run(100).params
    run(30, checkpoint=tmp_path / "run")
    assert_identical(run(100, checkpoint=tmp_path / "run").params, trained)
    assert_close(trained.layers[0].mean[...], X.mean(0), atol=0.01)
    trained.eval()
    assert error(trained, X) < 0.01
    assert_identical(model, normalising())


def test_dropout_gets_a_new_mask_each_step_and_generation():
    def loss(model, *_):
        return jnp.sum(model(jnp.arange(100.0)[:, None]))

    model = nnx.Sequential(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    fitted = ffbjax.fit(loss, model, X, key=KEY, epochs=8, optimizer=optax.sgd(0.0))
    assert len(set(fitted.history.tolist())) == 8
    masks = search.minimize(
        lambda *args: (0.0, loss(*args)),
        model,
        key=KEY,
        generations=8,
        noisy=True,
        has_aux=True,
        strategy=search.HillClimb(),
    )
    assert len(set(masks.aux.tolist())) == 8


@pytest.mark.parametrize("how", ["fit", "minimize"])
def test_a_layer_used_twice_is_one_layer(how):
    def loss(params, *_):
        return jnp.sum((params["a"].layers[0].kernel[...] - 1) ** 2 + (params["b"].kernel[...] - 3) ** 2)

    layer = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    start = {"a": nnx.Sequential(layer, layer), "b": layer}
    if how == "fit":
        found = ffbjax.fit(loss, start, X, key=KEY, epochs=100, optimizer=optax.sgd(0.1)).params
    else:
        found = search.minimize(
            loss, start, key=KEY, strategy=search.HillClimb(mutations=1, precision=8)
        ).params
    assert found["a"].layers[0] is found["a"].layers[1] is found["b"]
    assert_close(found["b"].kernel[0, 0], 2.0, atol=0.02)


def test_a_search_changes_only_parameters():
    model, strategy = normalising(), search.HillClimb(population=8, mutations=2, precision=6)
    found = search.minimize(error, model, key=KEY, generations=200, args=(X,), strategy=strategy)
    assert_identical(nnx.state(found.params, nnx.BatchStat), nnx.state(normalising(), nnx.BatchStat))
    assert_close(found.loss, error(nnx.clone(found.params), X))
    assert found.loss < 0.1

    children, state = strategy.ask(strategy.init(KEY, model, np.inf))
    losses = nnx.vmap(error, in_axes=(0, None))(children, X)
    assert_close(error(strategy.tell(state, children, losses).params, X), losses.min())


def test_a_state_that_was_split_by_hand_trains_alike():
    graph, state = nnx.split(normalising())
    by_hand = ffbjax.fit(lambda state, x: error(nnx.merge(graph, state), x), state, X, key=KEY)
    assert_close(by_hand.params, nnx.state(ffbjax.fit(error, normalising(), X, key=KEY).params))


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_a_model_that_has_sown_a_value_trains():
    class Sowing(nnx.Linear):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "seen", y := super().__call__(x))
            return y

    sown, plain = (kind(2, 1, rngs=nnx.Rngs(0)) for kind in (Sowing, nnx.Linear))
    sown(X)
    found, expected = (ffbjax.fit(error, model, X, key=KEY).params for model in (sown, plain))
    assert_close(found.kernel[...], expected.kernel[...])
    assert_identical(found.seen, sown.seen)
