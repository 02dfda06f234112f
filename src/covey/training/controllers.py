"""The controllers of a run's `--against` and `--init-from`, tried before anything is trained."""

import logging
from contextlib import closing
from typing import Any

from gymnasium.spaces import Box, Discrete

from covey.acting.controllers import Controller
from covey.acting.evaluation import played
from covey.acting.policy import Policy
from covey.algorithms import registry
from covey.algorithms.protocol import AlgorithmOptions
from covey.envs.probing import probe, trials
from covey.envs.sources.factory import EnvFactory
from covey.envs.spaces.entities import spaces_for
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping.checked_env import checked_env
from covey.errors import UsageError
from covey.experience import OnPolicy
from covey.processes.children import in_process
from covey.runs.run import controller_named, is_run
from covey.runs.settings import Config
from covey.spec import Spec
from covey.training import scores
from covey.training.environments import Environments

_RECORDED_SHARE, _MOST_STEPS, _MOST_BYTES = 0.2, 20_000, 500_000_000
_TRIAL_STEPS, _TRIAL_SECONDS = 1000, 2.0

log = logging.getLogger("covey")


def steps_to_record(steps: int, spec: Spec) -> int:
    return max(int(min(_RECORDED_SHARE * steps, _MOST_STEPS, _MOST_BYTES / spec.row_bytes)), 1)


def refuse_unfit(config: Config, spaces: Spaces) -> None:
    """In a game, a score says as much of the other side."""
    is_game = config.self_play or any(scores.rivals_in(spaces.spec.team).values())
    for name in ("against", "limit", "maximize", "minimize"):
        if getattr(config, name) and (is_game or (name == "against" and config.opponent)):
            raise UsageError(
                f"--{name} judges agents that all play together, and these have opponents. Compare"
                " players with `covey match`. If they are allies, say so with --team."
            )


def following_clone(algorithm: Any, spec: Spec, steps: int) -> Any:
    """With the defaults for a start from a controller's clone, in a run of so many steps."""
    if algorithm.multi_agent or type(algorithm).with_clone is AlgorithmOptions.with_clone:
        AlgorithmOptions.with_clone(algorithm, None, None)  # which says who can
    found = registry.find("bc")().following(algorithm, spec)
    if "critic_warmup_steps" in algorithm.model_fields_set:
        return found
    # Replay has the recorded steps to learn from, and an on-policy critic needs steps of its own.
    recorded = steps_to_record(steps, spec)
    is_on_policy = isinstance(registry.resolve_defaults(found, spec).data(), OnPolicy)
    own = min(found.critic_warmup_steps, recorded if is_on_policy else recorded // 4)
    return found.model_copy(update={"critic_warmup_steps": recorded + own})


def of_run(
    config: Config, examined: Environments, is_new: bool
) -> tuple[Controller | None, Controller | None]:
    """The one to beat, and the one to clone. A run goes on without one that has gone."""
    found: list[Controller | None] = []
    teacher = None if is_run(config.init_from) else config.init_from
    for given, factory in [(config.against, examined.evaluation), (teacher, examined.train)]:
        try:
            found.append(None if given is None else controller_named(given))
        except UsageError as error:
            if is_new:
                raise
            if not found:
                log.warning("%s\nThe run goes on, and ends with no verdict.", error)
            found.append(None)
        if (controller := found[-1]) and is_new:
            _try(controller, factory, examined.description.spaces, config.restore != "reset")
    if found[1] and isinstance(found[1].source, Policy):
        found[1] = found[1]._replace(source=found[1].source.act)  # in this run's own spaces
    return found[0], found[1]


def refuse_misfit(controller: Controller, spaces: Spaces, name: str) -> None:
    own = controller.spaces(spaces)
    if own.view.columns and _is_within(own.action, spaces.action):  # logs may show only a part
        spaces = spaces_for(
            spaces.observation, own.action, spaces.view._replace(action_mask="none")
        )
    if difference := own.mismatch(spaces):
        raise UsageError(f"{controller.name} does not fit {name}: {difference}.")


def _is_within(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Box) and isinstance(theirs, Box) and ours.shape == theirs.shape:
        return bool((ours.low >= theirs.low).all() and (ours.high <= theirs.high).all())
    is_choice = isinstance(ours, Discrete) and isinstance(theirs, Discrete)
    return is_choice and ours.start in theirs and ours.start + ours.n - 1 in theirs


def _try(controller: Controller, factory: EnvFactory, spaces: Spaces, may_step: bool) -> None:
    refuse_misfit(controller, spaces, factory.name)
    if may_step:
        with in_process(building=True), closing(factory()) as env, probe.refusing_faults(env.name):
            checked = checked_env(env, controller.spaces(spaces), env.name, evaluates=True)
            played(controller, checked, [trials.SEED], _TRIAL_SECONDS, _TRIAL_STEPS)
