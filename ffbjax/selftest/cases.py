"""What `ffbjax check` runs: the public functions, at the sizes where a back end changes its plan."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from numpy.typing import NDArray

import ffbjax
from ffbjax import local, nn
from ffbjax.hadamard.lengths import built_in_factor
from ffbjax.selftest import answers

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Case:
    """``run(*arguments, backend=name)`` must give ``answer(*arguments)``, which gets them in float64.

    Attributes:
        shapes: Of the arguments, which are unit normal numbers of `dtype`.
        prepare: Adjusts those numbers in place.
        copies: If not 0, the case is timed, on this many copies of its first argument, or more on a card.
        sharded: Whether the first argument's first axis is shared among the devices.
    """

    name: str
    run: Callable[..., Any]
    answer: Callable[..., Any]
    shapes: Sequence[Shape]
    dtype: str = "float32"
    prepare: Callable[..., None] = lambda *arguments: None
    copies: int = 0
    sharded: bool = False


def transform(length: int, dtype: str = "float32", *, inner: int = 1, rows: int = 0, **options: Any) -> Case:
    """With enough rows for several blocks of threads, and a last one that is not full."""
    rows = rows or 2**14 // (length * inner) + 2 | 1
    name = f"transform, {dtype} {(rows, length, inner) if inner > 1 else (rows, length)}"
    name += "".join(f", {option}={value}" for option, value in options.items())

    def answer(x: NDArray) -> NDArray:
        built_in = built_in_factor(options.get("block", length))
        factor = built_in.matrix if built_in else None
        return answers.transform(x, axis=1, factor=factor, **options)

    return Case(
        name, functools.partial(ffbjax.wht, axis=1, **options), answer, [(rows, length, inner)], dtype
    )


def loop() -> Case:
    """Kernels that overwrite their operands, and enough of them that XLA replays them as a CUDA graph."""
    blocks = (2, 16, 64, 512, 1024, 2048)

    def run(x: Array, backend: Any) -> Array:
        def turn(_: Any, x: Array) -> Array:
            return functools.reduce(lambda x, block: ffbjax.wht(x, block=block, backend=backend), blocks, x)

        return jax.lax.fori_loop(0, 3, turn, x)

    def answer(x: NDArray) -> NDArray:
        return functools.reduce(lambda x, block: answers.transform(x, block=block), blocks * 3, x)

    return Case("transform, in place in a loop", run, answer, [(9, 2048)])


def _by_matmul(name: str, run: Callable[..., Any], shapes: Sequence[Shape], dtype: str = "float32") -> Case:
    """The float64 answers are `matmul`'s, whose transform the other cases compare with NumPy's."""

    def answer(*arguments: NDArray) -> list[NDArray]:
        with jax.enable_x64():
            return jax.device_get(jax.jit(functools.partial(run, backend="matmul"))(*arguments))

    return Case(name, run, answer, shapes, dtype)


def rotation(length: int, dtype: str = "float32", *, rows: int = 9, rounds: int = 3) -> Case:
    def run(x: Array, backend: Any) -> list[Array]:
        turns = (ffbjax.rotate, ffbjax.unrotate)
        return [turn(jax.random.key(1), x, rounds=rounds, backend=backend) for turn in turns]

    return _by_matmul(f"rotation, {dtype} {(rows, length)}, rounds={rounds}", run, [(rows, length)], dtype)


def layer(own: nn.FeedForward | nn.Linear, size: int) -> Case:
    """Its outputs, and the gradients of half their squared length."""

    def run(x: Array, *weights: Array, backend: Any) -> list[Array]:
        params = {name: 0.1 / math.sqrt(size) * w for name, w in zip(own.shapes, weights, strict=True)}
        y, pull = jax.vjp(dataclasses.replace(own, backend=backend).apply, params, x)
        return jax.tree.leaves((y, pull(y)))

    return _by_matmul(
        f"nn.{type(own).__name__} and its gradient, {(37, size)}", run, [(37, size), *own.shapes.values()]
    )


def coded_products(length: int, bits: int) -> Case:
    """Any bytes are codes."""
    packed = np.random.default_rng(0).integers(0, 256, (150, -(-length * bits // 8)), np.uint8)

    def run(roots: Array, q: Array, w: Array, backend: Any) -> list[Array]:
        fields: Any = {"packed": packed, "key": np.arange(2, dtype=np.uint32), "dtype": roots.dtype.name}
        rows = ffbjax.Codes(root_scales=roots, bits=bits, block=length, **fields)
        distances = [ffbjax.nearest(own, rows, backend=backend)[0] for own in (q, q[0])]
        return [rows.matmul(q.T, backend=backend), rows.rmatmul(w, backend=backend), *distances]

    return _by_matmul(
        f"products with codes of {bits} bits, {(150, length)}", run, [(150, 1), (5, length), (5, 150)]
    )


def codes(length: int, bits: int) -> Case:
    """Vectors that `matmul`'s codes stand for come back unchanged. No rounding can tip one of their codes."""

    def run(x: Any, backend: Any) -> Array:
        packed = ffbjax.quantize(jax.random.key(1), x, bits=bits, backend=backend)
        return ffbjax.dequantize(packed, backend=backend)

    def prepare(x: NDArray) -> None:
        x[:] = jax.jit(run, static_argnums=1)(x.astype(np.float32), "matmul")

    return Case(
        f"rotation and codes of {bits} bits, {(9, length)}", run, lambda x: x, [(9, length)], prepare=prepare
    )


