"""What `covey inspect` finds out about an environment."""

import copy
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from covey.algorithms import registry
from covey.envs.probing import faults, goals, probe, sides, trials
from covey.envs.probing.ranges import Ranges
from covey.envs.sources.copies import Copy
from covey.envs.sources.factory import EnvFactory
from covey.envs.spaces import keys
from covey.envs.spaces.translation import Spaces, View
from covey.envs.stepping.checked_env import CheckedEnv, checked_env
from covey.envs.stepping.episodes import Episode
from covey.errors import RunError, UsageError
from covey.processes.children import in_process
from covey.results.judging import advice
from covey.results.settings import InspectSettings
from covey.spec import Field
from covey.training.setup import UNBOUNDED

SECONDS = 2.0
EPISODES = 100
_RECORDED_STEPS, _RECORDED_SECONDS = 1000, 1.0  # of the play that is then repeated


class _Call(NamedTuple):
    """A reset with this seed or else a step with this action, and a digest of what it gave."""

    seed: int | None
    action: Any
    outcome: int


def inspect(source: Any, settings: InspectSettings) -> dict[str, Any]:
    factory = EnvFactory(
        source,
        settings.env_arg,
        settings.max_episode_steps,
        settings.wrapper,
        index_name=settings.env_index,
    )
    view = View(0, settings.image_channels, action_mask=settings.action_mask)
    shared = None
    with in_process(building=True), probe.refusing_faults(factory.name):
        with closing(factory() if settings.restore == "reset" else factory.as_it_pays()) as env:
            spaces, warnings = _spaces(env, view)
            view = view._replace(channels=spaces.view.channels)
            found = probe.examine(factory, env, spaces, view, settings.restore)
            spaces, has_goals = found.spaces, goals.lack(env, spaces) is None
            factory = replace(
                factory, side_effects=found.side_effects, team=bool(spaces.spec.agents)
            )
            play = _RandomPlay(checked_env(env, spaces, env.name))
            guess = sides.guessed(play.env) if len(spaces.spec.agents) > 1 else sides.Guess([])
            flaw = None if settings.restore == "reset" else _difference(play.calls, play.env)
        if settings.env_copies != 1 and settings.restore != "reset":
            with closing(factory()) as second:
                # One with an index may pick from copies that exist already.
                if not settings.env_index and not found.form.is_compiled:
                    probe.refuse_same_object(second, found)
                if not flaw and (
                    flaw := _difference(play.calls, checked_env(second, spaces, env.name))
                ):
                    flaw += " in a new copy"
            if not found.form.is_compiled and (shared := faults.shared(factory, spaces)):
                warnings.append(shared)
                settings = settings.model_copy(update={"env_copies": 1})
    if spaces.lacks_bounds:
        warnings.append(UNBOUNDED)
    warnings += [*found.warnings, *play.warnings()]
    if flaw and not found.form.continues_episodes:
        warnings.append(
            f"The same seed and actions gave {flaw}. It will train, but no run can be repeated."
            " Take all randomness from reset(seed=...)."
        )
    elif flaw and not (found.restore == "state" and found.restores_exactly):
        warnings.append(
            f"The same seed and actions gave {flaw}. It will train, but no run can be repeated or"
            " resumed exactly. Take all randomness from reset(seed=...), through self.np_random. If"
            " it keeps something from one episode to the next, give it get_state and set_state."
        )
    episodes, returns = play.episodes, [episode.total_reward for episode in play.episodes]
    fitting = registry.fitting(spaces.spec)
    command, reason = advice.recommended(
        factory.name, settings, spaces.spec, fitting, 1 / play.rate, has_goals, guess.sides
    )
    return {
        "env": factory.name,
        **({"agents": spaces.spec.agents} if spaces.spec.agents else {}),
        **({"sides": guess.sides} if guess.sides else {}),
        "observation_space": str(spaces.observation),
        "action_space": str(spaces.action),
        "fields": [{"name": name} | _reading(field) for name, field in _fields(spaces)],
        "action_mask": spaces.view.action_mask,
        "max_episode_steps": found.episode_limit,
        "steps_per_second": play.rate,
        "random_episodes": len(episodes),
        "random_return": float(np.mean(returns)) if episodes else None,
        "random_return_std": float(np.std(returns)) if episodes else None,
        "random_length": float(np.mean([e.length for e in episodes])) if episodes else None,
        "repeatable": None if settings.restore == "reset" else not (flaw or shared),
        "restore": found.restore,
        "algorithms": fitting,
        "warnings": warnings,
        "recommended": command,
        "reason": reason,
    }


