"""Hindsight experience replay (Andrychowicz et al. 2017), with its "future" strategy."""

from collections.abc import Callable

import numpy as np

from covey.buffers.ring import Ring
from covey.errors import RunError
from covey.experience import GoalFunction, Goals, Observation, Transitions

_TRIES = 10  # for each pair that should be replaced
UNSEEN = float(np.finfo(np.float32).min)  # a best reward, before there is any


class Hindsight:
    """Knows each live row's episode. That follows from the ring's links, so it is never stored."""

    def __init__(self, ring: Ring, goals: Goals, frames: int, best: list[float] | None) -> None:
        """It keeps `best` up to date: the highest goal's reward of a step that went on, and of one
        that terminated. Without that list, only `compute_terminated` tells what ends an episode.
        """
        self._ring, self._goals, self._frames, self._best = ring, goals, frames, best
        self._episode = np.zeros(ring.capacity, np.int64)  # by slot: the id of its first row
        self._newest: dict[int, int] = {}  # each episode's row
        self.include(ring.oldest)

    def include(self, start: int) -> None:
        """The rows that have been appended from that id on."""
        ring = self._ring
        ids = np.arange(max(start, ring.oldest), ring.end)
        if not len(ids):
            return
        if self._best is not None and self._goals.terminated is None:
            self._note_ends(ids[ring.take("behind", ids) > 0], self._best)
        first = ring.earliest(ids[0])
        before = first - ring.take("behind", first)
        goes_on = (before < first) & (before >= ring.oldest)
        episode = np.where(goes_on, self._episode[before % ring.capacity], first)
        self._episode[ids % ring.capacity] = episode
        self._newest.update(zip(episode.tolist(), ids.tolist(), strict=True))
        if len(self._newest) > 2 * ring.capacity:
            self._newest = {key: row for key, row in self._newest.items() if row >= ring.oldest}

    def later(self, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """For each of these rows, one of the later ones of its episode, all alike likely."""
        capacity = self._ring.capacity
        episode = self._episode[ids % capacity]
        newest = np.array([self._newest[each] for each in episode.tolist()], np.int64)
        found, again = np.empty_like(ids), np.arange(len(ids))
        while len(again):  # other environments' rows lie between
            found[again] = rng.integers(ids[again] + 1, newest[again] + 1)
            again = again[self._episode[found[again] % capacity] != episode[again]]
        return found

    def paired(
        self,
        ids: np.ndarray,
        share: float,
        rng: np.random.Generator,
        draw: Callable[[int], np.ndarray] | None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """These rows, and for that share of them a later one that gives the new goal; else -1.

        While an agent has not touched an object, every later goal is achieved already, and such
        pairs teach it to keep away. Where they are over half, it tries to `draw` others for them.
        """
        (rows,) = np.nonzero(rng.random(len(ids)) < share)
        ids, later = ids.copy(), np.full(len(ids), -1)
        later[rows] = self.later(ids[rows], rng)
        if draw is None or not len(rows):
            return ids, later
        trivial = rows[self._is_achieved(ids[rows], later[rows])]
        if (excess := len(trivial) - len(rows) // 2) > 0:
            spare = draw(_TRIES * excess)
            goals = self.later(spare, rng)
            useful = np.flatnonzero(~self._is_achieved(spare, goals))[:excess]
            replaced = rng.choice(trivial, len(useful), replace=False)
            ids[replaced], later[replaced] = spare[useful], goals[useful]
        return ids, later

    def relabelled(self, batch: Transitions, later: np.ndarray, gamma: float) -> Transitions:
        """Single steps, aiming at what their `paired` rows achieved."""
        goals, (rows,) = self._goals, np.nonzero(later >= 0)
        later = later[rows]
        seen = self._ring.take("observation", later)
        is_real = self._is_real(later)
        rows, goal = rows[is_real], seen[goals.achieved][is_real]
        if not len(rows):
            return batch
        latest = (rows, -1) if self._frames > 1 else rows
        achieved, before = (
            batch.next_observation[i][latest] for i in (goals.achieved, goals.desired)
        )
        goal = goal.astype(before.dtype)
        # What the step paid beyond its goal's reward, such as a collision's penalty, stays.
        reward, discount = batch.reward.copy(), batch.discount.copy()
        reward[rows] += goals.reward(achieved, goal) - goals.reward(achieved, before)
        if not np.isfinite(reward).all():
            raise RunError("compute_reward gave a NaN or infinite value for a goal of --hindsight.")
        if ends := goals.terminated or self._end_at_goal():
            ended_otherwise = (discount[rows] == 0) & (ends(achieved, before) == 0)
            discount[rows] = np.where(ended_otherwise | (ends(achieved, goal) != 0), 0, gamma)

        def aiming(observation: Observation) -> Observation:
            leaves = list(observation)
            leaves[goals.desired] = leaves[goals.desired].copy()
            leaves[goals.desired][rows] = goal[:, None] if self._frames > 1 else goal
            return Observation(observation.names, leaves)

        return batch._replace(
            observation=aiming(batch.observation),
            next_observation=aiming(batch.next_observation),
            reward=reward,
            discount=discount,
        )

    def _is_real(self, ids: np.ndarray) -> np.ndarray:
        """An environment may end on None, which is stored as zeros and was never achieved."""
        is_real = ~self._ring.take("terminal", ids)
        for leaf in self._ring.take("observation", ids):
            is_real |= leaf.any(tuple(range(1, leaf.ndim)))
        return is_real

    def _note_ends(self, ids: np.ndarray, best: list[float]) -> None:
        goals, ring = self._goals, self._ring
        if len(ids := ids[self._is_real(ids)]):
            reward = goals.reward(ring.leaf(goals.achieved, ids), ring.leaf(goals.desired, ids))
            for kind, rows in enumerate([~(ended := ring.take("terminal", ids)), ended]):
                best[kind] = float(reward[rows].max(initial=best[kind]))

    def _end_at_goal(self) -> GoalFunction | None:
        """If real steps that came closer to their goals than any other have all terminated."""
        if self._best is None or not UNSEEN < self._best[0] < self._best[1]:
            return None
        going_on = self._best[0]
        return lambda achieved, desired: self._goals.reward(achieved, desired) > going_on

    def _is_achieved(self, ids: np.ndarray, later: np.ndarray) -> np.ndarray:
        """Whether each row is paid as much for the later one's goal as that one is."""
        goals = self._goals
        here, goal = (self._ring.leaf(goals.achieved, each) for each in (ids, later))
        return goals.reward(here, goal) >= goals.reward(goal, goal)