def _apply(slopes: Array, bias: Array, out_bias: Array, x: Array, *, backend: Any) -> Array:
    depth, width, group, _ = slopes.shape
    sizes = {"in_dim": x.shape[1], "out_dim": len(out_bias), "depth": depth, "width": width, "group": group}
    net = ffbjax.FFBNet(**sizes, backend=backend)  # type: ignore[arg-type]
    return net.apply({"slopes": slopes.reshape(net.shapes["slopes"]), "bias": bias, "out_bias": out_bias}, x)


def net(width: int, batch: int, *, depth: int = 3, group: int = 1, dtype: str = "float32") -> Case:
    def prepare(slopes: NDArray, *others: NDArray) -> None:
        slopes /= math.sqrt(group)

    inputs, outputs = width - width // 4, width // 2 + width // 16 or 1
    name = f"net, {dtype}, width {width}, depth {depth}, group {group}, batch {batch}"
    shapes = [(depth, width, group, 2), (width,), (outputs,), (batch, inputs)]
    return Case(name, _apply, answers.net, shapes, dtype, prepare)


def population(one: Case, count: int) -> Case:
    """Nets that differ in their slopes, on the same inputs."""

    def run(slopes: Array, *others: Array, backend: Any) -> Array:
        return jax.vmap(lambda own: one.run(own, *others, backend=backend))(slopes)

    def answer(slopes: NDArray, *others: NDArray) -> NDArray:
        return np.stack([one.answer(own, *others) for own in slopes])

    shapes = [(count, *one.shapes[0]), *one.shapes[1:]]
    return dataclasses.replace(one, name=f"{one.name}, {count} nets", run=run, answer=answer, shapes=shapes)


def gradient(forward: Case) -> Case:
    def run(*arguments: Array, backend: Any) -> tuple[Array, ...]:
        return jax.vjp(functools.partial(forward.run, backend=backend), *arguments[:-1])[1](arguments[-1])

    def prepare(slopes: NDArray, bias: NDArray, out_bias: NDArray, x: NDArray, dy: NDArray) -> None:
        """A gradient jumps where a unit changes sign, so a sample that rounding could tip over has no say."""
        forward.prepare(slopes)
        dy[np.abs(answers.states(slopes, bias, x)[:-1]).min(axis=(0, 2)) < 1e-5] = 0

    (outputs,), (batch, _) = forward.shapes[2:]
    name, shapes = forward.name.replace("net", "gradient"), [*forward.shapes, (batch, outputs)]
    return Case(name, run, answers.net_gradients, shapes, forward.dtype, prepare)


def products(size: Shape, field: Shape, batch: int, dtype: str = "float32", **options: Any) -> Case:
    fields = local.Fields(size, field, **options)

    def run(x: Array, w: Array, y: Array, *, backend: Any) -> list[Array]:
        pairs = {local.mul: (x, w), local.mult: (y, w), local.outp: (x, y)}
        return [product(*pair, fields, backend=backend) for product, pair in pairs.items()]  # type: ignore[operator]

    name = f"local fields, {dtype} {(batch, *size)}, window {field}{', shared' * any(fields.shared)}"
    answer = functools.partial(answers.local_products, fields=fields, padding=options.get("padding", 0))
    shapes = [(batch, *size), fields.weight_shape, (batch, *fields.output_shape)]
    return Case(name, run, answer, shapes, dtype)


