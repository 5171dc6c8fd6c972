"""Flax NNX models come back with their state, their random streams and their tied weights."""

import functools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState

import ffbjax
from tests.trees import assert_identical

FIXTURES = Path(__file__).parents[1] / "fixtures"
X = np.arange(8, dtype="float32").reshape(4, 2)


@pytest.fixture(autouse=True)
def as_flax_expects():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


class Model(nnx.Module):
    def __init__(self, seed, activation=nnx.relu, tied=True):
        rngs = nnx.Rngs(seed)
        self.first = nnx.Linear(2, 2, rngs=rngs)
        self.last = self.first if tied else nnx.Linear(2, 2, rngs=rngs)
        self.middle = nnx.Sequential(nnx.BatchNorm(2, rngs=rngs), activation, nnx.Dropout(0.5, rngs=rngs))

    def __call__(self, x):
        return self.last(self.middle(self.first(x)))


def used(model):
    model(X)
    return model


def assert_same_state(got, want):
    assert_identical(nnx.state(got), nnx.state(want))


@pytest.mark.parametrize("like", [lambda: Model(0), lambda: nnx.eval_shape(lambda: Model(0))])
def test_a_model_goes_on_as_the_saved_one_does(reload, like):
    model = used(Model(1))
    loaded = reload(model, like())
    assert loaded.first is loaded.last
    assert nnx.graphdef(loaded) == nnx.graphdef(model)
    np.testing.assert_array_equal(loaded(X), model(X))
    assert_same_state(loaded, model)


def test_using_the_result_leaves_the_template_alone(reload):
    like = Model(0)
    used(reload(Model(0), like))
    assert_same_state(like, Model(0))


@pytest.mark.parametrize("tied", [True, False])
def test_ties_are_the_files_and_not_the_templates(reload, tied):
    model = Model(1, tied=tied)
    loaded = reload(model, Model(0, tied=not tied))
    assert (loaded.first is loaded.last) == tied
    assert_same_state(loaded, model)


def test_a_variable_shared_by_two_models_stays_one(reload):
    def build(seed):
        encoder, decoder = (nnx.Linear(2, 2, rngs=nnx.Rngs(seed + index)) for index in range(2))
        decoder.kernel = encoder.kernel
        return {"encoder": encoder, "decoder": decoder}

    loaded = reload(build(1), build(3))
    assert loaded["encoder"].kernel is loaded["decoder"].kernel
    assert_same_state(loaded, build(1))


def test_a_model_inside_a_partial_is_not_the_templates_own(reload):
    def build():
        layer = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        return functools.partial(layer), functools.partial(layer)

    like = build()
    first, second = reload(build(), like)
    assert first.func is second.func is not like[0].func


def test_eval_mode_comes_back(reload):
    model = used(Model(1))
    model.eval()
    np.testing.assert_array_equal(reload(model, Model(0))(X), model(X))


def test_other_functions_and_kinds_of_variable_are_refused(reload):
    with pytest.raises(ValueError, match=r"jax\.relu in the file, but jax\.tanh"):
        reload(Model(1), Model(0, nnx.tanh))
    with pytest.raises(ValueError, match="Param in the file, but BatchStat"):
        reload(nnx.Param(X), nnx.BatchStat(X))


@pytest.mark.parametrize("pytree", [True, False])
def test_a_closure_over_the_model_follows_it(reload, pytree):
    class Closed(nnx.Module, pytree=pytree):
        def __init__(self, seed):
            self.layer = nnx.Linear(2, 2, rngs=nnx.Rngs(seed))
            self.forward = lambda x: self.layer(x)

    loaded = reload(Closed(1), Closed(0))
    loaded.layer.bias[...] += 1
    np.testing.assert_allclose(loaded.forward(X), Closed(1).forward(X) + 1)


def test_optimizers_attention_and_split_models_come_back(reload):
    def build(seed, rate=0.1):
        rngs = nnx.Rngs(seed)
        model = nnx.Sequential(nnx.MultiHeadAttention(1, 2, rngs=rngs), nnx.GRUCell(2, 2, rngs=rngs))
        optimizer = nnx.Optimizer(model, optax.adamw(optax.linear_schedule(rate, 0, 9)), wrt=nnx.Param)
        optimizer.step[...] += seed
        return model, optimizer, nnx.split(Model(seed))

    saved, like = build(1), build(0)
    loaded = reload(saved, like)
    assert_same_state(loaded[:2], saved[:2])
    assert_same_state(nnx.merge(*loaded[2]), Model(1))
    with pytest.raises(ValueError, match=r"0\.1 in the file, but 0\.2"):
        reload(saved, build(0, rate=0.2))


def test_a_linen_train_state_comes_back(reload):
    def build(seed, **options):
        model = linen.Dense(2, **options)
        params = model.init(jax.random.key(seed), X)
        return TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(0.1))

    state = build(1)
    assert_identical(reload(state, build(0)).params, state.params)
    with pytest.raises(ValueError, match="precision"):
        reload(state, build(0, precision="highest"))


@pytest.mark.parametrize("name", ["format-1-nnx.npz", "format-2-nnx.npz"])
def test_kept_files_open_tied(name):
    """Each holds `Model(1)`, and is never rewritten."""
    loaded = ffbjax.load(FIXTURES / name, like=Model(0))
    assert loaded.first is loaded.last
    np.testing.assert_allclose(loaded(X), Model(1)(X), atol=1e-5)


def test_format_1_copies_that_differ_stay_apart(path):
    entries = dict(np.load(FIXTURES / "format-1-nnx.npz"))
    np.savez(path, **entries | {"0": entries["0"] + 1})  # the first layer's bias
    loaded = ffbjax.load(path, like=Model(0))
    assert (loaded.first.bias[...] - loaded.last.bias[...]).tolist() == [1, 1]


def test_flax_is_not_imported_for_those_who_do_not_use_it(path):
    script = f"import sys, ffbjax; ffbjax.save({str(path)!r}, [abs]); assert 'flax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
