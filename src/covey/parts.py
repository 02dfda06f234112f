"""What an algorithm of your own is built from. These names are public."""

from covey.algorithms.batches import Batch, batch_of, encoded, every, reward_factor
from covey.algorithms.intrinsic import IntrinsicReward
from covey.algorithms.ppo import Targets
from covey.algorithms.protocol import Algorithm, Metrics, Progress
from covey.algorithms.protocol import AlgorithmOptions as Options
from covey.algorithms.returns import gae, vtrace
from covey.envs.sources.old_gym import old_gym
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
from covey.networks.encoder import Encoder, EntityInputs, Inputs
from covey.networks.mlp import MLP
from covey.networks.normalization import calibrated, tracking, with_batch_norm, with_unit_weights
from covey.networks.optimizer import Optimizer, polyak_update
from covey.networks.perception import Features, features_of, perception, unrolled
from covey.networks.policies import (
    DeterministicHead,
    DistributionNetwork,
    EpsilonGreedyHead,
    Exploration,
    PolicyNetwork,
    SamplingHead,
    best_action,
)
from covey.networks.squashed import Sample
from covey.networks.statistics import Moments, masked_mean
from covey.networks.support import Support
from covey.networks.team import PerAgent, TeamEncoder, TeamTorso
from covey.networks.team_policy import TeamPolicy
from covey.networks.torso import Torso
from covey.spec import Choices, Continuous, Field, Mixed, Spec

__all__ = [
    "MLP",
    "TD_ERROR",
    "Algorithm",
    "Batch",
    "Choices",
    "Continuous",
    "Critics",
    "DeterministicHead",
    "DistributionNetwork",
    "Encoder",
    "EntityInputs",
    "EpsilonGreedyHead",
    "Exploration",
    "Features",
    "Field",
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
    "Rollout",
    "Sample",
    "SamplingHead",
    "Sequences",
    "Spec",
    "Support",
    "Targets",
    "TeamEncoder",
    "TeamPolicy",
    "TeamTorso",
    "Torso",
    "Transitions",
    "batch_of",
    "best_action",
    "calibrated",
    "encoded",
    "every",
    "features_of",
    "gae",
    "masked_mean",
    "old_gym",
    "perception",
    "polyak_update",
    "reward_factor",
    "tracking",
    "unrolled",
    "vtrace",
    "with_batch_norm",
    "with_unit_weights",
]
