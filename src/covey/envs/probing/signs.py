"""What some episodes reveal of an environment that is unlikely to be learned.

Unlike the faults, these prove nothing, so they are told and not refused. A check that cannot tell
says nothing.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from covey.envs.spaces import masks
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping import trajectories
from covey.envs.stepping.checked_env import CheckedEnv
from covey.envs.stepping.trajectories import LARGE, Budget, SpentError, Step, Trajectory
from covey.errors import listed
from covey.experience import Action, Leaves, split_action
from covey.spec import Field, Status

FEW = 32  # entries. Among more, some that never change are usual, as in padding or one-hots.
_LEAST_STEPS, _LEAST_EPISODES, _REPLAYED_STEPS = 100, 5, 2000
_MOST_OPTIONS, _LEAST_SWAPS = 20, 200

Edit = Callable[[Action, Leaves], Action]


class Finding(NamedTuple):
    kind: str
    evidence: str
    cure: str
    command: str | None = None  # that the cure ends with


class Column(NamedTuple):
    """One field, as far as it was acted on."""

    name: str
    field: Field
    episodes: list[np.ndarray]  # [T, size] each. In a team, each agent has its own.
    is_mask: bool

    def entry(self, index: Any) -> str:
        if self.field.size == 1 or self.field.size > LARGE:
            return self.name
        name, _, whose = self.name.partition(" of ")
        place = list(map(int, np.unravel_index(index, self.field.shape)))
        return f"{name}{place}" + f" of {whose}" * bool(whose)


def columns(spaces: Spaces, played: Sequence[Trajectory]) -> Iterator[Column]:
    """Of the fields that a policy sees."""
    spec, first = spaces.spec, 0
    for group, (agents, own) in enumerate(spaces.agent_spaces()):
        whose = f" of {agents[0]}" + " and its group" * (len(agents) > 1) if agents else ""
        for index, field in enumerate(own.spec.observation):
            place = spec.names.index(f"group{group}/{field.name}") if agents else index
            found = [each.seen[place][:-1] for each in played]
            if agents and spec.observation[place].size > LARGE:
                field = spec.observation[place]
            elif agents:
                status = [each.seen[spec.names.index("status")][:-1] for each in played]
                found = [
                    rows[acts[:, first + row] == Status.ACTING, row]
                    for rows, acts in zip(found, status, strict=True)
                    for row in range(len(agents))
                ]
            is_mask = bool(own.spec.mask and index in own.spec.mask.fields)
            if (flags := spec.flags_of(index)) is not None:
                pairs = [zip(x.seen[index][:-1], x.seen[flags], strict=False) for x in played]
                real = [np.concatenate([rows[mask] for rows, mask in each]) for each in pairs]
                flat = [each.reshape(len(each), -1) for each in real if each.size]
                yield Column(f"{own.field_name(index)}[:]", field.row, flat, False)
            if field.is_input:
                flat = [each.reshape(len(each), -1) for each in found if each.size]
                yield Column(own.field_name(index) + whose, field, flat, is_mask)
        first += len(agents)


def constant_fields(
    spaces: Spaces,
    played: Sequence[Trajectory],
    is_failing: bool = False,
    lacks_state: bool = False,
) -> Iterator[Finding]:
    """A flag may be rare, so it counts only for a run that `is_failing`. A number may be meant to
    last for an episode, so that counts only where the observation is known to lack something.
    """
    steps, fixed, frozen = sum(each.length for each in played), list[str](), list[str]()
    if steps < _LEAST_STEPS or (len(played) < 2 and not played[0].episode.capped):
        return
    for column in columns(spaces, played):
        if column.is_mask or column.field.role == "goal" or not column.episodes:
            continue
        rows = np.concatenate(column.episodes)
        later = [x[1:] for x in column.episodes if len(x) > 3]
        same = (rows == rows[0]).all(0)
        stuck = np.all([(x == x[0]).all(0) for x in later], 0) & ~same if later else same & False
        is_flag = np.isin(rows[0], (0, 1)) & (column.field.dtype[0] in "biu")
        if same.all() and column.field.size > 1:
            fixed.append(column.name)
        elif column.field.size <= FEW and not column.field.image:
            wanted = np.flatnonzero(same & (is_failing | ~is_flag))
            fixed += [f"{column.entry(i)} ({rows[0, i]:.6g})" for i in wanted]
            frozen += map(column.entry, np.flatnonzero(stuck & lacks_state))
        elif lacks_state and (stuck | same).all():
            frozen.append(column.name)
    cure = "Check that step() computes it anew, and returns the new value. If it is meant to be"
    if fixed:
        evidence = f"The {listed(fixed)} never changed in {steps:,} steps."
        yield Finding("dead-observation", evidence, f"{cure} constant, it does no harm.")
    if frozen:
        evidence = (
            f"The {listed(frozen)} never changed after an episode's first step, in {steps:,} steps."
        )
        yield Finding("dead-observation", evidence, f"{cure} set once, it does no harm.")


def flat_reward(played: Sequence[Trajectory]) -> Iterator[Finding]:
    """The same reward at each step still teaches something, if the episodes differ in length."""
    rewards = np.concatenate([each.reward for each in played])
    ended = {each.length for each in played if each.terminal}
    lengths_differ = ended and len(ended | {x.length for x in played if not x.episode.capped}) > 1
    if len(rewards) < _LEAST_STEPS or (rewards != rewards[0]).any():
        return
    if rewards.any() and lengths_differ:
        return
    yield Finding(
        "no-reward",
        f"The reward was {rewards[0].mean():.6g} at each of {len(rewards):,} steps"
        + ", and no episode ended early" * bool(rewards.any())
        + ", so nothing tells a good action from a bad one.",
        "Check how step() computes it. If it comes only at a goal that is never reached, pay for"
        " progress with --reward, begin some episodes near the goal, or start from your own"
        " controller with --init-from.",
    )


def may_show_time(spaces: Spaces, played: Sequence[Trajectory]) -> bool:
    """Whether one agent's observation gives the step's number, or there is too little to tell."""
    if spaces.spec.entities:  # their number, or any of them, may tell it
        return True
    x = np.hstack([np.concatenate(each.episodes) for each in columns(spaces, played)]).astype(float)
    steps = np.concatenate([np.arange(each.length) for each in played])
    x = (x - x.mean(0))[:, np.ptp(x, 0) > 0]
    if 4 * x.shape[1] > len(x) or any(each.size > LARGE for each in spaces.spec.observation):
        return True
    scaled, centred = x / x.std(0), steps - steps.mean()
    left = centred - scaled @ np.linalg.lstsq(scaled, centred, rcond=None)[0]
    return bool(left.var() <= 0.02 * steps.var())


def time_limit(spaces: Spaces, played: Sequence[Trajectory]) -> Iterator[Finding]:
    """A task may really end at a fixed step. Then its observation tells how far it has come."""
    ended = [each for each in played if not each.episode.capped]
    length = max((each.length for each in ended), default=0)
    at_limit = [each for each in ended if each.length == length]
    is_usual = len(at_limit) >= max(_LEAST_EPISODES, len(ended) / 2)
    if length < 10 or not is_usual or spaces.spec.agents or not all(x.terminal for x in at_limit):
        return
    if not may_show_time(spaces, at_limit):
        yield Finding(
            "time-limit",
            f"{len(at_limit)} of {len(ended)} episodes were terminated at step {length}, and none"
            " lasted longer. That looks like a time limit, which no observation shows.",
            "Return it as truncated, and not as terminated. If the task really ends there, add the"
            " time that is left to the observation.",
        )


def difference(
    env: CheckedEnv, played: Sequence[Trajectory], budget: Budget, edit: Edit = lambda x, seen: x
) -> str | None:
    """What first comes out otherwise when those episodes are played again, and where."""
    for first in played:
        for step in trajectories.replayed(env, first, budget, edit):
            if found := _changes(env.spaces, first, step):
                return f"another {listed(found)} at step {step.number} of seed {first.seed}"
    return None


def dead_actions(
    env: CheckedEnv, played: Sequence[Trajectory], budget: Budget
) -> Iterator[Finding]:
    """Play them again with one entry of the action changed. They must repeat without that."""
    totals = itertools.accumulate((each.length for each in played), initial=0)
    played = [
        each for each, before in zip(played, totals, strict=False) if before < _REPLAYED_STEPS
    ]
    spaces, steps, rng = env.spaces, sum(each.length for each in played), np.random.default_rng(0)
    if steps < _LEAST_STEPS or spaces.spec.acted:  # whose entries belong to no one entity
        return
    dead, costly, alike = list[str](), list[str](), list[str]()
    with suppress(SpentError):
        for entry in _entries(spaces):
            edit = _Edit(spaces, entry, rng)
            if not difference(env, played, budget, edit):
                dead += [entry.name] * (edit.count >= _LEAST_STEPS / 4)
            elif _only_costs(env, played, budget, entry):
                costly.append(entry.name)
            elif 2 < len(entry.options) <= _MOST_OPTIONS:
                alike += _alike(env, played, budget, entry)
    cure = "Check that step() uses it, and that it is not overwritten, rounded or clipped away."
    again = f"when {steps:,} steps were played again"
    if dead:
        evidence = (
            f"Other values of the {listed(dead)} changed no observation and no reward {again}."
        )
        yield Finding("dead-action", evidence, cure)
    if costly:
        evidence = (
            f"The {listed(costly)} changed no observation {again}, and changed the reward by the"
            " same amount whatever the state."
        )
        yield Finding("dead-action", evidence, cure)
    if alike:
        evidence = f"These options had the very same effect {again}: {listed(alike)}."
        cure = "Check that step() handles each. If one is not needed, drop it."
        yield Finding("dead-action", evidence, cure)


class _Entry(NamedTuple):
    """One number of the action."""

    name: str
    leaf: int  # of the action in the policy's space
    place: tuple[int, ...]
    options: Sequence[int]  # as the environment numbers them; none if it is continuous
    agent: int | None  # its number in a team, whose observations begin with the statuses


@dataclass
class _Edit:
    """Puts the `value` in an entry's place, or a random one. With `only`, just in place of that."""

    spaces: Spaces
    entry: _Entry
    rng: np.random.Generator
    value: Any = None
    only: Any = None
    count: int = 0  # of the actions that it changed

    def __call__(self, action: Action, seen: Leaves) -> Action:
        spec, mask = self.spaces.spec.action, self.spaces.masks(seen)
        _, leaf, place, _, agent = self.entry
        leaves, structure = jax.tree.flatten(action)
        before, value = leaves[leaf][place], self.value
        if self.only not in (None, before):
            return action
        if value is None:
            value = jax.tree.leaves(masks.random_action(spec, mask, self.rng))[leaf][place]
        leaves[leaf] = leaves[leaf].copy()
        leaves[leaf][place] = value
        if not masks.is_legal(spec, mask, edited := jax.tree.unflatten(structure, leaves)):
            return action
        self.count += bool(value != before and (agent is None or seen[0][agent] == Status.ACTING))
        return edited


