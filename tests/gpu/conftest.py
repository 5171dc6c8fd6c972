"""XLA's own GPU compiler, aimed at H100s that are not there. `.ci/gpu-compiler` sets it up and runs these."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

from ffbjax.backends import BACKENDS, library
from ffbjax.backends.cuda import backend
from tests.gpu.programs import Program


class H100s:
    """One card or four, to compile for."""

    def __init__(self, devices):
        self.mesh = jax.sharding.Mesh(devices, "cards")
        self.count = len(devices)

    def array(self, *shape, dtype="float32", sharded=False):
        """Whole on every card, or with its first axis shared among them."""
        sharding = jax.NamedSharding(self.mesh, jax.P("cards") if sharded else jax.P())
        return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype), sharding=sharding)

    def like(self, tree):
        sharding = jax.NamedSharding(self.mesh, jax.P())
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)

    def compile(self, function, *arguments, **options):
        return Program(jax.jit(lambda *given: function(*given)).lower(*arguments).compile(options or None))


@pytest.fixture(autouse=True)
def _as_users_compile():
    """With TF32, which the other tests turn off."""
    with jax.default_matmul_precision(None):
        yield


@pytest.fixture(scope="session")
def _devices():
    jax.devices()  # loads the plugins
    target = Path(__file__).with_name("h100.txtpb").read_text()
    try:
        return topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x4").devices
    except NotImplementedError:
        if os.environ.get("FFBJAX_REQUIRE_GPU_COMPILER"):
            raise
        pytest.skip("needs JAX's CUDA plugin, but no card: .ci/gpu-compiler runs these")


@pytest.fixture
def one(_devices):
    return H100s(_devices[:1])


@pytest.fixture
def four(_devices):
    return H100s(_devices)


@pytest.fixture(params=["one", "four"])
def cards(request):
    return request.getfixturevalue(request.param)


class _ForH100(backend.Cuda):
    architectures = (90,)
    _failure = None


@pytest.fixture(scope="session")
def _cuda(_devices):
    library.register([backend.TARGET], "CUDA")
    return _ForH100()


@pytest.fixture(params=[None, "cuda"], ids=["default", "cuda"])
def backend_name(request, _cuda, monkeypatch):
    monkeypatch.delenv("FFBJAX_BACKEND", raising=False)
    monkeypatch.setitem(BACKENDS, "cuda", _cuda)
    return request.param
