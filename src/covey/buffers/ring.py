"""The replay buffer's rows: one flat ring, in which each observation is stored once."""

from typing import Any

import jax
import numpy as np

from covey.buffers.on_device import DeviceColumn
from covey.buffers.windows import Window
from covey.experience import HIDDEN_STATE, TD_ERROR, Action, Observation, Rollout
from covey.spec import Spec

Columns = dict[str, np.ndarray]  # a tree's leaves by their paths, such as "observation/0"

LINK_BYTES = 10  # of each row, beside its observation, action and reward
RECORDS = ("signals", "extras")  # of a rollout, each a dict with whatever it holds


class Ring:
    """Rows have ids that only increase. Row i lies at slot i % capacity until it is overwritten.

    A row holds an observation, and the action and reward that led to it from the row `behind` ids
    earlier (0 if it starts an episode). So a row never changes once written. An n-step return
    goes no further than a row marked `cut`. It holds one frame, and stacks follow the links back.

    It also holds that step's signals and the policy's extras, with zeros where it came without.
    For a recurrent policy a row also holds the hidden state before it, and `previous`, a link like
    `behind` that crosses from one episode to the next.

    Given a `device`, the networks' inputs lie there. The host needs the rest to draw rows.
    """

    def __init__(
        self,
        spec: Spec,
        capacity: int,
        hidden_size: int = 0,
        start: int = 0,
        device: jax.Device | None = None,
    ) -> None:
        self.capacity, self.end, self._start = capacity, start, start
        self._names, self._frames, self._longest_link = spec.names, spec.frames, 0
        self._status = next(iter(spec.places("status")), None)
        hidden_size *= len(spec.agents) or 1
        self.on_device = spec.places("input", "critic", "entity") if device else []
        observation = [
            DeviceColumn((capacity, *f.shape), f.dtype, device)
            if place in self.on_device
            else np.zeros((capacity, *f.shape), f.dtype)  # it gets memory only as it is written
            for place, f in enumerate(spec.observation)
        ]
        row: dict[str, Any] = {
            "observation": observation,
            "action": spec.action.zeros(capacity),
            "reward": np.zeros((capacity, *spec.reward_shape), np.float32),
            "terminal": np.zeros(capacity, bool),
            "cut": np.zeros(capacity, bool),
            "behind": np.zeros(capacity, np.int32),
            **{kind: {} for kind in RECORDS},
        }
        if hidden_size:
            row[HIDDEN_STATE] = np.zeros((capacity, hidden_size), np.float32)
            row["previous"] = np.zeros(capacity, np.int32)
        self._tree, self._columns = row, as_columns(row)
        # The inverse of each kind of link; 0 if no row follows.
        self._ahead = {name: np.zeros(capacity, np.int32) for name in ("behind", "previous")}

    @property
    def oldest(self) -> int:
        return max(self._start, self.end - self.capacity)

    def begins_transition(self, ids: np.ndarray) -> np.ndarray:
        """Whether each row has a successor, and still has all the frames of its stack."""
        has_successor = self._ahead["behind"][ids % self.capacity] > 0
        return has_successor & (self._stacks(ids)[:, 0] >= self.oldest)

    def earliest(self, start: int) -> np.ndarray:
        """For each row from that id on, the first of those rows that is of its episode."""
        ids = np.arange(start, self.end)
        before = ids - self.take("behind", ids)
        found = np.where(before >= start, before, ids)
        while ((further := found[found - start]) != found).any():
            found = further
        return found

    def frayed(self) -> np.ndarray:
        """The ids whose stacks reach back to a row that has been overwritten."""
        reach = (self._frames - 1) * self._longest_link
        ids = np.arange(self.oldest, min(self.oldest + reach, self.end))
        return ids[self._stacks(ids)[:, 0] < self.oldest]

    def make_room(self, rows: Columns) -> None:
        """For any signals and extras among these that it has not held before."""
        for name in rows.keys() - self._columns.keys():
            (kind, _, key), like = name.partition("/"), rows[name]
            if kind in RECORDS:
                column = np.zeros((self.capacity, *like.shape[1:]), like.dtype)
                self._tree[kind][key] = self._columns[name] = column

    def append(self, rows: Columns) -> np.ndarray:
        """Add at most `capacity` rows, and give the ids that now begin a transition."""
        ids = self.end + np.arange(len(rows["behind"]))
        slots = ids % self.capacity
        given = {"previous": rows["behind"]} | rows
        self.make_room(rows)
        for name, column in self._columns.items():
            column[slots] = given.get(name, 0)
        self.end += len(ids)
        self._longest_link = int(rows["behind"].max(initial=self._longest_link))
        if "previous" in self._columns:
            self._link(ids, given["previous"], self._ahead["previous"])
        return self._link(ids, rows["behind"], self._ahead["behind"])

    def rows(self, start: int, end: int) -> Columns:
        slots = np.arange(start, end) % self.capacity
        return {name: column[slots] for name, column in self._columns.items()}

    def window(self, ids: np.ndarray, length: int) -> Window:
        """From each of these rows on. Only a recurrent policy's crosses the end of an episode."""
        ahead = self._ahead["previous" if "previous" in self._columns else "behind"]
        rows = [ids]
        for _ in range(length):
            rows.append(rows[-1] + ahead[rows[-1] % self.capacity])
        ids = np.stack(rows)
        slots, columns = ids % self.capacity, self._columns
        return Window(
            ids=ids,
            reward=columns["reward"].take(slots[1:], axis=0),
            valid=(ids[1:] > ids[:-1]) & (columns["behind"].take(slots[1:]) > 0),
            cut=columns["cut"].take(slots),
            terminal=columns["terminal"].take(slots),
            status=None if self._status is None else self.leaf(self._status, ids),
        )

    def observation(self, ids: np.ndarray) -> Observation:
        """As the policy saw it, with its frames stacked."""
        ids = self._stacks(ids) if self._frames > 1 else ids
        return Observation(self._names, self.take("observation", ids))

    def leaf(self, number: int, ids: np.ndarray) -> np.ndarray:
        """One leaf of these rows' newest frames."""
        return self._tree["observation"][number].take(ids % self.capacity, axis=0)

    def action_before(self, ids: np.ndarray) -> Action:
        return self.take("action", ids)

    def take(self, name: str, ids: np.ndarray) -> Any:
        """That subtree of these rows."""
        slots = ids % self.capacity
        return jax.tree.map(lambda column: column.take(slots, axis=0), self._tree[name])

    def _link(self, ids: np.ndarray, back: np.ndarray, ahead: np.ndarray) -> np.ndarray:
        ahead[ids % self.capacity] = 0
        linked = (back > 0) & (ids - back >= self.oldest)
        starts = (ids - back)[linked]
        ahead[starts % self.capacity] = back[linked]
        return starts

    def _stacks(self, ids: np.ndarray) -> np.ndarray:
        """[..., frames], oldest first. An episode's first row stands for those before it."""
        rows = [ids]
        for _ in range(self._frames - 1):
            rows.append(rows[-1] - self._columns["behind"][rows[-1] % self.capacity])
        return np.stack(rows[::-1], axis=-1)


