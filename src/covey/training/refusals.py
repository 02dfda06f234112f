"""Settings that contradict each other, or that this machine has no memory for."""

from typing import Any

import numpy as np

from covey.algorithms.protocol import AnAlgorithm
from covey.cluster.pool import Cluster
from covey.envs.sources.logged import NO_ENV
from covey.envs.spaces.translation import Spaces
from covey.errors import UsageError
from covey.experience import OffPolicy, OnPolicy
from covey.options import flag
from covey.runs.config import Call, Config
from covey.system import imports
from covey.system.memory import refuse_beyond_memory

UNBOUNDED = (
    "An action lacks a bound, so nothing tells how large it should be. Give its Box a finite low"
    " and high. If the useful values lie within a few units of 0, --distribution gaussian also"
    " does."
)

_NEEDING_AN_ENV = ["against", "limit", "maximize", "minimize", "target_return", "eval_episodes"]
_NEEDING_AN_ENV += ["env_arg", "eval_env_arg", "wrapper", "log_info"]


def refuse_contradictions(config: Config, call: Call, sweeps_on: Cluster | None) -> None:
    given = config.algorithm
    for name in ("env", "wrapper", "reward"):
        imports.refuse_unnamed(name, getattr(config, name))
    if config.env == NO_ENV:
        if not config.dataset:
            raise UsageError("Name an environment, or a --dataset to learn from.")
        asked = dict(config) | dict(call)
        for name in (x for x in _NEEDING_AN_ENV if asked[x] not in (None, 0, (), {})):
            raise UsageError(f"{flag(name)} needs an environment. Name one, or leave that out.")
    if call.target_return is not None and config.eval_episodes == 0:
        raise UsageError("--target-return needs evaluations, but --eval-episodes is 0.")
    for name in ("against", "limit", "maximize", "minimize"):
        if getattr(config, name) and config.eval_episodes == 0:
            raise UsageError(f"--{name} needs evaluations, but --eval-episodes is 0.")
    if config.limit and not given.takes_limits:
        raise UsageError(
            f"{type(given).__name__} cannot train within a --limit. Use ppo or sac, or for a team"
            " ippo or mappo. `covey eval --limit` checks any policy."
        )
    if config.dataset and given.counts_updates and (config.reward or config.clip_rewards):
        raise UsageError("A dataset has its own rewards. Change them with `covey import --reward`.")
    if config.vary and config.dataset:
        raise UsageError("--vary cannot apply to a dataset. Give it to `covey eval`.")
    if (config.pool_size or config.pool_every) and not config.self_play:
        raise UsageError("--pool-size and --pool-every apply only with --self-play.")
    if config.stochastic_opponents and not config.opponent:
        raise UsageError("--stochastic-opponents applies only with --opponent.")
    if given.offline != (config.dataset is not None):
        raise UsageError(
            f"{type(given).__name__} learns from a Minari dataset. Name one with --dataset PATH."
            if given.offline
            else "--dataset is for iql, td3bc and bc. To learn from it and from new steps, use"
            " --replay-from."
        )
    if sweeps_on and call.device == "gpu" and not sweeps_on.connected.gpus:
        raise UsageError(f"--device gpu was given, but {sweeps_on} has none.")


def refuse_unknown_size(given: Any, spaces: Spaces) -> None:
    """Without bounds, nothing tells an action's unit."""
    is_open = dict(given).get("distribution") == "auto" and dict(given).get("initial_std") is None
    if is_open and spaces.view.format >= 3 and spaces.lacks_bounds:
        raise UsageError(UNBOUNDED)


def refuse_too_large(algorithm: AnAlgorithm, spaces: Spaces) -> None:
    """Refuse if a lower bound on the rollouts' or a batch's memory exceeds what is free.

    The compiler later tells what an update needs for its activations.
    """
    spec = spaces.spec
    wanted, row = algorithm.data(), spec.row_bytes * spec.frames
    one_hots = 4 * sum(sum(field.choices) for field in spec.seen)
    noise = 4 * sum(
        spec.action.choices.counts if spec.action.choices else ()
    )  # a number for each choice
    rows = algorithm.envs * (algorithm.rollout_length + 1)
    # A round is held as it was sent, joined, and on the device. On-policy, it is encoded whole.
    needed = rows * (row * (wanted.lag + 3) + (one_hots + noise) * isinstance(wanted, OnPolicy))
    largest = largest_field(spaces)
    cure = f"Lower --envs or --rollout-length. {largest}"
    if one_hots > row:
        cure += f" Each observation becomes {one_hots // 4:,} numbers of one-hots; a Box has none."
    refuse_beyond_memory(f"A round of {rows:,} rows", needed, cure)
    if isinstance(wanted, OffPolicy):
        size, pair = wanted.batch_size, 4 * row + 2 * one_hots
        refuse_beyond_memory(
            f"A batch of {size:,} rows", size * pair, f"Lower --batch-size. {largest}"
        )


def largest_field(spaces: Spaces) -> str:
    """For an error about a size."""
    fields = spaces.spec.seen
    sizes = [each.size * np.dtype(each.dtype).itemsize + 4 * sum(each.choices) for each in fields]
    index = max(spaces.spec.places("input", "goal", "critic", "entity"), key=sizes.__getitem__)
    cure = " --critic-input observations leaves it out." * fields[index].name.startswith("state/")
    name, shape = spaces.field_name(index), fields[index].shape
    return f"The largest input is the {name}, of shape {shape}.{cure}"