def timed(case: Case, name: str, copies: int) -> Case:
    return dataclasses.replace(case, name=name, copies=copies)


def _first_result(case: Case) -> Case:
    return dataclasses.replace(
        case,
        run=lambda *arguments, backend: case.run(*arguments, backend=backend)[0],
        answer=lambda *arguments: case.answer(*arguments)[0],
    )


def common(devices: int) -> Iterator[Case]:
    """For every back end."""
    yield from (transform(length) for length in (2, 128, 2**15, 12 << 6))
    yield from (transform(128, "bfloat16"), transform(1024, "float16"), transform(256, "float64"))
    yield from (transform(64, "complex64"), transform(64, inner=48), transform(5 * 32, block=32))
    yield from (rotation(96, rounds=1), rotation(75, rounds=2), codes(128, 4))
    yield from (population(net(128, 7), 11), net(32, 19, group=4), gradient(net(64, 37)))
    yield products((17, 12), (4, 3), 19, step=(1, 3), units=5)
    yield products((9, 9, 3), (3, 3, 3), 5, shared=True, units=16, padding=1)
    if devices > 1:
        for case in (transform(512, rows=9 * devices), population(net(128, 7), 3 * devices)):
            yield dataclasses.replace(case, name=f"{case.name}, on {devices} devices", sharded=True)
    for length, dtype in ((128, "float32"), (4096, "float32"), (4096, "bfloat16"), (2**15, "float32")):
        yield timed(
            transform(length, dtype, rows=2**15 // length), f"transform, {dtype}, length {length}", 128
        )
    yield timed(_first_result(rotation(1024, rows=32)), "rotation, length 1024, 3 rounds", 64)
    yield timed(net(128, 64, depth=5), "population of nets, width 128, batch 64", 128)
    yield timed(gradient(net(1024, 32, depth=4)), "gradients of nets, width 1024, batch 32", 8)
    mul = _first_result(products((30, 30), (6, 6), 16, step=2, units=7))
    yield timed(mul, "local.mul, 30 x 30, window 6 x 6", 32)


def for_kernels() -> Iterator[Case]:
    """The other sizes at which a kernel takes another path, tile, layout or number of passes."""
    yield from (transform(1 << bits) for bits in (0, *range(2, 7), *range(8, 15), 16, 17, 20))
    yield from (transform(1 << bits, "bfloat16") for bits in (1, 4, 9, 13, 15, 18))
    yield from (transform(1 << bits, "float64") for bits in (2, 13, 14, 15))
    yield from (transform(2**16, "float16"), transform(1024, "complex128"))
    yield from (transform(12), transform(28 << 9, "bfloat16"), transform(20 << 12), transform(108 << 4))
    yield from (transform(344 << 5), transform(924, rows=35))
    yield from (transform(4, inner=16), transform(4096, inner=32), transform(128, inner=7), loop())
    yield from (
        rotation(1001),
        rotation(4096, "bfloat16"),
        rotation(2**15 + 1, rows=3, rounds=1),
        codes(768, 3),
    )
    yield from (population(net(width, batch), 35) for width, batch in ((2, 3), (16, 1), (64, 5)))
    yield from (net(width, batch, depth=2) for width, batch in ((256, 70), (1024, 5), (8192, 3), (2**16, 2)))
    yield from (net(256, 5, group=16), net(64, 9, group=2, dtype="float64"))
    yield from (gradient(net(16, 1)), gradient(net(2048, 9)), gradient(net(32, 9, group=4, dtype="float64")))
    yield from (layer(nn.FeedForward(dim=100, depth=2), 100), layer(nn.Linear(in_dim=300, out_dim=50), 300))
    yield coded_products(100, 4)
    yield products((40,), (3,), 1, dilation=2, units=3)
    yield products((8, 8, 8), (4, 4, 4), 33, "float64", step=2, shared=(False, False, True), units=8)
    yield products((6, 6, 32), (3, 3, 32), 70, units=32)
