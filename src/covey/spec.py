"""The plain description of an environment's spaces that algorithms and networks see."""

import math
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, Literal

import numpy as np

FORMAT = 3  # of the run folder. A run that began in an earlier one learns as it did then.
GOALS = ("achieved_goal", "desired_goal")  # Gymnasium-Robotics' keys

# By a leaf's name, what is taken off each of its rows before they are rounded to 32 bits.
Origins = tuple[tuple[str, tuple[float, ...]], ...]

# What a leaf of an observation is for. A policy's networks take inputs and goals, and critics also
# take their own. The last three enter no network: an action mask that came beside the observation,
# each agent's `Status`, and the seats of an earlier policy in self-play.
# A set of entities has leaves of its own, which `Spec.entities` lists.
Role = Literal["input", "goal", "critic", "mask", "status", "seat", "entity"]


@dataclass(frozen=True)
class Image:
    """How a field is read as a picture. Every axis but its height and width is a channel."""

    height: int
    width: int
    channels_last: int  # the size of the axis after those two; 1 if there is none
    low: float  # seen as 0
    high: float  # seen as 1

    @property
    def is_large(self) -> bool:
        """Whether convolutions take most of an update."""
        return self.height * self.width >= 32 * 32


@dataclass(frozen=True)
class Field:
    """One leaf of an observation, with its name and its role."""

    shape: tuple[int, ...]
    dtype: str
    choices: tuple[int, ...] = ()  # for each element, how many values it takes; empty for a Box
    starts: tuple[int, ...] = ()  # for each element, the lowest of those values
    image: Image | None = None
    name: str = "observation"  # its path in a Dict or Tuple space, such as "arm/angle"
    role: Role = "input"  # or "goal"; "critic" for critics alone; "mask", "status" or "seat"
    may_be_flags: bool = False  # then an element that is only ever 0 or 1 is not standardised
    columns: int = 0  # if not 0, its elements are rows of so many, which share their statistics

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_input(self) -> bool:
        """Whether a policy's networks take it."""
        return self.role in ("input", "goal")

    def repeated(self, count: int) -> "Field":
        """With a new first axis."""
        choices, starts = self.choices * count, self.starts * count
        return replace(self, shape=(count, *self.shape), choices=choices, starts=starts)

    @property
    def row(self) -> "Field":
        """Without its first axis."""
        size = len(self.choices) // max(self.shape[0], 1)
        return replace(
            self, shape=self.shape[1:], choices=self.choices[:size], starts=self.starts[:size]
        )


@dataclass(frozen=True)
class Continuous:
    """An action of `size` floats. Those with two bounds span [-1, 1] in the policy's space."""

    size: int
    bounded: bool
    row: int = 0  # if not 0, each entity has so many of them
    dtype = "float32"
    choices = None

    @property
    def continuous(self) -> "Continuous":
        return self

    def zeros(self, *rows: int) -> Any:
        return np.zeros((*rows, self.size), self.dtype)


@dataclass(frozen=True)
class Choices:
    """An action of several integers, the i-th of them in range(counts[i])."""

    counts: tuple[int, ...]
    binary: bool = False  # every part is a MultiBinary
    row: int = 0  # if not 0, each entity has so many of them
    dtype = "int32"
    continuous = None

    @property
    def choices(self) -> "Choices":
        return self

    @property
    def size(self) -> int:
        return len(self.counts)

    def zeros(self, *rows: int) -> Any:
        return np.zeros((*rows, self.size), self.dtype)


@dataclass(frozen=True)
class Mixed:
    """An action with parts of both kinds: a dict with the keys "choices" and "continuous"."""

    choices: Choices
    continuous: Continuous

    @property
    def size(self) -> int:
        return self.choices.size + self.continuous.size

    def zeros(self, *rows: int) -> Any:
        return {"choices": self.choices.zeros(*rows), "continuous": self.continuous.zeros(*rows)}


@dataclass(frozen=True)
class JointAction:
    """The action of a team: a tuple with each group's, [..., agents, A]."""

    groups: tuple["Group", ...]
    choices = continuous = None  # each group has its own

    @property
    def size(self) -> int:
        return sum(len(group.names) * group.spec.action.size for group in self.groups)

    def zeros(self, *rows: int) -> Any:
        return tuple(group.spec.action.zeros(*rows, len(group.names)) for group in self.groups)


ActionSpec = Continuous | Choices | Mixed | JointAction


@dataclass(frozen=True)
class MaskSpec:
    """Where an observation holds its action mask: a flag for each option of each choice."""

    fields: tuple[int, ...]  # their numbers, in the order of the choices
    shapes: tuple[tuple[int, ...], ...]  # of one frame of each
    counts: tuple[int, ...]  # of each choice's options


@dataclass(frozen=True)
class SetSpec:
    """The numbers of the leaves that hold one kind of entity, each padded along its first axis."""

    columns: tuple[int, ...]
    present: int  # a flag for each row
    edge_columns: tuple[int, ...] = ()
    links: int | None = (
        None  # of a graph: each edge's two nodes. The next leaf flags the real edges.
    )


@dataclass(frozen=True)
class Entities:
    sets: tuple[SetSpec, ...]
    acted: int | None  # the set that the action belongs to
    ordinary_options: int  # of a choice among those, which come first
    is_padded: bool  # some rows may be absent
    width: int  # of each entity's features in the default network
    layers: int