def as_columns(tree: dict[str, Any]) -> Columns:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def records_of(rollout: Rollout) -> dict[str, Any]:
    """Without the extras that replay uses up itself."""
    extras = {k: x for k, x in rollout.extras.items() if k not in (HIDDEN_STATE, TD_ERROR)}
    return {"signals": rollout.signals, "extras": extras}


def rows_of(rollout: Rollout, cut: np.ndarray, gaps: np.ndarray | None) -> Columns:
    """The rows of a rollout of single frames, time by time.

    `gaps`, [B], says how far each column's row 0 lies behind its row 1 if it is already stored.
    If it is None, row 0 is among the rows.
    """
    envs, valid = len(rollout.env), rollout.valid
    previous = np.full(valid.shape, envs, np.int32)
    previous[0] = envs if gaps is None else gaps
    led_to = {"action": rollout.action, "reward": rollout.reward} | records_of(rollout)
    led_to |= {"behind": valid * previous, "previous": previous}
    if HIDDEN_STATE in rollout.extras:
        led_to[HIDDEN_STATE] = np.where(valid[..., None], rollout.extras[HIDDEN_STATE], 0)
    own = {"observation": list(rollout.observation), "terminal": rollout.terminal, "cut": cut}
    if gaps is None:
        led_to = jax.tree.map(lambda x: np.concatenate([np.zeros_like(x[:1]), x]), led_to)
    else:
        own = jax.tree.map(lambda x: x[1:], own)
    return {k: x.reshape(len(x) * envs, *x.shape[2:]) for k, x in as_columns(led_to | own).items()}
