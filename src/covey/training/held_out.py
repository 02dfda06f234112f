"""With no environment to score in: how a run does on a part of its dataset that it never learns."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.algorithms.protocol import Metrics, Progress
from covey.envs.spaces.translation import Spaces
from covey.errors import UsageError
from covey.experience import Rollout, from_origins, split_action
from covey.networks.statistics import masked_mean
from covey.training.offline import Dataset

PREFIX = "held_out/"
_EVERY, _ROWS, _RECURRENT_STEPS = 10, 4096, 64


def split(episodes: Iterable[Rollout]) -> tuple[Dataset, Dataset]:
    """Every tenth episode is held out. If that is not about a tenth, the last tenth of each is."""
    every = list(episodes)
    lengths = [len(x.reward) for x in every]
    if 0.5 < _EVERY * sum(lengths[_EVERY - 1 :: _EVERY]) / sum(lengths) < 2:
        kept = (x for number, x in enumerate(every, 1) if number % _EVERY)
        return Dataset(kept), Dataset(every[_EVERY - 1 :: _EVERY])
    cuts = [len(x.reward) - len(x.reward) // _EVERY for x in every]
    held = [_part(x, cut, len(x.reward)) for x, cut in zip(every, cuts, strict=True)]
    if not (held := [x for x in held if len(x.reward)]):
        raise UsageError(f"The dataset needs {_EVERY} episodes, or one of {_EVERY} steps.")
    return Dataset(_part(x, 0, cut) for x, cut in zip(every, cuts, strict=True)), Dataset(held)


def _part(episode: Rollout, start: int, end: int) -> Rollout:
    steps, rows = len(episode.reward), np.arange(start, end + 1)[:, None]
    own = jax.tree.map(lambda x: x[start : end + len(x) - steps], episode._replace(env=None))
    return own._replace(first=rows == start, last=rows == end)


class Examiner:
    """It measures on the same rows each time."""

    def __init__(self, held: Dataset, algorithm: Any, spaces: Spaces, rows: int) -> None:
        rng, rows = np.random.default_rng(0), min(rows, _ROWS)
        if dict(algorithm).get("recurrent"):
            starts, length = rng.choice(held.firsts, -(-rows // _RECURRENT_STEPS)), _RECURRENT_STEPS
        else:
            starts, length = rng.choice(held.transitions, rows), 1
        rollout = held.rollout(starts, length, spaces.view.frames)
        self._rollout = from_origins(spaces.spec.origins, rollout)
        self._measured = jax.jit(functools.partial(_measured, algorithm, spaces))

    def __call__(self, state: Any) -> dict[str, float]:
        return {PREFIX + k: float(x) for k, x in self._measured(state, self._rollout).items()}


def _measured(algorithm: Any, spaces: Spaces, state: Any, rollout: Rollout) -> Metrics:
    network, valid = algorithm.policy(state, Progress(1.0)), rollout.valid.ravel()
    inputs = network.encoder.of_rollout(rollout)
    memory = network.torso.empty_memory(valid.size // len(rollout.reward))
    features, _ = network.torso.unroll(inputs, rollout.first, memory)
    given = [features] if inputs.mask is None else [features, inputs.mask]
    own = network.head.greedy(*(jax.lax.collapse(x[:-1], 0, 2) for x in given))
    logged = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), rollout.action)
    (choices, ours), (theirs, numbers) = (
        split_action(spaces.spec.action, x) for x in (own, logged)
    )
    found = algorithm.errors(state, rollout)
    if choices is not None:
        found["other_choice"] = masked_mean((choices != theirs).any(-1).astype("f"), valid)
    if numbers is not None:
        distance, spread = (
            masked_mean(((numbers - x) ** 2).mean(-1), valid)
            for x in (ours, numbers.mean(0, where=valid[:, None], keepdims=True))
        )
        found["action_distance"] = jnp.sqrt(distance / jnp.maximum(spread, 1e-6))
    return found


def lines(errors: dict[str, float], learned: dict[str, float]) -> list[str]:
    """For a run's end."""
    found = ["There is no environment, so the policy has no score. Only a trial can give it one."]
    if (share := errors.get(f"{PREFIX}other_choice")) is not None:
        found.append(f"On held-out steps, it chooses otherwise than the log in {share:.1%}.")
    if (share := errors.get(f"{PREFIX}action_distance")) is not None:
        found.append(
            f"On held-out steps, its actions lie {share:.2f} of the logged ones' spread from those."
        )
    if (error := errors.get(f"{PREFIX}td_error")) is not None and "td_error" in learned:
        found.append(
            f"The critics' error is {error:.3g} there, and {learned['td_error']:.3g} on the steps"
            " that they learned from."
        )
    return found
