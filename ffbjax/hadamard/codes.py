"""`Codes`: quantised vectors that are indexed, joined, mapped and multiplied as the rows of an array."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Inexact, Shaped, UInt8, UInt32
from numpy.lib.array_utils import normalize_axis_index

from ffbjax import checkpoint, checks
from ffbjax.backends import BackendName, check_name
from ffbjax.checkpoint.registry import ANY_SHAPE
from ffbjax.hadamard import coding, indexing, products
from ffbjax.hadamard.coding import Arrays, Format
from ffbjax.hadamard.transform import as_inexact
from ffbjax.ops.codes import bytes_per_run

_LEAVES = ("packed", "root_scales", "key", "centre", "_seal")


@checkpoint.register("Codes", check=lambda codes: checked(codes))
@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Codes:
    """What `quantize` gives: the rows of an array, each in a few bits a number.

    Over their leading axes, codes take `len`, any index, and `.at[index].set(x)`, which encodes x with their
    key and centre. `codes @ q` and `w @ codes` are products with `dequantize(codes)`, which is never formed.

    As a pytree they give each row a copy of the key, so `vmap`, `scan`, sharding and `tree.map` see rows.

    Attributes:
        packed: Each number's code, `bits` wide. A run's codes begin on a byte.
        root_scales: The square root of each run's scale. Unlike the scale, it is in range for every input.
        key: The data of the rotation's key, for all rows or along their first axes.
        bits: In each code.
        block: The length of a run. Without `block=`, that is the whole vector.
        dtype: The name of the dtype that `dequantize` gives.
        unbiased: Which scale `.at[index].set` takes.
        centre: What was subtracted from the rows, with 1 for each axis that shares it, or None.
    """

    packed: UInt8[Array, "*rows bytes"]
    root_scales: Float[Array, "*rows runs"]
    key: UInt32[Array, "..."] = dataclasses.field(metadata=ANY_SHAPE)
    bits: int
    block: int
    dtype: str
    unbiased: bool = False
    centre: Inexact[Array, "..."] | None = None
    # A leaf that shows what `tree.map` did to each row. It is None until the codes have been leaves.
    _seal: Any = dataclasses.field(default=None, init=False, repr=False)

    __array_ufunc__ = None  # so that NumPy leaves `w @ codes` to us

    def __post_init__(self) -> None:
        """Rows that were picked through the fields keep the key, if it is the same for all."""
        key, roots = self.key, self.root_scales
        if (
            all(map(checks.is_array, (key, roots)))
            and key.size
            and key.shape[:-1] != roots.shape[: key.ndim - 1]
        ):
            keys = jnp.reshape(key, (-1, key.shape[-1] if key.ndim else 1))
            same = jnp.all(keys == keys[:1])
            if not isinstance(same, jax.core.Tracer) and not same:
                raise ValueError("these rows have several keys, so pick them with codes[index], not by field")
            vars(self).update(key=keys[0], root_scales=jnp.where(same, roots, jnp.nan))

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the array that they stand for."""
        *rows, runs = self.root_scales.shape
        return (*rows, runs * self.block)

    @property
    def ndim(self) -> int:
        """The number of that array's axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes in all their arrays."""
        arrays = (x for x in self._unchecked if x is not None)
        return sum(math.prod(x.shape) * x.dtype.itemsize for x in arrays)

    @property
    def at(self) -> "_At":
        """``codes.at[index].set(x)`` gives new codes, with those rows from an array or from other codes."""
        return _At(self)

    @staticmethod
    def concatenate(parts: Sequence["Codes"], axis: int = 0) -> "Codes":
        """Codes joined along an axis of rows. Their keys may differ, but not their options or centres."""
        if not parts or not all(isinstance(part, Codes) for part in parts):
            raise TypeError("parts must be a list of Codes, and not empty; quantize any array first")
        first = parts[0]
        if (axis := normalize_axis_index(axis, first.ndim)) == first.ndim - 1:
            raise ValueError("codes are joined along an axis of rows, not along the vectors")
        sealed = [_sealed(first._alike(part)) for part in parts]
        joined = jax.tree.map(
            lambda *x: jnp.concatenate(x, axis), *(part._replace(centre=None) for part in sealed)
        )
        if first.centre is not None:
            joined = joined._replace(centre=_joined_centre(sealed, axis))
        codes = first._with(joined)
        checked(codes)
        return codes

    def __len__(self) -> int:
        if self.ndim == 1:
            raise TypeError("the codes of one vector have no rows, and so no len()")
        return self.shape[0]

    def __iter__(self) -> Iterator["Codes"]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> "Codes":
        return self._take(indexing.of_rows(index, self.shape))

    def matmul(
        self, other: Shaped[ArrayLike, "..."], *, backend: BackendName | None = None
    ) -> Inexact[Array, "..."]:
        """``codes @ other``, on a back end of your choice. Shapes and dtypes are as for `jnp.matmul`."""
        return self._product(other, False, backend)

    def rmatmul(
        self, other: Shaped[ArrayLike, "..."], *, backend: BackendName | None = None
    ) -> Inexact[Array, "..."]:
        """``other @ codes``, on a back end of your choice."""
        return self._product(other, True, backend)

    __matmul__, __rmatmul__ = matmul, rmatmul

    def __array__(self, *_: Any, **options: Any) -> NoReturn:
        raise TypeError("codes are no array of numbers; ffbjax.dequantize(codes) gives that")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Format]:
        """For JAX: every leaf has all the axes of rows."""
        arrays = self._unchecked
        if arrays.seal is None and all(map(checks.is_array, arrays[:3])):
            arrays = _sealed(arrays)
        elif arrays.seal is None:  # a tree of shapes, axes or shardings
            arrays = arrays._replace(seal=arrays.roots)
        return [*zip(map(jax.tree_util.GetAttrKey, _LEAVES), arrays, strict=True)], self._format

    @classmethod
    def tree_unflatten(cls, form: Format, leaves: Sequence[Any]) -> "Codes":
        """For JAX, whose leaves may be anything."""
        codes = object.__new__(cls)
        vars(codes).update(vars(form), **dict(zip(_LEAVES, leaves, strict=True)))
        return codes

    @property
    def _format(self) -> Format:
        return Format(self.bits, self.block, self.dtype, self.unbiased)

    @property
    def _unchecked(self) -> Arrays:
        return Arrays(*(getattr(self, name) for name in _LEAVES))

    def _with(self, arrays: Arrays) -> "Codes":
        return self.tree_unflatten(self._format, arrays)

    @functools.cached_property
    def _arrays(self) -> Arrays:
        """The kernels trust these shapes, and `jax.tree.map` can make any."""
        arrays, form = self._unchecked, self._format
        checks.integer("codes.block", self.block)
        checks.integer("codes.bits", self.bits, most=8)
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise ValueError(f"these codes stand for {self.dtype} numbers; turn on jax_enable_x64")
        *rows, runs = np.shape(arrays.roots) or (0,)
        given = (*getattr(arrays.centre, "shape", ()), *rows)
        shared = [1 if own == 1 else size for own, size in zip(given, rows, strict=False)]
        wanted = (
            ((*rows, runs * bytes_per_run(form.length, self.bits)), "uint8"),
            ((*rows, runs), jnp.finfo(form.wide).dtype),
            ((*rows[: max(np.ndim(arrays.key) - 1, 0)], 2), "uint32"),
            ((*shared, runs * self.block), form.wide),
            ((*rows, 2), "uint8"),
        )
        for name, found, (shape, dtype) in zip(_LEAVES, arrays, wanted, strict=True):
            if found is not None and (found.shape, found.dtype) != (shape, dtype):
                raise ValueError(
                    f"codes.{name} is {found.dtype}{list(found.shape)}, but the scales call for "
                    f"{dtype}{list(shape)}; use codes[index], codes.at[index].set and Codes.concatenate"
                )
        return arrays

    @functools.cached_property
    def _checked(self) -> Arrays:
        arrays = self._arrays
        if arrays.seal is None or isinstance(intact := coding.all_intact(arrays), jax.core.Tracer):
            return arrays
        if not intact:
            raise ValueError(
                "some of these rows are no longer codes: tree.map did arithmetic on them or reordered their "
                "bytes, or they were put with rows of another centre; dequantize them for such work"
            )
        return arrays._replace(seal=None)

    def _take(self, index: indexing.Index) -> "Codes":
        packed, roots, key, centre, seal = self._arrays
        key = key if key.ndim == 1 else coding.for_each_row(key, roots)[index]
        centre = None if centre is None else indexing.take_broadcast(centre, index)
        seal = None if seal is None else seal[index]
        return self._with(Arrays(packed[index], roots[index], key, centre, seal))

    def _alike(self, other: "Codes") -> Arrays:
        """The arrays of codes that may be put with these."""
        own, theirs = ((*vars(x._format).values(), x.centre is not None, x.shape[-1]) for x in (self, other))
        if own != theirs:
            raise ValueError(
                f"codes must agree in bits, block, dtype, unbiased, having a centre and length, "
                f"but these have {own} and {theirs}"
            )
        return other._arrays

    def _product(self, other: Any, on_left: bool, backend: BackendName | None) -> Array:
        if isinstance(other, Codes):
            raise TypeError("only one side of a product can be codes; dequantize the smaller")
        check_name(backend)
        return products.matmul(
            *checked(self), checks.array("the other side", other, to_float=True), on_left, backend
        )


