"""The plain description of an environment's spaces that algorithms and networks see."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Field:
    """One array of an observation. A nested observation is a tuple of these, in a fixed order."""

    shape: tuple[int, ...]
    dtype: str
    choices: tuple[int, ...] = ()  # for each element, how many values it takes; empty for a Box
    starts: tuple[int, ...] = ()  # for each element, the lowest of those values

    @property
    def size(self) -> int:
        return math.prod(self.shape)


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
class Spec:
    observation: tuple[Field, ...]
    action: Continuous | Choices

    @property
    def row_bytes(self) -> int:
        """The size of one observation and one action."""
        fields = sum(field.size * np.dtype(field.dtype).itemsize for field in self.observation)
        return fields + self.action.size * np.dtype(self.action.dtype).itemsize
