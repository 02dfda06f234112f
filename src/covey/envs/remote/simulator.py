"""A simulator in another process, as a Gymnasium or a PettingZoo environment."""

import os
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

from covey.envs.remote import far_side, listening, protocol
from covey.envs.remote.protocol import Line, Program
from covey.envs.spaces import checks
from covey.envs.spaces.checks import MisfitError
from covey.errors import BuildingError, RaisedError, UsageError, unknown_argument
from covey.system.imports import require

EXEC, LISTEN, FMU = "exec:", "listen:", "fmu:"
# Unless --env-timeout says, a program may be silent for so many seconds, or for so many times its
# longest silence so far.
_PATIENCE, _TIMES = 30.0, 100
_OUTCOME = ("observation", "reward", "terminated", "truncated")


def is_foreign(source: Any, *prefixes: str) -> bool:
    return isinstance(source, str) and source.startswith(prefixes or (EXEC, LISTEN, FMU))


def require_reward(source: Any, arguments: Mapping[str, Any], option: str) -> None:
    """The `option` is how this command takes a reward function."""
    if is_foreign(source, FMU) and not any(map(arguments.get, ("reward", "reward_function"))):
        raise UsageError(
            f"An FMU needs a reward: {option}file.py:function, or one of its variables, as in"
            " --env-arg reward=profit."
        )


def files_of(source: Any) -> list[str]:
    """Those in the working directory that its name shows it to need."""
    if not is_foreign(source, EXEC, FMU):
        return []
    named = _words(source) if source.startswith(EXEC) else [source.removeprefix(FMU)]
    here = (x for x in map(Path, named) if not x.is_absolute() and ".." not in x.parts)
    # Path.is_file raises for a word that is too long to be a name.
    return [str(each) for each in here if os.path.isfile(each)]  # noqa: PTH113


class Recipe(NamedTuple):
    """Builds one. For Python, the `source` and the `wrappers` are names, or are pickled."""

    name: str
    source: Any
    timeout: float | None
    python: str = sys.executable
    wrappers: Sequence[Any] = ()
    max_episode_steps: int | None = None

    def __call__(self, **arguments: Any) -> Any:
        try:
            link = _Link(self, arguments)
        except RaisedError as error:
            raise BuildingError(str(error)) from None
        except MisfitError as error:
            raise UsageError(f"{self.name} has a fault. {error}") from None
        try:
            if "agents" in link.greeting and link.is_python:
                return (_SavingTeam if link.greeting.get("state") else Team)(link)
            env = (_SavingSimulator if link.greeting.get("state") else Simulator)(link)
            limit = link.greeting.get("max_episode_steps")
            if limit is not None and (type(limit) is not int or limit < 1):
                raise UsageError(
                    f"Its max_episode_steps is {checks.shown(limit)}, and should be a whole number."
                )
        except UsageError as error:
            link.close()
            raise UsageError(f"In the greeting of {self.name}: {error}") from None
        kind = FarLimit if link.is_python else gym.wrappers.TimeLimit
        return kind(env, limit) if limit else env


class FarLimit(gym.wrappers.TimeLimit):
    """The far side enforces it too, so it cannot be lengthened here."""


class _Link:
    """A line to a simulator that has greeted."""

    def __init__(self, recipe: Recipe, arguments: Mapping[str, Any]) -> None:
        self._recipe, self.arguments, self._longest = recipe, arguments, 0.0
        self.is_python = not is_foreign(recipe.source, EXEC, LISTEN)
        self._is_watched = is_foreign(recipe.source, EXEC)
        self._scratch: Any = None
        self.open()

    def open(self) -> None:
        recipe = self._recipe
        self.line, self._sent = self._started(), time.monotonic()
        try:
            self.greeting = getattr(self.line, "greeting", None) or self.reply("covey")
            if self.greeting["covey"] != 1:
                raise UsageError(
                    f'{recipe.name} greets with "covey": {checks.shown(self.greeting["covey"])},'
                    " and this protocol is 1."
                )
        except BaseException:
            self.close()
            raise

    def send(self, message: Any) -> None:
        self.line.send(far_side.encoded(message, is_strict=True) if self.is_python else message)
        self._sent = time.monotonic()

    def reply(self, *keys: str) -> dict[str, Any]:
        usual = max(_PATIENCE, _TIMES * self._longest) if self._is_watched else None
        # Just before the watchdog, which cannot tell what the program wrote.
        timeout = None if self.is_python and keys == ("covey",) else self._recipe.timeout
        message = self.line.receive(0.95 * timeout if timeout else usual)
        self._longest = max(self._longest, time.monotonic() - self._sent)
        if (error := message.get("error")) is not None:
            is_usage = self.is_python and message.get("is_usage")
            raise self._failure(str(error).strip()[-5000:], is_usage, keys)
        if missing := [key for key in keys if key not in message]:
            raise MisfitError(f'Its message lacks "{missing[0]}": {checks.shown(message)}')
        return message

    def ask(self, message: Any, key: str) -> Any:
        self.send(message)
        return self.reply(key)[key]

    def close(self) -> None:
        self.line.close()
        if self._scratch:
            self._scratch.cleanup()

    def _failure(self, text: str, is_usage: Any, keys: Sequence[str]) -> Exception:
        name = self._recipe.name
        if keys == ("covey",) and (refusal := unknown_argument(name, self.arguments, text)):
            return refusal
        if not is_usage:
            return RaisedError(f"{name} failed:\n{text}")
        where = f" in {self._recipe.python}" * (self._recipe.python != sys.executable)
        return UsageError(f"{name}{where}: {text}")

    def _started(self) -> Line:
        name, source, timeout, python, wrappers, limit = self._recipe
        if is_foreign(source, LISTEN):
            return listening.switchboard(source).connection(timeout)
        if is_foreign(source, EXEC):
            command, is_shipped = _words(source), Path(".covey-shipment").exists()
            if is_shipped and command[0] in (f"./{file}" for file in files_of(source)):
                Path(command[0]).chmod(0o755)  # a cluster's copy has lost its mode
            return Program(name, command)
        arguments, variables = dict(self.arguments), {}
        if is_foreign(source, FMU):
            require("An FMU", "fmu", "fmpy")
            self._scratch = tempfile.TemporaryDirectory(prefix="covey-", ignore_cleanup_errors=True)
            # So that a crash cannot leave its files behind.
            variables = dict.fromkeys(("TMPDIR", "TEMP"), self._scratch.name)
            arguments = {"file": source.removeprefix(FMU), "settings": arguments}
            source = "covey.envs.remote.fmu:Model"
        path = [*sys.path, str(Path(__file__).parents[3])] if python == sys.executable else []
        wanted = {
            "env": source,
            "arguments": arguments,
            "wrappers": list(wrappers),
            "max_episode_steps": limit,
            "path": path,
        }
        message = far_side.encoded(wanted, is_strict=True)  # which may fail, so it comes first
        command = [str(Path(python).expanduser()), far_side.__file__]
        line = Program(name, command, variables, is_python=True)
        line.send(message)
        return line


