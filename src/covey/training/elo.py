"""Ratings on Elo's scale, from all of a run's matches at once (Bradley and Terry 1952)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RANDOM = -1  # the player who acts at random, and is rated 0
_POINTS = 400 / np.log(10)  # so that 400 more means odds of ten to one


class Match(NamedTuple):
    """Policies are known by their steps."""

    player: int
    opponent: int
    share: float  # of the games that the player won, with a draw as half
    games: int


def share_won(leads: Sequence[float]) -> float:
    """From each game's return less the other side's. The largest counts as one whole win."""
    return 0.5 + 0.5 * float(np.mean(leads) / (np.abs(leads).max() or 1))


def ratings(matches: Sequence[Sequence[float]]) -> dict[int, float]:
    """The likeliest ones. Each match counts one more draw, or a clean sweep would be infinite."""
    from scipy.optimize import minimize  # it would lengthen the start of every run
    from scipy.special import expit, log_expit

    table = np.array(matches, float)
    players, places = np.unique([RANDOM, *table[:, :2].ravel()], return_inverse=True)
    (one, other), games = places[1:].reshape(-1, 2).T, table[:, 3] + 1
    won = table[:, 2] * table[:, 3] + 0.5

    def surprise(strength: np.ndarray) -> tuple[float, np.ndarray]:
        lead = strength[one] - strength[other]
        excess = games * expit(lead) - won
        slope = np.bincount(one, excess, len(players)) - np.bincount(other, excess, len(players))
        return -(won * log_expit(lead) + (games - won) * log_expit(-lead)).sum(), slope

    strength = minimize(surprise, np.zeros(len(players)), jac=True, method="L-BFGS-B", tol=1e-12).x
    return {
        int(p): float(_POINTS * (s - strength[0])) for p, s in zip(players, strength, strict=True)
    }
