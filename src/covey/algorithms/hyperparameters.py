"""The hyperparameters that several algorithms share, so that each has one name, range and help."""

from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from covey import options
from covey.algorithms import registry
from covey.errors import UsageError
from covey.networks import mlp
from covey.options import (
    Fraction,
    Mark,
    NonNegative,
    OneOrMore,
    Positive,
    Whole,
)
from covey.system.imports import is_users


def _not_too_large(sizes: tuple[int, ...]) -> tuple[int, ...]:
    if sum(a * b for a, b in pairwise(sizes)) > mlp.MAX_WEIGHTS:
        raise ValueError(f"those layers have over {mlp.MAX_WEIGHTS:,} weights")
    return sizes


_Size = Annotated[Whole, Field(ge=1, le=16_384)]
_Layers = Annotated[
    tuple[_Size, ...], OneOrMore, Field(max_length=32), AfterValidator(_not_too_large)
]

Envs = Annotated[
    Whole, Field(ge=1, le=16_384, description="environments in all"), Mark.COMMON | Mark.FIXED
]
RolloutLength = Annotated[
    Whole, Field(ge=1, le=1_000_000, description="steps per environment in each round"), Mark.FIXED
]
BatchSize = Annotated[Whole, Field(ge=1, le=1_000_000, description="rows per gradient step")]
Gamma = Annotated[Fraction, Field(description="discount per step"), Mark.COMMON | Mark.TRACED]
Hidden = Annotated[
    _Layers, Field(description="sizes of the hidden layers"), Mark.COMMON | Mark.SHAPING
]
CriticHidden = Annotated[
    _Layers | None,
    Field(description="sizes of the critic's hidden layers; by default as --hidden"),
    Mark.SHAPING,
]
Activation = Annotated[
    mlp.Activation, Field(description="the hidden layers' activation"), Mark.SHAPING
]
LearningRate = Annotated[
    Positive, Field(description="the optimiser's learning rate"), Mark.COMMON | Mark.TRACED
]
CriticLearningRate = Annotated[
    Positive | None,
    Field(description="the critic's learning rate; by default as --learning-rate"),
    Mark.TRACED,
]
LearningRateFloor = Annotated[
    Positive,
    Field(le=1, description="learning rates decay to this share over --decay-steps"),
    Mark.TRACED,
]
MaxGradNorm = Annotated[Positive, Field(description="clips the gradient's norm"), Mark.TRACED]
NormalizeObservations = Annotated[
    bool,
    Field(description="standardise observations by their running mean and variance"),
    Mark.SHAPING,
]
Lag = Annotated[
    Whole,
    Field(ge=0, le=16, description="rounds that acting may run ahead of learning"),
    Mark.FIXED,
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
EntropyBonus = Annotated[
    NonNegative, Field(description="weight of the policy's entropy"), Mark.TRACED
]
Distribution = Annotated[
    Literal["auto", "beta", "gaussian", "tanh-gaussian", "categorical", "bernoulli"],
    Field(description="the policy's family; auto is beta for bounded continuous actions"),
    Mark.SHAPING,
]
InitialStd = Annotated[
    Positive | None,
    Field(description="a Gaussian policy's first spread, where bounds are ±1; by default 0.5"),
    Mark.TRACED | Mark.FIXED,
]
Recurrent = Annotated[
    bool, Field(description="give the policy a hidden state, by a GRU"), Mark.COMMON | Mark.SHAPING
]
HiddenStateSize = Annotated[
    Annotated[Whole, Field(ge=1, le=4096)] | None,
    Field(description="size of that hidden state; by default 64"),
    Mark.FIXED | Mark.SHAPING,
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


def marked(algorithm: Any, mark: Mark) -> list[str]:
    """In a class of the user's, a field also has the marks of the built-in ones of its name."""
    kinds = [
        type(algorithm),
        *map(registry.find, registry.BUILT_IN if is_users(type(algorithm)) else ()),
    ]
    found = {name for kind in kinds for name in options.marked(kind, mark)}
    return [name for name, _ in algorithm if name in found]


def traced(algorithm: Any) -> dict[str, float]:
    """None for a user's own class, whose code may need plain numbers."""
    names = () if is_users(type(algorithm)) else marked(algorithm, Mark.TRACED)
    return {name: x for name, x in algorithm if name in names and x and x != "auto"}
