"""A run in stages: each of its config's changes ends one, and begins the next."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax

from covey.algorithms import rewards
from covey.envs.stepping import compiled, position
from covey.errors import UsageError
from covey.experience import OffPolicy
from covey.runs import changes, checkpoints
from covey.runs.folder import RunFolder
from covey.runs.run import Run
from covey.runs.settings import Config
from covey.runs.train_state import TrainState
from covey.training import loop
from covey.training.display import console
from covey.training.monitor import Session
from covey.training.setup import Setup


class Stages:
    def __init__(
        self, config: Config, setup: Setup, done: int, set_up: Callable[[Config], Setup]
    ) -> None:
        """`setup` is that after so many changes are `done`. The rest are checked now."""
        self._setups = [setup]
        for count in range(done + 1, len(config.changes) + 1):
            try:
                self._setups.append(set_up(changes.after(config, count)))
                _refuse_other_shapes(*self._setups[-2:])
            except UsageError as error:
                step = config.changes[count - 1]["step"]
                raise UsageError(f"In the change at step {step:,}: {error}") from None

    def train(self, folder: RunFolder, state: TrainState, session: Session) -> Run:
        setup, *later = self._setups
        while True:
            while loop.is_change_due(setup.config, state.counters):
                change = setup.config.changes[state.counters.changes]
                before = setup
                setup = later.pop(0)
                state = _changed(state, before, setup, change)
                checkpoints.write(folder, state, setup.metadata)
                checkpoints.roll_back(folder, state, setup.metadata)
                listed = ", ".join(f"{name} {x}" for name, x in change.items() if name != "step")
                afresh = " The best policy is chosen afresh." * changes.is_new_task(change)
                line = f"From step {state.counters.steps:,}: {listed}.{afresh}"
                console(session.call.quiet).print(line, soft_wrap=True, emoji=False)
            if setup.cluster and session.is_under_way:
                setup.cluster.reconnect()
            if isinstance(outcome := loop.run(folder, setup, state, session), Run):
                return outcome
            state, session = outcome, session._replace(is_under_way=True)


def rescored(state: TrainState) -> TrainState:
    """For another task, on which the scores so far say nothing."""
    state = state.with_counters(best_score=None, eval_return=None, eval_score=None, matches=[])
    state = state.with_counters(entries=[], eval_episodes=0, verdict=None)
    return replace(state, best=None, evaluating=None, leaders=[])


def with_other_rewards(state: TrainState, setup: Setup) -> TrainState:
    """Without the stored rewards, which may no longer be paid, and without their statistics."""
    _refuse_demonstrations(setup)
    state.buffer.forget()
    first, _ = setup.metadata.templates()
    return replace(state, algorithm=rewards.forgotten(state.algorithm, first))


def _refuse_demonstrations(setup: Setup) -> None:
    if isinstance(data := setup.config.algorithm.data(), OffPolicy) and data.demonstration_share:
        raise UsageError(f"The demonstrations would keep the old task's rewards. {changes.CURE}")


def _changed(
    state: TrainState, before: Setup, setup: Setup, change: dict[str, object]
) -> TrainState:
    state.buffer.change(setup.config.algorithm.data(), setup.goals)
    own, policy = setup.metadata.templates()  # a module may hold a number as part of its structure

    def like(template: Any, tree: Any) -> Any:
        return jax.tree.unflatten(jax.tree.structure(template), jax.tree.leaves(tree))

    state = replace(
        state,
        algorithm=like(own, state.algorithm),
        policies=[like(policy, each) for each in state.policies],
        settings=setup.recorded,
    )
    keeps_old_ways = setup.config.format < 3
    if "env_arg" in change and not keeps_old_ways:
        state = with_other_rewards(state, setup)
    if "env_arg" in change or "max_episode_steps" in change:
        if isinstance(state.positions, dict):
            state = replace(state, positions=compiled.cut_short(state.positions))
        else:
            firsts = None if keeps_old_ways else before.first_state, setup.first_state
            positions = [p and position.cut_short(p, *firsts) for p in state.positions]
            state = replace(state, positions=positions)
    if "eval_every" in change or "eval_episodes" in change:
        state = replace(state, evaluating=None).with_counters(evaluation_due=0, eval_episodes=0)
    state = rescored(state) if changes.is_new_task(change) else state
    return state.with_counters(changes=state.counters.changes + 1)


def _refuse_other_shapes(before: Setup, after: Setup) -> None:
    if difference := before.metadata.spaces.mismatch(after.metadata.spaces):
        raise UsageError(f"The policy would not fit the environment any more: {difference}.")
    ours, theirs = (each.metadata.spaces.spec for each in (before, after))
    if ours.entities and (ours.observation, ours.action) != (theirs.observation, theirs.action):
        raise UsageError(
            "That changes the room for entities. Give the most with --max-entities and --max-edges."
        )
    if before.config.limit.keys() != after.config.limit.keys():
        raise UsageError(f"A limit's value can change, but none can be added. {changes.CURE}")
    if before.config.env_arg != after.config.env_arg and after.config.format >= 3:
        _refuse_demonstrations(after)
    old, new = ([x.shape for x in jax.tree.leaves(s.metadata.templates())] for s in (before, after))
    if old != new:
        raise UsageError(f"That changes the networks, which cannot happen mid-run. {changes.CURE}")
