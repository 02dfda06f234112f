"""An environment's goals for hindsight replay, in the convention of Gymnasium-Robotics."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from covey.envs.probing.trials import Taken
from covey.envs.sources.copies import Copy, layers
from covey.envs.spaces.translation import Spaces
from covey.errors import CoveyError, UsageError, user_code
from covey.experience import GoalFunction, Goals
from covey.spec import GOALS


def lack(env: gym.Env, spaces: Spaces) -> str | None:
    """What hindsight replay misses in this environment, if anything."""
    fields = {field.name: field for field in spaces.spec.observation}
    missing = [f"an array {key!r} in a Dict observation" for key in GOALS if key not in fields]
    if not missing and len({fields[key].shape for key in GOALS}) > 1:
        missing.append("the same shape for 'achieved_goal' and 'desired_goal'")
    if not env.has_wrapper_attr("compute_reward"):
        missing.append("a method compute_reward(achieved_goal, desired_goal, info)")
    return " and ".join(missing) or None


def goals_of(env: Copy, spaces: Spaces, first: Sequence[np.ndarray], taken: Taken) -> Goals:
    """From a closed copy, so that it counts as none that is alive, and a trial episode of it."""
    achieved, desired = map(spaces.spec.names.index, GOALS)
    reached = [first, *(given[0] for _, given in taken)]
    trial = [np.stack([each[i] for each in reached]) for i in (achieved, desired)]

    def function(method: str) -> GoalFunction:
        return _on_batches(env.get_wrapper_attr(method), f"{method} of {env.name}", *trial)

    try:
        has_end = _is_written(env, "compute_terminated", *(each[0] for each in trial))
        terminated = function("compute_terminated") if has_end else None
        goals = Goals(achieved, desired, function("compute_reward"), terminated)
    except CoveyError as error:
        raise UsageError(
            f"{error}\n--hindsight calls it with an empty info, on a copy that has been closed. It"
            " should give one value, from the two goals alone."
        ) from None
    if spaces.view.format >= 3:
        _refuse_rescaled(env, np.array([given[1] for _, given in taken]), goals.reward(*trial)[1:])
    return goals


def _refuse_rescaled(env: Copy, paid: np.ndarray, computed: np.ndarray) -> None:
    """What a step pays beyond its goal's reward is kept as a penalty, which a scale is not."""
    around = itertools.takewhile(lambda each: not hasattr(each, "compute_reward"), layers(env))
    cause = next(
        (f"{type(x).__name__} changes them" for x in around if isinstance(x, gym.RewardWrapper)),
        None,
    )
    if np.any(computed) and not np.allclose(paid, computed, rtol=1e-3, atol=0):
        ratio = float(paid @ computed / (computed @ computed))
        if np.allclose(paid, ratio * computed, rtol=1e-3, atol=0):
            cause = f"each step of a trial paid {ratio:.3g} times as much"
    if cause:
        raise UsageError(
            f"--hindsight takes rewards from the compute_reward of {env.name}, and {cause}. Have"
            " compute_reward give what a step pays."
        )


def _is_written(env: gym.Env, method: str, achieved: np.ndarray, desired: np.ndarray) -> bool:
    """Many environments inherit an abstract one."""
    if not env.has_wrapper_attr(method):
        return False
    with suppress(Exception):  # any other fault is reported by its trial
        try:
            return env.get_wrapper_attr(method)(achieved, desired, {}) is not None
        except NotImplementedError:
            return False
    return True


def _on_batches(
    method: Callable[..., Any], name: str, achieved: np.ndarray, desired: np.ndarray
) -> GoalFunction:
    """The method itself if a trial shows that it takes batches, and otherwise a loop over it."""

    def one_by_one(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        with user_code(name):
            pairs = zip(achieved, desired, strict=True)
            return np.array([np.asarray(method(a, d, {}), np.float32).item() for a, d in pairs])

    def at_once(achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        with user_code(name):
            infos = np.full(len(achieved), {})
            return np.asarray(method(achieved, desired, infos), np.float32).reshape(len(achieved))

    # Goals that are reached and others that are not, so that one answer cannot do for all.
    trial = np.concatenate([achieved, achieved]), np.concatenate([desired, achieved])
    each = one_by_one(*trial)
    with suppress(CoveyError):
        if np.allclose(at_once(*trial), each):
            return at_once
    return one_by_one
