"""The replay buffer of off-policy algorithms: so many updates for each step, drawn from a ring."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from covey.buffers import segments, windows
from covey.buffers.hindsight import UNSEEN, Hindsight
from covey.buffers.priorities import SumTree
from covey.buffers.protocol import Batches, Upgrade
from covey.buffers.ring import LINK_BYTES, Columns, Ring, as_columns, records_of, rows_of
from covey.buffers.segments import Segment
from covey.experience import (
    HIDDEN_STATE,
    TD_ERROR,
    Array,
    Goals,
    Observation,
    OffPolicy,
    Rollout,
    Sequences,
    Signals,
    Transitions,
)
from covey.spec import Spec, Status
from covey.system.memory import free_bytes, refuse_beyond_memory
from covey.system.storage import Stored, writing

PRIORITY_FLOOR = 1e-3  # added to |TD error|, so that every transition can be drawn again
_MAX_UPDATES, _MAX_BYTES = 64, 64_000_000  # of one compiled call
_MAX_WAIT = 512  # steps between an agent's turns, beyond which it is not learned from
_LEAST_ANEW = 1000  # steps of a new task, before updates go on
_DEMONSTRATIONS = "demonstrations"  # their folder, and their part of a header


@dataclass
class _Counters:
    imported: int = 0  # transitions that came from stored experience
    steps: int = 0  # transitions that came from the actors
    updates: int = 0
    tails: list[int] = field(default_factory=list)  # each environment's newest row, or -1
    top_priority: float = 1.0
    segments: list[Segment] = field(default_factory=list)
    best_rewards: list[float] = field(default_factory=lambda: [UNSEEN] * 2)  # see `Hindsight`
    paused_until: int = 0  # steps, before which too few rows of a new task have come


class Replay:
    def __init__(
        self,
        wanted: OffPolicy,
        spec: Spec,
        envs: int,
        rollout_length: int,
        goals: Goals | None = None,
        device: jax.Device | None = None,
    ) -> None:
        """A `device` is one that the rollouts come from, and whose memory the ring should use."""
        self._wanted, self._spec, self._goals, self._device = wanted, spec, goals, device
        self._row_bytes, self.row_steps = spec.row_bytes + LINK_BYTES, wanted.sequence
        self._row_bytes += 4 * wanted.hidden_size * (len(spec.agents) or 1)
        _refuse_too_large(wanted.capacity, self._row_bytes)
        self.ring = self._new_ring(0)
        self._demonstrations: Replay | None = None
        self._tree = None if wanted.priority_exponent is None else SumTree(wanted.capacity)
        self._counters = _Counters(tails=[-1] * envs)
        self._hindsight = self._new_hindsight()
        self._drawn = np.zeros(0, np.int64)
        self._round_steps = envs * rollout_length
        self._order = self._one_call()

    @property
    def warming_up(self) -> bool:
        return self._counters.imported + self._counters.steps < self._wanted.warmup_steps

    def change(self, wanted: Any, goals: Goals | None) -> None:
        ratio = wanted.updates_per_step / self._wanted.updates_per_step  # only from here on
        self._counters.updates = round(self._counters.updates * ratio)
        self._wanted, self._goals = wanted, goals
        self._order = self._one_call()
        self._hindsight = self._new_hindsight()
        if shown := self._demonstrations:
            shown.change(_never_evicting(wanted, shown.ring.capacity), goals)

    def forget(self) -> None:
        counters, wanted = self._counters, self._wanted
        self.ring = self._new_ring(self.ring.end)
        self._tree = self._tree and SumTree(wanted.capacity)
        counters.tails, counters.best_rewards = [-1] * len(counters.tails), [UNSEEN] * 2
        counters.paused_until = counters.steps + min(wanted.warmup_steps, _LEAST_ANEW)
        self._hindsight = self._new_hindsight()

    def example(self, rollout: Rollout) -> Batches:
        ids = np.zeros(self._order.size, np.int64)
        self.ring.make_room({name: x[0] for name, x in as_columns(records_of(rollout)).items()})
        self._share_columns()
        return Batches(self._data(ids, np.ones(len(ids), np.float32)), self._order)

    def add(self, rollout: Rollout) -> None:
        if not all(isinstance(leaf, np.ndarray) for leaf in rollout.observation):
            kept = {place: rollout.observation[place] for place in self.ring.on_device}
            others: Any = [None if i in kept else x for i, x in enumerate(rollout.observation)]
            rollout = jax.device_get(rollout._replace(observation=others))
            seen = (kept.get(i, x) for i, x in enumerate(rollout.observation))
            rollout = rollout._replace(observation=Observation(self._spec.names, seen))
        if self._spec.frames > 1:
            newest = rollout.observation.map(lambda stack: stack[:, :, -1])
            rollout = rollout._replace(observation=newest)
        envs = rollout.env.tolist()
        new = {self._counters.tails[env] < 0 for env in envs}
        paused = rollout.paused
        if len(set(envs)) == len(envs) and len(new) == 1 and not paused.any():
            self._add(rollout)
            return
        # In arrival order, one column may continue another. A paused one is shorter than the rest.
        timed = rollout._replace(env=None, memory=None, last=rollout.last & ~paused)
        for column, spare in enumerate(np.maximum(paused.sum(0) - 1, 0).tolist()):
            if spare < len(rollout.reward):
                part = jax.tree.map(itemgetter(np.s_[: -spare or None, [column]]), timed)
                self._add(part._replace(env=rollout.env[[column]]))

    def preload(self, experience: Iterable[Columns]) -> int:
        """Start from stored rows, which count towards the warm-up. Gives their transitions."""
        if self._wanted.demonstration_share:
            experience = list(experience)
            self._demonstrations = self._never_evicting(sum(len(e["behind"]) for e in experience))
        self._counters.imported += sum(map((self._demonstrations or self)._append, experience))
        return self._counters.imported

    def add_episodes(self, rollout: Rollout) -> None:
        """Whole ones of this run, in single frames, before any of the actors'."""
        rows, capacity = rows_of(rollout, rollout.last, None), self._wanted.capacity
        for start in range(0, len(rollout.last), capacity):
            part = {key: column[start : start + capacity] for key, column in rows.items()}
            self._counters.steps += self._append(part)

    def as_rollouts(self) -> Iterator[Rollout]:
        """What was preloaded, episode after episode, in rollouts of one column and one length."""
        ring = (self._demonstrations or self).ring
        length = max(min(_MAX_BYTES // (self._spec.frames * self._row_bytes), 4096), 1)
        earliest = ring.earliest(ring.oldest)
        order = ring.oldest + np.argsort(earliest, kind="stable")
        is_whole = ring.take("behind", earliest) == 0  # another would seem to terminate early
        for start in range(0, len(order) - 1, length):
            ids = order.take(start + np.arange(length + 1), mode="clip")  # the last row fills it up
            rollout = Rollout(
                observation=ring.observation(ids),
                action=ring.action_before(ids[1:]),
                reward=ring.take("reward", ids[1:]),
                first=ring.take("behind", ids) == 0,
                last=~ring.begins_transition(ids),
                terminal=ring.take("terminal", ids) & is_whole[ids - ring.oldest],
                extras=ring.take("extras", ids[1:]),
                signals=ring.take("signals", ids[1:]),
            )
            yield jax.tree.map(lambda x: x[:, None], rollout)._replace(env=np.zeros(1, np.int32))

    def batches(self, rng: np.random.Generator) -> Iterator[Batches]:
        counters, wanted = self._counters, self._wanted
        warmup = max(wanted.warmup_steps - counters.imported, 0)
        due = (counters.steps - warmup) * wanted.updates_per_step
        while counters.updates + len(self._order) <= due:
            counters.updates += len(self._order)
            if counters.steps <= counters.paused_until:
                continue
            self._drawn, data = self._mixed(rng, *self._order.shape)
            yield Batches(data, self._order)

    def feedback(self, td_errors: Array) -> None:
        if td_errors is None or self._tree is None:
            return
        own = len(self._drawn) // len(self._order)  # demonstrations come after them
        errors = (
            np.asarray(td_errors)
            .reshape(*self._order.shape, -1)[:, :own]
            .reshape(len(self._drawn), -1)
        )
        if self._wanted.wants_sequences:  # a sequence's is the largest of its transitions'
            errors = errors * self.ring.window(self._drawn, self.row_steps).valid.T
        self.prioritize(self._drawn, errors.max(1))

    def sample(
        self, rng: np.random.Generator, batches: int, size: int
    ) -> tuple[np.ndarray, Transitions | Sequences]:
        """Ids and their data for several batches, laid end to end."""
        ring, wanted = self.ring, self._wanted
        if self._tree is None:
            ids, weight = self._random_transitions(rng, batches * size), np.ones(batches * size)
        else:
            slots = self._tree.find(
                ((np.arange(size) + rng.random((batches, size))) / size).ravel()
            )
            ids = ring.oldest + (slots - ring.oldest) % ring.capacity
            priorities = self._tree.get(slots).reshape(batches, size)
            weight = (
                priorities.min(axis=1, keepdims=True) / priorities
            ) ** wanted.importance_exponent
        weight = weight.ravel().astype(np.float32)
        if self._hindsight is None:
            return ids, self._data(ids, weight)
        draw = None if self._tree else functools.partial(self._random_transitions, rng)
        ids, later = self._hindsight.paired(ids, wanted.hindsight_share, rng, draw)
        steps = self.transitions(ids, 1, wanted.gamma)._replace(weight=weight)
        return ids, self._hindsight.relabelled(steps, later, wanted.gamma)

    def transitions(self, ids: np.ndarray, n_step: int, gamma: float) -> Transitions:
        ring, window = self.ring, self.ring.window(ids, n_step)
        reward, discount, end = (x[0] for x in windows.n_step(window, gamma, n_step, starts=1))
        while (status := window.status) is not None and (length := len(window.reward)) < _MAX_WAIT:
            if not (windows.awaited(status[0], status[-1]) & (end == length)).any():
                break
            window = ring.window(ids, 2 * length)
            reward, discount, end = (x[0] for x in windows.n_step(window, gamma, n_step, starts=1))
        return Transitions(
            observation=ring.observation(ids),
            action=ring.action_before(window.ids[1]),
            reward=reward,
            discount=discount,
            next_observation=ring.observation(window.ids[end, np.arange(len(ids))]),
            weight=np.ones(len(ids), np.float32),
            span=windows.span(end, gamma),
            signals={k: x[0] for k, x in self._signals(window, end[None], gamma).items()},
            extras=ring.take("extras", window.ids[1]),
        )

    def sequences(self, ids: np.ndarray, length: int, n_step: int, gamma: float) -> Sequences:
        ring, window = self.ring, self.ring.window(ids, length)
        reward, discount, end = (
            x.swapaxes(0, 1) for x in windows.n_step(window, gamma, n_step, length)
        )
        return Sequences(
            observation=ring.observation(window.ids.T),
            action=ring.action_before(window.ids[1:].T),
            reward=reward,
            discount=discount,
            next_row=end,
            weight=window.valid.T.astype(np.float32),
            first=ring.take("behind", window.ids.T) == 0,
            terminal=window.terminal.T,
            hidden_state=ring.take(HIDDEN_STATE, ids) if self._wanted.hidden_size else None,
            span=windows.span(end - np.arange(length)[None], gamma),
            signals={k: x.swapaxes(0, 1) for k, x in self._signals(window, end.T, gamma).items()},
            extras=ring.take("extras", window.ids[1:].T),
        )

    def prioritize(self, ids: np.ndarray, td_errors: np.ndarray) -> None:
        if self._tree is None:
            return
        live = ids >= self.ring.oldest
        if self._spec.frames > 1:
            live &= self.ring.begins_transition(ids)
        priorities = (np.abs(td_errors[live]) + PRIORITY_FLOOR) ** self._wanted.priority_exponent
        self._tree.set(ids[live] % self.ring.capacity, priorities)
        self._counters.top_priority = float(priorities.max(initial=self._counters.top_priority))

    def save(self, directory: Path) -> Stored:
        ring, counters = self.ring, self._counters
        counters.segments = segments.write_new(directory, ring, counters.segments, self._row_bytes)
        header = asdict(counters) | {"oldest": ring.oldest, "end": ring.end}
        if self._demonstrations:
            with writing(directory):
                directory.mkdir(exist_ok=True)
            header[_DEMONSTRATIONS] = self._demonstrations.save(directory / _DEMONSTRATIONS).header
        if self._tree is None:
            return Stored({}, header)
        return Stored({"priorities": self._tree.get(self._live_slots())}, header)

    def restore(self, directory: Path, stored: Stored, upgrade: Upgrade) -> None:
        header = dict(stored.header)
        oldest, _ = header.pop("oldest"), header.pop("end")
        if kept := header.pop(_DEMONSTRATIONS, None):
            self._demonstrations = self._never_evicting(kept["end"])
            self._demonstrations.restore(directory / _DEMONSTRATIONS, Stored({}, kept), upgrade)
        self._counters = _Counters(**header)
        self.ring = self._new_ring(oldest)
        for rows in segments.read(directory, self._counters.segments, oldest, upgrade):
            self.ring.append(rows)
        self._hindsight = self._new_hindsight()
        if self._tree is not None:
            self._tree.set(self._live_slots(), stored.arrays["priorities"])

    def _signals(self, window: windows.Window, end: np.ndarray, gamma: float) -> Signals:
        each = self.ring.take("signals", window.ids[1:])
        return {name: windows.summed(values, end, gamma) for name, values in each.items()}

    def _share_columns(self) -> None:
        """So that demonstrations and own steps can lie in one batch."""
        if self._demonstrations is not None:
            for one, other in itertools.permutations([self.ring, self._demonstrations.ring]):
                one.make_room(other.rows(0, 0))

    def _new_ring(self, start: int) -> Ring:
        wanted = self._wanted
        return Ring(self._spec, wanted.capacity, wanted.hidden_size, start, self._device)

    def _new_hindsight(self) -> Hindsight | None:
        best = self._counters.best_rewards if self._spec.format >= 3 else None
        return self._goals and Hindsight(self.ring, self._goals, self._spec.frames, best)

    def _never_evicting(self, rows: int) -> "Replay":
        return Replay(_never_evicting(self._wanted, rows), self._spec, 1, 1, self._goals)

    def _one_call(self) -> np.ndarray:
        """The rows of its steps. Every call takes as many, so that only one shape is compiled."""
        wanted = self._wanted
        fitting = _MAX_BYTES // (2 * self._spec.frames * self._row_bytes * wanted.batch_size)
        due = round(wanted.updates_per_step * self._round_steps)
        updates = max(min(due, fitting, _MAX_UPDATES), 1)
        rows = wanted.batch_size // wanted.sequence
        return np.arange(updates * rows, dtype=np.int32).reshape(updates, rows)

    def _mixed(
        self, rng: np.random.Generator, batches: int, size: int
    ) -> tuple[np.ndarray, Transitions | Sequences]:
        """As `sample`, with demonstrations at the end of each batch. They have no ids."""
        if self._demonstrations is None:
            return self.sample(rng, batches, size)
        shown = self._wanted.demonstration_rows
        self._share_columns()
        ids, own = self.sample(rng, batches, size - shown)
        _, theirs = self._demonstrations.sample(rng, batches, shown)

        def joined(*parts: np.ndarray) -> np.ndarray:
            each = [part.reshape(batches, -1, *part.shape[1:]) for part in parts]
            return np.concatenate(each, axis=1).reshape(-1, *parts[0].shape[1:])

        return ids, jax.tree.map(joined, own, theirs)

    def _random_transitions(self, rng: np.random.Generator, count: int) -> np.ndarray:
        ids = self._random_rows(rng, count)
        while len(again := np.flatnonzero(~self.ring.begins_transition(ids))):
            ids[again] = self._random_rows(rng, len(again))
        return ids

    def _random_rows(self, rng: np.random.Generator, count: int) -> np.ndarray:
        oldest, end, recency = self.ring.oldest, self.ring.end, self._wanted.recency
        if not recency:
            return rng.integers(oldest, end, count)
        place = rng.power(1 + recency, count) * (end - oldest)
        return np.minimum(oldest + place.astype(np.int64), end - 1)

    def _data(self, ids: np.ndarray, weight: np.ndarray) -> Transitions | Sequences:
        wanted = self._wanted
        if not wanted.wants_sequences:
            return self.transitions(ids, wanted.n_step, wanted.gamma)._replace(weight=weight)
        sequences = self.sequences(ids, wanted.sequence, wanted.n_step, wanted.gamma)
        return sequences._replace(weight=sequences.weight * weight[:, None])

    def _add(self, rollout: Rollout) -> None:
        tails, columns = np.array(self._counters.tails), np.arange(len(rollout.env))
        before = tails[rollout.env]
        cut = rollout.last
        if self._spec.agents:  # an agent's return ends where it leaves
            cut = cut | (rollout.observation["status"] > Status.ACTING).any(-1)
        rows = rows_of(rollout, cut, None if before[0] < 0 else self.ring.end + columns - before)
        self._counters.steps += self._append(rows)
        tails[rollout.env] = self.ring.end - len(columns) + columns
        self._counters.tails = tails.tolist()
        if TD_ERROR in rollout.extras:
            count = rollout.valid.size
            starts = np.arange(self.ring.end - count, self.ring.end) - rows["behind"][-count:]
            valid = rollout.valid.ravel()
            self.prioritize(starts[valid], rollout.extras[TD_ERROR].ravel()[valid])

    def _append(self, rows: Columns) -> int:
        before, starts = self.ring.end, self.ring.append(rows)
        if self._hindsight:
            self._hindsight.include(before)
        if self._tree is not None:
            self._tree.set(np.arange(before, self.ring.end) % self.ring.capacity, 0.0)
            self._tree.set(starts % self.ring.capacity, self._counters.top_priority)
            self._tree.set(self.ring.frayed() % self.ring.capacity, 0.0)
        return len(starts)

    def _live_slots(self) -> np.ndarray:
        return np.arange(self.ring.oldest, self.ring.end) % self.ring.capacity


def _never_evicting(wanted: OffPolicy, rows: int) -> OffPolicy:
    return wanted._replace(capacity=rows, priority_exponent=None, recency=0.0)


def _refuse_too_large(capacity: int, row_bytes: int) -> None:
    fitting = int(float(f"{0.7 * free_bytes() / row_bytes:.1e}"))
    cure = f"--replay-capacity {fitting} would fit."
    refuse_beyond_memory(f"A replay buffer of {capacity:,} rows", capacity * row_bytes, cure)
