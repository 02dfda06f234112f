"""A first look at an environment, so that a broken one is refused before any work is done."""

import inspect
import pickle
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from covey.envs.probing import faults, goals, origins, trials
from covey.envs.probing.trials import FEW_STEPS, SEED, LegalPlay, fingerprint
from covey.envs.remote.simulator import Simulator, Team
from covey.envs.sources import atari, copies
from covey.envs.sources.copies import GENERATORS, Copy, SideEffects, layers
from covey.envs.sources.factory import EnvFactory
from covey.envs.sources.joint import Joint
from covey.envs.spaces import masks
from covey.envs.spaces.checks import OLD_INTERFACE, FaultError
from covey.envs.spaces.entities import spaces_for
from covey.envs.spaces.team import TeamSpaces
from covey.envs.spaces.translation import Spaces, View
from covey.envs.stepping.checked_env import CheckedEnv, checked_env, episode_limit
from covey.envs.stepping.forms import Form, form_of
from covey.envs.stepping.position import Restore
from covey.errors import CoveyError, RaisedError, UsageError, user_code
from covey.experience import Goals

USUAL = View(frames=0)  # as a wish, 0 leaves the frames to the kind of environment

_STEPS_WITH_GOALS, _SECONDS_WITH_GOALS = 50, 1.0
_STEPS_AFTER_STATE, _SECONDS_AFTER_STATE = 5000, 1.0  # to the episode's end, if that is sooner


class Description(NamedTuple):
    spaces: Spaces
    episode_limit: int | None
    is_atari: bool  # and is played in the standard way
    side_effects: SideEffects
    restore: Restore  # never auto
    restores_exactly: bool  # as far as a trial of its state shows
    warnings: list[str]
    first_state: np.ndarray | None  # its own after a reset, if it is restored from that
    innermost: Any  # the object that was built, to tell whether the next is the same
    form: Form
    goals: Goals | None = None  # if they were asked for

    @property
    def can_be_isolated(self) -> bool:
        is_plain = self.spaces.view.convention != "turns" and not (self.goals or self.is_atari)
        return (
            is_plain
            and type(self.form) is Form
            and not isinstance(self.innermost, Simulator | Team)
        )


def probe(
    factory: EnvFactory,
    wishes: View = USUAL,
    reads_state: bool = False,
    restore: Restore = "auto",
    log_info: Sequence[str] = (),
    hindsight: bool = False,
    finds_origins: bool = False,
) -> Description:
    with closing(factory()) as env:
        spaces = spaces_of(env, factory.name, wishes, reads_state)
        if hindsight and (missing := goals.lack(env, spaces)):
            raise UsageError(f"--hindsight needs {missing}, which {factory.name} lacks.")
        found = examine(factory, env, spaces, wishes, restore, log_info)
        if finds_origins and restore != "reset" and not found.form.is_compiled:
            with refusing_faults(env.name):
                needed = origins.found(checked_env(env, found.spaces, env.name))
            wishes = wishes._replace(action_mask=found.spaces.view.action_mask, origins=needed)
            if needed:
                found = found._replace(spaces=spaces_of(env, factory.name, wishes, reads_state))
        if not hindsight:
            return found
        with refusing_faults(env.name):
            checked, count = checked_env(env, found.spaces, env.name), _STEPS_WITH_GOALS
            first, taken = trials.episode(
                checked, count * (restore != "reset"), _SECONDS_WITH_GOALS
            )
    return found._replace(goals=goals.goals_of(env, found.spaces, first, taken))


