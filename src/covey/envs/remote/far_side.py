"""Serves one Python environment on standard input and output, as `docs/other-simulators.md` says.

It runs as a script in any Python from 3.7, and needs only the environment's own packages. It is
first sent what to build. Arrays, tuples and keys that are no text travel in tagged objects.
"""

from __future__ import annotations

import base64
import importlib
import importlib.util
import inspect
import json
import os
import pickle
import signal
import sys
import traceback
from collections import deque
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

_KINDS = {"$tuple": tuple, "$set": set}
_MISTAKES = ("RefusalError", "UsageError", "UnregisteredEnv", "ModuleNotFoundError")  # of usage


def encoded(value: Any, is_strict: bool = False) -> Any:
    """What JSON cannot hold becomes None, unless it `is_strict`."""
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        content = base64.b64encode(value.tobytes()).decode()
        return {"$array": [content, value.dtype.str, value.shape, isinstance(value, np.generic)]}
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        if all(type(key) is str and key[:1] != "$" for key in value):
            return {key: encoded(each, is_strict) for key, each in value.items()}
        return {"$dict": [[encoded(x, is_strict) for x in pair] for pair in value.items()]}
    if isinstance(value, (list, tuple, set, deque, np.ndarray)):
        parts = [encoded(each, is_strict) for each in value]
        if isinstance(value, deque):
            return {"$deque": [parts, value.maxlen]}
        return next(
            ({tag: parts} for tag, kind in _KINDS.items() if isinstance(value, kind)), parts
        )
    if is_strict:
        raise TypeError(f"A {type(value).__name__} cannot be sent to another process.")
    return None


def decoded(value: dict[str, Any]) -> Any:
    """An `object_hook`."""
    content: Any
    tag, content = next(iter(value.items()), ("", ""))
    if tag == "$array":
        text, dtype, shape, is_scalar = content
        array = np.frombuffer(bytearray(base64.b64decode(text)), dtype).reshape(shape)
        return array[()] if is_scalar else array
    if tag == "$bytes":
        return base64.b64decode(content)
    if tag == "$deque":
        return deque(*content)
    return dict(content) if tag == "$dict" else _KINDS[tag](content) if tag in _KINDS else value


def described(space: Any) -> Any:
    """By its class's name, as the old Gym has classes of its own."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Box" in kinds:
        return {"box": {"low": space.low, "high": space.high, "dtype": str(space.dtype)}}
    if "Discrete" in kinds:
        return {"discrete": {"n": int(space.n), "start": int(getattr(space, "start", 0))}}
    if "MultiDiscrete" in kinds:
        return {"multi_discrete": {"n": space.nvec, "start": getattr(space, "start", None)}}
    if "MultiBinary" in kinds:
        return {"multi_binary": np.asarray(space.n).tolist()}
    if "Dict" in kinds:
        return {"dict": [[key, described(each)] for key, each in space.spaces.items()]}
    if "Tuple" in kinds:
        return {"tuple": [described(each) for each in space.spaces]}
    if "Sequence" in kinds:
        return {"sequence": described(space.feature_space), "stack": getattr(space, "stack", False)}
    if "Graph" in kinds:
        edges = None if space.edge_space is None else described(space.edge_space)
        return {"graph": {"nodes": described(space.node_space), "edges": edges}}
    raise RefusalError(f"It has a space {type(space).__name__}, which Covey does not support.")


def started(env: Any, seed: int | None) -> Any:
    """The observation and the info, also from the old Gym's `reset`."""
    every = [
        inspect.signature(each.reset).parameters.values()
        for each in layers(env)
        if hasattr(each, "reset")
    ]
    takes_seed = all(any(x.name == "seed" or x.kind is x.VAR_KEYWORD for x in own) for own in every)
    if not takes_seed and callable(getattr(env, "seed", None)):
        env.seed(seed)
    given = env.reset(seed=seed) if takes_seed else env.reset()
    is_pair = isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], dict)
    return given if is_pair else (given, {})


def stepped(given: Any) -> Any:
    """Five values, also from the old Gym's four, and from Safety-Gymnasium's six."""
    if len(given) == 6:
        return (*given[:2], *given[3:5], {**given[5], "cost": given[2]})
    if len(given) != 4:
        return given
    observation, reward, is_over, info = given
    is_cut = bool(is_over and info and info.get("TimeLimit.truncated"))
    return observation, reward, bool(is_over) and not is_cut, is_cut, info


def layers(env: Any) -> list[Any]:
    inner = getattr(env, "__dict__", {}).get("env")
    return [env, *layers(inner)] if hasattr(inner, "step") else [env]


class RefusalError(Exception):
    """A mistake in what was asked for."""


