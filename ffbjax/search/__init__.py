"""Gradient-free training: a population of mutated children, scored under `vmap`. See docs/search.md."""

from ffbjax.search.entry import formed_leaves, minimize
from ffbjax.search.evosax import from_evosax
from ffbjax.search.hill_climb import HillClimb
from ffbjax.search.mirrored import Mirrored
from ffbjax.search.result import Result
from ffbjax.search.rollout import Moments, episodes
from ffbjax.search.state import FlatState, Info, State
from ffbjax.search.strategy import Strategy

__all__ = [
    "FlatState",
    "HillClimb",
    "Info",
    "Mirrored",
    "Moments",
    "Result",
    "State",
    "Strategy",
    "episodes",
    "formed_leaves",
    "from_evosax",
    "minimize",
]
