"""Time local fields beside JAX's own convolutions and beside pure XLA, and check that they scale linearly.

    python experiments/bench_local.py [peers] [products] [small] [scaling]

float32 at the highest precision. A layer's time is its forward pass and both gradients.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import measure
import numpy as np
from jax import Array, lax

from ffbjax import local

SHARINGS = {"none": (False, False), "one axis": (True, False), "both axes": (True, True)}
Layer = Callable[[Array, Array], Array]


def image(shared: tuple[bool, bool] | bool = False, side: int = 30) -> local.Fields:
    return local.Fields((side, side), 6, 2, shared, 7)


def clip(frames: int) -> local.Fields:
    return local.Fields((30, 30, frames), (30, 30, 5), shared=(False, False, True), units=100)


LAYERS = {  # The fields, and the batch.
    "30 × 30": (image(), 64),
    "300 × 300": (image(side=300), 64),
    "32 × 32 × 3": (local.Fields((32, 32, 3), (5, 5, 3), units=16), 128),
    "16 × 16 × 32": (local.Fields((16, 16, 32), (3, 3, 32), units=32), 64),
    "24 × 24 × 24": (local.Fields((24, 24, 24), 4, 2, (False, False, True), 8), 32),
    "30 × 30 × 20": (clip(20), 64),
}


def operands(fields: local.Fields, batch: int = 64) -> list[Array]:
    rng = np.random.default_rng(0)
    shapes = (batch, *fields.input_shape), fields.weight_shape, (batch, *fields.output_shape)
    return [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]


def compiled(function: Callable[..., object], *arrays: Array) -> partial:
    return partial(jax.jit(function).lower(*arrays).compile(), *arrays)


def with_gradients(layer: Layer, x: Array, w: Array, y: Array) -> partial:
    def step(x: Array, w: Array, y: Array) -> tuple[Array, ...]:
        out, pull_back = jax.vjp(layer, x, w)
        return out, *pull_back(y)

    return compiled(step, x, w, y)


def ours(fields: local.Fields, batch: int = 64) -> partial:
    return with_gradients(partial(local.mul, fields=fields), *operands(fields, batch))


def from_lax(fields: local.Fields, batch: int) -> dict[str, partial]:
    """The same layer from `lax`, channels first and channels last, with its arrays already in its layout."""
    x, w, y = operands(fields, batch)
    space, window, step = fields.positions[:2], fields.field_shape[:2], fields.step[:2]
    expected = local.mul(x, w, fields).reshape(batch, *space, -1)
    x, y = x.reshape(*x.shape[:3], -1), y.reshape(expected.shape)
    if shared := all(fields.shared):
        w = jnp.moveaxis(w.reshape(fields.units, *window, -1), 0, -1)
    else:
        w = w.reshape(*w.shape[:2], fields.units, math.prod(window), -1).swapaxes(2, 4)
        w = w.reshape(*w.shape[:2], -1, fields.units)

    def layer(x: Array, w: Array, layouts: tuple[str, str, str]) -> Array:
        options = {"dimension_numbers": layouts, "precision": "highest"}
        if shared:
            return lax.conv_general_dilated(x, w, step, "VALID", **options)
        w = jnp.broadcast_to(w, (*space, *w.shape[2:]) if layouts[1] == "HWIO" else (*w.shape[:2], *space))
        return lax.conv_general_dilated_local(x, w, step, "VALID", window, **options)

    last = with_gradients(partial(layer, layouts=("NHWC", "HWIO", "NHWC")), x, w, y)
    first = with_gradients(
        partial(layer, layouts=("NCHW", "OIHW", "NCHW")),
        jnp.moveaxis(x, 3, 1),
        w.transpose(3, 2, 0, 1),
        jnp.moveaxis(y, 3, 1),
    )
    np.testing.assert_allclose(last()[0], expected, atol=1e-3)
    np.testing.assert_allclose(jnp.moveaxis(first()[0], 1, 3), expected, atol=1e-3)
    return {"last": last, "first": first}


def peers() -> None:
    print("| layer | ours, ms | lax, ms | speed-up |")
    layers = {f"30 × 30, sharing {name}": (image(shared), 64) for name, shared in SHARINGS.items()}
    for side, channels, batch in (30, 32, 64), (14, 256, 8):
        fields = local.Fields((side, side, channels), (3, 3, channels), shared=True, units=channels)
        layers[f"{side} × {side} × {channels}, shared"] = fields, batch
    for name, layer in layers.items():
        times = measure.side_by_side({"ours": ours(*layer), **from_lax(*layer)}, rounds=15, seconds=0.02)
        best = min(times["first"], times["last"])
        print(f"| {name} | {1e3 * times['ours']:.2f} | {1e3 * best:.2f} | {best / times['ours']:.1f} |")


def three_products(name: str, fields: local.Fields, batch: int, population: int = 0) -> None:
    """Each product's time, and its speed-up on pure XLA. A population shares x, and has its own w and y."""
    x, w, y = operands(fields, batch)
    if population:
        w, y = (jnp.stack([array] * population) for array in (w, y))
    cells = []
    for product, pair in {local.mul: (x, w), local.mult: (y, w), local.outp: (x, y)}.items():
        calls = {}
        for backend in "cpu", "matmul":
            function = partial(product, fields=fields, backend=backend)
            axes = None if pair[0] is x else 0, 0
            calls[backend] = compiled(jax.vmap(function, axes) if population else function, *pair)
        own, xla = measure.side_by_side(calls, seconds=0.02).values()
        gigaflops = 2e-9 * y.size * math.prod(fields.field_shape) / own
        cells.append(f"{1e3 * own:.3f} ms, {xla / own:.1f} ×, {gigaflops:.0f}")
    print(f"| {name} | {batch} |", " | ".join(cells), "|")


def products() -> None:
    square = jnp.ones((1024, 1024))
    (dot,) = measure.side_by_side({"dot": compiled(jnp.dot, square, square)}, seconds=0.02).values()
    print(f"jnp.dot at 1,024²: {2**31 / dot / 1e9:.0f} GFLOP/s")
    print("| input | batch | mul: time, speed-up, GFLOP/s | mult | outp |")
    for name, layer in LAYERS.items():
        three_products(name, *layer)


def small() -> None:
    print("| input | batch | mul: time, speed-up, GFLOP/s | mult | outp |")
    for name in "30 × 30", "32 × 32 × 3", "16 × 16 × 32":
        three_products(name, LAYERS[name][0], 1)
    three_products("30 × 30, 128 sets of weights", image(), 1, population=128)
    three_products("30 × 30 shared, 128 sets of weights", image(True), 32, population=128)


def scaling() -> None:
    """Sizes step by about ten."""
    print("| sharing | µs a window at 30 × 30 | 96 × 96 | 300 × 300 |")
    series = {name: [image(shared, side) for side in (30, 96, 300)] for name, shared in SHARINGS.items()}
    for name, sizes in series.items():
        times = measure.side_by_side({fields: ours(fields) for fields in sizes}, rounds=11, seconds=0.06)
        each = (f"{1e6 * time / math.prod(fields.positions):.2f}" for fields, time in times.items())
        print(f"| {name} |", " | ".join(each), "|")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (peers, products, small, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    chosen = [parts[name] for name in parser.parse_args().parts or parts]
    print(measure.machine())
    for part in chosen:
        part()
