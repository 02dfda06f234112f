"""What an algorithm of your own is built from. These names are public."""

from typing import Any

import jax

from covey.algorithms.batches import Batch, batch_of, encoded, every, reward_factor
from covey.algorithms.intrinsic import IntrinsicReward
from covey.algorithms.protocol import Algorithm, Metrics, Progress
from covey.algorithms.protocol import AlgorithmOptions as Options
from covey.algorithms.returns import gae, vtrace
from covey.experience import (
    TD_ERROR,
    Observation,
    OffPolicy,
    OnPolicy,
    Rollout,
    Sequences,
    Transitions,
)
from covey.networks.critics import Critics, QNetwork
from covey.networks.encoder import Encoder, Inputs
from covey.networks.mlp import MLP
from covey.networks.normalization import calibrated, tracking, with_batch_norm, with_unit_weights
from covey.networks.optimizer import Optimizer, Tree, polyak_update
from covey.networks.policies import (
    DeterministicHead,
    DistributionNetwork,
    EpsilonGreedyHead,
    Exploration,
    PolicyNetwork,
    SamplingHead,
    best_action,
)
from covey.networks.statistics import Moments, masked_mean
from covey.networks.support import Support
from covey.networks.team import PerAgent, TeamEncoder, TeamTorso
from covey.networks.team_policy import TeamPolicy
from covey.networks.torso import Torso
from covey.spec import Choices, Continuous, Mixed, Spec

# The first release's names.
Dice, Fresh, Replayed = Exploration, OnPolicy, OffPolicy


def adam_state(network: Any) -> Any:
    """The first release's name for `Optimizer().init`."""
    return Optimizer().init(network)


def descend(
    network: Tree,
    gradient: Tree,
    state: Any,
    rate: float | jax.Array,
    max_norm: float | None = None,
) -> tuple[Tree, Any]:
    """The first release's name for `Optimizer().apply_gradients`."""
    return Optimizer().apply_gradients(network, gradient, state, rate, max_norm)


__all__ = [
    "MLP",
    "TD_ERROR",
    "Algorithm",
    "Batch",
    "Choices",
    "Continuous",
    "Critics",
    "DeterministicHead",
    "Dice",
    "DistributionNetwork",
    "Encoder",
    "EpsilonGreedyHead",
    "Exploration",
    "Fresh",
    "Inputs",
    "IntrinsicReward",
    "Metrics",
    "Mixed",
    "Moments",
    "Observation",
    "OffPolicy",
    "OnPolicy",
    "Optimizer",
    "Options",
    "PerAgent",
    "PolicyNetwork",
    "Progress",
    "QNetwork",
    "Replayed",
    "Rollout",
    "SamplingHead",
    "Sequences",
    "Spec",
    "Support",
    "TeamEncoder",
    "TeamPolicy",
    "TeamTorso",
    "Torso",
    "Transitions",
    "adam_state",
    "batch_of",
    "best_action",
    "calibrated",
    "descend",
    "encoded",
    "every",
    "gae",
    "masked_mean",
    "polyak_update",
    "reward_factor",
    "tracking",
    "vtrace",
    "with_batch_norm",
    "with_unit_weights",
]