def _entries(spaces: Spaces) -> Iterator[_Entry]:
    spec = spaces.spec
    counter = itertools.count()
    numbers = jax.tree.map(lambda _: next(counter), spec.action.zeros())
    for group, (agents, own) in enumerate(spaces.agent_spaces()):
        leaves = split_action(own.spec.action, numbers[group] if agents else numbers)
        for row, agent in enumerate(agents or [None]):
            counters = itertools.count(), itertools.count()
            for name, options in own.action_entries():
                kind = int(not options)
                place = (row,) * bool(agents) + (next(counters[kind]),)
                if len(options) != 1:
                    number = spec.agents.index(str(agent)) if agents else None
                    yield _Entry(
                        name + f" of {agent}" * bool(agents), leaves[kind], place, options, number
                    )


def _only_costs(
    env: CheckedEnv, played: Sequence[Trajectory], budget: Budget, entry: _Entry
) -> bool:
    """Whether it is paid for, and does nothing. An episode of one step cannot show that."""
    rng, gaps = np.random.default_rng(0), []
    if env.spaces.spec.agents or max(each.length for each in played) < 3:
        return False
    for first in played:
        rewards = []
        for value in (0, len(entry.options) - 1) if entry.options else (-0.2, 0.9):
            paid, edit = [], _Edit(env.spaces, entry, rng, value)
            for step in trajectories.replayed(env, first, budget, edit):
                if set(_changes(env.spaces, first, step)) - {"reward"}:
                    return False
                paid.append(step.reward)
            rewards.append(np.array(paid[1:]))
        gaps.append(rewards[1] - rewards[0])
        every, size = np.concatenate(gaps), np.abs(rewards).max()
        if np.ptp(every) > 1e-5 * size or not every.any():
            return False
    return bool(np.ptp(np.concatenate([x.reward for x in played])) > 0)


