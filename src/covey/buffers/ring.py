"""Replay's rows: one flat ring, in which each observation is stored once."""

import numpy as np

from covey.rollout import Observation, Rollout, Transitions
from covey.spec import Spec

Columns = dict[str, np.ndarray]

LINK_BYTES = 10  # of each row, beside its observation, action and reward


class Ring:
    """Rows have ids that only increase. Row i lies at slot i % capacity until it is overwritten.

    A row holds an observation, and the action and reward that led to it from the row `behind` ids
    earlier (0 if it starts an episode). So a row never changes once written. An n-step return
    goes no further than a row marked `cut`. It holds one frame, and stacks follow the links back.
    """

    def __init__(self, spec: Spec, capacity: int, start: int = 0) -> None:
        self.capacity, self.end = capacity, start
        self._start, self._fields = start, len(spec.observation)
        self._frames, self._longest_link = spec.frames, 0
        shapes = {f"observation/{i}": (f.shape, f.dtype) for i, f in enumerate(spec.observation)}
        shapes |= {"action": ((spec.action.size,), spec.action.dtype)}
        shapes |= {"reward": (spec.reward_shape, "float32")}
        shapes |= {"terminal": ((), "bool"), "cut": ((), "bool"), "behind": ((), "int32")}
        # The system gives zeros their memory only as they are written.
        self._columns = {
            name: np.zeros((capacity, *shape), dtype) for name, (shape, dtype) in shapes.items()
        }
        self._ahead = np.zeros(capacity, np.int32)  # the inverse of `behind`; 0 if none follows

    @property
    def oldest(self) -> int:
        return max(self._start, self.end - self.capacity)

    def begins_transition(self, ids: np.ndarray) -> np.ndarray:
        """Whether each row has a successor, and still has all the frames of its stack."""
        return (self._ahead[ids % self.capacity] > 0) & (self._stacks(ids)[:, 0] >= self.oldest)

    def frayed(self) -> np.ndarray:
        """The ids whose stacks reach back to a row that has been overwritten."""
        reach = (self._frames - 1) * self._longest_link
        ids = np.arange(self.oldest, min(self.oldest + reach, self.end))
        return ids[self._stacks(ids)[:, 0] < self.oldest]

    def append(self, rows: Columns) -> np.ndarray:
        """Add at most `capacity` rows, and give the ids that now begin a transition."""
        ids = self.end + np.arange(len(rows["behind"]))
        slots = ids % self.capacity
        for name, column in self._columns.items():
            column[slots] = rows[name]
        self.end += len(ids)
        self._ahead[slots] = 0
        behind = rows["behind"]
        self._longest_link = int(behind.max(initial=self._longest_link))
        linked = (behind > 0) & (ids - behind >= self.oldest)
        starts = (ids - behind)[linked]
        self._ahead[starts % self.capacity] = behind[linked]
        return starts

    def rows(self, start: int, end: int) -> Columns:
        slots = np.arange(start, end) % self.capacity
        return {name: column[slots] for name, column in self._columns.items()}

    def transitions(self, ids: np.ndarray, n_step: int, gamma: float) -> Transitions:
        """From each of these rows, follow its episode for up to n steps."""
        columns, start = self._columns, ids % self.capacity
        first = slot = (start + self._ahead[start]) % self.capacity
        reward, discount = columns["reward"][slot], np.full(len(ids), gamma, np.float32)
        for _ in range(n_step - 1):
            gap = np.where(columns["cut"][slot], 0, self._ahead[slot])
            slot = (slot + gap) % self.capacity
            reward += np.where(gap, discount * columns["reward"][slot].T, 0).T
            discount[gap > 0] *= gamma
        return Transitions(
            observation=self._seen(start),
            action=columns["action"].take(first, axis=0),
            reward=reward,
            discount=discount * ~columns["terminal"][slot],
            next_observation=self._seen(slot),
            weight=np.ones(len(ids), np.float32),
        )

    def _seen(self, slots: np.ndarray) -> Observation:
        slots = self._stacks(slots) % self.capacity if self._frames > 1 else slots
        columns = (self._columns[f"observation/{i}"] for i in range(self._fields))
        return tuple(column.take(slots, axis=0) for column in columns)

    def _stacks(self, ids: np.ndarray) -> np.ndarray:
        """[N, frames], oldest first. An episode's first row stands for those before it."""
        rows = [ids]
        for _ in range(self._frames - 1):
            rows.append(rows[-1] - self._columns["behind"][rows[-1] % self.capacity])
        return np.stack(rows[::-1], axis=1)


def rows_of(rollout: Rollout, cut: np.ndarray, gaps: np.ndarray | None) -> Columns:
    """The rows of a rollout of single frames, time by time.

    `gaps`, [B], says how far each column's row 0 lies behind its row 1 if it is already stored.
    If it is None, row 0 is among the rows.
    """
    envs = len(rollout.env)
    behind = np.full(rollout.valid.shape, envs, np.int32)
    behind[0] = envs if gaps is None else gaps
    led_to = {"action": rollout.action, "reward": rollout.reward, "behind": rollout.valid * behind}
    if gaps is None:
        led_to = {name: np.concatenate([np.zeros_like(x[:1]), x]) for name, x in led_to.items()}
    own = {f"observation/{i}": part for i, part in enumerate(rollout.observation)}
    own |= {"terminal": rollout.terminal, "cut": cut}
    rows = led_to | {name: x if gaps is None else x[1:] for name, x in own.items()}
    return {name: x.reshape(len(x) * envs, *x.shape[2:]) for name, x in rows.items()}
