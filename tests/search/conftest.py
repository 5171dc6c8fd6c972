import pytest

from ffbjax import search
from tests.search.problems import CrossEntropy

STRATEGIES = {
    "climb": search.HillClimb(population=6, mutations=2, precision=6),
    "mirrored": search.Mirrored(population=22),
    "users": CrossEntropy(population=16),
}


# evosax is slow to compile; test_evosax.py has its quick tests.
@pytest.fixture(params=[*STRATEGIES, pytest.param("evosax", marks=pytest.mark.slow)])
def strategy(request):
    """Every test that takes this is part of the contract that all strategies keep."""
    if request.param == "evosax":
        return search.from_evosax(pytest.importorskip("evosax.algorithms").CMA_ES, population=12)
    return STRATEGIES[request.param]
