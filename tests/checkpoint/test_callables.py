"""What functions, objects and static fields hold comes back or is refused. It is never the template's."""

import collections
import dataclasses
import functools
from pathlib import Path

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ffbjax

FIXTURES = Path(__file__).parents[1] / "fixtures"
NET, X = ffbjax.FFBNet(in_dim=2, out_dim=2, depth=1, width=2), np.array([1, -2], "float32")


class Scale:
    def __init__(self, w):
        self.w = w

    def __call__(self, x):
        return self.w * x


class Slotted:
    __slots__ = ("w",)
    __init__, __call__ = Scale.__init__, Scale.__call__


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Meta:
    w: object = dataclasses.field(metadata={"static": True})
    __call__ = Scale.__call__


@jax.tree_util.register_static
class Static(Scale):
    pass


@jax.tree_util.register_pytree_node_class
class Auxiliary(Scale):
    def tree_flatten(self):
        return (), self.w

    @classmethod
    def tree_unflatten(cls, w, _):
        return cls(w)


class Activated(eqx.Module):
    function: object = eqx.field(static=True)

    def __call__(self, x):
        return self.function(x)


def closure(w):
    return lambda x: w * x


def in_a_notebook(w):
    scope = {"__name__": "__main__", "params": {"w": w}}
    exec("def scale(x): return params['w'] * x\nmodel = lambda x: scale(x)", scope)
    return scope["model"]


def with_attribute(w):
    def scale(x):
        return scale.w * x

    scale.w = w
    return scale


def of_net(w):
    return functools.partial(
        NET.apply, {name: np.ones(s, "float32") * w[0] for name, s in NET.shapes.items()}
    )


HOLDERS = {
    "object": Scale,
    "slots": Slotted,
    "method": lambda w: Scale(w).__call__,
    "partial": lambda w: functools.partial(jnp.multiply, w),
    "keyword": lambda w: functools.partial(lambda x, by: by * x, by=w),
    "jax's partial": lambda w: jax.tree_util.Partial(jnp.multiply, w),
}
SETTERS = {
    "closure": closure,
    "default": lambda w: lambda x, w=w: w * x,
    "keyword default": lambda w: lambda x, *, w=w: w * x,
    "global": in_a_notebook,
    "closure in Equinox": lambda w: eqx.nn.Lambda(closure(w)),
    "static closure": lambda w: Activated(closure(w)),
    "static field": Meta,
}
SEALED = {
    "jit": lambda w: jax.jit(Scale(w)),
    "jax's partial of a closure": lambda w: jax.tree_util.Partial(closure(w)),
    "auxiliary data": Auxiliary,
    "static object": Static,
    "attribute": with_attribute,
}


def each(makers):
    return pytest.mark.parametrize("make", makers.values(), ids=makers)


@each(HOLDERS | SETTERS | {"net": of_net, "grad": lambda w: jax.grad(lambda x: (w * x).sum())})
@pytest.mark.parametrize("strict", [True, False])
def test_arrays_in_a_callable_come_back(reload, make, strict):
    model, like = make(jnp.array([2.0, 3.0])), make(jnp.array([5.0, 7.0]))
    before = like(X)
    np.testing.assert_array_equal(reload(model, like, strict=strict)(X), model(X))
    np.testing.assert_array_equal(like(X), before)


@each(HOLDERS)
def test_numbers_in_objects_and_partials_come_back(reload, make):
    assert reload(make(2.0), make(5.0))(X).tolist() == [2, -4]


@each(SETTERS | SEALED)
def test_other_settings_are_refused_unless_asked_for(reload, make):
    assert reload(make(2.0), make(2.0))(X).tolist() == [2, -4]
    with pytest.raises(ValueError, match=r"is 2\.0 in the file, but 5\.0 in like=.*strict=False"):
        reload(make(2.0), make(5.0))
    assert reload(make(2.0), make(5.0), strict=False)(X).tolist() == [5, -10]