@dataclass(frozen=True)
class Network:
    """The user's own, by its import path."""

    name: str
    nesting: Any = field(hash=False)  # an observation, with each field's number in its place


@dataclass(frozen=True)
class Spec:
    """An environment's spaces, as an algorithm sees them."""

    observation: tuple[Field, ...]  # one frame, as the environment gives it
    action: ActionSpec
    frames: int = 1  # how many of the latest frames the policy sees
    team: "Team | None" = None
    network: Network | None = None
    mask: MaskSpec | None = None
    format: int = FORMAT
    origins: Origins = ()
    signals: tuple[str, ...] = ()  # the keys of `info` whose values a rollout holds
    entities: Entities | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """Of an observation's leaves."""
        return tuple(each.name for each in self.observation)

    @property
    def seen(self) -> tuple[Field, ...]:
        """The fields as algorithms get them. Several frames make a first axis, oldest first."""
        if self.frames == 1:
            return self.observation
        return tuple(each.repeated(self.frames) for each in self.observation)

    def places(self, *roles: Role) -> tuple[int, ...]:
        """The numbers of the leaves with those roles."""
        return tuple(i for i, each in enumerate(self.observation) if each.role in roles)

    @property
    def has_pixels(self) -> bool:
        """Whether some leaf is an image so large that convolutions take most of an update."""
        return any(each.image and each.image.is_large for each in self.observation)

    @property
    def acted(self) -> SetSpec | None:
        """The entities that the action belongs to."""
        known = self.entities
        return None if known is None or known.acted is None else known.sets[known.acted]

    def flags_of(self, place: int) -> int | None:
        """For a column of entities or of edges, the leaf that flags its real rows."""
        for each in self.entities.sets if self.entities else ():
            if place in (*each.columns, *each.edge_columns):
                return each.present if place in each.columns else (each.links or 0) + 1
        return None

    @property
    def reward_shape(self) -> tuple[int, ...]:
        """Of one step's reward, and of each signal: a team has a number for each agent."""
        return (len(self.team.names),) if self.team else ()

    @property
    def agents(self) -> list[str]:
        """Their names, if there are several."""
        return self.team.names if self.team else []

    @property
    def members(self) -> list["Spec"]:
        """That of one agent in each group; for a single agent, this one."""
        return [group.spec for group in self.team.groups] if self.team else [self]

    @property
    def row_bytes(self) -> int:
        """The size of one frame, one action, its reward and its signals."""
        fields = sum(each.size * np.dtype(each.dtype).itemsize for each in self.observation)
        paid = (1 + len(self.signals)) * math.prod(self.reward_shape)
        return fields + 4 * (self.action.size + paid)


class Status(IntEnum):
    """An agent's part in a row. An agent that leaves has one row with one of the last two."""

    WAITING = -1  # for its turn: it has no observation, and what it earns goes to its last action
    ABSENT = 0
    ACTING = 1
    TRUNCATED = 2
    TERMINATED = 3


@dataclass(frozen=True)
class Group:
    """Homogeneous agents: they have the same spaces, and are an axis of every array."""

    names: tuple[str, ...]
    spec: Spec  # of each


@dataclass(frozen=True)
class Team:
    """How several agents share joint rows.

    An observation has the leaf "status", each group's leaves under "group0", "group1" and so on,
    and the global state's under "state". In self-play, the leaf "past" marks the agents that an
    earlier policy plays. A reward has a number for each agent.
    """

    groups: tuple[Group, ...]
    state: Spec | None  # of the environment as a whole, if a critic reads that
    opponents: tuple[str, ...] = ()  # played at random or by another run
    frozen: tuple[str, ...] = ()
    sides: tuple[tuple[str, ...], ...] = ()  # each agent is on one, if they are known
    self_play: bool = False

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group.names]

    @property
    def fixed(self) -> list[str]:
        """The agents that do not learn."""
        return sorted({*self.opponents, *self.frozen})

    def side_of(self, name: str) -> int:
        return next((number for number, side in enumerate(self.sides) if name in side), 0)

    def owners(self, group: Group, shared: bool) -> tuple[int, ...]:
        """For each of a group's agents, the number of its network among the group's."""
        if not shared:
            return tuple(range(len(group.names)))
        sides = [0 if self.self_play else self.side_of(name) for name in group.names]
        return tuple(map(list(dict.fromkeys(sides)).index, sides))

    @classmethod
    def spec_of(cls, groups: tuple[Group, ...], state: Spec | None = None, **roles: Any) -> Spec:
        """The spec of the joint rows."""
        team = cls(groups, state, **roles)
        fields = [Field((len(team.names),), "int8", name="status", role="status")]
        for index, group in enumerate(groups):
            own = (each.repeated(len(group.names)) for each in group.spec.observation)
            fields += [replace(each, name=f"group{index}/{each.name}") for each in own]
        if state:
            fields += [replace(x, name=f"state/{x.name}", role="critic") for x in state.observation]
        if team.self_play:
            fields.append(Field((len(team.names),), "bool", name="past", role="seat"))
        one = groups[0].spec
        return Spec(tuple(fields), JointAction(groups), one.frames, team, format=one.format)
