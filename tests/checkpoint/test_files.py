import collections
import dataclasses
import functools
import json
import pickle
import signal
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from jax.experimental import serialize_executable

import ffbjax
from ffbjax import boltzmann, checkpoint, local

KEPT = Path(__file__).parents[1] / "fixtures" / "format-1.npz"  # from the first release; never rewrite it


@checkpoint.register("test.Settings")
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    shape: tuple = ((1, 2), (3,))
    inner: "Settings | None" = None
    limit: float = float("inf")


@checkpoint.register("test.Pair")
class Pair(NamedTuple):
    left: Any
    right: Any = None


def fingerprint(leaf):
    if not hasattr(leaf, "dtype"):
        return repr(leaf)
    data = jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
    return type(leaf), leaf.dtype, getattr(leaf, "weak_type", None), leaf.shape, np.asarray(data).tobytes()


def assert_identical(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert [*map(fingerprint, jax.tree.leaves(got))] == [*map(fingerprint, jax.tree.leaves(want))]


def edit_header(path, old, new):
    entries = dict(np.load(path))
    assert old in entries["ffbjax"].item()
    np.savez(path, **entries | {"ffbjax": entries["ffbjax"].item().replace(old, new)})


leaves = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.complex_numbers()
    | st.text()
    | hnp.arrays(hnp.scalar_dtypes(), hnp.array_shapes(min_dims=0, min_side=0, max_side=3))
    | st.just(Settings(inner=Settings(limit=0.1)))
)
trees = st.recursive(
    leaves,
    lambda items: (
        st.lists(items, max_size=3)
        | st.tuples(items, items)
        | st.builds(Pair, items, items)
        | st.dictionaries(st.text(), items, max_size=3)
        | st.dictionaries(st.integers(), items, max_size=3).map(collections.OrderedDict)
        | st.dictionaries(st.text(), items, max_size=3).map(lambda d: collections.defaultdict(list, d))
        | st.dictionaries(st.tuples(st.integers()), items, max_size=3)
    ),
)


@given(tree=trees)
def test_any_tree_comes_back(tmp_path_factory, tree):
    path = tmp_path_factory.mktemp("tree") / "no suffix"
    ffbjax.save(path, tree)
    assert_identical(ffbjax.load(path), tree)
    assert_identical(ffbjax.load(path, like=tree), tree)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e5m2", "int4", "bool", "complex64"])
def test_dtypes_are_kept(path, dtype):
    array = np.arange(6).reshape(2, 3).T.astype(dtype)
    tree = [array, array[1, 0], jnp.asarray(array), jnp.asarray(array[1, 0])]
    ffbjax.save(path, tree)
    assert_identical(ffbjax.load(path), tree)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys_are_kept(path, impl):
    keys = jax.random.split(jax.random.key(3, impl=impl), 3)
    ffbjax.save(path, (keys, keys[0]))
    assert_identical(ffbjax.load(path), (keys, keys[0]))


def test_weak_types_are_kept(path):
    tree = [jnp.asarray(1.5), jnp.full((2, 3), 2), jnp.asarray(1.5, "float32")]
    ffbjax.save(path, tree)
    assert_identical(ffbjax.load(path), tree)


def test_dicts_keep_their_own_order_and_factory(path):
    ffbjax.save(path, [collections.OrderedDict(b=1, a=2), collections.defaultdict(int, {1: 2, "1": 3})])
    for like in (None, [collections.OrderedDict(a=0, b=0), collections.defaultdict(list, {"1": 0, 1: 0})]):
        ordered, counts = ffbjax.load(path, like=like)
        assert (ordered, counts["new"], counts[1]) == (collections.OrderedDict(b=1, a=2), 0, 2)

    ffbjax.save(path, collections.defaultdict(lambda: 7.0, a=1))
    with pytest.raises(ValueError, match="pass like="):
        ffbjax.load(path)
    loaded = ffbjax.load(path, like=collections.defaultdict(lambda: 7.0, a=0))
    assert (loaded["a"], loaded["new"]) == (1, 7)


def test_float64_is_not_rounded_where_jax_has_none(path):
    with jax.enable_x64():
        ffbjax.save(path, jnp.asarray([0.1]))
    assert ffbjax.load(path).tolist() == [0.1]
    like = jax.ShapeDtypeStruct((1,), "float64", sharding=jnp.ones(1).sharding)
    with pytest.raises(ValueError, match="would be rounded"):
        ffbjax.load(path, like=like)


