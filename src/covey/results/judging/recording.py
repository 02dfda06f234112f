"""`record`: play episodes with a policy, a run or a plain function, into a Minari dataset."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from covey.acting.policy import Policy
from covey.envs.probing.probe import spaces_of
from covey.envs.sources import datasets
from covey.envs.sources.copies import Copy
from covey.envs.spaces import checks, keys, masks
from covey.envs.spaces.translation import View
from covey.errors import RunError, UsageError
from covey.results.judging.evaluation import Evaluation, watched
from covey.results.judging.trial import Trial
from covey.results.output import whole_folder
from covey.results.settings import RecordSettings
from covey.system.imports import require


def record(
    policy: Policy | Callable[[Any], Any] | str | os.PathLike[str], env: Any = None, **options: Any
) -> Evaluation:
    """As `evaluate`, and write the episodes to the new folder `out` as a Minari dataset."""
    if "out" not in options:
        raise UsageError("Name the dataset's folder, as in record(run, out='data/expert-v0').")
    settings = RecordSettings(env=env, **options)
    require("Recording", "minari", "minari", "h5py", "PIL")
    trial = Trial.of(policy, settings).in_one_scenario()
    is_plain = not (trial.factory.wrappers or trial.factory.index_name)
    with whole_folder(settings.out) as folder:
        recorders: list[_Recorder] = []

        def build() -> gym.Env:
            env = trial.factory()
            try:
                recorders.append(_Recorder(env, folder, Path(settings.out).name, is_plain))
            except BaseException:
                env.close()
                raise
            return recorders[0]

        result = watched(trial, build)
        recorders[0].flush()
    return result


class _Recorder(gym.Wrapper):
    """It keeps copies, as an environment may reuse its arrays and change its actions."""

    def __init__(self, env: Copy, folder: Path, name: str, is_plain: bool) -> None:
        super().__init__(env)
        self._copy, self._spaces = env, spaces_of(env, env.name, View(channels="none"))
        if self._spaces.spec.agents:
            raise UsageError(f"A Minari dataset holds one agent, and {env.name} has several.")
        if self._spaces.spec.entities:
            raise UsageError(
                f"A Minari dataset holds no Sequence or Graph, and {env.name} has one."
            )
        # Minari can build the environment again from its id, but not Covey's wrappers around it.
        spec = env.env.spec if is_plain and not self._spaces.view.screen_size else None
        if spec and not isinstance(spec.entry_point, str):
            spec = None
        self._writer = datasets.Writer(folder, name, self._spaces, spec)
        self._seed: int | None = None
        self._seen: list[tuple[tuple[np.ndarray, ...], Any]] = []  # with the mask on offer
        self._steps: list[tuple[list[np.ndarray], float, bool, bool]] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.flush()
        observation, info = given = checks.returned(self.env.reset(seed=seed), 2)
        self._seed, self._seen = seed, [self._shown(observation, info, False)]
        return given

    def step(self, action: Any) -> Any:
        spaces, plain = self._spaces, keys.to_plain(action, self.action_space)
        parts = zip(spaces.action_routes, spaces.action_fields, strict=True)
        leaves = [np.array(masks.at(plain, r), f.dtype).reshape(f.shape) for r, f in parts]
        observation, reward, *ends, info = given = checks.returned(self.env.step(action), 5)
        terminated, truncated = map(checks.flag, ends, ("terminated", "truncated"))
        self._steps.append((leaves, checks.reward(reward), terminated, truncated))
        self._seen.append(self._shown(observation, info, terminated))
        return given

    def flush(self) -> None:
        """Write the episode so far. One that was cut short counts as truncated."""
        if not self._steps:
            return
        actions, rewards, terminations, truncations = map(list, zip(*self._steps, strict=True))
        observations, offered = map(list, zip(*self._seen, strict=True))
        truncations[-1] |= not terminations[-1]
        infos = {}
        if all(mask is not None for mask in offered[:-1]):
            offered[-1] = np.zeros_like(offered[0]) if offered[-1] is None else offered[-1]
            infos[masks.KEY] = np.stack(offered)
        steps = {
            "observations": self._spaces.assembled(_stacked(observations)),
            "actions": self._spaces.assembled_action(_stacked(actions)),
            "rewards": rewards,
            "terminations": terminations,
            "truncations": truncations,
            "infos": infos,
        }
        try:
            self._writer.append(self._seed, steps)
        except OSError as error:
            raise RunError(f"Cannot write the dataset: {error}") from None
        self._steps = []

    def _shown(self, observation: Any, info: Any, terminal: bool) -> tuple[Any, Any]:
        spaces, mask = self._spaces, None
        plain = keys.to_plain(observation, self.observation_space)
        arrays = spaces.copied(spaces.split(plain, terminal))
        if spaces.spec.action.choices and not terminal:
            with suppress(Exception):  # a faulty one is reported if the policy needs it
                given = spaces.mask_in(info)
                given = self._copy.action_masks() if given is None else given
                mask = None if given is None else spaces.narrowed(arrays, given)
        return arrays, mask


def _stacked(rows: list[Any]) -> list[np.ndarray]:
    return [np.stack(leaf) for leaf in zip(*rows, strict=True)]
