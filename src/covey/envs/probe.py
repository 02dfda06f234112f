"""A first look at an environment, so that a broken one is refused before any work is done."""

import copy
import inspect
import pickle
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import jax
import numpy as np

from covey.envs import atari, goals, masks
from covey.envs.batched import FirstCopy
from covey.envs.checked import CheckedEnv, checked_env, episode_limit
from covey.envs.checks import OLD_INTERFACE, FaultError
from covey.envs.copies import GENERATORS, Copy, SideEffects, layers
from covey.envs.factory import EnvFactory
from covey.envs.joint import Joint
from covey.envs.position import Restore
from covey.envs.pure import OneCopy
from covey.envs.spaces import Spaces, View
from covey.envs.team_spaces import TeamSpaces
from covey.errors import CoveyError, UsageError, user_code
from covey.experience import Goals

USUAL = View(frames=0)  # as a wish, 0 leaves the frames to the kind of environment

_SEED = 1  # not 0, which `if seed:` ignores
_STEPS_BEFORE_STATE = 4
_STEPS_WITH_GOALS, _SECONDS_WITH_GOALS = 50, 1.0
_STEPS_AFTER_STATE, _SECONDS_AFTER_STATE = 5000, 1.0  # to the episode's end, if that is sooner


# How its copies step: each by itself, as do those bundled in a SyncVectorEnv; in one call; or in a
# scan with the policy.
Form = Literal["single", "bundled", "batched", "compiled"]


class Description(NamedTuple):
    spaces: Spaces
    episode_limit: int | None
    is_atari: bool  # and is played in the standard way
    side_effects: SideEffects
    restore: Restore  # never auto
    restores_exactly: bool  # as far as a trial of its state shows
    warnings: list[str]
    unused_mask: masks.Source | None  # where it offers one that the spaces do not take
    innermost: Any  # the object that was built, to tell whether the next is the same
    goals: Goals | None = None  # if they were asked for
    form: Form = "single"
    copies: int = 1  # of a vector environment


def probe(
    factory: EnvFactory,
    wishes: View = USUAL,
    reads_state: bool = False,
    restore: Restore = "auto",
    log_info: Sequence[str] = (),
    hindsight: bool = False,
) -> Description:
    with closing(factory()) as env:
        spaces = spaces_of(env, factory.name, wishes, reads_state)
        if hindsight and (missing := goals.lack(env, spaces)):
            raise UsageError(f"--hindsight needs {missing}, which {factory.name} lacks.")
        found = examine(env, spaces, restore, log_info, wishes.action_mask)
        if not hindsight:
            return found
        with refusing_faults(env.name):
            checked, steps = (
                checked_env(env, spaces, env.name),
                _STEPS_WITH_GOALS * (restore != "reset"),
            )
            first = spaces.copied(checked.reset(_SEED))
            taken = _steps(LegalPlay(checked), checked, first, steps, _SECONDS_WITH_GOALS)
    wanted = goals.goals_of(env, factory.name, spaces, [first, *(given[0] for _, given in taken)])
    for _, (seen, paid, *_) in taken:
        (computed,) = wanted.reward(seen[wanted.achieved][None], seen[wanted.desired][None])
        if not np.isclose(paid, computed, rtol=1e-3, atol=1e-5):
            found.warnings.append(
                f"A step of {factory.name} paid {paid:g} where its compute_reward gives"
                f" {computed:g}. --hindsight takes the difference for a term that does not depend"
                " on the goal, and keeps it. If a wrapper scales the rewards, remove that."
            )
            break
    return found._replace(goals=wanted)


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
        state = inner.state_space if reads_state else None
        spaces: Spaces = TeamSpaces(env.observation_space, env.action_space, state, view)
    elif view.opponents or view.frozen or view.sides or view.self_play:
        raise UsageError(
            f"--opponent, --frozen, --team and --self-play need several agents, and {name} has one."
        )
    else:
        spaces = Spaces(env.observation_space, env.action_space, view)
    if view.action_mask not in ("auto", spaces.view.action_mask):
        is_discrete = any(own.spec.action.choices for _, own in spaces.agent_spaces())
        lack = f"observation has no key {masks.KEY!r}" if is_discrete else "actions are continuous"
        raise UsageError(f"--action-mask {view.action_mask} does not fit {name}, whose {lack}.")
    return spaces


class LegalPlay:
    """Random actions for a trial. They obey any mask on offer, even one that was not asked for."""

    def __init__(self, env: CheckedEnv, seeks: bool = True) -> None:
        """Unless it `seeks`, it obeys only a mask that the spaces take."""
        self._seeks = seeks
        self._env, self._rng = env, np.random.default_rng(0)
        self.unused: masks.Source | None = None  # where it found such a mask

    def mask(self, arrays: Sequence[Any]) -> Any:
        """For the observation that the environment gave last; None if there is none."""
        spaces = self._env.spaces
        if spaces.view.action_mask != "none":
            return spaces.masks(spaces.copied(arrays))
        sources: tuple[masks.Source, ...] = ("observation", "info", "method") if self._seeks else ()
        for source in sources:
            with suppress(Exception):  # it was not asked for, so its faults are none of this run's
                if (given := self._env.offered_mask(source)) is not None:
                    mask, self.unused = spaces.narrowed(spaces.copied(arrays), given), source
                    return mask
        return None

    def action(self, mask: Any) -> Any:
        spaces = self._env.spaces
        action = masks.random_action(spaces.spec.action, mask, self._rng)
        return spaces.to_env(jax.tree.map(lambda leaf: leaf[None], action))[0]