def test_optax_state_needs_like(path):
    optimizer, params = optax.adamw(1e-2), {"w": jnp.ones(3)}
    state = jax.tree.map(lambda leaf: leaf + 1, optimizer.init(params))
    ffbjax.save(path, state)
    with pytest.raises(ValueError, match=r"tree\[0\] is the pytree ScaleByAdamState; pass like="):
        ffbjax.load(path)
    assert_identical(ffbjax.load(path, like=jax.eval_shape(optimizer.init, params)), state)


def test_equinox_model_takes_its_functions_from_like(path):
    model, other = (eqx.nn.MLP(2, 1, 4, 1, key=jax.random.key(seed)) for seed in (0, 1))
    ffbjax.save(path, model)
    assert_identical(ffbjax.load(path, like=other), model)


def test_ellipsis_in_like_matches_anything(path):
    tree = {"notes": [1, "two"], "state": optax.adam(1.0).init(jnp.ones(2))}
    ffbjax.save(path, tree)
    assert_identical(ffbjax.load(path, like=tree | {"notes": ...}), tree)


def test_like_places_arrays_but_gives_no_values(mesh_of, path):
    sharding = jax.NamedSharding(mesh_of(2), jax.P("a"))
    ffbjax.save(path, (jnp.arange(4.0), 3, Settings(shape=())))
    array, *rest = ffbjax.load(path, like=(jax.device_put(jnp.zeros(4), sharding), 0, Settings()))
    assert (array.tolist(), array.sharding, rest) == ([0, 1, 2, 3], sharding, [3, Settings(shape=())])


def test_a_shape_with_a_sharding_places_its_array(mesh_of, path):
    mesh = mesh_of(4)
    sharding = jax.NamedSharding(mesh, jax.P("a"))
    ffbjax.save(path, np.arange(8, dtype="float32"))
    array = ffbjax.load(path, like=jax.ShapeDtypeStruct((8,), "float32", sharding=sharding))
    assert (array.tolist(), array.sharding) == ([*range(8)], sharding)
    with jax.set_mesh(mesh):
        like = jax.eval_shape(lambda: jnp.zeros(8, out_sharding=jax.P("a")))
        assert ffbjax.load(path, like=like).sharding == sharding


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": [jnp.ones(4)]}, r"tree\['w'\]\[0\] is float32\[3\] in the file, but float32\[4\]"),
        ({"w": [jnp.ones(3, "int32")]}, r"but int32\[3\]"),
        ({"v": [jnp.ones(3)]}, r"keyed by \['w'\] in the file, but keyed by \['v'\]"),
        ({"w": [jnp.ones(3)] * 2}, r"keyed by \[0, 1\]"),
        ({"w": jnp.ones(3)}, "a list in the file"),
        ({"w": [None]}, "but a NoneType"),
    ],
)
def test_like_must_match(path, like, message):
    ffbjax.save(path, {"w": [jnp.ones(3)]})
    with pytest.raises(ValueError, match=message):
        ffbjax.load(path, like=like)


def ouroboros():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "leaf",
    [
        *(object(), {1}, b"bytes", Path("a"), np.random.default_rng(0), {jnp.tanh: 1}, ouroboros()),
        *(np.array([None]), np.ma.array([1], mask=[True]), jax.ShapeDtypeStruct((1,), "float32")),
    ],
    ids=lambda leaf: type(leaf).__name__,
)
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path, leaf):
    ffbjax.save(path, 1)
    with pytest.raises(TypeError, match=r"cannot save tree\['a'\]\[1\]"):
        ffbjax.save(path, {"a": [0, leaf]})
    assert ffbjax.load(path) == 1
    assert list(path.parent.iterdir()) == [path]


def test_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        ffbjax.save(tmp_path / "absent" / "a.npz", 1)


def test_saving_keeps_links_and_permissions(path):
    ffbjax.save(path, 1)
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    ffbjax.save(link, 2)
    assert (ffbjax.load(path), path.stat().st_mode & 0o777) == (2, 0o600)