class Server:
    def __init__(self, wanted: dict[str, Any]) -> None:
        sys.path += [each for each in wanted["path"] if each not in sys.path]
        self._env = env = _built(wanted)
        self._is_team, self._layers = hasattr(env, "possible_agents"), layers(env)
        if hasattr(env, "agent_iter") or hasattr(env, "num_envs") or not hasattr(env, "reset"):
            raise RefusalError(
                "Only a Gymnasium or a parallel PettingZoo environment can be isolated."
            )
        for layer in self._layers:
            own = getattr(layer, "__dict__", {})
            if own.keys() & {"obs_rms", "return_rms"} and own.get("_update_running_mean", True):
                raise RefusalError(
                    f"The wrapper {type(layer).__name__} keeps running statistics. Remove it."
                )
        self._masks = next(
            (x.action_masks for x in self._layers if hasattr(type(x), "action_masks")), None
        )

    def greeting(self) -> dict[str, Any]:
        env, metadata = self._env, getattr(self._env, "metadata", {})
        limits = [
            vars(x).get(key) for x in self._layers for key in ("_max_episode_steps", "max_cycles")
        ]
        found = {
            "covey": 1,
            "state": any(map(_has_state, self._layers)),
            "max_episode_steps": min(filter(None, limits), default=None),
            "metadata": {
                key: metadata[key]
                for key in ("render_modes", "render_fps", "units", "forgets")
                if key in metadata
            },
        }
        if not self._is_team:
            return {
                **found,
                "observation_space": described(env.observation_space),
                "action_space": described(env.action_space),
            }
        spaces = ((x, env.observation_space(x), env.action_space(x)) for x in env.possible_agents)
        if getattr(env, "state_space", None) is not None:
            found["state_space"] = described(env.state_space)
        return {**found, "agents": [[agent, *map(described, own)] for agent, *own in spaces]}

    def answer(self, asked: dict[str, Any]) -> dict[str, Any]:
        if "render" in asked:
            return {"frame": encoded(self._env.render())}
        if "global_state" in asked:
            return {"state": encoded(self._env.state())}
        if "get_state" in asked:
            return {"state": encoded(list(map(_saved, self._layers)), is_strict=True)}
        if "set_state" in asked:
            for layer, saved in reversed(list(zip(self._layers, asked["set_state"]))):
                _load(layer, saved)
            return {"state": True}
        if "reset" in asked:
            found = dict(zip(("observation", "info"), started(self._env, asked["reset"]["seed"])))
        else:
            keys = ("observation", "reward", "terminated", "truncated", "info")
            found = dict(zip(keys, stepped(self._env.step(asked["action"]))))
        if self._is_team:
            found["agents"] = list(self._env.agents)
        if self._masks and found.get("agents", not np.any(found.get("terminated"))):
            found["masks"] = self._masks()
        return encoded(found)

    def close(self) -> None:
        self._env.close()


def _built(wanted: dict[str, Any]) -> Any:
    source, arguments, limit = wanted["env"], wanted["arguments"], wanted["max_episode_steps"]
    module, _, name = source.rpartition(":") if isinstance(source, str) else ("", "", "")
    holder = _imported(module) if module else None
    library = "gymnasium" if importlib.util.find_spec("gymnasium") else "gym"
    if isinstance(source, bytes) or (holder and hasattr(holder, name.partition(".")[0])):
        source = _resolved(source)
    else:
        source = name
    if callable(source) and not hasattr(source, "entry_point"):
        env = source(**arguments)
        for layer in layers(env) if limit else ():
            if type(layer).__name__ == "TimeLimit":
                layer._max_episode_steps = max(layer._max_episode_steps, limit)
        if limit and wanted["wrappers"] and not hasattr(env, "possible_agents"):
            env = _imported(f"{library}.wrappers").TimeLimit(env, limit)  # it counts inside them
    else:  # a package with a `make` of its own has its own ids
        make = getattr(holder, "make", None) or _imported(library).make
        env = make(source, **arguments, **({"max_episode_steps": limit} if limit else {}))
    return reduce(lambda inner, wrapper: _resolved(wrapper)(inner), wanted["wrappers"], env)


def _resolved(reference: Any) -> Any:
    """Bytes come only from the Covey that started this very Python."""
    if isinstance(reference, bytes):
        return pickle.loads(reference)
    module, _, name = reference.rpartition(":")
    return reduce(getattr, name.split("."), _imported(module))


def _imported(name: str) -> Any:
    if name.endswith(".py"):
        path = Path(name).expanduser().resolve()
        if not path.is_file():
            raise RefusalError(f"There is no file {Path(name).resolve()}.")
        sys.path.insert(0, str(path.parent))
        if getattr(sys.modules.get(path.stem), "__file__", "") != str(path):
            spec: Any = importlib.util.spec_from_file_location(path.stem, path)
            module = importlib.util.module_from_spec(spec)
            sys.modules.setdefault(path.stem, module)
            spec.loader.exec_module(module)
            return module
        name = path.stem
    return importlib.import_module(name)


def _has_state(layer: Any) -> bool:
    return all(callable(getattr(type(layer), name, None)) for name in ("get_state", "set_state"))


def _saved(layer: Any) -> dict[str, Any]:
    own, saved = vars(layer), {"own": layer.get_state()} if _has_state(layer) else {}
    if isinstance(own.get("_np_random"), np.random.Generator):
        saved["np_random"] = layer._np_random.bit_generator.state
    return {**saved, "elapsed": own["_elapsed_steps"]} if "_elapsed_steps" in own else saved


def _load(layer: Any, saved: dict[str, Any]) -> None:
    if "elapsed" in saved:
        layer._elapsed_steps = saved["elapsed"]
    if "np_random" in saved:
        layer.np_random.bit_generator.state = saved["np_random"]
    if "own" in saved:
        layer.set_state(saved["own"])


def main() -> None:
    """Whatever the environment prints goes to standard error, and it cannot read what is sent."""
    sys.path[0], server = str(Path.cwd()), None
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Covey says when to close
    with os.fdopen(os.dup(0), "rb") as given, os.fdopen(os.dup(1), "wb") as sent:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        for line in given:
            asked = json.loads(line, object_hook=decoded)
            if "close" in asked:
                break
            try:
                if server is None:
                    server = Server(asked)
                    reply = encoded(server.greeting())
                else:
                    reply = server.answer(asked)
            except (Exception, SystemExit) as error:
                kinds = {kind.__name__ for kind in type(error).__mro__}
                is_usage = not kinds.isdisjoint(_MISTAKES)
                text = str(error) if is_usage else traceback.format_exc()
                reply = {"error": text, "is_usage": is_usage}
            sent.write(json.dumps(reply).encode() + b"\n")
            sent.flush()
    if server is not None:
        server.close()


if __name__ == "__main__":
    main()
