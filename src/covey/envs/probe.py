"""A first look at an environment, so that a broken one is refused before any work is done."""

import inspect
import pickle
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from covey.envs import atari
from covey.envs.checks import OLD_INTERFACE, FaultError
from covey.envs.copies import GENERATORS, Copy, Habits, layers
from covey.envs.factory import EnvFactory
from covey.envs.joint import Joint
from covey.envs.position import Restore
from covey.envs.spaces import Spaces, View
from covey.envs.team_spaces import TeamSpaces
from covey.envs.tracking import Tracked, episode_limit, tracked
from covey.errors import CoveyError, UsageError, user_code

USUAL = View(frames=0)  # as a wish, 0 leaves the frames to the kind of environment

_SEED = 1  # not 0, which `if seed:` ignores
_TRIAL_STEPS = 4


class Description(NamedTuple):
    spaces: Spaces
    episode_limit: int | None
    is_atari: bool  # and is played in the standard way
    habits: Habits
    restore: Restore  # never auto
    restores_exactly: bool  # as far as a trial of its state shows
    warnings: list[str]
    innermost: Any  # the object that was built, to tell whether the next is the same


def probe(
    factory: EnvFactory,
    wishes: View = USUAL,
    reads_state: bool = False,
    restore: Restore = "auto",
    log_info: Sequence[str] = (),
) -> Description:
    with closing(factory()) as env:
        return examine(env, spaces_of(env, factory.name, wishes, reads_state), restore, log_info)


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
        if view.network:
            raise UsageError(f"--network applies to one agent, and {name} has several.")
        state = inner.state_space if reads_state else None
        return TeamSpaces(env.observation_space, env.action_space, state, view)
    if view.opponents or view.frozen:
        raise UsageError(f"--opponent and --frozen need several agents, and {name} has one.")
    return Spaces(env.observation_space, env.action_space, view)


def examine(
    env: Copy, spaces: Spaces, restore: Restore, log_info: Sequence[str] = ()
) -> Description:
    """Reset and step it twice alike, and try its state. With `restore` reset it takes no step."""
    if restore == "state" and not env.has_state:
        raise UsageError(f"--restore state needs get_state() and set_state(state) in {env.name}.")
    checked, steps = tracked(env, spaces, env.name, log_info), int(restore != "reset")
    with refusing_faults(env.name):
        try:
            repeats, seeded = _twice(checked, steps)
        except Exception:
            if steps and not isinstance(env.unwrapped, Joint):
                _refuse_old_interface(env.unwrapped, env.name)
            raise
        warnings, exact = list(_statistics(env, repeats or not steps)), True
        if restore in ("auto", "state") and env.has_state and (flaw := _state_flaw(checked)):
            flaw = f"A trial of get_state and set_state in {env.name} failed: {flaw}"
            if flaw.endswith(_DIFFERS) and (restore == "state" or not repeats):
                warnings.append(f"{flaw} A resume will not be exact.")
                exact = False
            elif restore == "state":
                raise UsageError(flaw)
            else:
                warnings.append(f"{flaw} A resume will replay the episode instead.")
                restore = "replay"
    if restore == "auto":
        restore = "state" if env.has_state else "replay"
    habits = Habits(env.directory != Path.cwd(), seeded)
    limit, is_atari = episode_limit(env), _game(env) is not None
    return Description(spaces, limit, is_atari, habits, restore, exact, warnings, layers(env)[-1])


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


def fingerprint(values: Any) -> Any:
    """What a reset or a step gave, in a form that can be kept and compared."""
    if isinstance(values, list | tuple):
        return tuple(map(fingerprint, values))
    return np.asarray(values).tobytes()


def _game(env: gym.Env) -> atari.Preprocessed | None:
    return next((each for each in layers(env) if isinstance(each, atari.Preprocessed)), None)


def _steps(env: Tracked, count: int) -> list[Any]:
    """With the action in the middle of the space, or the first choice, until the episode ends."""
    kind, seen = env.spaces.spec.action, []
    for action in env.spaces.to_env(np.zeros((count, kind.size), kind.dtype)):
        seen.append((fingerprint(given := env.step(action)), given[-1]))
        if given[-1]:
            break
    return seen


def _twice(env: Tracked, steps: int) -> tuple[bool, tuple[str, ...]]:
    """Whether it repeats, and the global generators that its reset seeds."""
    before = {name: get() for name, (get, _, _) in GENERATORS.items()}
    seen, states = [], []
    for _ in range(2):
        first = fingerprint(env.reset(_SEED))
        states.append({name: pickle.dumps(get()) for name, (get, _, _) in GENERATORS.items()})
        seen.append([first, *(_steps(env, steps) if steps else ())])
        for _, _, draw in GENERATORS.values():
            draw()
    for name, state in before.items():
        GENERATORS[name][1](state)
    return seen[0] == seen[1], tuple(n for n in GENERATORS if states[0][n] == states[1][n])


_DIFFERS = (
    "the steps after set_state differ from those after get_state, so the state lacks something."
)


def _state_flaw(env: Tracked) -> str | None:
    try:
        with user_code("it"):
            env.reset(_SEED)
            if _steps(env, _TRIAL_STEPS)[-1][1]:
                env.reset(_SEED)
            saved, expected = env.save(), _steps(env, _TRIAL_STEPS)
            env.load(saved)
            return None if _steps(env, _TRIAL_STEPS) == expected else _DIFFERS
    except FaultError:
        raise
    except CoveyError as error:
        return f"{str(error).splitlines()[-1].rstrip('.')}."


def _statistics(env: Copy, repeats: bool) -> Iterator[str]:
    """A warning for each wrapper that learns from what passes through it."""
    wrappers = [layer for layer in layers(env.env) if isinstance(layer, gym.Wrapper)]
    found = [each for each in wrappers if {"obs_rms", "return_rms"} & vars(each).keys()]
    theirs = [each for each in wrappers if not type(each).__module__.startswith(_STATELESS)]
    if theirs and not (found or repeats or isinstance(env.unwrapped, Joint)):
        with env.entered(), suppress(Exception):  # an inner layer may take other actions
            if _repeats(env.unwrapped):
                found = [each for each in theirs[::-1] if not _repeats(each)][:1]
    for wrapper in found:
        name = type(wrapper).__name__
        cause = "keeps running statistics"
        if not {"obs_rms", "return_rms"} & vars(wrapper).keys():
            cause = "gives other values for the same seed and action, as if it kept statistics"
        yield (
            f"The wrapper {name} {cause}. They are not saved with the policy, and start afresh in"
            " each copy and in evaluation, so scores can mislead. Use --normalize-observations and"
            " --normalize-rewards in its place."
        )


_STATELESS = ("gymnasium.wrappers.common", "covey.envs")


def _repeats(env: gym.Env) -> bool:
    action = env.action_space.sample()
    tries = [repr((env.reset(seed=_SEED)[0], env.step(action)[:2])) for _ in range(2)]
    return tries[0] == tries[1]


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
