"""Fixtures that run the CUDA kernels on a card, and on the CPU."""

import sys

import jax
import pytest

from ffbjax.backends import BACKENDS, library
from ffbjax.backends.cuda import CUDA, compiler
from ffbjax.backends.cuda.backend import use_driver
from tests.cuda.emulator import Emulated


@pytest.fixture(scope="session")
def _emulator(pytestconfig):
    if sys.platform != "linux":
        pytest.skip("the mock driver needs Linux")
    if reason := BACKENDS["cpu"].why_not():
        pytest.skip(reason)
    return Emulated(pytestconfig.cache.mkdir("emulator"))


@pytest.fixture
def emulated(_emulator, monkeypatch):
    """The back end named "emulated", with new arrays placed on the CPU."""
    has_card = CUDA.why_not() is None
    monkeypatch.setitem(BACKENDS, "emulated", _emulator)
    use_driver(str(_emulator.path))
    with jax.default_device(jax.devices("cpu")[0]):
        yield _emulator
    if has_card:
        use_driver("libcuda.so.1")
    assert _emulator.variable("leaks")[0] == 0, "a launch left its context behind"


@pytest.fixture
def card():
    """The real back end."""
    if reason := CUDA.why_not():
        pytest.skip(reason)
    return CUDA


@pytest.fixture(params=["emulated", "card"])
def gpu(request):
    """Each of the two."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def nvrtc():
    try:
        compiler.architectures()
    except library.UnavailableError as error:
        pytest.skip(str(error))