def test_kill_in_mid_write_leaves_the_old_file(path):
    ffbjax.save(path, "old")
    script = f"""
import os, signal, numpy as np, ffbjax
def die(file, **entries):
    file.write(b"PK half a file")
    file.flush()
    os.kill(os.getpid(), signal.SIGKILL)
np.savez = die
ffbjax.save({str(path)!r}, "new")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert ffbjax.load(path) == "old"


def test_every_truncation_is_caught(path):
    ffbjax.save(path, np.arange(3))
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="truncated"):
            ffbjax.load(path)


def test_no_flipped_bit_changes_what_is_loaded(path):
    ffbjax.save(path, np.arange(3))
    whole, caught = path.read_bytes(), 0
    for index in range(len(whole)):
        for bit in (1, 8, 64):
            path.write_bytes(whole[:index] + bytes([whole[index] ^ bit]) + whole[index + 1 :])
            try:
                assert_identical(ffbjax.load(path), np.arange(3))  # the bit was in a date or the like
            except ValueError as error:
                assert "it is damaged" in str(error) or "it is truncated" in str(error)
                caught += 1
    assert caught > len(whole)


def claim_4_tb(archive):
    with archive.open("9.npy", "w") as entry:
        np.lib.format.write_array_header_1_0(
            entry, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
        )


def inflate(archive):
    archive.writestr("9.npy", bytes(2**24), zipfile.ZIP_DEFLATED)


@pytest.mark.parametrize("spoil", [claim_4_tb, inflate])
def test_a_file_never_takes_more_memory_than_its_size(path, spoil):
    ffbjax.save(path, np.arange(3))
    with zipfile.ZipFile(path, "a") as archive:
        spoil(archive)
    tracemalloc.start()
    with pytest.raises(ValueError, match="it is damaged"):
        ffbjax.load(path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**20


@pytest.mark.parametrize("depth", [2000, 100_000])
def test_a_file_that_nests_too_deep_is_refused(path, depth):
    ffbjax.save(path, 7)
    edit_header(path, b"7", b'{"type": "list", "items": [' * depth + b"7" + b"]}" * depth)
    with pytest.raises(ValueError, match="nests too deep"):
        ffbjax.load(path)


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: {"a": x}, Pair])
def test_a_deep_tree_comes_back_or_is_refused_by_save(path, wrap):
    def nested(depth):
        return functools.reduce(lambda tree, _: wrap(tree), range(depth), 7)

    ffbjax.save(path, nested(200))
    assert ffbjax.load(path) == ffbjax.load(path, like=nested(200)) == nested(200)
    with pytest.raises(TypeError, match="nests over 200 deep"):
        ffbjax.save(path, nested(330))


def test_a_structured_array_comes_back_or_is_refused_by_save(path):
    ffbjax.save(path, plain := np.ones(2, [("a", "f2", (2,)), ("b", [("c", "i1")])]))
    assert_identical(ffbjax.load(path), plain)
    with pytest.raises(TypeError, match="cannot hold its dtype"):
        ffbjax.save(path, np.ones(2, [("a", jnp.bfloat16), ("b", "i1")]))


@pytest.mark.parametrize("write", [np.save, np.savez, lambda file, _: file.write(b"some text")])
def test_foreign_files_are_refused(path, write):
    with path.open("wb") as file:
        write(file, np.ones(3))
    with pytest.raises(ValueError, match="it is foreign"):
        ffbjax.load(path)


@pytest.mark.parametrize(
    ("old", "new"), [(b'"version": 3', b'"version": 4'), (b"test.Pair", b"Later"), (b"right", b"later")]
)
def test_files_of_later_releases_ask_for_an_upgrade(path, old, new):
    ffbjax.save(path, Pair(1, 2))
    edit_header(path, old, new)
    with pytest.raises(ValueError, match="upgrade ffbjax"):
        ffbjax.load(path)


def test_fields_added_since_take_their_defaults(path):
    ffbjax.save(path, Pair(1, 2))
    edit_header(path, b', "right"], "items": [1, 2]', b'], "items": [1]')
    assert ffbjax.load(path) == ffbjax.load(path, like=Pair(0, jnp.ones(2))) == Pair(1)


def test_upgrade_migrates_old_fields(path):
    def upgrade(fields):
        return {"metres": fields["centimetres"] / 100} if "centimetres" in fields else fields

    @checkpoint.register("test.Length", upgrade=upgrade)
    class Length(NamedTuple):
        metres: float

    ffbjax.save(path, Length(250.0))
    assert ffbjax.load(path) == Length(250.0)
    edit_header(path, b"metres", b"centimetres")
    assert ffbjax.load(path) == ffbjax.load(path, like=Length(0.0)) == Length(2.5)


def test_like_describes_a_field_as_it_is_after_its_upgrade(path):
    def upgrade(fields):
        return {"size": np.broadcast_to(fields["size"], 2)}

    @checkpoint.register("test.Box", upgrade=upgrade)
    class Box(NamedTuple):
        size: Any

    ffbjax.save(path, Box(np.array(3.0)))
    assert ffbjax.load(path, like=Box(np.zeros(2))).size.tolist() == [3, 3]
    with pytest.raises(ValueError, match=r"but float64\[3\]"):
        ffbjax.load(path, like=Box(np.zeros(3)))


def test_fields_that_the_constructor_lacks_come_back(path):
    @checkpoint.register("test.Tally")
    @dataclasses.dataclass
    class Tally:
        count: int = dataclasses.field(default=0, init=False)

    tally = Tally()
    tally.count = 5
    ffbjax.save(path, tally)
    assert ffbjax.load(path).count == 5


def test_a_compiled_program_runs_in_a_new_process_after_one_call(on_cpu, tmp_path):
    compiled = jax.jit(ffbjax.wht).lower(jnp.ones(4)).compile()
    (tmp_path / "wht").write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    script = """
