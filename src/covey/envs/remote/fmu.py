"""`fmu:FILE.fmu`: an FMI 2 or 3 model for co-simulation. Each copy has a process."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import fmpy
import gymnasium as gym
import numpy as np
from fmpy.fmi1 import FMICallException
from fmpy.fmi2 import fmi2Discard, fmi2Terminated
from gymnasium.spaces import Box, Dict, Discrete

from covey.envs.stepping.reward import RewardFunction
from covey.errors import UsageError, suggestion

_OPTIONS = ("observe", "act", "step_size", "duration", "reward", "reward_function", "seed_variable")
_REALS = ("Real", "Float32", "Float64")


class Model(gym.Env):
    """Each episode has a fresh instance. Other `settings` are variables' first values."""

    def __init__(self, file: str, settings: Mapping[str, Any]) -> None:
        self._model = model = _description(file)
        self._variables = {each.name: each for each in model.modelVariables}
        self._first = {
            self._named(k, _OPTIONS).name: x for k, x in settings.items() if k not in _OPTIONS
        }
        observed = self._chosen(settings.get("observe"), "observe", "output")
        acted = self._chosen(settings.get("act"), "act", "input")
        for name in acted:
            if (own := self._variables[name]).causality != "input" and own.variability != "tunable":
                raise UsageError(
                    f"{name} is no input, and no tunable parameter, so it cannot be acted on."
                )
        self.observation_space = Dict({name: self._space(name, x) for name, x in observed.items()})
        self.action_space = Dict(
            {name: self._space(name, x, is_action=True) for name, x in acted.items()}
        )
        usual = model.defaultExperiment
        self._start = float((usual and usual.startTime) or 0)
        self._step = _seconds(settings, "step_size", usual and usual.stepSize)
        duration = _seconds(
            settings, "duration", usual and usual.stopTime and float(usual.stopTime) - self._start
        )
        self._max_episode_steps = max(round(duration / self._step), 1)
        reward, self._seeded = settings.get("reward"), settings.get("seed_variable")
        self._paid = self._named(reward).name if reward else None
        function = settings.get("reward_function")
        self._function = RewardFunction(function) if function else None
        outputs = (name for name, each in self._variables.items() if each.causality == "output")
        shown = filter(None, dict.fromkeys([*observed, *outputs, self._paid]))
        self._shown = [name for name in shown if _is_number(self._variables[name])]
        units = {name: _attribute(self._variables[name], "unit") for name in (*observed, *acted)}
        self.metadata = {
            "units": {name: unit for name, unit in units.items() if unit},
            "forgets": True,
        }
        self._folder, self._steps = fmpy.extract(file), 0
        self._instance: Any = None
        if model.coSimulation.canGetAndSetFMUstate and model.coSimulation.canSerializeFMUstate:
            self.__class__ = _SavingModel

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self._free()
        self._instance = fmpy.instantiate_fmu(self._folder, self._model, "CoSimulation")
        instance, self._steps = self._instance, 0
        for name, value in self._first.items():
            is_range = (
                isinstance(value, list) and len(value) == 2 and not self._variables[name].shape
            )
            self._set(name, self.np_random.uniform(*value) if is_range else value)
        if self._seeded:
            self._set(self._named(self._seeded).name, seed or 0)
        if self._model.fmiVersion.startswith("2"):
            instance.setupExperiment(startTime=self._start)
            instance.enterInitializationMode()
        else:
            instance.enterInitializationMode(startTime=self._start)
        instance.exitInitializationMode()
        return self._seen()

    def step(self, action: Mapping[str, Any]) -> Any:
        if self._function:
            self._function.remember(self._seen()[0])
        for name, value in action.items():
            self._set(name, value)
        terminated = self._advance()
        observation, info = self._seen()
        truncated = self._steps >= self._max_episode_steps
        reward = float(info[self._paid]) if self._paid else 0.0
        if self._function:
            ends = {"terminated": terminated, "truncated": truncated}
            reward = self._function(
                reward=reward, action=action, next_observation=observation, info=info, **ends
            )
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        self._free()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _advance(self) -> bool:
        """Whether the model asks to stop. In FMI 2 it then discards the step."""
        now, self._steps = self._start + self._steps * self._step, self._steps + 1
        try:
            outcome = self._instance.doStep(now, self._step)
        except FMICallException as error:
            is_discarded = self._model.fmiVersion[0] == "2" and error.status == fmi2Discard
            if is_discarded and self._instance.getBooleanStatus(fmi2Terminated):
                return True
            raise
        return isinstance(outcome, tuple) and bool(outcome[1])

    def _free(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            instance.freeInstance()

    def _seen(self) -> tuple[dict[str, Any], dict[str, Any]]:
        info = {name: self._get(name) for name in self._shown}
        spaces: Any = self.observation_space
        return {name: np.asarray(info[name], each.dtype) for name, each in spaces.items()}, info

    def _get(self, name: str) -> Any:
        own = self._variables[name]
        get, references = getattr(self._instance, f"get{self._type(own)}"), [own.valueReference]
        if not own.shape:
            return get(references)[0]
        return np.reshape(get(references, int(np.prod(own.shape))), own.shape)

    def _set(self, name: str, value: Any) -> None:
        own = self._variables[name]
        values = np.ravel(value).tolist()
        values = values if own.type in (*_REALS, "String") else list(map(round, values))
        getattr(self._instance, f"set{self._type(own)}")([own.valueReference], values)

    def _type(self, variable: Any) -> str:
        whole = "Integer" if self._model.fmiVersion.startswith("2") else "Int64"
        return whole if variable.type == "Enumeration" else variable.type

    def _named(self, name: Any, others: tuple[str, ...] = ()) -> Any:
        if name not in self._variables:
            nearest = suggestion(str(name), [*self._variables, *others])
            raise UsageError(f"The model has no variable {name}.{nearest}")
        return self._variables[name]

    def _chosen(self, given: Any, option: str, usual: str) -> dict[str, Any]:
        """Each one's name, with any bounds that the user gives."""
        if given is None:
            every = self._variables.items()
            given = [name for name, own in every if own.causality == usual and _is_number(own)]
        names = [name.strip() for name in given.split(",")] if isinstance(given, str) else given
        if not names or not isinstance(names, list | dict):
            raise UsageError(f"Name the variables to {option}, as with --env-arg {option}=[a,b].")
        for name in names:
            if not _is_number(self._named(name)):
                raise UsageError(f"{name} is a {self._variables[name].type}, and no number.")
        return names if isinstance(names, dict) else dict.fromkeys(names)

    def _space(self, name: str, bounds: Any, is_action: bool = False) -> gym.Space:
        own = self._variables[name]
        if own.type == "Boolean" and not own.shape:
            return Discrete(2)
        declared = (_attribute(own, key) for key in ("min", "max"))
        low, high = bounds or (
            x if end is None else float(end)
            for end, x in zip(declared, (-np.inf, np.inf), strict=True)
        )
        if is_action and not np.isfinite([low, high]).all():
            raise UsageError(
                f"The model gives {name} no min and max. Give them:"
                f" --env-arg 'act={{{name}: [0, 1]}}'"
            )
        if is_action and own.type not in _REALS and not own.shape and high - low < 100:
            return Discrete(int(high - low) + 1, start=int(low))
        return Box(low, high, tuple(own.shape or ()), np.float64)


class _SavingModel(Model):
    def get_state(self) -> dict[str, Any]:
        state = self._method("get")()
        content = bytes(self._method("serialize")(state))
        self._method("free")(state)
        return {"model": content, "steps": self._steps}

    def set_state(self, state: Mapping[str, Any]) -> None:
        own, self._steps = self._method("deserialize")(state["model"]), state["steps"]
        self._method("set")(own)
        self._method("free")(own)

    def _method(self, verb: str) -> Any:
        """The two versions spell them differently."""
        names = {name.lower(): name for name in dir(self._instance)}
        return getattr(self._instance, names[f"{verb}fmustate"])


def _description(file: str) -> Any:
    if not Path(file).is_file():
        raise UsageError(f"There is no file {Path(file).resolve()}.")
    try:
        model = fmpy.read_model_description(file, validate=False)
    except Exception as error:
        raise UsageError(f"That is no FMU: {error}") from None
    if model.coSimulation is None or model.fmiVersion.startswith("1"):
        raise UsageError(
            "It is not for co-simulation under FMI 2 or 3. Export the model again as one."
        )
    if fmpy.platform not in (platforms := fmpy.supported_platforms(file)):
        has_source = "c-code" in platforms
        cure = f"Build one with: fmpy compile {file}" if has_source else "Export it for this one."
        raise UsageError(f"It has no binary for the platform {fmpy.platform}. {cure}")
    return model


def _attribute(variable: Any, name: str) -> Any:
    own = getattr(variable, name)
    return getattr(variable.declaredType, name, None) if own is None else own


def _is_number(variable: Any) -> bool:
    return variable.type not in ("String", "Binary", "Clock")


def _seconds(settings: Mapping[str, Any], name: str, usual: Any) -> float:
    value = settings.get(name, usual and float(usual))
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < np.inf:
        raise UsageError(
            f"It needs a positive {name}, in the model's unit of time: --env-arg {name}=X"
        )
    return float(value)
