"""The strategies' rules in plain NumPy float64."""

import numpy as np
from scipy import stats


def mutate(parent, places, changes, low, high):
    """O'Connor's mutation loop: changes apply in order, and one that leaves the bounds is dropped."""
    child = np.array(parent, np.float64)
    for place, change in zip(places, changes, strict=True):
        if low <= child[place] + change <= high:
            child[place] += change
    return child


def hill_climb(loss, start, rng, generations, mutations=25, precision=25):
    """O'Connor's whole rule, on NumPy's own random numbers. Gives the final loss."""
    parent, cost = start, loss(start)
    for _ in range(generations):
        changes = 2 * np.exp(rng.uniform(-precision, 0, mutations)) * rng.choice([-1, 1], mutations)
        child = mutate(parent, rng.integers(len(parent), size=mutations), changes, -1, 1)
        if loss(child) < cost:
            parent, cost = child, loss(child)
    return cost


def normal_scores(losses):
    """Of norm 1, with the highest for the lowest loss."""
    scores = -stats.norm.ppf((stats.rankdata(losses) - 0.5) / len(losses))
    return scores / max(np.linalg.norm(scores), 1e-9)