@each(SEALED | {"compiled": lambda w: jax.jit(closure(w)).lower(X).compile()})
def test_arrays_that_could_not_come_back_are_refused_by_save(path, make):
    with pytest.raises(TypeError, match=r"cannot save tree\['model'\]"):
        ffbjax.save(path, {"model": make(jnp.ones(2))})


def test_an_object_that_refers_to_itself_is_never_half_restored(reload):
    def build(w):
        model = Scale(w)
        model.forward = model.__call__
        return model

    assert reload(build(2.0), build(2.0)).forward(1) == 2
    with pytest.raises(ValueError, match=r"2\.0 in the file, but 5\.0"):
        reload(build(2.0), build(5.0))
    with pytest.raises(TypeError, match="contains itself"):
        reload(build(X), build(X))


def test_a_class_may_gain_static_fields_but_not_lose_them(reload):
    def layer(**fields):
        cls = dataclasses.make_dataclass("Layer", [(name, object) for name in fields])
        return jax.tree_util.register_static(cls)(**fields)

    assert reload(layer(w=1), layer(w=1, new=2)).new == 2
    with pytest.raises(ValueError, match=r"tree\.old is a setting in the file, but missing"):
        reload(layer(w=1, old=2), layer(w=1))
    like = layer(w=X)
    assert reload(layer(w=-X), like).w.tolist() == [-1, 2] and like.w is X


def gelu(x):
    return x


FUNCTIONS = [
    *(jax.nn.relu, jax.nn.tanh, jax.nn.gelu, gelu, np.tanh, abs, jnp.add, float, Scale),
    *(jax.vmap(jax.nn.relu), jax.vmap(jax.nn.tanh), jax.jit(jax.nn.gelu), jax.checkpoint(jax.nn.gelu)),
    *(closure(1.0), closure(2.0), closure(jnp.sin), closure(jnp.cos), closure, of_net),
    *(lambda x, y=1: x + y, lambda x, y=2: x + y),
    *(functools.partial(jax.nn.gelu, approximate=False), eqx.filter_jit(jax.nn.relu), eqx.filter_jit(gelu)),
]


@pytest.mark.parametrize("wrap", [eqx.nn.Lambda, Activated])
def test_no_function_stands_for_one_of_another_name_or_with_other_values(path, wrap):
    for function in FUNCTIONS:
        ffbjax.save(path, wrap(function))
        for other in FUNCTIONS:
            if other is function:
                assert eqx.tree_equal(ffbjax.load(path, like=wrap(other)), wrap(function))
            else:
                with pytest.raises(ValueError, match=r"in the file, but .* in like="):
                    ffbjax.load(path, like=wrap(other))


def test_a_function_may_be_moved_and_rewritten_but_keeps_its_name(reload):
    def double(x):
        return 2 * x

    scope = {}
    exec("def double(y): return y * 2\ndef twice(x): return 2 * x", scope)
    assert reload(double, scope["double"]) is scope["double"]
    with pytest.raises(ValueError, match="double in the file, but twice"):
        reload(double, scope["twice"])
    assert reload(double, scope["twice"], strict=False) is scope["twice"]


TABLE = np.arange(2**20, dtype="float32")


def looked_up(index):
    return TABLE[index]


def test_the_globals_of_a_modules_function_are_recognised_but_not_stored(path, monkeypatch):
    ffbjax.save(path, Activated(looked_up))
    assert path.stat().st_size < 2000
    assert ffbjax.load(path, like=Activated(looked_up))(5) == 5
    monkeypatch.setitem(globals(), "TABLE", -TABLE)
    with pytest.raises(ValueError, match=r"TABLE is '<hash \w+>' in the file"):
        ffbjax.load(path, like=Activated(looked_up))


