"""The hyperparameters that several algorithms share, so that each has one name, range and help."""

import re
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from covey.errors import UsageError
from covey.networks import mlp
from covey.options import Fraction, NonNegative, OneOrMore, Positive, Whole
from covey.system.imports import is_users


def _not_too_large(sizes: tuple[int, ...]) -> tuple[int, ...]:
    if sum(a * b for a, b in pairwise(sizes)) > mlp.MAX_WEIGHTS:
        raise ValueError(f"those layers have over {mlp.MAX_WEIGHTS:,} weights")
    return sizes


_Size = Annotated[Whole, Field(ge=1, le=16_384)]
_Layers = Annotated[
    tuple[_Size, ...], OneOrMore, Field(max_length=32), AfterValidator(_not_too_large)
]

Envs = Annotated[Whole, Field(ge=1, le=16_384, description="environments in all")]
RolloutLength = Annotated[
    Whole, Field(ge=1, le=1_000_000, description="steps per environment in each round")
]
BatchSize = Annotated[Whole, Field(ge=1, le=1_000_000, description="rows per gradient step")]
Gamma = Annotated[Fraction, Field(description="discount per step")]
Hidden = Annotated[_Layers, Field(description="sizes of the hidden layers")]
CriticHidden = Annotated[
    _Layers | None, Field(description="sizes of the critic's hidden layers; by default as --hidden")
]
Activation = Annotated[mlp.Activation, Field(description="the hidden layers' activation")]
LearningRate = Annotated[Positive, Field(description="the optimiser's learning rate")]
CriticLearningRate = Annotated[
    Positive | None, Field(description="the critic's learning rate; by default as --learning-rate")
]
LearningRateFloor = Annotated[
    Positive,
    Field(le=1, description="learning rates decay to this share over --decay-steps"),
]
MaxGradNorm = Annotated[Positive, Field(description="clips the gradient's norm")]
NormalizeObservations = Annotated[
    bool, Field(description="standardise observations by their running mean and variance")
]
Lag = Annotated[
    Whole, Field(ge=0, le=16, description="rounds that acting may run ahead of learning")
]
ArrivalOrder = Annotated[
    bool,
    Field(description="learn from whichever actors finish first; the run is then not repeatable"),
]
Epochs = Annotated[Whole, Field(ge=1, le=1000, description="passes over each rollout")]
HorizonSteps = Annotated[
    Whole, Field(ge=0, description="steps over which the discount rises from γ⁴ to γ; 0 for none")
]
CriticWarmupSteps = Annotated[
    Whole, Field(ge=0, description="first steps in which the policy stays, and only critics learn")
]
EntropyBonus = Annotated[NonNegative, Field(description="weight of the policy's entropy")]
Distribution = Annotated[
    Literal["auto", "beta", "gaussian", "tanh-gaussian", "categorical", "bernoulli"],
    Field(description="the policy's family; auto is beta for bounded continuous actions"),
]
InitialStd = Annotated[
    Positive | None,
    Field(description="a Gaussian policy's first spread, where bounds are ±1; by default 0.5"),
]
Recurrent = Annotated[bool, Field(description="give the policy a hidden state, by a GRU")]
HiddenStateSize = Annotated[
    Annotated[Whole, Field(ge=1, le=4096)] | None,
    Field(description="size of that hidden state; by default 64"),
]


def hidden_state_size(recurrent: bool, given: int | None) -> int | None:
    if given and not recurrent:
        raise UsageError("--memory-size applies only with --recurrent.")
    return (given or 64) if recurrent else None


def critic_defaults(given: dict[str, object]) -> dict[str, object]:
    """The critic's options that were left out, each with the actor's value."""
    return {
        name: given[name.removeprefix("critic_")]
        for name, value in given.items()
        if name.startswith("critic_") and value is None
    }


# A compiled update takes these as arguments, so that another value needs no other code. The
# equations may not branch on one, unless by `is_zero`.
_TRACED = re.compile(
    r".*(learning_rate|max_grad_norm|_lambda|_bonus|_penalty|_epsilon)|learning_rate_floor|gamma|clip"
    r"|tau|reward_scale|exploration_(noise|fraction)|initial_std|noise_color|recency"
)


def traced(algorithm: Any) -> dict[str, float]:
    """None for a user's own class, whose code may need plain numbers."""
    if is_users(type(algorithm)):
        return {}
    return {name: value for name, value in algorithm if value and _TRACED.fullmatch(name)}
