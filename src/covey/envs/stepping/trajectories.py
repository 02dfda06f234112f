"""Whole episodes that are kept step by step, so that they can be looked into and played again."""

import math
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.envs.spaces import masks
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping.checked_env import CheckedEnv
from covey.envs.stepping.episodes import Episode
from covey.errors import CoveyError
from covey.experience import Action, Leaves

# Of a leaf with more numbers, only the checksum, least, largest, mean and spread are kept.
LARGE = 4096

Choose = Callable[[Leaves], Action]  # from one observation to a batch of one action
Watch = Callable[[Leaves, bool, bool], None]  # sees each observation, with `terminal` and `last`


class SpentError(CoveyError):
    """A `Budget` is used up."""


class Budget:
    """So many steps, or more until its seconds are up. It never passes the two that are `most`."""

    def __init__(
        self,
        steps: float,
        seconds: float,
        most_steps: float = math.inf,
        most_seconds: float = math.inf,
        whole: "Budget | None" = None,
    ) -> None:
        self.used, self._began, self._whole = 0, time.monotonic(), whole
        self._limits, self.was_refused = (steps, seconds, most_steps, most_seconds), False

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def seconds_left(self) -> float:
        """Of the `most`."""
        return self._limits[3] - self.seconds

    def part(self, share: float) -> "Budget":
        """Of what is left."""
        spent = (self.used, self.seconds) * 2
        steps, seconds, *most = (share * (a - b) for a, b in zip(self._limits, spent, strict=True))
        return Budget(steps, seconds, most[0], most[1], self)

    def take(self) -> None:
        """One step."""
        (steps, seconds, most_steps, most_seconds), now = self._limits, self.seconds
        used = self.used + 1
        if (used > steps and now > seconds) or used > most_steps or now > most_seconds:
            self.was_refused = True
            raise SpentError
        own: Budget | None = self
        while own:
            own.used, own = own.used + 1, own._whole


class Trajectory(NamedTuple):
    seed: int
    seen: Leaves  # [T+1, ...], as `kept` gives each row
    action: Action  # [T, ...], in the policy's space
    reward: np.ndarray  # [T, *spec.reward_shape], that is learned from
    terminal: bool
    episode: Episode  # which is `capped` if it was cut
    seconds: float  # in the environment

    @property
    def length(self) -> int:
        return len(self.reward)

    def action_at(self, step: int) -> Action:
        return jax.tree.map(lambda leaf: leaf[step], self.action)


def generator(seed: int) -> np.random.Generator:
    """For the player of an episode. The environment draws from the seed itself."""
    return np.random.default_rng(seed).spawn(1)[0]


def chooser(spaces: Spaces, rng: np.random.Generator, wanted: Action = None) -> Choose:
    """Of random legal actions, or of the `wanted` one as far as that is legal."""
    spec = spaces.spec.action
    if wanted is not None and spaces.spec.acted:  # this copy may have more entities
        wanted = np.resize(wanted, spec.size)
        wanted = wanted % spec.choices.counts if spec.choices else wanted

    def choose(seen: Leaves) -> Action:
        action, mask = wanted, spaces.masks(seen)
        if wanted is None:
            action = masks.random_action(spec, mask, rng)
        elif mask is not None:
            action = masks.made_legal(spec, mask, wanted, masks.random_action(spec, mask, rng))
        if type(action) is np.ndarray:
            return action[None]
        return jax.tree.map(lambda x: x[None], action)

    return choose


def recorded(
    env: CheckedEnv,
    seed: int,
    choose: Choose,
    budget: Budget,
    most: float = math.inf,
    watch: Watch | None = None,
) -> Trajectory:
    """It is cut after the `most` steps, or where the budget ends. That must allow one step."""
    spaces, actions, rewards, terminal, last = env.spaces, list[Action](), [], False, False
    budget.take()
    began = time.perf_counter()
    arrays = env.reset(seed)
    seconds, rows = time.perf_counter() - began, []
    while True:
        rows.append(kept(spaces, seen := spaces.copied(arrays)))
        env.refuse_non_finite(() if terminal else seen)
        if watch:
            watch(seen, terminal, last)
        if last or len(actions) >= most or (actions and not _has_step(budget)):
            break
        actions.append(action := choose(seen))
        own, began = spaces.to_env(action)[0], time.perf_counter()
        arrays, reward, terminal, last = env.step(own)
        seconds += time.perf_counter() - began
        rewards.append(reward)
    taken = jax.tree.map(lambda *leaves: np.concatenate(leaves), *actions)
    columns = tuple(map(_stacked, zip(*rows, strict=True)))
    episode = env.episode._replace(capped=not last)
    return Trajectory(seed, columns, taken, np.array(rewards), terminal, episode, seconds)


class Step(NamedTuple):
    """Of an episode that is played again."""

    number: int  # of steps so far
    seen: Leaves  # as `kept` gives it
    reward: Any
    terminal: bool
    last: bool


def replayed(
    env: CheckedEnv,
    first: Trajectory,
    budget: Budget,
    edit: Callable[[Action, Leaves], Action] = lambda action, seen: action,
) -> Iterator[Step]:
    """The reset and each step, with the same seed and those actions as edited."""
    spaces, reward, terminal, last = env.spaces, 0.0, False, False
    arrays = env.reset(first.seed)
    for number in range(first.length + 1):
        seen = spaces.copied(arrays)
        yield Step(number, kept(spaces, seen), reward, terminal, last)
        if last or number == first.length:
            return
        budget.take()
        action = jax.tree.map(lambda leaf: leaf[None], edit(first.action_at(number), seen))
        arrays, reward, terminal, last = env.step(spaces.to_env(action)[0])


def kept(spaces: Spaces, seen: Leaves) -> Leaves:
    def summary(x: np.ndarray) -> np.ndarray:
        return np.array([zlib.crc32(x.tobytes()), x.min(), x.max(), x.mean(), x.std()], np.float64)

    pairs = zip(seen, spaces.spec.observation, strict=True)
    return tuple(
        x if x.size <= LARGE or field.role == "entity" else summary(x) for x, field in pairs
    )


def _stacked(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Entities may be padded further at one step than at another."""
    is_even = all(row.shape == rows[0].shape for row in rows)
    return np.stack(rows) if is_even else np.fromiter(rows, object)


def _has_step(budget: Budget) -> bool:
    try:
        budget.take()
    except SpentError:
        return False
    return True
