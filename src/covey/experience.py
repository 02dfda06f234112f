"""Experience: the rollouts that actors make, and what an algorithm asks to learn from."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax
import numpy as np

from covey.spec import ActionSpec, Field, MaskSpec, Origins, Spec

Array: TypeAlias = Any  # NumPy's on an actor, JAX's inside an update
Leaves: TypeAlias = tuple[Array, ...]  # an observation's, with or without their names
Action: TypeAlias = Any  # a tree in the policy's space, shaped as `spec.action.zeros()`
Signals: TypeAlias = dict[str, Array]  # by name, a number for each step, as the reward is

# An algorithm's metric, or a policy's extra, with a value for each row. Replay draws by it.
TD_ERROR = "td_error"
HIDDEN_STATE = "hidden_state"  # a recurrent policy's extra. Replay starts its sequences from it.


class Observation(tuple[Array, ...]):
    """A pytree of named leaves, one for each of `spec.observation`.

    Index it by name, as in `observation["arm/angle"]`, or by position.
    """

    names: tuple[str, ...]

    def __new__(cls, names: tuple[str, ...], leaves: Iterable[Array]) -> Self:
        self = super().__new__(cls, leaves)
        self.names = names
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.names, tuple(self)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(f"An observation has the leaves {self.names}, and no {key!r}.")
        return super().__getitem__(self.names.index(key) if isinstance(key, str) else key)

    def map(self, function: Callable[[Array], Array]) -> "Observation":
        return Observation(self.names, map(function, self))

    def under(self, name: str) -> "Observation":
        """The subtree with that name."""
        found = [i for i, each in enumerate(self.names) if each.startswith(f"{name}/")]
        names = tuple(self.names[i].removeprefix(f"{name}/") for i in found)
        return Observation(names, (self[i] for i in found))


jax.tree_util.register_pytree_node(Observation, lambda o: (tuple(o), o.names), Observation)


def from_origins(origins: Origins, tree: Any) -> Any:
    """With each `Observation` in it counted from those, as it must be before JAX rounds it."""

    def moved(node: Any) -> Any:
        if not isinstance(node, Observation):
            return node
        leaves = dict(zip(node.names, node, strict=False))
        for name, origin in origins:
            if (x := leaves.get(name)) is not None:
                leaves[name] = (x.reshape(-1, len(origin)) - np.array([origin])).reshape(x.shape)
        return Observation(node.names, leaves.values())

    if not origins:
        return tree
    return jax.tree.map(moved, tree, is_leaf=lambda node: isinstance(node, Observation))


def action_mask(spec: MaskSpec, observation: Leaves, frames: int = 1) -> Array:
    """Which options are legal, [..., sum(counts)].

    A choice with no legal option, as at an episode's end, counts as having all.
    """
    parts = []
    for index, shape in zip(spec.fields, spec.shapes, strict=True):
        leaf = observation[index]
        flat = leaf.reshape(*leaf.shape[: leaf.ndim - len(shape)], -1)
        parts.append((flat[..., -1, :] if frames > 1 else flat) != 0)
    xp = parts[0].__array_namespace__()
    mask, choice = xp.concat(parts, axis=-1), np.repeat(range(len(spec.counts)), spec.counts)
    member = np.eye(len(spec.counts), dtype=np.float32)[choice]
    return mask | (mask.astype(np.float32) @ member @ member.T == 0)


def split_action(spec: ActionSpec, action: Action) -> tuple[Array, Array]:
    """Its choices, [..., C], and its continuous part, [..., D]. None stands for one it lacks."""
    if spec.choices and spec.continuous:
        return action["choices"], action["continuous"]
    return (action, None) if spec.choices else (None, action)


def join_action(choices: Array, continuous: Array) -> Action:
    """The inverse of `split_action`."""
    if choices is None or continuous is None:
        return continuous if choices is None else choices
    return {"choices": choices, "continuous": continuous}


class Rollout(NamedTuple):
    """T rows of acting in each of B environments.

    An episode's final observation has a row of its own, flagged `last`. The action and reward in
    that row mean nothing, and the next row is the `first` of a new episode. Row T of one rollout
    is row 0 of the next.
    """

    observation: Observation  # [T+1, B, ...], raw and in its own dtype
    action: Action  # [T, B, A]
    reward: Array  # [T, B, *spec.reward_shape]
    first: Array  # [T+1, B]
    last: Array  # [T+1, B], whether by termination or by a time limit
    terminal: Array  # [T+1, B], nothing can follow, so the value here is zero
    extras: dict[str, Array]  # [T, B, ...], whatever the policy emitted beside its action
    env: Array = None  # [B], which of the run's environments each column is
    memory: Array | None = None  # [B, M], a recurrent policy's hidden state before row 0
    signals: Signals = {}  # [T, B, *spec.reward_shape], the values of `info` that were asked for

    @property
    def valid(self) -> Array:
        """[T, B]: the rows that begin a real transition."""
        return ~self.last[:-1]

    @property
    def paused(self) -> Array:
        """[T+1, B]: rows that only fill a column up, where a batch's copies got out of step.

        They repeat its latest observation, flagged `last`, and the episode goes on afterwards.
        """
        xp, twice = self.last.__array_namespace__(), self.last[:-1] & (self.last & ~self.first)[1:]
        return xp.concat([twice, twice[-1:]]) if len(twice) else xp.zeros_like(self.last)


def blank(fields: Sequence[Field], spec: Spec, length: int, envs: Sequence[int]) -> Rollout:
    """A rollout of zeros with these fields, to be filled."""
    rows, paid = (length + 1, len(envs)), (length, len(envs), *spec.reward_shape)
    return Rollout(
        observation=Observation(spec.names, (np.zeros(rows + f.shape, f.dtype) for f in fields)),
        action=spec.action.zeros(length, len(envs)),
        reward=np.zeros(paid, np.float32),
        first=np.zeros(rows, bool),
        last=np.zeros(rows, bool),
        terminal=np.zeros(rows, bool),
        extras={},
        env=np.array(envs, np.int32),
        signals={key: np.zeros(paid, np.float32) for key in spec.signals},
    )


def side_by_side(rollouts: Sequence[Rollout]) -> Rollout:
    """Join rollouts of the same length along the environments' axis."""
    if len(rollouts) == 1:
        return rollouts[0]
    timed = (each._replace(env=None, memory=None) for each in rollouts)
    joined = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *timed)
    untimed = ((each.env, each.memory) for each in rollouts)
    env, hidden_state = jax.tree.map(lambda *parts: np.concatenate(parts), *untimed)
    return joined._replace(env=env, memory=hidden_state)


