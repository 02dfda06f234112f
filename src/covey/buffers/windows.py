"""Windows of consecutive rows from the replay buffer, and the n-step returns within them."""

from typing import NamedTuple

import numpy as np

from covey.spec import Status


class Window(NamedTuple):
    """L steps of one environment from each of N rows. It repeats its last row if it runs out."""

    ids: np.ndarray  # [L+1, N], by which the ring gives any other leaf of these rows
    reward: np.ndarray  # [L, N, ...]
    valid: np.ndarray  # [L, N], the row begins a transition
    cut: np.ndarray  # [L+1, N], a return goes no further than this row
    terminal: np.ndarray  # [L+1, N]
    status: np.ndarray | None = None  # [L+1, N, agents], of a team


class Returns(NamedTuple):
    reward: np.ndarray  # [T, N, ...], the discounted sum of k ≤ n rewards
    discount: np.ndarray  # [T, N], γ^k, or zero at a termination
    end: np.ndarray  # [T, N], the row to bootstrap from


def awaited(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """From two rows' statuses: whether one who acted still waits, and none needs its last value."""
    acted = before == Status.ACTING
    return (acted & (now == Status.WAITING)).any(-1) & ~(acted & (now == Status.TRUNCATED)).any(-1)


def n_step(window: Window, gamma: float, n: int, starts: int) -> Returns:
    """From each of the first `starts` rows, up to the end of its episode or of the window.

    A team's return goes on past n steps while an agent that acted in its first row is waiting.
    """
    reward, goes_on = window.reward[:starts].copy(), window.valid & ~window.cut[:-1]
    going = window.valid[:starts].copy()
    discount = np.full(going.shape, gamma, np.float32)
    end = np.arange(1, starts + 1, dtype=np.int32)[:, None].repeat(going.shape[1], 1)
    status = window.status
    waits = status is not None and (status == Status.WAITING).any()
    for k in range(1, len(goes_on) if waits else min(n, len(goes_on))):
        rows = min(starts, len(goes_on) - k)
        further = goes_on[k : k + rows] & (k < n)
        if status is not None and waits:
            further |= window.valid[k : k + rows] & awaited(status[:rows], status[k : k + rows])
        going[rows:] = False
        going[:rows] &= further
        later = np.where(going[:rows].T, discount[:rows].T * window.reward[k : k + rows].T, 0)
        reward[:rows] += later.T
        discount[going] *= gamma
        end += going
    return Returns(reward, discount * ~np.take_along_axis(window.terminal, end, 0), end)


def summed(values: np.ndarray, end: np.ndarray, gamma: float) -> np.ndarray:
    """A signal's discounted sums, [T, N, ...], over the steps of returns with those ends."""
    ahead = np.arange(len(values))[None] - np.arange(len(end))[:, None]  # [T, L]
    within = (ahead >= 0)[..., None] & (np.arange(len(values))[None, :, None] < end[:, None])
    weights = within * np.float32(gamma) ** np.maximum(ahead, 0, dtype=np.float32)[..., None]
    return np.einsum("tln,ln...->tn...", weights, values)


def span(steps: np.ndarray, gamma: float) -> np.ndarray:
    """The sum of the discounts of so many rewards."""
    return np.cumsum(gamma ** np.arange(steps.max()), dtype=np.float32)[steps - 1]