def _alike(
    env: CheckedEnv, played: Sequence[Trajectory], budget: Budget, entry: _Entry
) -> list[str]:
    groups, rng = list[list[int]](), np.random.default_rng(0)
    for option in range(len(entry.options)):
        for group in groups:
            pairs = itertools.permutations([option, group[0]])
            edits = [_Edit(env.spaces, entry, rng, value, only) for value, only in pairs]
            is_same = not any(difference(env, played, budget, edit) for edit in edits)
            if is_same and sum(edit.count for edit in edits) >= _LEAST_SWAPS:
                group.append(option)
                break
        else:
            groups.append([option])
    named = (" = ".join(str(entry.options[i]) for i in group) for group in groups if len(group) > 1)
    return [f"{each} of the {entry.name}" for each in named]


def _changes(spaces: Spaces, first: Trajectory, step: Step) -> list[str]:
    found, number = list[str](), step.number
    for index, (new, rows) in enumerate(zip(step.seen, first.seen, strict=True)):
        if new.tobytes() != rows[number].tobytes():
            name = spaces.field_name(index)
            is_whole = new.size == 1 or spaces.spec.observation[index].size > LARGE
            has_places = not (is_whole or spaces.spec.agents) and new.shape == rows[number].shape
            places = np.argwhere(new != rows[number]).tolist() if has_places else []
            found += [f"{name}{place}" for place in places] or [name]
    if number and np.any(step.reward != first.reward[number - 1]):
        found.append("reward")
    is_end = number == first.length and not first.episode.capped
    return found + ["end"] * ((step.last, step.terminal) != (is_end, is_end and first.terminal))
