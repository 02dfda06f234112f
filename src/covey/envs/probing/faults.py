"""Faults that no single value shows. Each would give a wrong result, so each is refused.

A check takes any form of environment as one checked copy. `docs/own-environment.md` has the table.
"""

import copy
import itertools
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from covey.envs.probing import trials
from covey.envs.probing.trials import SEED, fingerprint
from covey.envs.sources import jax_env, vector, watchdog
from covey.envs.sources.conventions import Turns
from covey.envs.sources.copies import generator_states, layers, set_generators
from covey.envs.sources.factory import EnvFactory
from covey.envs.sources.suites import Suite
from covey.envs.sources.vector import AnyCopy
from covey.envs.spaces import checks
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping.checked_env import CheckedEnv, checked_env, episode_limit
from covey.envs.stepping.episodes import EVALUATION_CAP
from covey.envs.stepping.measures import cure
from covey.errors import CoveyError, RaisedError, UsageError, suggestion, user_code

_STEPS, _SECONDS = 1000, 0.5  # of a trial that waits for an episode's end
_SECONDS_FOR_AN_END, _SECONDS_BESIDE_ANOTHER = 30, 2
_STEPS_BESIDE_ANOTHER, _EPISODES_OF_REWARDS = 8, 20
_STATISTICS = ("obs_rms", "return_rms")  # where Gymnasium's wrappers, and their copies, keep them


def refuse(factory: EnvFactory, env: CheckedEnv, may_step: bool) -> None:
    """A run that began before format 3 goes on as it was."""
    if env.spaces.view.format < 3:
        return
    for check in (_lost_statistics, _shorter_limit, _unseeded_pool, _impurity):
        check(factory, env)
    tried = (_hidden_statistics, _other_autoreset, _other_rewards, _lost_rewards)
    for check in tried if may_step else ():
        check(factory, env)


def shared(factory: EnvFactory, spaces: Spaces) -> str | None:
    """Why two copies cannot live in one process, if a trial shows that they cannot."""
    with closing(factory()) as one:
        env = checked_env(one, spaces, one.name)
        first, taken = trials.episode(env, _STEPS_BESIDE_ANOTHER, _SECONDS)

        def repeats(between: Callable[[], Any]) -> bool:
            is_same = fingerprint(spaces.copied(env.reset(SEED))) == fingerprint(first)
            for action, given in taken if is_same else ():
                between()
                if trials.outcome(env, action) != fingerprint(given):
                    return False
            return is_same

        began = time.monotonic()
        if not repeats(lambda: None):
            return None
        # One whose clock the other has moved may wait for ever, as SUMO's does.
        patience: float | None = _SECONDS_BESIDE_ANOTHER + 30 * (time.monotonic() - began)
        patience = patience if watchdog.can_interrupt() and not factory.timeout else None
        try:
            two = factory(1)
        except CoveyError:
            if not factory.is_remote:
                with suppress(CoveyError), closing(replace(factory, isolate=True)(1)):
                    return f"{factory.name} allows one copy in a process. Use --isolate."
            return None  # it needs a port or a licence, which a failing worker says how to get
        with closing(two):
            other = checked_env(two, spaces, two.name)

            def disturb() -> None:
                other.step(trials.LegalPlay(other).action(other.reset(SEED + 1)))

            with suppress(RaisedError), user_code(two.name):
                disturb()  # a fault of its own is no sign of sharing
            # One that only differs at times, as Box2D does after some resets, is not at fault. So
            # it must differ whenever the other moves, and never otherwise, in no regular order.
            for moves in (True, False, False, True, True, False):
                is_same = False
                with suppress(Exception), watchdog.limit(patience):  # as it had not alone
                    is_same = repeats(disturb if moves else lambda: None)
                if is_same == moves:
                    return None
    return (
        f"A copy of {factory.name} gives other values while a second is in use, so they share a"
        " simulator or a random generator. Keep all state in the object, and draw from"
        " self.np_random. If there can be only one in a process, use --isolate; if only one at all,"
        " --env-copies 1."
    )


def _lost_statistics(factory: EnvFactory, env: CheckedEnv) -> None:
    inner = env.env.unwrapped
    if isinstance(inner, AnyCopy) and any(map(inner.batched.copies_have, _STATISTICS)):
        raise _statistics_error("around a copy")
    for layer in _layers(env):
        own = getattr(layer, "__dict__", {})
        if own.keys() & _STATISTICS and own.get("_update_running_mean", True):
            raise _statistics_error(type(layer).__name__)


def _hidden_statistics(factory: EnvFactory, env: CheckedEnv) -> None:
    """A wrapper has learned if one reset looks otherwise after it has seen one thing or another."""
    every = _layers(env)
    shared = {id(layer): layer for layer in every}
    generators = generator_states()

    def after(wrapper: Any, state: dict[str, Any], seed: int, steps: int) -> tuple[Any, ...]:
        """A reset's observation, the steps that followed, and the wrapper's state then."""
        set_generators(generators)
        vars(wrapper).update(copy.deepcopy(state, dict(shared)))
        first, taken = trials.episode(env, steps, seed=seed)
        return fingerprint(first), len(taken), dict(vars(wrapper))

    for wrapper in (each for each in every[:-1] if _is_users_wrapper(each)):
        own = dict(vars(wrapper))
        try:
            copy.deepcopy(own, dict(shared))
        except Exception:  # it holds a file or a socket, so it cannot be taken back
            continue
        (_, count, one), *others = (after(wrapper, own, seed, 2) for seed in range(SEED, 5))
        states = [one, *(state for _, steps, state in others if steps == count), one]
        first, *shown, again = (after(wrapper, state, SEED, 0)[0] for state in states)
        vars(wrapper).update(own)
        if first == again and any(each != first for each in shown):
            raise _statistics_error(type(wrapper).__name__)


