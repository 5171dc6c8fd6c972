"""Lengths that are not powers of two. Users store rotated weights, so the matrices are pinned."""

import hashlib
import re
from pathlib import Path

import jax
import numpy as np
import pytest

from ffbjax import hadamard_matrix, wht
from ffbjax.hadamard import lengths, paley
from tests import oracles
from tests.helpers import assert_close, normal

PAGE = (Path(__file__).parents[2] / "docs" / "lengths.md").read_text()
# The page's table: widths, the factor's order, and its fingerprint.
ROWS = re.findall(r"^\| ([\d, ]+) \| (\d+) \| .* \| `(\w{12})` \|$", PAGE, re.MULTILINE)
WIDTHS = {int(width): int(order) for widths, order, _ in ROWS for width in widths.split(",")}
ORDERS = [m for m in range(4, 1025, 4) if m & (m - 1) and lengths._order(m) == m]


def fingerprint(*matrices):
    return hashlib.sha256(b"".join(np.asarray(m, np.int8).tobytes() for m in matrices)).hexdigest()[:12]


def test_the_documented_factors_are_the_ones_in_use():
    assert len(WIDTHS) == 19
    assert {width: lengths.built_in_factor(width).order for width in WIDTHS} == WIDTHS
    assert [fingerprint(lengths.built_in_factor(int(m)).matrix) for _, m, _ in ROWS] == [
        row[2] for row in ROWS
    ]
    assert ", ".join(map(str, ORDERS)) in " ".join(PAGE.split())


def test_every_factor_is_a_symmetric_hadamard_matrix_and_never_changes():
    matrices = [paley.matrix(order) for order in ORDERS]
    for matrix in matrices:
        rows = matrix.astype(np.float32)
        assert (abs(rows) == 1).all() and (rows == rows.T).all() and (rows[0] == 1).all()
        assert (rows @ rows.T == len(rows) * np.eye(len(rows))).all()
    assert fingerprint(*matrices) == "a5aa423b0e4f"


def test_order_twelve_is_the_one_that_eulers_criterion_gives():
    core = [[1 if pow(a + b, 5, 11) == 1 else -1 for b in range(11)] for a in range(11)]
    np.testing.assert_array_equal(hadamard_matrix(12), np.pad(core, ((1, 0), (1, 0)), constant_values=1))


@pytest.mark.parametrize("n", [12, 20, 28, 96])
def test_the_transform_of_the_identity_is_a_hadamard_matrix(backend, n):
    matrix = np.asarray(wht(np.eye(n), norm="backward", backend=backend))
    assert (abs(matrix) == 1).all()
    np.testing.assert_array_equal(matrix @ matrix.T, n * np.eye(n))


# Each construction on a prime and on a higher power of one, and the lengths at which the FFT's size changes.
@pytest.mark.parametrize("order", [204, 244, 252, 276, 340, 344, 500, 516, 1020])
@pytest.mark.parametrize(("length", "dtype"), [(1, "float32"), (4, "float64"), (32, "bfloat16")])
def test_large_factors_as_convolutions(variant, order, length, dtype):
    x = normal(19, order * length, dtype=dtype)
    expected = oracles.wht(x, factor=paley.matrix(order))
    x[5] = np.nan  # a neighbour in the same vector
    with jax.enable_x64():
        y = np.asarray(wht(x, norm="backward", backend="cpu"))
    assert_close(np.delete(y, 5, 0), np.delete(expected, 5, 0))


def test_a_large_matrix_has_exact_entries():
    np.testing.assert_array_equal(hadamard_matrix(344, dtype=int), paley.matrix(344))


@pytest.mark.parametrize("width", WIDTHS)
def test_model_widths(width):
    x = normal(3, width)
    assert_close(wht(x), oracles.wht(x, factor=paley.matrix(WIDTHS[width])) / np.sqrt(width))
