"""A controller's episode as a rollout, to clone it from and to replay.

A clone that has seen only where the controller goes cannot find its way back from a mistake. So
the episodes are disturbed, some more than others, and keep what the controller asked for
(Laskey et al. 2017).
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from covey.envs.spaces import masks
from covey.envs.stepping.checked_env import CheckedEnv
from covey.experience import Action, Leaves, Observation, Rollout, join_action, split_action

ASKED = "asked"  # the extra with the controller's own actions
_NOISE = 0.2  # at most, of a continuous action whose bounds are ±1
_AT_RANDOM = 0.2  # at most, the share of choices


class Tape:
    def __init__(self, env: CheckedEnv, seed: int) -> None:
        self._env, self._rng = env, np.random.default_rng(seed).spawn(2)[1]
        self._strength = self._rng.random()
        self._seen, self._steps = list[Leaves](), list[Any]()

    def step(self, seen: Leaves, action: Any) -> tuple[list[Any], Any, bool, bool]:
        """In place of the environment's."""
        env, spaces = self._env, self._env.spaces
        asked = spaces.where_present(spaces.checked_action(action), seen)
        taken = self._disturbed(seen, asked)
        given = env.step(spaces.to_env(jax.tree.map(lambda leaf: leaf[None], taken))[0])
        signals = {key: np.float32(env.signal(key)) for key in spaces.spec.signals}
        self._seen.append(seen)
        self._steps.append((taken, np.float32(given[1]), {ASKED: asked}, signals))
        return given

    def rollout(self, final: Leaves, terminal: bool) -> Rollout:
        """Of one column. A termination's observation is unchecked, and is not learned from."""
        final = tuple(np.nan_to_num(part, posinf=0, neginf=0) for part in final)
        seen, (action, reward, extras, signals) = map(_column, ([*self._seen, final], self._steps))
        rows = np.arange(len(reward) + 1)[:, None]
        last, observation = rows == len(reward), Observation(self._env.spaces.spec.names, seen)
        return Rollout(
            observation, action, reward, rows == 0, last, last & terminal, extras, signals=signals
        )

    def _disturbed(self, seen: Leaves, asked: Action) -> Action:
        spaces, rng = self._env.spaces, self._rng
        kind = spaces.spec.action
        choices, continuous = split_action(kind, asked)
        if choices is not None and rng.random() < self._strength * _AT_RANDOM:
            choices, _ = split_action(kind, masks.random_action(kind, spaces.masks(seen), rng))
        if kind.continuous:
            most = 1 if kind.continuous.bounded else np.inf
            noise = rng.normal(0, self._strength * _NOISE, continuous.shape)
            continuous = (continuous + noise).clip(-most, most).astype(np.float32)
        return join_action(choices, continuous)


def end_to_end(episodes: Sequence[Rollout]) -> Rollout:
    """Rollouts of one column as one. An episode's last row gets a step that means nothing."""

    def joined(*parts: np.ndarray) -> np.ndarray:
        if len(parts[0]) == len(episodes[0].last):
            return np.concatenate(parts)
        return np.concatenate([x for part in parts for x in (part, part[-1:])][:-1])

    return jax.tree.map(joined, *episodes)


def _column(rows: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves)[:, None], *rows)
