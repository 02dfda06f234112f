"""Windows of consecutive rows from the replay buffer, and the n-step returns within them."""

from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """L steps of one environment from each of N rows. It repeats its last row if it runs out."""

    ids: np.ndarray  # [L+1, N], by which the ring gives any other leaf of these rows
    reward: np.ndarray  # [L, N, ...]
    valid: np.ndarray  # [L, N], the row begins a transition
    cut: np.ndarray  # [L+1, N], a return goes no further than this row
    terminal: np.ndarray  # [L+1, N]


class Returns(NamedTuple):
    reward: np.ndarray  # [T, N, ...], the discounted sum of k ≤ n rewards
    discount: np.ndarray  # [T, N], γ^k, or zero at a termination
    end: np.ndarray  # [T, N], the row to bootstrap from


def n_step(window: Window, gamma: float, n: int, starts: int) -> Returns:
    """From each of the first `starts` rows, up to the end of its episode or of the window."""
    reward, goes_on = window.reward[:starts].copy(), window.valid & ~window.cut[:-1]
    going = window.valid[:starts].copy()
    discount = np.full(going.shape, gamma, np.float32)
    end = np.arange(1, starts + 1, dtype=np.int32)[:, None].repeat(going.shape[1], 1)
    for k in range(1, min(n, len(goes_on))):
        rows = min(starts, len(goes_on) - k)
        going[rows:] = False
        going[:rows] &= goes_on[k : k + rows]
        later = np.where(going[:rows].T, discount[:rows].T * window.reward[k : k + rows].T, 0)
        reward[:rows] += later.T
        discount[going] *= gamma
        end += going
    return Returns(reward, discount * ~np.take_along_axis(window.terminal, end, 0), end)
