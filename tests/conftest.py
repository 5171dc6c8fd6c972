"""Shared fixtures: how hard XLA compiles, every back end, and every variant of the CPU kernels."""

import jax
import pytest

from ffbjax.backends import BACKENDS, build, cpu


@pytest.fixture(scope="module", autouse=True)
def quick_compiles(request):
    """Most tests spend their time compiling tiny programs, so LLVM's optimiser is off unless they ask."""
    quick = not request.node.get_closest_marker("optimised")
    if quick != jax.config.values["jax_disable_most_optimizations"]:
        jax.config.update("jax_disable_most_optimizations", quick)
        jax.clear_caches()


def _require(name):
    if reason := BACKENDS[name].why_not():
        pytest.skip(reason)
    return jax.devices(BACKENDS[name].platform)


@pytest.fixture(params=BACKENDS)
def backend(request):
    """A back end's name, with new arrays placed where it runs."""
    with jax.default_device(_require(request.param)[0]):
        yield request.param


@pytest.fixture
def devices(backend):
    """Four devices that the back end runs on."""
    if len(found := _require(backend)) < 4:
        pytest.skip(f"needs four devices, and there are {len(found)}")
    return found[:4]


@pytest.fixture
def mesh_of():
    """Makes meshes of CPU devices, of which every machine has eight. New arrays are placed on the CPU too."""

    def mesh_of(*shape, kind=jax.sharding.AxisType.Explicit):
        return jax.make_mesh(shape, tuple("abc"[: len(shape)]), (kind,) * len(shape), devices=cpus)

    with jax.default_device((cpus := jax.devices("cpu"))[0]):
        yield mesh_of


@pytest.fixture
def on_cpu():
    """The CPU kernels are there, and new arrays are placed on the CPU."""
    with jax.default_device(_require("cpu")[0]):
        yield


@pytest.fixture(params=build.VARIANTS)
def variant(request, on_cpu):
    if request.param not in cpu.instruction_sets():
        pytest.skip(
            f"this processor lacks {request.param}; test_sanitizers.py runs its source at that vector width"
        )
    with cpu.instruction_set(request.param):
        yield