def spaces_of(env: gym.Env, name: str, wishes: View, reads_state: bool = False) -> Spaces:
    for attribute in ("observation_space", "action_space"):
        if getattr(env, attribute, None) is None:
            raise UsageError(f"{name} has no {attribute}. Set one in its __init__.")
    view, inner, game = wishes._replace(frames=wishes.frames or 1), env.unwrapped, _game(env)
    if game is not None and game.observation_space == env.observation_space:
        view = view._replace(
            frames=wishes.frames or atari.FRAME_STACK, screen_size=game.screen_size
        )
    if isinstance(inner, Joint):
        view = view._replace(convention=inner.convention)
        if inner.convention == "turns" and view.frames > 1:
            raise UsageError(
                "--frame-stack needs an observation at each step, and these agents take turns. Use"
                " --recurrent."
            )
        if view.entities or view.act_on:
            raise UsageError(
                f"--entities and --act-on are for a single agent, and {name} has several."
            )
        state = inner.state_space if reads_state else None
        spaces: Spaces = TeamSpaces(env.observation_space, env.action_space, state, view)
    elif view.opponents or view.frozen or view.sides or view.self_play:
        raise UsageError(
            f"--opponent, --frozen, --team and --self-play need several agents, and {name} has one."
        )
    else:
        spaces = spaces_for(env.observation_space, env.action_space, view)
    spaces.refuse_unfit_critic_only()
    if view.action_mask not in ("auto", spaces.view.action_mask):
        is_discrete = any(own.spec.action.choices for _, own in spaces.agent_spaces())
        lack = f"observation has no key {masks.KEY!r}" if is_discrete else "actions are continuous"
        raise UsageError(f"--action-mask {view.action_mask} does not fit {name}, whose {lack}.")
    return spaces


def with_offered_mask(env: gym.Env, spaces: Spaces, wishes: View, may_step: bool) -> Spaces:
    """Those spaces, with a mask that the environment has beside its observation, if wished for."""
    has_choices = any(own.spec.action.choices for _, own in spaces.agent_spaces())
    if not has_choices or (wishes.action_mask, spaces.view.action_mask) != ("auto", "none"):
        return spaces
    name = env.get_wrapper_attr("name")
    source = trials.offered_mask(checked_env(env, spaces, name), may_step)
    reads_state = bool(spaces.spec.team and spaces.spec.team.state)
    return spaces_of(env, name, wishes._replace(action_mask=source), reads_state)


def examine(
    factory: EnvFactory,
    env: Copy,
    spaces: Spaces,
    wishes: View,
    restore: Restore,
    log_info: Sequence[str] = (),
) -> Description:
    """Look for a mask and for faults, and try its state. With `restore` reset it takes no step."""
    form = form_of(env)
    if spaces.spec.entities and not form.takes_entities:
        raise UsageError(
            f"{env.name} is {form.kind}, which cannot have entities. Name what builds one copy."
        )
    if restore == "state" and not (env.has_state or form.restore):
        raise UsageError(f"--restore state needs get_state() and set_state(state) in {env.name}.")
    steps, warnings, exact = int(restore != "reset"), list[str](), True
    with refusing_faults(env.name):
        try:
            spaces = with_offered_mask(env, spaces, wishes, bool(steps))
            checked = checked_env(env, spaces, env.name, log_info)
            repeats, seeded = _twice(checked, steps)
        except Exception as error:
            is_unacted = spaces.spec.entities and not spaces.spec.acted
            if is_unacted and spaces.spec.action.choices and isinstance(error, RaisedError):
                hint = "If the action chooses an entity, add --act-on, which rules out absent ones."
                raise RaisedError(f"{error}\n{hint}") from error
            is_own = not (spaces.spec.agents or isinstance(env.unwrapped, Simulator))
            if steps and is_own and spaces.view.action_mask == "none":
                _refuse_old_interface(env.unwrapped, env.name)
            raise
        env.isolate(SideEffects(True, seeded))
        first_state = None
        if env.has_state and restore in ("auto", "state"):
            with suppress(Exception):  # which its trial reports
                checked.reset(SEED)
                first_state = checked.save()
        faults.refuse(factory, checked, bool(steps))
        if restore in ("auto", "state") and env.has_state and (flaw := _state_flaw(checked)):
            differs = flaw is _DIFFERS
            flaw = f"A trial of get_state and set_state in {env.name} failed: {flaw}"
            if differs and (restore == "state" or not repeats):
                warnings.append(f"{flaw} A resume will not be exact.")
                exact = False
            elif restore == "state":
                raise UsageError(flaw)
            else:
                warnings.append(f"{flaw} A resume will replay the episode instead.")
                restore = "replay"
    if restore == "auto":
        restore = "state" if env.has_state else "replay"
    return Description(
        spaces=spaces,
        episode_limit=episode_limit(env),
        is_atari=_game(env) is not None,
        side_effects=SideEffects(env.directory != Path.cwd(), seeded),
        restore=form.restore or restore,
        restores_exactly=exact,
        warnings=warnings,
        first_state=first_state,
        innermost=layers(env)[-1],
        form=form,
    )


