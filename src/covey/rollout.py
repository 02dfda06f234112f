"""The one record of experience that actors make and buffers take."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from covey.spec import Field, Spec

Array: TypeAlias = Any  # NumPy's on an actor, JAX's inside an update
Observation: TypeAlias = tuple[Array, ...]  # an array for each of the spec's fields

# An algorithm's metric, or a policy's extra, with a value for each row. Replay draws by it.
TD_ERROR = "td_error"


class Rollout(NamedTuple):
    """T rows of acting in each of B environments.

    An episode's final observation has a row of its own, flagged `last`. The action and reward in
    that row mean nothing, and the next row is the `first` of a new episode. Row T of one rollout
    is row 0 of the next.
    """

    observation: Observation  # [T+1, B, ...], raw and in its own dtype
    action: Array  # [T, B, A], in the policy's space
    reward: Array  # [T, B], or for a team [T, B, agents]
    first: Array  # [T+1, B]
    last: Array  # [T+1, B], whether by termination or by a time limit
    terminal: Array  # [T+1, B], nothing can follow, so the value here is zero
    extras: dict[str, Array]  # [T, B, ...], whatever the policy emitted beside its action
    env: Array = None  # [B], which of the run's environments each column is
    memory: Array | None = None  # [B, M], a recurrent policy's state before row 0

    @property
    def valid(self) -> Array:
        """[T, B]: the rows that begin a real transition."""
        return ~self.last[:-1]


def blank(fields: Sequence[Field], spec: Spec, length: int, envs: Sequence[int]) -> Rollout:
    """A rollout of zeros with these fields, to be filled."""
    rows = (length + 1, len(envs))
    return Rollout(
        observation=tuple(np.zeros(rows + part.shape, part.dtype) for part in fields),
        action=np.zeros((length, len(envs), spec.action.size), spec.action.dtype),
        reward=np.zeros((length, len(envs), *spec.reward_shape), np.float32),
        first=np.zeros(rows, bool),
        last=np.zeros(rows, bool),
        terminal=np.zeros(rows, bool),
        extras={},
        env=np.array(envs, np.int32),
    )


def side_by_side(rollouts: Sequence[Rollout]) -> Rollout:
    """Join rollouts of the same length along the environments' axis."""
    if len(rollouts) == 1:
        return rollouts[0]
    observations, *arrays, extras, envs, memories = zip(*rollouts, strict=True)
    return Rollout._make(
        [
            tuple(np.concatenate(parts, axis=1) for parts in zip(*observations, strict=True)),
            *(np.concatenate(parts, axis=1) for parts in arrays),
            {name: np.concatenate([each[name] for each in extras], axis=1) for name in extras[0]},
            np.concatenate(envs),
            None if memories[0] is None else np.concatenate(memories),
        ]
    )


class Fresh(NamedTuple):
    """An algorithm's request for each rollout once, shuffled into minibatches."""

    epochs: int
    batch_size: int
    lag: int = 0  # how many rounds the actors may run ahead of the learner
    sequence: int = 1  # consecutive steps that `prepare` puts in one row; it divides a rollout
    arrival_order: bool = False  # take whichever actors finish first


class Replayed(NamedTuple):
    """An algorithm's request for transitions drawn from replay."""

    capacity: int
    batch_size: int
    updates_per_step: float
    warmup_steps: int
    n_step: int
    gamma: float
    lag: int
    priority_exponent: float | None = None  # None draws uniformly
    importance_exponent: float = 0.0
    arrival_order: bool = False


class Transitions(NamedTuple):
    """N draws from replay, each spanning k ≤ n steps."""

    observation: Observation  # [N, ...]
    action: Array  # [N, A]
    reward: Array  # [N], the discounted sum of the k rewards
    discount: Array  # [N], γ^k, or zero if the episode terminated
    next_observation: Observation  # [N, ...], k steps later
    weight: Array  # [N], corrects for drawing by priority
