"""Steps a batch of environments in lockstep, and seeds every reset itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.envs.episodes import Episode
from covey.envs.position import Position
from covey.envs.spaces import Spaces
from covey.envs.tracking import Tracked
from covey.rollout import Observation, Rollout, blank
from covey.seeds import SEED_RANGE


class Stepper:
    def __init__(
        self,
        envs: Sequence[Tracked],
        spaces: Spaces,
        numbers: Sequence[int],
        first_seeds: Sequence[int],
        positions: Sequence[Position | None],
    ) -> None:
        self._envs, self._spaces, self._first_seeds = envs, spaces, first_seeds
        self._episodes = [position.episode if position else 0 for position in positions]
        self._finished: list[Episode] = []
        self.exact = True  # false if some environment could not be played back to its position
        # Its last row is where they all stand.
        self._previous = blank(spaces.spec.observation, spaces.spec, 0, numbers)
        for index, position in enumerate(positions):
            self._restore(index, position)

    @property
    def observation(self) -> Observation:
        """Of the row at which the next rollout begins."""
        return tuple(part[-1] for part in self._previous.observation)

    def begin(self, length: int) -> Rollout:
        """A rollout with only row 0 filled. Call `step` for each of its rows in turn."""
        spec = self._spaces.spec
        rollout = blank(spec.observation, spec, length, self._previous.env)
        for new, old in zip(_row_arrays(rollout), _row_arrays(self._previous), strict=True):
            new[0] = old[-1]
        self._previous = rollout
        self._began = list(self._episodes), [env.length for env in self._envs]
        return rollout

    def step(self, t: int, actions: np.ndarray) -> Observation:
        """Take the policy's actions at row t, fill row t + 1, and give its observation."""
        rollout, split = self._previous, self._spaces.split
        rollout.action[t] = actions
        row = [part[t + 1] for part in rollout.observation]
        ended, reward = rollout.last[t].tolist(), rollout.reward[t]
        for index, action in enumerate(self._spaces.to_env(actions)):
            env = self._envs[index]
            if ended[index]:
                self._episodes[index] += 1
                observation = self._reset(index)
                rollout.first[t + 1, index] = True
            else:
                observation, reward[index], terminal, last = env.step(action)
                if last:
                    rollout.last[t + 1, index] = True
                    rollout.terminal[t + 1, index] = terminal
                    self._finished.append(env.episode)
            for part, value in zip(row, split(observation), strict=True):
                part[index] = value
        return tuple(row)

    def place(self, row: int, index: int) -> tuple[int, int]:
        """For a row of this rollout: its episode's seed, and the steps since that reset."""
        episodes, lengths = self._began
        (resets,) = self._previous.first[1 : row + 1, index].nonzero()
        steps = row - 1 - int(resets[-1]) if len(resets) else lengths[index] + row
        return self._seed(index, episodes[index] + len(resets)), steps

    def take_finished(self) -> list[Episode]:
        finished, self._finished = self._finished, []
        return finished

    def close(self) -> None:
        for env in self._envs:
            env.env.close()

    def _seed(self, index: int, episode: int) -> int:
        return (self._first_seeds[index] + episode) % SEED_RANGE

    def _reset(self, index: int) -> Any:
        return self._envs[index].reset(self._seed(index, self._episodes[index]))

    def _restore(self, index: int, position: Position | None) -> None:
        row = self._previous
        if position is None:
            observation = self._spaces.checked(self._reset(index))
            row.first[0, index] = True
        else:
            observation = position.observation
            if self._spaces.spec.frames > 1:
                observation = tuple(stack[-1] for stack in observation)
            lost = not position.last and not self._play_back(index, position.actions, observation)
            self.exact &= not lost
            row.first[0, index] = position.actions is not None and not len(position.actions)
            row.last[0, index] = position.last or lost  # a lost episode counts as truncated
            row.terminal[0, index] = position.terminal
        for part, value in zip(row.observation, observation, strict=True):
            part[0, index] = value

    def _play_back(self, index: int, actions: np.ndarray | None, goal: Observation) -> bool:
        if actions is None:
            return False
        observation = self._reset(index)
        for action in self._spaces.to_env(actions):
            observation, _, _, last = self._envs[index].step(action)
            if last:
                return False
        return all(map(np.array_equal, self._spaces.checked(observation), goal))


def _row_arrays(rollout: Rollout) -> tuple[np.ndarray, ...]:
    return (*rollout.observation, rollout.first, rollout.last, rollout.terminal)