class OnPolicy(NamedTuple):
    """An algorithm's request for each `Rollout` once, shuffled into minibatches."""

    epochs: int
    batch_size: int
    lag: int = 0  # how many rounds the actors may run ahead of the learner
    sequence: int = 1  # consecutive steps that `prepare` puts in one row; it divides a rollout
    arrival_order: bool = False  # take whichever actors finish first


class OffPolicy(NamedTuple):
    """An algorithm's request for `Transitions`, or `Sequences`, from a replay buffer."""

    capacity: int
    batch_size: int  # in environment steps
    updates_per_step: float
    warmup_steps: int
    n_step: int
    gamma: float
    lag: int
    priority_exponent: float | None = None  # None draws uniformly
    importance_exponent: float = 0.0
    arrival_order: bool = False
    sequence: int = 1  # more than 1 asks for `Sequences` of so many steps
    hidden_size: int = 0  # of a recurrent policy's state, which also asks for those
    recency: float = 0.0  # a row's chance grows as its place in the buffer to this power
    hindsight_share: float = 0.0  # of each batch, whose goals are replaced by later achievements
    demonstration_share: float = 0.0  # of each batch, from stored experience that is never evicted
    noise_color: float = 0.0  # β: the exploration noise's power falls as frequency to the -β

    @property
    def wants_sequences(self) -> bool:
        """Otherwise it gets `Transitions`."""
        return self.sequence > 1 or self.hidden_size > 0

    @property
    def demonstration_rows(self) -> int:
        """So many transitions or sequences, at the end of each batch."""
        rows, share = self.batch_size // self.sequence, self.demonstration_share
        return min(max(round(share * rows), 1), rows - 1) if share else 0


GoalFunction: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Goals(NamedTuple):
    """An environment's goals. Its functions map N achieved and N desired goals to [N]."""

    achieved: int  # the number of that leaf of an observation
    desired: int
    reward: GoalFunction
    terminated: GoalFunction | None


class Transitions(NamedTuple):
    """N draws from the replay buffer, each spanning k ≤ n steps."""

    observation: Observation  # [N, ...]
    action: Action  # [N, A]
    reward: Array  # [N], the discounted sum of the k rewards
    discount: Array  # [N], γ^k, or zero if the episode terminated
    next_observation: Observation  # [N, ...], k steps later
    weight: Array  # [N], corrects for drawing by priority
    span: Array = 1.0  # [N], the sum of the k rewards' discounts
    signals: Signals = {}  # [N], each summed as the rewards are
    extras: dict[str, Array] = {}  # [N, ...], what the policy emitted beside the action


class Sequences(NamedTuple):
    """N windows of L consecutive transitions of one environment.

    A recurrent policy's go on into the next episode, and others repeat their episode's last row.
    """

    observation: Observation  # [N, L+1, ...]
    action: Action  # [N, L, A]
    reward: Array  # [N, L], the discounted sum of k ≤ n rewards
    discount: Array  # [N, L], γ^k, or zero if the episode terminated
    next_row: Array  # [N, L], where the observation k steps later lies
    weight: Array  # [N, L], corrects for drawing by priority; zero where there is no transition
    first: Array  # [N, L+1]
    terminal: Array  # [N, L+1]
    hidden_state: Array  # [N, M], of the policy that acted, before row 0; or None
    span: Array = 1.0  # [N, L], the sum of the k rewards' discounts
    signals: Signals = {}  # [N, L], each summed as the rewards are
    extras: dict[str, Array] = {}  # [N, L, ...], what the policy emitted beside each action
