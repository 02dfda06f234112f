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
from covey.envs import goals, keys, probe, sides
from covey.envs.checked import CheckedEnv, checked_env
from covey.envs.copies import Copy
from covey.envs.episodes import Episode
from covey.envs.factory import EnvFactory
from covey.envs.ranges import Ranges
from covey.envs.spaces import Spaces, View
from covey.errors import CoveyError, RunError, UsageError
from covey.processes.children import in_process
from covey.results import advice
from covey.results.settings import InspectSettings
from covey.spec import Field

SECONDS = 2.0
EPISODES = 100
_INTERLEAVED_CALLS = 5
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
    with in_process(building=True), probe.refusing_faults(factory.name):
        with closing(factory() if settings.restore == "reset" else factory.as_it_pays()) as env:
            spaces, warnings = _spaces(
                env, View(0, settings.image_channels, action_mask=settings.action_mask)
            )
            found = probe.examine(env, spaces, settings.restore, (), settings.action_mask)
            has_goals = goals.lack(env, spaces) is None
            factory = replace(
                factory, side_effects=found.side_effects, team=bool(spaces.spec.agents)
            )
            play = _RandomPlay(checked_env(env, spaces, env.name), settings.action_mask == "auto")
            guess = sides.guessed(play.env) if len(spaces.spec.agents) > 1 else sides.Guess([])
            flaw = None if settings.restore == "reset" else _difference(play.calls, play.env)
        if settings.env_copies != 1 and settings.restore != "reset":
            with closing(factory()) as second:
                if (
                    not settings.env_index and found.form != "compiled"
                ):  # which may pick from copies that exist already
                    probe.refuse_same_object(second, found)
                if not flaw and (
                    flaw := _difference(play.calls, checked_env(second, spaces, env.name))
                ):
                    flaw += " in a new copy"
                flaw = flaw or _interference(
                    play.calls, checked_env(second, spaces, env.name), factory
                )
    warnings += [*found.warnings, *play.warnings()]
    if flaw and found.form == "batched":
        warnings.append(
            f"The same seed and actions gave {flaw}. It will train, but no run can be repeated. If"
            " it is seeded as it is built, as EnvPool is, give its function a parameter `seed`."
        )
    elif flaw and not (found.restore == "state" and found.restores_exactly):
        warnings.append(
            f"The same seed and actions gave {flaw}. It will train, but no run can be repeated or"
            " resumed exactly. Take all randomness from reset(seed=...), through self.np_random. If"
            " it keeps something from one episode to the next, give it get_state and set_state."
        )
    episodes, returns = play.episodes, [episode.total_reward for episode in play.episodes]
    fitting, unused = registry.fitting(spaces.spec), play.unused_mask
    command, reason = advice.recommended(
        factory.name, settings, spaces.spec, fitting, 1 / play.rate, has_goals, unused, guess.sides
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
        "repeatable": None if settings.restore == "reset" else flaw is None,
        "restore": found.restore,
        "algorithms": fitting,
        "warnings": warnings,
        "recommended": command,
        "reason": reason,
    }


class _RandomPlay:
    """Checked episodes of random actions. A slow environment gets longer to finish its first."""

    def __init__(self, env: CheckedEnv, seeks_mask: bool) -> None:
        self.env, self.episodes, self.calls = env, list[Episode](), list[_Call]()
        self._ranges, self._strays = Ranges(env.spaces), dict[str, str]()
        space = env.env.action_space
        space.seed(0)
        legal = probe.LegalPlay(env, seeks_mask)
        self._began, self._stepping, steps, last = time.perf_counter(), 0.0, 0, True
        while len(self.episodes) < EPISODES:
            if steps and time.perf_counter() - self._began > SECONDS * (1 if self.episodes else 5):
                break
            if last:
                self._call(len(self.episodes), None)
            mask = legal.mask(self._arrays)
            action = keys.to_plain(space.sample(), space) if mask is None else legal.action(mask)
            last, steps = self._call(None, action), steps + 1
            if last:
                self.episodes.append(env.episode)
        self.rate, self.unused_mask = steps / self._stepping, legal.unused

    def warnings(self) -> list[str]:
        ranges = () if self.env.spaces.view.screen_size else self._ranges.warnings()
        obeyed = (
            ["The random return here is that of legal actions only."] if self.unused_mask else []
        )
        return [*obeyed, *ranges, *self._strays.values(), *sorted(self.env.notices)]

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
            self.calls.append(_Call(seed, action, hash(probe.fingerprint(given))))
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
        if hash(probe.fingerprint(_made(env, seed, action))) != outcome:
            return f"another observation, reward or end at step {env.length} of seed {env.seed}"
    return None


def _interference(calls: Sequence[_Call], env: CheckedEnv, factory: EnvFactory) -> str | None:
    """As `_difference`, while another copy is reset between the calls."""
    try:
        other = factory(1)
    except CoveyError:  # it needs a port or a licence to itself, which `train` says how to arrange
        return None
    with closing(other):
        for seed, action, outcome in calls[:_INTERLEAVED_CALLS]:
            if hash(probe.fingerprint(_made(env, seed, action))) != outcome:
                return "other values while a second copy was in use, so the copies share something"
            other.reset(seed=EPISODES)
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
