"""Paley's Hadamard matrices, symmetric and with ones in the first row and column.

Users store weights rotated by these matrices, so none may ever change. docs/lengths.md defines them.
"""

import itertools

import numpy as np
from numpy.typing import NDArray


def _prime_power(q: int) -> tuple[int, int] | None:
    """(p, k) such that q = p^k with p prime, if there are any."""
    prime = next((p for p in range(2, q + 1) if q % p == 0), None)
    return next(((prime, k) for k in range(1, q.bit_length() + 1) if prime and prime**k == q), None)


def exists(order: int) -> bool:
    """Whether one of the two constructions gives this order."""
    return order % 4 == 0 and bool(
        _prime_power(order - 1) or (order % 8 == 4 and _prime_power(order // 2 - 1))
    )


def _field(q: int) -> tuple[NDArray, NDArray, list[int]]:
    """GF(q): each element's digits, the value of each place, and the powers of the generator x.

    Element i is the polynomial whose coefficients are i's digits in base p, the constant term lowest.
    """
    factors = _prime_power(q)
    assert factors
    p, k = factors
    places = p ** np.arange(k + 1)
    digits = np.arange(q)[:, None] // places[:-1] % p

    # Modulo x^k + low(x), x times a polynomial is a shift and a subtraction. The first `low` for which
    # the powers of x are all q - 1 nonzero elements gives the field.
    for low in digits[1:]:
        times_x = (np.pad(digits[:, :-1], ((0, 0), (1, 0))) - digits[:, -1:] * low) % p @ places[:-1]
        powers = list(itertools.accumulate(range(q - 2), lambda power, _: times_x[power], initial=1))  # noqa: B023
        if set(powers) == set(range(1, q)):
            break
    return digits, places, powers


def _characters(q: int, sign: int) -> NDArray[np.int8]:
    """χ(a + sign·b) over GF(q): 1 at squares, 0 at zero, and -1 elsewhere."""
    digits, places, powers = _field(q)
    character = np.zeros(q, np.int8)
    character[powers[::2]], character[powers[1::2]] = 1, -1
    return character[(digits[:, None] + sign * digits[None]) % places[1] @ places[:-1]]


def cycle(order: int) -> list[list[int]]:
    """The rows of each power of the generator. Since χ(a ± b) = χ(b) χ(a / b ± 1), they form a circulant."""
    rows = 1 if _prime_power(order - 1) else 2
    return (rows * (1 + np.array(_field(order // rows - 1)[2]))[:, None] + np.arange(rows)).tolist()


def matrix(order: int) -> NDArray[np.int8]:
    """The matrix of an order that `exists`: by the first construction if it applies, else by the second."""
    border = ((1, 0), (1, 0))
    if _prime_power(order - 1):
        core = _characters(order - 1, 1)
        return np.pad(np.where(core == 0, np.int8(-1), core), border, constant_values=1)
    conference = np.pad(_characters(order // 2 - 1, -1), border, constant_values=1)
    conference[0, 0] = 0
    full = np.kron(conference, [[1, 1], [1, -1]]) + np.kron(conference == 0, [[1, -1], [-1, -1]])
    return (full * full[0] * full[:, :1]).astype(np.int8)
