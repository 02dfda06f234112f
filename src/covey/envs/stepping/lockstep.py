"""Rollouts from a vector environment, whose copies all step in one call and none can wait.

A rollout gives an episode's final observation a row. A copy that is reset within the same step
therefore gets a row ahead. The rollout ends when one column is full, and the rest are `paused`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from covey.envs.sources.copies import Copy
from covey.envs.sources.vector import Batched, Stepped, info_of
from covey.envs.spaces import checks, masks
from covey.envs.spaces.checks import FaultError, MisfitError
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping import measures
from covey.envs.stepping.episodes import Episode
from covey.envs.stepping.position import Position
from covey.envs.stepping.separate import first_fault
from covey.experience import Action, Leaves, Rollout, blank
from covey.seeds import SEED_RANGE


class Lockstep:
    """It serves an actor as `SeparateCopies` do. Its episodes cannot be restored."""

    def __init__(
        self,
        env: Copy,
        spaces: Spaces,
        numbers: Sequence[int],
        seed: int,
        positions: Sequence[Position | None],
        log_info: Sequence[str],
        clip_rewards: bool,
    ) -> None:
        self.copies, self._spaces, self._numbers = [env], spaces, numbers
        self._batched: Batched = env.unwrapped.batched  # type: ignore[attr-defined]
        self._clip, self._seed = clip_rewards, seed % SEED_RANGE
        self._measures = list(map(measures.Measure.named, log_info))
        self._running = [measures.Running() for _ in numbers]
        count = len(numbers)
        if self._batched.count != count:
            raise FaultError(
                f"{env.name} has {self._batched.count} copies, and should have {count}."
            )
        self._columns, self._finished = np.arange(count), list[Episode]()
        self._totals, self._lengths = np.zeros(count), np.zeros(count, int)
        self.exact, self.is_full = not any(positions), False
        self._previous = row = blank(spaces.spec.observation, spaces.spec, 0, numbers)
        self._rows = np.zeros(count, int)  # where each column stands
        self._ahead = np.full(count, not self.exact)  # it has been reset, and that lacks its row
        try:
            with env.calling():
                observation, info = self._batched.reset(self._seed)
            self.observation = self._checked(observation, info, np.zeros(count, bool))
        except MisfitError as misfit:
            raise self._fault(misfit) from None
        row.first[0], row.last[0] = self.exact, not self.exact
        self._write(self._columns, self.observation)
        for index, position in enumerate(positions):
            if position is not None:
                row.terminal[0, index], frames = position.terminal, spaces.spec.frames
                self._write(index, [x[-1] if frames > 1 else x for x in position.observation])
        self._last = row.last[0].copy()

    def catch_up(self, seconds: float) -> None:
        """There is nothing to replay."""

    def states(self) -> list[np.ndarray | None]:
        return [None] * len(self._numbers)

    @property
    def notices(self) -> set[str]:
        return set()

    def begin(self, length: int) -> Rollout:
        spec, old, at = self._spaces.spec, self._previous, (self._rows, self._columns)
        self._previous = new = blank(spec.observation, spec, length, self._numbers)
        for ours, theirs in zip(new.observation, old.observation, strict=True):
            ours[0] = theirs[at]
        new.first[0], new.last[0], new.terminal[0] = old.first[at], self._last, old.terminal[at]
        self._rows, self._acted = np.zeros_like(self._rows), list[np.ndarray]()
        self._place_resets()
        return new

    def step(self, t: int, actions: Action) -> tuple[Leaves, np.ndarray]:
        try:
            with self.copies[0].calling():
                given = self._batched.step(self._spaces.batch_to_env(actions))
            return self._recorded(actions, given)
        except MisfitError as misfit:
            raise self._fault(misfit) from None

    def finish(self, extras: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        rollout, length = self._previous, len(self._previous.reward)
        self._last = rollout.last[self._rows, self._columns]
        for column in np.flatnonzero(self._rows < length):
            row = self._rows[column]
            rollout.last[row:, column] = True
            for part in rollout.observation:
                part[row:, column] = part[row, column]
        # A row in which nothing acted gets the step before it, whose value is the nearest known.
        steps = np.zeros(rollout.reward.shape, int)
        steps[np.stack(self._acted), self._columns] = np.arange(len(self._acted))[:, None]
        steps = np.maximum.accumulate(steps)
        return {name: values[steps, self._columns] for name, values in extras.items()}

    def fault(self, limit: float, reward_limit: float) -> tuple[int, str] | None:
        found = first_fault(self._previous, self._spaces, limit, reward_limit)
        return found and (found[1], f"{found[2]}, some steps after a reset with seed {self._seed}")

    def take_finished(self) -> list[Episode]:
        finished, self._finished = self._finished, []
        return finished

    def _recorded(self, actions: Action, given: Stepped) -> tuple[Leaves, np.ndarray]:
        rollout, at = self._previous, (self._rows, self._columns)
        resetting = rollout.last[at]
        reward = np.where(resetting, 0, given.reward)
        terminal = given.terminated & ~resetting
        over = terminal | (given.truncated & ~resetting)
        jax.tree.map(lambda rows, row: rows.__setitem__(at, row), rollout.action, actions)
        rollout.reward[at] = reward.clip(-1, 1) if self._clip else reward
        if rollout.signals or self._measures:
            self._read_infos(given, ~resetting, over)
        self._acted.append(self._rows)
        self._rows = self._rows + 1
        shows_ends = self._batched.resets_later
        self.observation = self._checked(given.observation, given.info, over & shows_ends)
        self._write(self._columns, self.observation)
        at = (self._rows, self._columns)
        rollout.first[at], rollout.last[at], rollout.terminal[at] = resetting, over, terminal
        self._totals += reward
        self._lengths += ~resetting
        for index in over.nonzero()[0].tolist():
            self._end(index, given)
        self._place_resets()
        return self.observation, resetting if shows_ends else over

    def _read_infos(self, given: Stepped, stepped: np.ndarray, over: np.ndarray) -> None:
        signals = self._previous.signals
        is_at_ends = not signals and all(each.how == "last" for each in self._measures)
        for index in (over if is_at_ends else stepped).nonzero()[0].tolist():
            info = info_of(given.final_info if over[index] else given.info, index)
            for key, rows in signals.items():
                rows[self._rows[index], index] = checks.signal(key, info)
            for measure in self._measures:
                measure.include(self._running[index], [info] * (measure.key in info))

    def _end(self, index: int, given: Stepped) -> None:
        known, self._running[index] = measures.finished(self._running[index]), {}
        self._finished.append(Episode(float(self._totals[index]), int(self._lengths[index]), known))
        self._totals[index] = self._lengths[index] = 0
        if index in given.finals:
            arrays = self._spaces.split(given.finals[index], bool(given.terminated[index]))
            if self._spaces.spec.mask:
                self._spaces.include_mask(
                    arrays, info_of(given.final_info, index).get(masks.KEY), False
                )
            self._write(index, arrays)
            self._ahead[index] = True

    def _place_resets(self) -> None:
        length = len(self._previous.reward)
        if len(columns := (self._ahead & (self._rows < length)).nonzero()[0]):
            self._rows[columns] += 1
            self._write(columns, [part[columns] for part in self.observation])
            self._previous.first[self._rows[columns], columns], self._ahead[columns] = True, False
        self.is_full = self._rows.max() >= length

    def _write(self, columns: Any, arrays: Sequence[Any]) -> None:
        for part, value in zip(self._previous.observation, arrays, strict=True):
            part[self._rows[columns], columns] = value

    def _checked(self, observation: Any, info: Mapping[str, Any], ended: np.ndarray) -> Leaves:
        spaces = self._spaces
        arrays = spaces.split_batch(observation, ended)
        if not spaces.spec.mask:
            return tuple(arrays)
        rows = [list(row) for row in zip(*arrays, strict=True)]
        if spaces.view.action_mask == "method":
            with self.copies[0].calling():
                info = {masks.KEY: list(self._batched.action_masks())}
        for index, row in enumerate(rows):
            spaces.include_mask(row, info_of(info, index).get(masks.KEY), not ended[index])
        return tuple(map(np.stack, zip(*rows, strict=True)))

    def _fault(self, misfit: MisfitError) -> FaultError:
        name = self.copies[0].name
        return FaultError(f"{name} has a fault after a reset with seed {self._seed}. {misfit}")
