"""One copy of an environment, kept apart from the others that share its process."""

import functools
import logging
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from covey.envs.sources import watchdog
from covey.envs.sources.conventions import Parallel, Turns
from covey.envs.sources.joint import Joint
from covey.errors import RaisedError, user_code

log = logging.getLogger("covey")

GENERATORS: dict[str, tuple[Callable[[], Any], Callable[[Any], None], Callable[[], Any]]] = {
    "numpy": (np.random.get_state, np.random.set_state, np.random.random),  # get, set and draw
    "python": (random.getstate, random.setstate, random.random),
}


def generator_states(names: Iterable[str] = GENERATORS) -> dict[str, Any]:
    return {name: GENERATORS[name][0]() for name in names}


def set_generators(states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        GENERATORS[name][1](state)


class SideEffects(NamedTuple):
    """What an environment does to its process. Keeping a copy apart costs time at every step."""

    changes_directory: bool = True
    seeds: tuple[str, ...] = ()  # the global generators that its reset seeds


class Copy(gym.Wrapper):
    """It has its own working directory and global generators, if its side effects need that."""

    def __init__(
        self,
        env: gym.Env,
        name: str,
        side_effects: SideEffects,
        timeout: float | None,
        owned: bool,
        bundled: int = 0,
    ) -> None:
        """Make it in the directory that the environment expects. One not `owned` stays open."""
        super().__init__(env)
        self.name, self.directory, self._timeout, self._open = name, Path.cwd(), timeout, owned
        self._generators = dict[str, Any]()
        self.bundled = bundled  # how many the SyncVectorEnv had, if it came from one
        self.isolate(side_effects)

    def isolate(self, side_effects: SideEffects) -> None:
        self.side_effects = side_effects
        vars(self).pop("step", None)
        if side_effects == SideEffects(changes_directory=False) and self._timeout is None:
            self.step = self.env.step  # type: ignore[method-assign]

    def action_masks(self) -> Any:
        """Those of the outermost layer that has that method, or None if none has."""
        if self._mask_method is None:
            return None
        with self.entered(), watchdog.limit(self._timeout):
            return self._mask_method()

    @functools.cached_property
    def _mask_method(self) -> Callable[[], Any] | None:
        methods = (getattr(layer, "action_masks", None) for layer in layers(self.env))
        return next(filter(callable, methods), None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        with self.entered(), watchdog.limit(self._timeout):
            return self.env.reset(seed=seed)

    def step(self, action: Any) -> Any:
        with self.entered(), watchdog.limit(self._timeout):
            return self.env.step(action)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """For one reset or step of a vector environment within."""
        with self.entered(), watchdog.limit(self._timeout):
            yield

    def render(self) -> Any:
        with self.entered():
            return self.env.render()

    def close(self) -> None:
        """A failure here is only told: the other copies must still be closed, and the run saved."""
        if not self._open:
            return
        self._open = False
        try:
            with user_code(f"Closing {self.name}"), self.entered(), watchdog.closing(self._timeout):
                self.env.close()
        except RaisedError as error:
            log.warning("%s", error)

    @property
    def has_state(self) -> bool:
        return any(map(_has_state, layers(self.env)))

    def save(self) -> dict[str, Any]:
        """Each layer's own state, with what Gymnasium and Covey keep around it."""
        with self.entered(), watchdog.limit(self._timeout):
            saved = [_saved(layer) for layer in layers(self.env)]
        return {"layers": saved, "generators": self._generators}

    def load(self, state: dict[str, Any]) -> None:
        self._generators = state["generators"]
        with self.entered(), watchdog.limit(self._timeout):
            for layer, saved in zip(layers(self.env)[::-1], state["layers"][::-1], strict=False):
                _load(layer, saved)

    @contextmanager
    def entered(self) -> Iterator[None]:
        set_generators(self._generators)
        with chdir(self.directory) if self.side_effects.changes_directory else nullcontext():
            yield
            if self.side_effects.changes_directory:
                self.directory = Path(os.getcwd())  # noqa: PTH109  it is thrice as fast
        self._generators = generator_states(self.side_effects.seeds)


class InTurn(gym.Wrapper):
    """Several copies as one. An episode's seed says which of them plays it."""

    def __init__(self, copies: Sequence[Copy]) -> None:
        super().__init__(copies[0])
        self._copies = copies

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.env = self._copy = self._copies[(seed or 0) % len(self._copies)]
        return self.env.reset(seed=seed)

    def action_masks(self) -> Any:
        return self._copy.action_masks()

    def close(self) -> None:
        for each in self._copies:
            each.close()


@contextmanager
def keeping_directory(copies: Sequence[Copy]) -> Iterator[None]:
    """Bring the process back if one of these moves it later than its first steps showed."""
    home = Path.cwd()
    try:
        yield
    finally:
        if (moved := Path.cwd()) != home:
            os.chdir(home)
            for copy in copies:
                copy.directory = moved
                copy.isolate(copy.side_effects._replace(changes_directory=True))


def layers(env: Any) -> list[Any]:
    """The wrappers from the outermost in, and then the environment itself."""
    found = [env]
    while True:
        if isinstance(env, gym.Wrapper | Joint | Parallel):
            env = env.env
        elif isinstance(env, gym.Env):
            return found
        else:  # PettingZoo's wrappers
            own = getattr(env, "__dict__", {})
            env = own.get("env", own.get("aec_env"))
            if not hasattr(env, "possible_agents"):
                return found
        found.append(env)


def _has_state(layer: Any) -> bool:
    """By its class, since some wrappers pass any attribute on to the layer within."""
    return all(callable(getattr(type(layer), name, None)) for name in ("get_state", "set_state"))


def _saved(layer: Any) -> dict[str, Any]:
    saved = {"own": layer.get_state()} if _has_state(layer) else {}
    if isinstance(layer, gym.wrappers.TimeLimit):
        saved["elapsed"] = layer._elapsed_steps
    elif isinstance(layer, Joint):
        saved["acting"] = [layer.agents.index(agent) for agent in layer.acting]
        saved["waiting"] = [layer.agents.index(agent) for agent in layer.waiting]
    elif isinstance(
        generator := getattr(layer, "__dict__", {}).get("_np_random"), np.random.Generator
    ):
        saved["np_random"] = generator.bit_generator.state
    return saved


def _load(layer: Any, saved: dict[str, Any]) -> None:
    if "elapsed" in saved:
        layer._elapsed_steps = saved["elapsed"]
    if "acting" in saved:
        layer.acting = [layer.agents[number] for number in saved["acting"]]
        layer.waiting = [layer.agents[number] for number in saved.get("waiting", ())]
        if isinstance(layer.env, Turns):
            layer.env.agents = [*layer.acting, *layer.waiting]
    if "np_random" in saved:
        layer.np_random.bit_generator.state = saved["np_random"]
    if "own" in saved:
        layer.set_state(saved["own"])
