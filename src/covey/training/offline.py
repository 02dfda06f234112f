"""A collector whose rounds come from a dataset. Its workers only evaluate."""

import functools
import zlib
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np

from covey import seeds
from covey.acting.collector import Collector, Round, Scoring
from covey.acting.worker import Evaluate
from covey.envs.stepping.position import Position, Positions
from covey.envs.stepping.separate import Replaying
from covey.experience import Rollout
from covey.networks.policies import PolicyNetwork
from covey.seeds import Purpose


class Dataset:
    """Episodes laid end to end in a circle. Each array has a row for each observation."""

    def __init__(self, episodes: Iterable[Rollout]) -> None:
        def rows(episode: Rollout) -> Rollout:
            acted = episode.action, episode.reward, episode.signals
            action, reward, signals = jax.tree.map(
                lambda x: np.concatenate([x, np.zeros_like(x[:1])]), acted
            )
            return episode._replace(action=action, reward=reward, signals=signals, env=None)

        self._rows = jax.tree.map(lambda *x: np.concatenate(x)[:, 0], *map(rows, episodes))
        self.size = len(self._rows.first)
        self._starts = np.maximum.accumulate(np.arange(self.size) * self._rows.first)
        checksum = 0
        for leaf in jax.tree.leaves(self._rows):
            checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
        self.description = f"{(~self._rows.last).sum():,} steps with the checksum {checksum:08x}"

    @functools.cached_property
    def transitions(self) -> np.ndarray:
        """The rows that begin one."""
        return np.flatnonzero(~self._rows.last)

    @property
    def firsts(self) -> np.ndarray:
        return np.flatnonzero(self._rows.first)

    def rollout(self, starts: np.ndarray, length: int, frames: int) -> Rollout:
        """With a column from each of these rows on, and its frames stacked."""
        ids = (starts[None] + np.arange(length + 1)[:, None]) % self.size
        stacks = np.maximum(ids[..., None] + np.arange(1 - frames, 1), self._starts[ids, None])
        seen = self._rows.observation.map(lambda x: x[stacks if frames > 1 else ids])
        rest = jax.tree.map(lambda x: x[ids], self._rows._replace(observation=None))
        acted = {"action": rest.action, "reward": rest.reward, "signals": rest.signals}
        env = np.arange(len(starts), dtype=np.int32)
        return rest._replace(observation=seen, env=env, **jax.tree.map(lambda x: x[:-1], acted))


class DatasetCollector:
    """Each column begins at a random row, and goes on from round to round.

    Where a round counts as so many `updates`, each column is drawn anew.
    """

    def __init__(
        self,
        dataset: Dataset,
        like: Rollout,
        frames: int,
        seed: int,
        evaluating: Collector,
        updates: int | None,
    ) -> None:
        """Its rollouts have the shapes of the one that they are `like`."""
        self._dataset, self._like, self._frames = dataset, like, frames
        self._starts = seeds.generator(seed, Purpose.DATASET).integers(
            dataset.size, size=len(like.env)
        )
        self._evaluating, self._round, self._seed, self._updates = evaluating, 0, seed, updates

    def restore(self, positions: Positions, on_replay: Callable[[Replaying], None]) -> None:
        """The number of a round says where it begins."""

    def request(self, round_: int, policies: Sequence[PolicyNetwork]) -> None:
        self._round = round_

    def collect(self) -> Round:
        length = len(self._like.reward)
        starts = self._starts + self._round * length
        if self._updates:
            rng = seeds.generator(self._seed, Purpose.DATASET, self._round)
            starts = rng.choice(self._dataset.transitions, len(starts))
        rollout = self._dataset.rollout(starts, length, self._frames)
        rollout = rollout._replace(memory=self._like.memory)
        return Round(rollout, self._updates or int(rollout.valid.sum()), {}, True, 0.0, 0.0, set())

    def state(self) -> list[Position | None]:
        return [] if self._updates else [None] * len(self._starts)

    def evaluate(self, network: PolicyNetwork, tasks: Sequence[Evaluate]) -> Scoring:
        return self._evaluating.evaluate(network, tasks)