def checked(codes: Any) -> tuple[Format, Arrays]:
    """What to compute on. Rows that are not intact are refused, or if they cannot be seen, will give NaN."""
    if not isinstance(codes, Codes):
        raise TypeError(f"codes must be what quantize returned, not of type {type(codes).__name__}")
    return codes._format, codes._checked


@dataclasses.dataclass(frozen=True)
class _At:
    codes: Codes
    index: Any = ()

    def __getitem__(self, index: Any) -> "_At":
        return _At(self.codes, index)

    def set(self, x: Any, *, backend: BackendName | None = None) -> Codes:
        codes, index = self.codes, indexing.of_rows(self.index, self.codes.shape)
        if isinstance(x, Codes):
            arrays, new = _sealed(codes._arrays), _sealed(codes._alike(x))
        else:
            arrays, new = codes._arrays, _encoded_like(codes._take(index), as_inexact(x), backend)
        rows = {name: own for name, own in new._asdict().items() if own is not None and name != "centre"}
        changed = {name: jnp.asarray(getattr(arrays, name)).at[index].set(own) for name, own in rows.items()}
        return codes._with(arrays._replace(**changed))


def _encoded_like(old: Codes, x: Array, backend: BackendName | None) -> Any:
    """The arrays that change when these rows become x, and None for the others."""
    check_name(backend)
    form, arrays = old._format, old._arrays
    if jnp.iscomplexobj(x) and not form.is_complex:
        raise TypeError(f"these codes stand for {form.dtype} numbers, and x is complex")
    checks.broadcasts("x", x.shape, old.shape)
    x = jnp.broadcast_to(x.astype(form.dtype), old.shape)
    packed, roots = coding.encode(form, arrays.key, x, arrays.centre, backend)
    seal = (
        None if arrays.seal is None else _sealed(Arrays(packed, roots, arrays.key, arrays.centre, None)).seal
    )
    return Arrays(packed, roots, None, None, seal)  # type: ignore[arg-type]


def _sealed(arrays: Arrays) -> Arrays:
    """With a key and a seal for each row."""
    if arrays.seal is not None:
        return arrays
    key, seal = coding.key_and_seal(
        arrays.key, arrays.roots, arrays.centre, coding.sharding_of_rows(arrays.roots)
    )
    return arrays._replace(key=key, seal=seal)


def _joined_centre(parts: Sequence[Any], axis: int) -> Array:
    """One that an axis shares stays shared, and then the seals show whether all the parts had it."""
    counts, last = [part.roots.shape[axis] for part in parts], parts[0].roots.ndim - 2
    if all(part.centre.shape[axis] == 1 for part in parts) and (axis == last or set(counts) != {1}):
        return parts[0].centre
    shape = jnp.broadcast_shapes(*((*x.centre.shape[:axis], 1, *x.centre.shape[axis + 1 :]) for x in parts))
    pairs = zip(parts, counts, strict=True)
    return jnp.concatenate(
        [jnp.broadcast_to(x.centre, (*shape[:axis], n, *shape[axis + 1 :])) for x, n in pairs], axis
    )