@pytest.mark.parametrize(
    ("model", "like"),
    [
        (eqx.nn.MaxPool1d(2), eqx.nn.AvgPool1d(2)),
        (eqx.nn.MaxPool1d(2, stride=1), eqx.nn.MaxPool1d(2, stride=2)),
        (eqx.nn.LayerNorm(2, eps=0.1), eqx.nn.LayerNorm(2)),
        (eqx.nn.Lambda(jnp.sin), type("Other", (eqx.nn.Lambda,), {})(jnp.sin)),
        (Meta(jnp.float32), Meta(jnp.bfloat16)),
        (Meta({"a", "b"}), Meta({"a"})),
        (Meta(jax.lax.Precision.HIGH), Meta(jax.lax.Precision.HIGHEST)),
        (Meta(jax.tree.structure([1])), Meta(jax.tree.structure((1,)))),
        (Meta(NET), Meta(dataclasses.replace(NET, seed=1))),
        (Meta({int: None}), Meta({float: None})),
        (Meta(...), Meta(None)),
    ],
)
def test_static_fields_and_classes_must_agree(reload, model, like):
    assert eqx.tree_equal(reload(model, model), model)
    with pytest.raises(ValueError, match="in the file, but"):
        reload(model, like)


def test_equinox_keeps_shared_weights_and_state(reload):
    def build(seed):
        layers = [eqx.nn.Linear(2, 2, key=jax.random.key(seed + index)) for index in range(2)]
        shared = eqx.nn.Shared(layers, lambda pair: pair[1].weight, lambda pair: pair[0].weight)
        norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
        return shared, eqx.nn.inference_mode(norm, bool(seed)), jax.tree.map(lambda x: x + seed, state)

    model = build(5)
    shared, norm, state = reload(model, eqx.filter_eval_shape(build, 0))
    chex.assert_trees_all_equal(shared(), model[0]())
    chex.assert_trees_all_equal(state, model[2])
    assert norm.inference and shared()[0].weight is shared()[1].weight


def kept_model(seed, activation):
    return eqx.nn.MLP(2, 2, 2, 1, activation, lambda x: -jnp.tanh(x) * 0.5, key=jax.random.key(seed))


def kept_tree(seed, activation=jax.nn.relu):
    """What both kept files hold. Python 3.11 wrote them, with seed 1, and they are never rewritten."""
    return {
        "model": kept_model(seed, activation),
        "ordered": collections.OrderedDict(b=seed, a=2),
        "counts": collections.defaultdict(int, a=seed),
        "partial": functools.partial(jnp.multiply, jnp.full(2, 1.0 + seed)),
    }


def test_format_1_has_the_names_of_functions_and_not_their_arrays():
    kept = FIXTURES / "format-1-callables.npz"
    with pytest.raises(ValueError, match="is the function relu in the file, but tanh"):
        ffbjax.load(kept, like=kept_tree(0, jnp.tanh))
    with pytest.raises(ValueError, match=r"tree\['partial'\] holds arrays.*strict=False"):
        ffbjax.load(kept, like=kept_tree(0))
    loaded = ffbjax.load(kept, like=kept_tree(0), strict=False)
    np.testing.assert_allclose(loaded["model"](X), kept_model(1, jax.nn.relu)(X), rtol=1e-5)
    assert (loaded["ordered"], loaded["counts"]) == ({"b": 1, "a": 2}, {"a": 1})


def test_format_2_opens_on_any_python():
    kept, like = FIXTURES / "format-2.npz", [kept_tree(0), ...]
    loaded, (number, weak) = ffbjax.load(kept, like=like)
    np.testing.assert_allclose(loaded["model"](X), kept_model(1, jax.nn.relu)(X), rtol=1e-5)
    assert (loaded["ordered"], loaded["counts"], number) == ({"b": 1, "a": 2}, {"a": 1}, 1 + 2j)
    assert loaded["partial"](X).tolist() == [2, -4] and weak.weak_type

    like[0]["model"] = eqx.tree_at(lambda m: m.final_activation, like[0]["model"], gelu)
    with pytest.raises(ValueError, match="<lambda> in the file, but gelu"):
        ffbjax.load(kept, like=like)