def _shorter_limit(factory: EnvFactory, env: CheckedEnv) -> None:
    asked, limit = factory.max_episode_steps, episode_limit(env.env)
    if asked and limit and limit < asked:
        raise UsageError(
            f"{factory.name} ends its episodes after {limit:,} steps by itself, so"
            f" --max-episode-steps {asked} would have no effect. Raise its own limit, as with"
            " --env-arg."
        )


def _unseeded_pool(factory: EnvFactory, env: CheckedEnv) -> None:
    inner = env.env.unwrapped
    if isinstance(inner, AnyCopy) and inner.batched.is_pool and inner.rebuilt is None:
        raise UsageError(
            f"{factory.name} is an EnvPool, which is seeded only as it is built, so every actor and"
            " every evaluation would play the same episodes. Give its function a parameter `seed`"
            " to pass on, and leave that out of --env-arg."
        )


def _impurity(factory: EnvFactory, env: CheckedEnv) -> None:
    functions = jax_env.functions_of(env.env)
    if functions and not isinstance(functions.env, Suite):  # whose functions are traced only once
        jax_env.refuse_impure(functions, factory.name)


def _other_autoreset(factory: EnvFactory, env: CheckedEnv) -> None:
    """Steps check the rest. Only a trial shows if the step after an end takes its action."""
    inner = env.env.unwrapped
    if not isinstance(inner, AnyCopy) or inner.batched.holds_copies or inner.batched.is_pool:
        return
    _, taken = trials.episode(env, _STEPS, _SECONDS)
    *_, (_, (arrays, *_)) = taken
    if not (inner.has_ended and inner.batched.resets_later) or env.spaces.spec.mask:
        return
    found, expected = [], [fingerprint(given) for _, given in taken]
    for seed in (0, 0, 1, 2, 3):
        env.reset(SEED)
        if [trials.outcome(env, action) for action, _ in taken] != expected:
            return
        found.append(trials.outcome(env, trials.LegalPlay(env, seed).action(arrays))[0])
    if found[0] == found[1] and len(set(found)) > 1:
        raise UsageError(
            f"In {factory.name}, the step after an episode's end depends on its action."
            f" {vector.NO_RESET}"
        )


def _other_rewards(factory: EnvFactory, env: CheckedEnv) -> None:
    for turns in (each for each in layers(env.env) if isinstance(each, Turns)):
        turns.audits = True
        trials.episode(env, _STEPS, _SECONDS)


def _lost_rewards(factory: EnvFactory, env: CheckedEnv) -> None:
    """More episodes are tried while it seems so, as a reward may be flat only far from a goal."""
    rewards = list[float]()
    for seed in range(SEED, SEED + _EPISODES_OF_REWARDS):
        _, taken = trials.episode(env, _STEPS if rewards else 16, _SECONDS / 5, seed)
        rewards += [np.ravel(given[1])[0] for _, given in taken]
        if not (cause := checks.hidden_by_constant(rewards)):
            return
    raise UsageError(f"In {factory.name}, {cause}")


def refuse_missing(env: CheckedEnv, needed: Mapping[str, str]) -> None:
    """A misspelt key of `info` would count as 0 for good. Each is given with what needs it.

    One may come only at an episode's end, so the trial waits longer for a first end.
    """
    missing, began, has_ended = dict(needed), time.monotonic(), False
    play, arrays, last, seen = trials.LegalPlay(env), list[Any](), True, set[str]()
    for count in itertools.count():
        seconds = time.monotonic() - began
        is_long = count >= _STEPS or (count >= trials.FEW_STEPS and seconds > _SECONDS)
        is_endless = count >= EVALUATION_CAP or seconds > _SECONDS_FOR_AN_END
        if not missing or (is_long and (has_ended or is_endless)):
            break
        arrays, _, _, last = env.step(play.action(env.reset(SEED + count) if last else arrays))
        missing = {key: user for key, user in missing.items() if not env.has_signal(key)}
        has_ended |= last
        for name, value in env.info.items():
            seen |= {*map(str, value)} if isinstance(value, Mapping) else {str(name)}
    for key, user in missing.items():
        has = f" It had: {', '.join(sorted(seen)[:20])}." * bool(seen)
        raise UsageError(
            f"{user} needs info[{key!r}], and no step of a trial of {env.copy.name} had that."
            f"{suggestion(key, seen) or has} {cure(key)}"
        )


def _statistics_error(name: str) -> UsageError:
    return UsageError(
        f"The wrapper {name} keeps running statistics. They would not be saved with the policy,"
        " which would then act wrongly. Remove it: Covey normalises observations and rewards by"
        " itself."
    )


def _layers(env: CheckedEnv) -> list[Any]:
    found = layers(env.env)
    if isinstance(inner := found[-1], AnyCopy):
        found += vector.vector_layers(inner.batched.env)
    return found


def _is_users_wrapper(layer: Any) -> bool:
    known = ("gymnasium.wrappers", "pettingzoo.utils", "covey.envs")
    return not type(layer).__module__.startswith(known)