import pathlib, pickle, jax, ffbjax
from jax.experimental.serialize_executable import deserialize_and_load
assert ffbjax.backends.BACKENDS["cpu"].why_not() is None
wht = deserialize_and_load(*pickle.loads(pathlib.Path("wht").read_bytes()), backend="cpu")
assert wht(jax.numpy.array([1.0, 2, 3, 4])).tolist() == [5, -1, -2, 0]
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_header_is_strict_json(path):
    ffbjax.save(path, [float("-inf")])
    header = json.loads(np.load(path)["ffbjax"].item())
    assert header == {"version": 3, "tree": {"type": "list", "items": [{"type": "float", "value": "-inf"}]}}


def test_register_refuses_taken_names_and_plain_classes():
    with pytest.raises(ValueError, match="belongs to Pair"):
        checkpoint.register("test.Pair")(Settings)
    with pytest.raises(TypeError, match="neither"):
        checkpoint.register("test.Plain")(object)


def kept_values():
    fields = local.Fields(input_shape=(4, 5), field_shape=(2, 3), step=(2, 1), shared=(True, False), units=2)
    machine = boltzmann.Machine(fields)
    return {
        "plain": [None, True, 3, 0.1, float("-inf"), "σ", {(1, 2): ()}],
        "arrays": [jnp.array([1.5, -2], jnp.bfloat16), np.arange(3.0), np.int8(4), jax.random.key(7)],
        "nets": [ffbjax.FFBNet(in_dim=2, out_dim=3, depth=2, width=4, group=2), ffbjax.FFBNet.classic(2, 1)],
        "local": [fields, machine, boltzmann.Stack((machine,))],
    }


def test_the_first_releases_file_still_loads_and_works():
    x = jnp.array([1.0, 2.0])
    like = dict.fromkeys(["values", "params", "outputs", "states", "children"], ...)
    kept = ffbjax.load(KEPT, like=like | {"optax": optax.adam(1.0).init(x)})
    values = kept_values()  # tests/search/test_format_1.py has the rest
    assert_identical({key: kept["values"][key] for key in values}, values)
    for net, params, y in zip(kept["values"]["nets"], kept["params"], kept["outputs"], strict=True):
        np.testing.assert_allclose(net.apply(params, x), y, atol=1e-5)


def test_every_registered_type_is_in_a_kept_file():
    headers = "".join(np.load(path)["ffbjax"].item().decode() for path in KEPT.parent.glob("format-*.npz"))
    ours = [name for name, cls in checkpoint.registry.TYPES.items() if cls.__module__.startswith("ffbjax.")]
    assert ours and [name for name in ours if f'"name": "{name}"' not in headers] == []