def examine(
    env: Copy, spaces: Spaces, restore: Restore, log_info: Sequence[str], mask_wish: masks.Source
) -> Description:
    """Reset and step it twice alike, and try its state. With `restore` reset it takes no step."""
    if restore == "state" and not (env.has_state or isinstance(env.unwrapped, OneCopy | FirstCopy)):
        raise UsageError(f"--restore state needs get_state() and set_state(state) in {env.name}.")
    checked, steps = checked_env(env, spaces, env.name, log_info), int(restore != "reset")
    inner = env.unwrapped
    with refusing_faults(env.name):
        try:
            repeats, seeded, unused = _twice(checked, steps)
        except Exception:
            if steps and not spaces.spec.agents and spaces.view.action_mask == "none":
                _refuse_old_interface(env.unwrapped, env.name)
            raise
        env.isolate(SideEffects(True, seeded))
        is_masked = bool(unused) or spaces.view.action_mask != "none"
        warnings, exact = list(_statistics(env, repeats or not steps or is_masked)), True
        if unused and mask_wish == "auto":
            warnings.append(
                f"{env.name} offers an action mask in {masks.PLACES[unused]}, which is not used, so"
                f" illegal actions will be sent. To use it, add --action-mask {unused}; the policy"
                " then needs it too, as in policy.act(observation, mask=...). --action-mask none"
                " ends this warning."
            )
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
    side_effects = SideEffects(env.directory != Path.cwd(), seeded)
    limit, is_atari = episode_limit(env), _game(env) is not None
    found = Description(
        spaces, limit, is_atari, side_effects, restore, exact, warnings, unused, layers(env)[-1]
    )
    if isinstance(inner, FirstCopy):
        return found._replace(form="batched", copies=inner.batched.count, restore="reset")
    if isinstance(inner, OneCopy):
        return found._replace(form="compiled", restore="state")
    return found._replace(form="bundled", copies=env.bundled) if env.bundled else found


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


def _steps(
    play: LegalPlay, env: CheckedEnv, arrays: Sequence[Any], count: int, seconds: float = np.inf
) -> list[tuple[Any, tuple[Any, ...]]]:
    """Each action and what it gave, until the episode ends or the steps or the seconds are up."""
    taken, deadline = list[tuple[Any, tuple[Any, ...]]](), time.monotonic() + seconds
    while len(taken) < count and (len(taken) < _STEPS_BEFORE_STATE or time.monotonic() < deadline):
        action = play.action(play.mask(arrays))
        arrays, *outcome = env.step(copy.deepcopy(action))
        taken.append((action, (arrays := env.spaces.copied(arrays), *outcome)))
        if outcome[-1]:
            break
    return taken


def _twice(env: CheckedEnv, steps: int) -> tuple[bool, tuple[str, ...], masks.Source | None]:
    """Whether it repeats, the global generators that its reset seeds, and any unused mask."""
    before = {name: get() for name, (get, _, _) in GENERATORS.items()}
    seen, states = [], []
    for _ in range(2):
        play, first = LegalPlay(env), env.spaces.copied(env.reset(_SEED))
        states.append({name: pickle.dumps(get()) for name, (get, _, _) in GENERATORS.items()})
        play.mask(first)
        taken = [given for _, given in _steps(play, env, first, steps)]
        seen.append(fingerprint([first, *taken]))
        for arrays, *_ in taken:  # some give a mask only in a step's info
            play.mask(arrays)
        for _, _, draw in GENERATORS.values():
            draw()
    for name, state in before.items():
        GENERATORS[name][1](state)
    seeded = tuple(name for name in GENERATORS if states[0][name] == states[1][name])
    return seen[0] == seen[1], seeded, play.unused


_DIFFERS = (
    "the steps after set_state differ from those after get_state, so the state lacks something."
)


def _state_flaw(env: CheckedEnv) -> str | None:
    try:
        with user_code("it"):
            play = LegalPlay(env)
            arrays, _, _, ended = _steps(play, env, env.reset(_SEED), _STEPS_BEFORE_STATE)[-1][1]
            arrays = env.spaces.copied(env.reset(_SEED)) if ended else arrays
            saved = env.save()
            taken = _steps(play, env, arrays, _STEPS_AFTER_STATE, _SECONDS_AFTER_STATE)
            env.save()  # by now it may hold something that cannot be stored
            env.load(saved)
            for action, given in taken:
                again, *outcome = env.step(action)
                if fingerprint([env.spaces.copied(again), *outcome]) != fingerprint(given):
                    return _DIFFERS
            return None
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
