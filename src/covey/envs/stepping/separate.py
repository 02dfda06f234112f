"""Rollouts from separate copies, which are stepped one by one, seeded, and brought back."""

import re
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.envs.sources.copies import Copy
from covey.envs.spaces import checks, masks
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping.checked_env import NOT_FINITE, CheckedEnv
from covey.envs.stepping.episodes import Episode
from covey.envs.stepping.position import Position, Restore, Trace, checksum
from covey.errors import RunError, UsageError
from covey.experience import Action, Leaves, Rollout, blank
from covey.seeds import SEED_RANGE


class Replaying(NamedTuple):
    """How far the environments have come on the way back to their positions, in steps."""

    done: int
    total: int


class SeparateCopies:
    is_full = False  # before the rollout's last row

    def __init__(
        self,
        envs: Sequence[CheckedEnv],
        spaces: Spaces,
        numbers: Sequence[int],
        first_seeds: Sequence[int],
        positions: Sequence[Position | None],
        restore: Restore,
    ) -> None:
        """Call `catch_up` before the first rollout."""
        self.envs, self._spaces, self._first_seeds = list(envs), spaces, first_seeds
        self._episodes = [position.episode if position else 0 for position in positions]
        self._finished: list[Episode] = []
        self.exact = True  # false if some environment could not be brought back to its position
        self._mode, self._restoring = restore, dict[int, Iterator[None]]()
        self._replayed = self._to_replay = 0
        # Its last row is where they all stand.
        self._previous = row = blank(spaces.spec.observation, spaces.spec, 0, numbers)
        for index, position in enumerate(positions):
            observation: Sequence[Any]
            if position is None:
                observation, row.first[0, index] = self._reset(index), True
            else:
                observation = position.observation
                if spaces.spec.frames > 1:
                    observation = [stack[-1] for stack in observation]
                row.first[0, index], row.last[0, index] = position.first, position.last
                row.terminal[0, index] = position.terminal
                self.restore(index, position)
            for part, value in zip(row.observation, observation, strict=True):
                part[0, index] = value

    @property
    def observation(self) -> Leaves:
        """Of the row at which the next rollout begins."""
        return tuple(part[-1] for part in self._previous.observation)

    def restore(self, index: int, position: Position) -> None:
        """Have `catch_up` bring an environment to that row, which is this position."""
        traces = traces_to_replay(position, self._mode, index)
        self._to_replay += sum(trace.steps for trace in traces.values())
        self._restoring[index] = self._restored(index, position, traces)

    def catch_up(self, seconds: float = np.inf) -> Replaying | None:
        """Go on restoring for about so long. Gives None once all are at their positions."""
        deadline = time.monotonic() + seconds
        for index in list(self._restoring):
            for _ in self._restoring[index]:
                self._replayed += 1
                if time.monotonic() > deadline:
                    return Replaying(self._replayed, self._to_replay)
            del self._restoring[index]
        return None

    def begin(self, length: int) -> Rollout:
        """A rollout with only row 0 filled. Call `step` for each of its rows in turn."""
        spec = self._spaces.spec
        rollout = blank(spec.observation, spec, length, self._previous.env)
        for new, old in zip(_row_arrays(rollout), _row_arrays(self._previous), strict=True):
            new[0] = old[-1]
        self._previous = rollout
        self._began = list(self._episodes), [env.length for env in self.envs]
        return rollout

    def step(self, t: int, actions: Action) -> tuple[Leaves, np.ndarray]:
        """Take the policy's actions at row t, and fill row t + 1. Gives its frames and `first`."""
        rollout, envs = self._previous, self.envs
        if type(actions) is np.ndarray:  # a tree's functions are slow beside a fast environment
            rollout.action[t] = actions
        else:
            jax.tree.map(lambda rows, row: np.copyto(rows[t], row), rollout.action, actions)
        row = [part[t + 1] for part in rollout.observation]
        ended, reward = rollout.last[t].tolist(), rollout.reward[t]
        lone, signals = row[0] if len(row) == 1 else None, rollout.signals.items()
        if self._spaces.spec.acted:  # each copy's action has its own size
            own = [env.spaces.to_env(actions[i : i + 1])[0] for i, env in enumerate(envs)]
        else:
            own = self._spaces.to_env(actions)  # type: ignore[assignment]
        for env, action, is_over in zip(envs, own, ended, strict=True) if envs[0].announce else ():
            if env.announce and not is_over:
                env.announce(action)
        for index, action in enumerate(own):
            if ended[index]:
                self._episodes[index] += 1
                arrays = self._reset(index)
                rollout.first[t + 1, index] = True
            else:
                arrays, reward[index], terminal, last = envs[index].step(action)
                for key, rows in signals:
                    rows[t, index] = envs[index].signal(key)
                if last:
                    rollout.last[t + 1, index] = True
                    rollout.terminal[t + 1, index] = terminal
                    self._finished.append(envs[index].episode)
            if lone is not None:  # the loop below costs more than all the checks
                lone[index] = arrays[0]
            else:
                for part, value in zip(row, arrays, strict=True):
                    part[index] = value
        return tuple(row), rollout.first[t + 1]

    def finish(self, extras: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """From a value for each step to one for each row."""
        return extras

    def fault(self, limit: float, reward_limit: float) -> tuple[int, str] | None:
        """The first value in this rollout that is not finite, or is over its limit in size.

        Gives its environment's column, and the value with its place.
        """
        if (found := first_fault(self._previous, self._spaces, limit, reward_limit)) is None:
            return None
        row, index, fault = found
        seed, step = self._place(row, index)
        return index, f"{fault}, at step {step} of the episode with seed {seed}"

    def states(self) -> list[np.ndarray | None]:
        """Each environment's own, if it is restored from that."""
        return [_state_of(env) if self._mode == "state" else None for env in self.envs]

    @property
    def notices(self) -> set[str]:
        return set().union(*(env.notices for env in self.envs))

    @property
    def copies(self) -> list[Copy]:
        return [env.copy for env in self.envs]

    def take_finished(self) -> list[Episode]:
        finished, self._finished = self._finished, []
        return finished

    def _place(self, row: int, index: int) -> tuple[int, int]:
        """For a row of this rollout: its episode's seed, and the steps since that reset."""
        episodes, lengths = self._began
        (resets,) = self._previous.first[1 : row + 1, index].nonzero()
        steps = row - 1 - int(resets[-1]) if len(resets) else lengths[index] + row
        return self._seed(index, episodes[index] + len(resets)), steps

    def _seed(self, index: int, episode: int) -> int:
        return (self._first_seeds[index] + episode) % SEED_RANGE

    def _reset(self, index: int) -> list[Any]:
        return self.envs[index].reset(self._seed(index, self._episodes[index]))

    def _restored(self, index: int, position: Position, traces: dict[int, Trace]) -> Iterator[None]:
        """Yields after each step that it takes."""
        if self._mode == "state" and position.state is not None:
            self.envs[index].load(position.state)
            if not self.exact and self._spaces.is_masked:
                self.begin(0).last[0, index] = True  # the stored mask may no longer hold
            return
        arrived = False
        for episode, trace in traces.items():
            over = position.last or episode < position.episode
            arrays = yield from self._replay(index, episode, trace, over)
            arrived = arrays is not None and (over or self._is_at(index, arrays))
            self.exact &= arrived
        if not position.last and not (arrived and position.episode in traces):
            self.exact = False
            self.begin(0).last[0, index] = True  # a lost episode counts as truncated

    def _replay(
        self, index: int, episode: int, trace: Trace, over: bool
    ) -> Generator[None, None, list[Any] | None]:
        """Gives the observation that it ends on, unless its rewards or its end differ."""
        env, total, last = self.envs[index], 0, False
        arrays = env.reset(self._seed(index, episode))
        for step, action in enumerate(env.spaces.to_env(trace.actions)):
            if last or not self._is_legal(arrays, trace, step):
                return None
            arrays, reward, _, last = env.step(action)
            total = checksum(reward, total)
            yield
        return arrays if last == over and trace.checksum in (None, total) else None

    def _is_legal(self, arrays: list[Any], trace: Trace, step: int) -> bool:
        """An environment that does not repeat may now forbid what it once allowed."""
        spaces = self._spaces
        if not spaces.is_masked:
            return True
        action = jax.tree.map(lambda actions: actions[step], trace.actions)
        return masks.is_legal(spaces.spec.action, spaces.masks(spaces.copied(arrays)), action)

    def _is_at(self, index: int, arrays: list[Any]) -> bool:
        pairs = zip(arrays, self.observation, strict=True)
        return all(np.array_equal(np.asarray(a, part.dtype), part[index]) for a, part in pairs)


def first_fault(
    rollout: Rollout, spaces: Spaces, limit: float, reward_limit: float
) -> tuple[int, int, str] | None:
    """The row, the column and the text of a value that is not finite, or is over its limit."""
    floats = [part for part in rollout.observation if part.dtype.kind == "f"]
    if _within(rollout.reward, reward_limit) and all(_within(part, limit) for part in floats):
        return None
    for part in floats:  # a termination's observation is not learned from
        ends = part[rollout.terminal]
        part[rollout.terminal] = np.where(np.isfinite(ends) & checks.beyond(ends, limit), 0, ends)
    for row, index in np.ndindex(rollout.first.shape):
        fault = spaces.out_of_range([a[row, index] for a in rollout.observation], limit)
        if row and not _within(paid := rollout.reward[row - 1, index], reward_limit):
            fault = fault or f"{paid!s} as its reward"
        if fault:
            return row, index, fault
    return None


def refusal(name: str, env: int, fault: str) -> RunError:
    cure = NOT_FINITE
    if not {"nan", "inf"} & set(re.findall("[a-z]+", fault.partition(" as its")[0])):
        cure = "Its square overflows the statistics. Have the environment clip it."
    return RunError(f"{name} (environment {env}) gave {fault}. {cure}")


def traces_to_replay(position: Position, restore: Restore, column: int) -> dict[int, Trace]:
    """By episode. One that is over is only a check, which an actor's first environment makes."""
    if restore == "reset":
        return {}
    if position.last:
        wanted = {position.episode: None if column else position.trace}
    else:
        wanted = {position.episode - 1: position.earlier, position.episode: position.trace}
    return {episode: trace for episode, trace in wanted.items() if trace is not None}


def _state_of(env: CheckedEnv) -> np.ndarray | None:
    try:
        return env.save()
    except UsageError as error:
        env.notices.add(
            f"{error} Training goes on, but a resume will not be exact unless that is mended or"
            " the run uses --restore replay."
        )
        return None


def _within(array: np.ndarray, limit: float) -> bool:
    return -limit < float(array.min(initial=0)) and float(array.max(initial=0)) < limit


def _row_arrays(rollout: Rollout) -> tuple[np.ndarray, ...]:
    return (*rollout.observation, rollout.first, rollout.last, rollout.terminal)
