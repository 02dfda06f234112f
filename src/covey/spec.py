"""The plain description of an environment's spaces that algorithms and networks see."""

import itertools
import math
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Image:
    """How a field is read as a picture. Every axis but its height and width is a channel."""

    height: int
    width: int
    channels_last: int  # the size of the axis after those two; 1 if there is none
    low: float  # seen as 0
    high: float  # seen as 1


@dataclass(frozen=True)
class Field:
    """One array of an observation. A nested observation is a tuple of these, in a fixed order."""

    shape: tuple[int, ...]
    dtype: str
    choices: tuple[int, ...] = ()  # for each element, how many values it takes; empty for a Box
    starts: tuple[int, ...] = ()  # for each element, the lowest of those values
    image: Image | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def repeated(self, count: int) -> "Field":
        """With a new first axis."""
        choices, starts = self.choices * count, self.starts * count
        return replace(self, shape=(count, *self.shape), choices=choices, starts=starts)


@dataclass(frozen=True)
class Continuous:
    """An action of `size` floats. Those with two bounds span [-1, 1] in the policy's space."""

    size: int
    bounded: bool
    dtype = "float32"


@dataclass(frozen=True)
class Choices:
    """An action of several integers, the i-th of them in range(counts[i])."""

    counts: tuple[int, ...]
    binary: bool = False  # every part is a MultiBinary
    dtype = "int32"

    @property
    def size(self) -> int:
        return len(self.counts)


@dataclass(frozen=True)
class Network:
    """The user's own, by its import path."""

    name: str
    nesting: Any = field(hash=False)  # an observation, with each field's number in its place


@dataclass(frozen=True)
class Spec:
    observation: tuple[Field, ...]  # one frame, as the environment gives it
    action: Continuous | Choices
    frames: int = 1  # how many of the latest frames the policy sees
    team: "Team | None" = None
    network: Network | None = None

    @property
    def seen(self) -> tuple[Field, ...]:
        """The fields as algorithms get them. Several frames make a first axis, oldest first."""
        if self.frames == 1:
            return self.observation
        return tuple(each.repeated(self.frames) for each in self.observation)

    @property
    def has_screens(self) -> bool:
        """Whether it has an image so large that convolutions take most of an update."""
        images = [each.image for each in self.observation if each.image]
        return any(image.height * image.width >= 32 * 32 for image in images)

    @property
    def reward_shape(self) -> tuple[int, ...]:
        return (len(self.team.names),) if self.team else ()

    @property
    def row_bytes(self) -> int:
        """The size of one frame, one action and its reward."""
        fields = sum(each.size * np.dtype(each.dtype).itemsize for each in self.observation)
        return fields + 4 * (self.action.size + math.prod(self.reward_shape))


class Status(IntEnum):
    """An agent's part in a row. An agent that leaves has one row with one of the last two."""

    ABSENT = 0
    ACTING = 1
    TRUNCATED = 2
    TERMINATED = 3


@dataclass(frozen=True)
class Group:
    """Agents with the same spaces."""

    names: tuple[str, ...]
    spec: Spec  # of each


@dataclass(frozen=True)
class Team:
    """How several agents share joint rows.

    The fields are every agent's `Status`, then each group's with its agents on a first axis, then
    the state's. An action is the agents' own laid end to end, and a reward has one for each.
    """

    groups: tuple[Group, ...]
    state: Spec | None  # of the environment as a whole, if a critic reads that
    opponents: tuple[str, ...] = ()  # played at random or by another run
    frozen: tuple[str, ...] = ()

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]

    @property
    def fixed(self) -> list[str]:
        """The agents that do not learn."""
        return sorted({*self.opponents, *self.frozen})

    @property
    def columns(self) -> list[slice]:
        """Each agent's part of an action."""
        sizes = (group.spec.action.size for group in self.groups for _ in group.names)
        return [slice(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
