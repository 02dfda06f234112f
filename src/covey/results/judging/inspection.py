"""What `covey inspect` finds out about an environment."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.spaces import Box, MultiBinary

from covey.algorithms import registry
from covey.envs.probing import faults, goals, probe, sides, signs
from covey.envs.probing.ranges import Ranges
from covey.envs.sources.copies import Copy
from covey.envs.sources.factory import EnvFactory
from covey.envs.spaces.translation import Spaces, View
from covey.envs.stepping import trajectories
from covey.envs.stepping.checked_env import CheckedEnv, checked_env
from covey.envs.stepping.trajectories import Budget, SpentError, Trajectory
from covey.errors import RunError, UsageError
from covey.experience import Leaves
from covey.processes.children import in_process
from covey.results.judging import advice
from covey.results.settings import InspectSettings
from covey.spec import Field
from covey.training.refusals import UNBOUNDED

SECONDS = 2.0
EPISODES = 100
_REPEATED_STEPS = 1000


def inspect(source: Any, settings: InspectSettings) -> dict[str, Any]:
    factory = EnvFactory(
        source,
        settings.env_arg,
        settings.max_episode_steps,
        settings.wrapper,
        index_name=settings.env_index,
        timeout=settings.env_timeout,
        isolate=settings.isolate,
        python=settings.env_python,
    )
    is_alone = settings.env_copies == 1 or factory.is_in_one_process
    view = View(0, settings.image_channels, action_mask=settings.action_mask)
    view = view._replace(
        entities=settings.entities, act_on=settings.act_on, max_entities=settings.max_entities or 0
    )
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
            flaw = None if settings.restore == "reset" else play.difference(play.env)
            findings = play.findings(repeats=settings.restore != "reset" and not flaw)
        if not is_alone and settings.restore != "reset":
            with closing(factory()) as second:
                # One with an index may pick from copies that exist already.
                if not settings.env_index and not found.form.is_compiled:
                    probe.refuse_same_object(second, found)
                if not flaw and (flaw := play.difference(checked_env(second, spaces, env.name))):
                    flaw += " in a new copy"
            if not found.form.is_compiled and (shared := faults.shared(factory, spaces)):
                warnings.append(shared)
                cure = {"isolate": True} if found.can_be_isolated else {"env_copies": 1}
                settings = settings.model_copy(update=cure)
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
    if not (play.episodes or found.episode_limit):
        warnings.append("No episode ended. If none ever does, add --max-episode-steps N.")
    warnings += [f"{each.evidence} {each.cure}" for each in findings]
    episodes, returns = play.episodes, [episode.total_reward for episode in play.episodes]
    suggested = advice.for_entities(spaces, play.played) if found.form.takes_entities else {}
    settings, fitting = settings.model_copy(update=suggested), registry.fitting(spaces.spec)
    fitting = [x for x in fitting if registry.find(x).acts_on_entities or not settings.act_on]
    step_seconds = None if found.form.is_compiled else 1 / play.rate
    command, reason = advice.recommended(
        factory.name, settings, spaces.spec, fitting, step_seconds, has_goals, guess.sides
    )
    return {
        "env": factory.name,
        **({"agents": spaces.spec.agents} if spaces.spec.agents else {}),
        **({"sides": guess.sides} if guess.sides else {}),
        "observation_space": str(spaces.observation),
        "action_space": str(spaces.action),
        **({"units": units} if (units := env.metadata.get("units")) else {}),
        "fields": [
            {"name": x.name} | _reading(x.field) | _values(x)
            for x in signs.columns(spaces, play.played)
        ],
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
        "reason": reason
        + ". Its actions seem to belong to entities, which one network can treat alike"
        * ("act_on" in suggested),
    }


class _RandomPlay:
    """Checked episodes of random actions. A slow environment gets longer to finish its first."""

    def __init__(self, env: CheckedEnv) -> None:
        self.env, self.played = env, list[Trajectory]()
        self._ranges = Ranges(env.spaces, is_standardized=not env.spaces.spec.has_pixels)
        self._strays = dict[str, str]()
        whole, first = Budget(0, SECONDS), Budget(2, 5 * SECONDS)
        with suppress(SpentError):
            for seed in range(EPISODES):
                choose = trajectories.chooser(env.spaces, trajectories.generator(seed))
                try:
                    own = trajectories.recorded(
                        env, seed, choose, whole if seed else first, watch=self._watch
                    )
                except RunError as fault:
                    raise UsageError(str(fault)) from None
                self.played.append(own)
        self.episodes = [each.episode for each in self.played if not each.episode.capped]
        self.rate = sum(x.length for x in self.played) / sum(x.seconds for x in self.played)

    def difference(self, env: CheckedEnv) -> str | None:
        """Where the same seeds and actions lead elsewhere this time, if they do."""
        with suppress(SpentError):
            return signs.difference(env, self.played, Budget(2, SECONDS / 2, _REPEATED_STEPS))
        return None

    def findings(self, repeats: bool) -> list[signs.Finding]:
        spaces, played = self.env.spaces, self.played
        found = [*signs.flat_reward(played), *signs.constant_fields(spaces, played)]
        if repeats:
            found += signs.dead_actions(self.env, played, Budget(0, 2 * SECONDS))
        return [*found, *signs.time_limit(spaces, played)]

    def warnings(self) -> list[str]:
        ranges = () if self.env.spaces.view.screen_size else self._ranges.warnings()
        return [*ranges, *self._strays.values(), *sorted(self.env.notices)]

    def _watch(self, arrays: Leaves, terminal: bool, last: bool) -> None:
        if self.env.length and not last:
            self._ranges.compare(self._arrays, arrays, 1)
        self._arrays: Leaves = arrays
        if terminal:
            self.env.refuse_non_finite(arrays)
        else:
            self._ranges.include(arrays)
            self._note_bounds(arrays)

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


def _spaces(env: Copy, view: View) -> tuple[Spaces, list[str]]:
    plain = probe.spaces_of(env, env.name, view._replace(channels="none"))
    try:
        return probe.spaces_of(env, env.name, view), []
    except UsageError as doubt:  # of which axis holds the channels
        return plain, [str(doubt)]


def _values(column: signs.Column) -> dict[str, Any]:
    """Those that random play met: of the whole field, and of each entry if they are few."""
    if not column.episodes:
        return {}
    rows = np.concatenate(column.episodes).astype(float)

    def of(x: np.ndarray) -> dict[str, float]:
        return {"low": x.min(), "high": x.max(), "mean": x.mean(), "std": x.std()}

    if column.field.size > trajectories.LARGE:
        _, low, high, mean, std = rows.T
        spread = np.sqrt((std**2).mean() + mean.var())
        return {"low": low.min(), "high": high.max(), "mean": mean.mean(), "std": spread}
    is_listed = 1 < column.field.size <= signs.FEW and not column.field.image
    entries = [{"name": column.entry(i)} | of(x) for i, x in enumerate(rows.T if is_listed else ())]
    return of(rows) | {"entries": entries}


def _reading(field: Field) -> dict[str, str]:
    if image := field.image:
        channels = field.size // (image.height * image.width)
        reading = (
            f"an image of {image.height} × {image.width} with {channels} channel"
            f"{'s' * (channels > 1)}, from {image.low:g} to {image.high:g}"
        )
        return {"kind": "image", "reading": reading}
    if field.role == "entity":
        return {
            "kind": "entities",
            "reading": f"{sum(field.choices) or field.size:,} numbers for each",
        }
    if field.choices:
        count = "a one-hot" if field.size == 1 else f"{field.size} one-hots"
        return {"kind": "one-hot", "reading": f"{count} of {sum(field.choices):,} numbers in all"}
    return {"kind": "vector", "reading": f"a vector of {field.size:,}"}
