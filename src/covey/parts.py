"""What an algorithm of your own is built from. These names are public."""

from covey.algorithms.protocol import Algorithm, Metrics, Progress
from covey.networks.encoder import Encoder
from covey.networks.mlp import MLP
from covey.networks.optimizer import adam_state, descend
from covey.networks.policies import Dice, DistributionNetwork, PolicyNetwork, SamplingHead
from covey.networks.statistics import masked_mean
from covey.networks.torso import Torso
from covey.options import Options
from covey.returns import gae, vtrace
from covey.rollout import Fresh, Replayed, Rollout, Transitions
from covey.spec import Choices, Continuous, Spec

__all__ = [
    "MLP",
    "Algorithm",
    "Choices",
    "Continuous",
    "Dice",
    "DistributionNetwork",
    "Encoder",
    "Fresh",
    "Metrics",
    "Options",
    "PolicyNetwork",
    "Progress",
    "Replayed",
    "Rollout",
    "SamplingHead",
    "Spec",
    "Torso",
    "Transitions",
    "adam_state",
    "descend",
    "gae",
    "masked_mean",
    "vtrace",
]