@contextmanager
def refusing_faults(name: str) -> Iterator[None]:
    """For a call that changes nothing, in which an environment's fault is a mistake of usage."""
    try:
        with user_code(name):
            yield
    except FaultError as fault:
        raise UsageError(str(fault)) from None


def refuse_same_object(env: Copy, description: Description) -> None:
    if layers(env)[-1] is description.innermost:
        raise UsageError(
            f"{env.name} returns the same environment each time that it is called, so the copies"
            " would step each other. Build a new one in each call. If there can be only one, pass"
            " that object itself, or add --env-copies 1."
        )


def _game(env: gym.Env) -> atari.Preprocessed | None:
    return next((each for each in layers(env) if isinstance(each, atari.Preprocessed)), None)


def _twice(env: CheckedEnv, steps: int) -> tuple[bool, tuple[str, ...]]:
    """Whether it repeats, and the global generators that its reset seeds."""
    before, seen, states = copies.generator_states(), [], []
    for _ in range(2):
        first = env.spaces.copied(env.reset(SEED))
        states.append(
            {name: pickle.dumps(state) for name, state in copies.generator_states().items()}
        )
        taken = trials.steps(LegalPlay(env), env, first, steps)
        seen.append(fingerprint([first, *(given for _, given in taken)]))
        for _, _, draw in GENERATORS.values():
            draw()
    copies.set_generators(before)
    seeded = tuple(name for name in GENERATORS if states[0][name] == states[1][name])
    return seen[0] == seen[1], seeded


_DIFFERS = (
    "the steps after set_state differ from those after get_state, so the state lacks something."
)


def _state_flaw(env: CheckedEnv) -> str | None:
    try:
        with user_code("it"):
            play = LegalPlay(env)
            arrays, _, _, ended = trials.steps(play, env, env.reset(SEED), FEW_STEPS)[-1][1]
            arrays = env.spaces.copied(env.reset(SEED)) if ended else arrays
            saved = env.save()
            taken = trials.steps(play, env, arrays, _STEPS_AFTER_STATE, _SECONDS_AFTER_STATE)
            env.save()  # by now it may hold something that cannot be stored
            env.load(saved)
            is_same = all(trials.outcome(env, action) == fingerprint(x) for action, x in taken)
            return None if is_same else _DIFFERS
    except FaultError:
        raise
    except CoveyError as error:
        return f"{str(error).splitlines()[-1].rstrip('.')}."


def _refuse_old_interface(env: gym.Env, name: str) -> None:
    """Ask the innermost environment: the wrappers around an old one fail in obscure ways."""
    faults = []
    with suppress(Exception, SystemExit):
        parameters = inspect.signature(env.reset).parameters.values()
        if not any(p.name == "seed" or p.kind is p.VAR_KEYWORD for p in parameters):
            faults.append("its reset takes no seed")
        started = env.reset()
        if not (isinstance(started, tuple) and len(started) == 2 and isinstance(started[1], dict)):
            faults.append("its reset returns no info")
        if len(env.step(env.action_space.sample())) == 4:
            faults.append("its step returns four values, not five")
    if faults:
        raise UsageError(
            f"{name} follows the old Gym interface: {'; '.join(faults)}.\n{OLD_INTERFACE}"
        ) from None