class _RandomPlay:
    """Checked episodes of random actions. A slow environment gets longer to finish its first."""

    def __init__(self, env: CheckedEnv) -> None:
        self.env, self.episodes, self.calls = env, list[Episode](), list[_Call]()
        self._ranges = Ranges(env.spaces, is_standardized=not env.spaces.spec.has_pixels)
        self._strays = dict[str, str]()
        space = env.env.action_space
        space.seed(0)
        legal = trials.LegalPlay(env)
        self._began, self._stepping, steps, last = time.perf_counter(), 0.0, 0, True
        while len(self.episodes) < EPISODES:
            if steps and time.perf_counter() - self._began > SECONDS * (1 if self.episodes else 5):
                break
            if last:
                self._call(len(self.episodes), None)
            is_masked = env.spaces.view.action_mask != "none"
            action = (
                legal.action(self._arrays) if is_masked else keys.to_plain(space.sample(), space)
            )
            last, steps = self._call(None, action), steps + 1
            if last:
                self.episodes.append(env.episode)
        self.rate = steps / self._stepping

    def warnings(self) -> list[str]:
        ranges = () if self.env.spaces.view.screen_size else self._ranges.warnings()
        return [*ranges, *self._strays.values(), *sorted(self.env.notices)]

    def _call(self, seed: int | None, action: Any) -> bool:
        before = time.perf_counter()
        arrays, _, terminal, last = given = _made(self.env, seed, action)
        self._stepping += time.perf_counter() - before
        if seed is None and not last:
            self._ranges.compare(self._arrays, arrays, 1)
        self._arrays: Sequence[Any] = self.env.spaces.copied(arrays)
        try:
            self.env.refuse_non_finite(arrays)
        except RunError as fault:
            raise UsageError(str(fault)) from None
        is_early = len(self.calls) < _RECORDED_STEPS and before < self._began + _RECORDED_SECONDS
        if is_early or len(self.calls) < 3:
            self.calls.append(_Call(seed, action, hash(trials.fingerprint(given))))
        if not terminal:
            self._ranges.include(arrays)
            self._note_bounds(arrays)
        return last

    def _note_bounds(self, arrays: Sequence[Any]) -> None:
        spaces = self.env.spaces
        for index, space in enumerate(() if spaces.spec.agents else spaces.leaves):
            name = spaces.field_name(index)
            if name in self._strays or not isinstance(space, Box | MultiBinary):
                continue
            array = np.asarray(arrays[index])
            low, high = (space.low, space.high) if isinstance(space, Box) else (0, 1)
            if not (outside := (array < low) | (array > high)).any():
                continue
            # A float64 value is often a rounding beyond a float32 bound.
            if (outside := outside & ~np.isclose(array, low) & ~np.isclose(array, high)).any():
                element = np.argwhere(outside)[0].tolist()
                bounds = (np.broadcast_to(x, array.shape)[tuple(element)] for x in (low, high))
                self._strays[name] = (
                    f"The {name}{element or ''} was {array[tuple(element)]!s}, outside its bounds"
                    f" of {' to '.join(map(str, bounds))}. It is used as it is, and not clipped."
                )


def _made(env: CheckedEnv, seed: int | None, action: Any) -> tuple[list[Any], Any, bool, bool]:
    if seed is not None:
        return env.reset(seed), 0.0, False, False
    return env.step(copy.deepcopy(action))  # the environment may change it


def _difference(calls: Sequence[_Call], env: CheckedEnv) -> str | None:
    """Where the recorded calls lead elsewhere this time, if they do."""
    for seed, action, outcome in calls:
        if hash(trials.fingerprint(_made(env, seed, action))) != outcome:
            return f"another observation, reward or end at step {env.length} of seed {env.seed}"
    return None


def _spaces(env: Copy, view: View) -> tuple[Spaces, list[str]]:
    plain = probe.spaces_of(env, env.name, view._replace(channels="none"))
    try:
        return probe.spaces_of(env, env.name, view), []
    except UsageError as doubt:  # of which axis holds the channels
        return plain, [str(doubt)]


def _fields(spaces: Spaces) -> Iterator[tuple[str, Field]]:
    for agents, own in spaces.agent_spaces():
        whose = f" of {agents[0]}" + " and its group" * (len(agents) > 1) if agents else ""
        for index, field in enumerate(own.spec.observation):
            if field.is_input:
                yield own.field_name(index) + whose, field


def _reading(field: Field) -> dict[str, str]:
    if image := field.image:
        channels = field.size // (image.height * image.width)
        reading = (
            f"an image of {image.height} × {image.width} with {channels} channel"
            f"{'s' * (channels > 1)}, from {image.low:g} to {image.high:g}"
        )
        return {"kind": "image", "reading": reading}
    if field.choices:
        count = "a one-hot" if field.size == 1 else f"{field.size} one-hots"
        return {"kind": "one-hot", "reading": f"{count} of {sum(field.choices):,} numbers in all"}
    return {"kind": "vector", "reading": f"a vector of {field.size:,}"}
