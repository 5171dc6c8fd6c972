"""The cases of `ffbjax check` on the emulated kernels, so that a failure on a card points at the card."""

import jax
import pytest

from ffbjax.selftest import cases, worker

UNTIMED = [case for case in (*cases.for_kernels(), *cases.common(devices=2)) if not case.copies]


@pytest.mark.slow
@pytest.mark.parametrize("case", UNTIMED, ids=lambda case: case.name)
def test_the_kernels_pass(emulated, case):
    assert worker.judge(case, emulated.name, jax.devices("cpu")[:2])["fault"] == ""