class _Far:
    def __init__(self, link: _Link) -> None:
        self._link, self._is_sent, self._masks = link, False, None
        self.metadata = link.greeting.get("metadata", {}) if link.is_python else {}

    def render(self) -> Any:
        if not self._link.is_python:
            raise NotImplementedError
        return self._link.ask({"render": True}, "frame")

    def close(self) -> None:
        self._link.close()

    def action_masks(self) -> Any:
        return self._masks

    def _reply(self, *keys: str) -> dict[str, Any]:
        reply = self._link.reply(*keys)
        self._masks = reply.get("masks") if self._link.is_python else None
        return reply

    def _reset(self, seed: int | None) -> dict[str, Any]:
        """One that `forgets` all at a reset may as well begin in a new process."""
        link, self._is_sent = self._link, False
        if link.line.is_waiting:
            link.reply()
        if not link.is_python:
            link.line.refuse_unasked()
        asked = {"reset": {"seed": seed, "args": {} if link.is_python else link.arguments}}
        try:
            link.send(asked)
            return self._reply("observation")
        except RaisedError:
            if not self.metadata.get("forgets"):
                raise
        link.close()
        link.open()
        link.send(asked)
        return self._reply("observation")


class _Saving(_Far):
    def get_state(self) -> Any:
        return self._link.ask({"get_state": True}, "state")

    def set_state(self, state: Any) -> None:
        self._link.ask({"set_state": state}, "state")


class Simulator(_Far, gym.Env):
    def __init__(self, link: _Link) -> None:
        super().__init__(link)
        self.observation_space = protocol.space_from(link.greeting.get("observation_space"))
        self.action_space = protocol.space_from(link.greeting.get("action_space"))
        self._read: Callable[[Any], Any] = (
            (lambda x: x) if link.is_python else protocol.reader(self.observation_space)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        reply = self._reset(seed)
        return self._read(reply["observation"]), reply.get("info") or {}

    def announce(self, action: Any) -> None:
        """That of the next `step`, so that it can work while the other copies are sent theirs."""
        self._link.send({"action": action})
        self._is_sent = True

    def step(self, action: Any) -> Any:
        if not self._is_sent:
            self.announce(action)
        self._is_sent, reply = False, self._reply(*_OUTCOME)
        outcome = reply["reward"], reply["terminated"], reply["truncated"], reply.get("info") or {}
        return self._read(reply["observation"]), *outcome

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"The environment lives in another process, so its {name} cannot be reached."
            " Put that into info."
        )


class Team(_Far):
    def __init__(self, link: _Link) -> None:
        super().__init__(link)
        own = {
            agent: list(map(protocol.space_from, both)) for agent, *both in link.greeting["agents"]
        }
        self.possible_agents, self.agents = list(own), list[Any]()
        self.observation_space = lambda agent: own[agent][0]
        self.action_space = lambda agent: own[agent][1]
        self.max_cycles = link.greeting["max_episode_steps"]
        whole = link.greeting.get("state_space")
        self.state_space = whole and protocol.space_from(whole)

    def state(self) -> Any:
        return self._link.ask({"global_state": True}, "state")

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.agents = (reply := self._reset(seed))["agents"]
        return reply["observation"], reply["info"]

    def step(self, actions: Any) -> Any:
        self._link.send({"action": actions})
        self.agents = (reply := self._reply(*_OUTCOME))["agents"]
        return tuple(reply[key] for key in (*_OUTCOME, "info"))


class _SavingSimulator(_Saving, Simulator):
    pass


class _SavingTeam(_Saving, Team):
    pass


def _words(source: str) -> list[str]:
    try:
        found = shlex.split(source.removeprefix(EXEC), posix=sys.platform != "win32")
    except ValueError as error:
        raise UsageError(f"The command of {source} cannot be read: {error}.") from None
    if not found:
        raise UsageError("exec: needs a command, as in exec:./simulator.")
    return found
