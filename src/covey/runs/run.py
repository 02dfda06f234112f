"""A run as its user sees it, and loading its policies."""

import functools
import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from covey.acting.controllers import RANDOM, Controller
from covey.acting.opponents import Opponents, Player, sampling
from covey.acting.policy import Policy
from covey.envs.spaces import masks
from covey.envs.spaces.team import refuse_unknown_agent
from covey.envs.spaces.translation import Spaces
from covey.errors import UsageError, suggestion
from covey.options import Options, count
from covey.runs import changes, checkpoints, metrics, yaml_text
from covey.runs.folder import RunFolder, step_files
from covey.runs.metadata import Metadata, player_from, policy_from
from covey.system import imports, storage

log = logging.getLogger("covey")


@dataclass(frozen=True)
class Run:
    """What `train` and `resume` return. It can be passed wherever a run's path can."""

    path: Path
    steps: int
    seconds: float  # over all calls
    eval_return: float | None  # the last evaluation's mean; for several agents, its score
    verdict: dict[str, Any] | None = None  # what its best is worth, unless it was quiet

    @property
    def held_out(self) -> dict[str, float]:
        """With no environment: its latest errors on the episodes that it did not learn from."""
        last = self.metrics[-1:] if self.eval_return is None else []
        found = (item for each in last for item in each.items())
        return {key.partition("/")[2]: x for key, x in found if key.startswith("held_out/")}

    @functools.cached_property
    def policy(self) -> Policy:
        """The best policy, or in a callback the current one. It is made once, and then kept."""
        return vars(self)["_current"]() if "_current" in vars(self) else load(self)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The records of `metrics.jsonl`."""
        return metrics.read(RunFolder(self.path))

    @property
    def config(self) -> dict[str, Any]:
        """The keys and values of `config.yaml`. What changed after the start is under "changes"."""
        return yaml_text.read_settings(RunFolder(self.path).config)

    def values(self, observations: Sequence[Any], steps_taken: Sequence[int] | None = None) -> Any:
        """The discounted return that its latest critic expects from each; see `load_values`."""
        from covey.runs.values import load_values  # which builds on this module

        return load_values(self)(observations, steps_taken)

    def __fspath__(self) -> str:
        return str(self.path)

    def __getstate__(self) -> dict[str, Any]:
        """Without what `equipped` adds, which belongs to this process."""
        return {each.name: getattr(self, each.name) for each in fields(self)}


def equipped(run: Run, code: Mapping[str, Any], current: Callable[[], Policy] | None = None) -> Run:
    """With the user's `code`, by its setting, since a notebook's classes have no import path."""
    vars(run).update({"_code": code} | ({"_current": current} if current else {}))
    return run


def code_of(run: Any) -> Mapping[str, Any]:
    return vars(run).get("_code", {}) if isinstance(run, Run) else {}


def load(
    run: str | os.PathLike[str],
    checkpoint: str | int = "best",
    *,
    algorithm: Any = None,
    network: Any = None,
) -> Policy:
    """A policy from a run folder: "best", "latest", or the one kept at a step.

    `run` may also be one `.safetensors` policy file. No environment is built or imported. Pass the
    class of your own `algorithm` or `network` again if it had no import path.
    """
    imports.forget_edited_files()
    given_again(run, algorithm, network)
    stored = stored_policy(run, checkpoint)
    if checkpoint == "best" and (unmet := _unmet(stored)):
        log.warning("%s", breach(run, unmet))
    return policy_from(stored)


def unmet_limits(run: str | os.PathLike[str]) -> list[str]:
    """Those that its best policy is not known to keep."""
    return _unmet(stored_policy(run, "best"))


def breach(run: str | os.PathLike[str], unmet: Sequence[str]) -> str:
    return f"No policy of {os.fspath(run)} was shown to meet the limit on {' and '.join(unmet)}."


def _unmet(stored: storage.Stored) -> list[str]:
    return stored.header.get("ledger", stored.header).get("unmet", [])


def is_run(controller: Any) -> bool:
    """Otherwise it is a policy, random play, or the user's own code."""
    if not isinstance(controller, str | os.PathLike):
        return False
    name = os.fspath(controller)
    is_code = name == RANDOM or re.fullmatch(r"(.*\.py|[\w.]+):[\w.]+", name)
    return not imports.is_unnamed(name) and (not is_code or Path(name).exists())


def controller_named(given: Any) -> Controller:
    """A run stands for its best policy."""
    if is_run(given):
        if Path(given).suffix == ".py":
            raise UsageError(f"Name the function or class in the file too, as in {given}:rule.")
        return Controller(load(given), os.fspath(given))
    if isinstance(given, Policy):
        return Controller(given, f"the policy of step {given.step:,}")
    if isinstance(given, str) and given == RANDOM:
        return Controller(RANDOM, "random play")
    if imports.is_unnamed(given):
        raise UsageError(
            f"The controller {given[len(imports.UNNAMED) : -1]} has no import path, so it was not"
            " stored. Pass it again."
        )
    if not (isinstance(given, str) or callable(given)):
        raise UsageError(f"A {type(given).__name__} cannot be called. Pass its method that acts.")
    found = imports.resolve(given)
    return Controller(given, getattr(found, "__name__", type(found).__name__))


def loaded(policy: Any, checkpoint: str | int | None) -> Any:
    """A run's policy, by default its best. What is no path is taken as a policy already."""
    if isinstance(policy, str | os.PathLike):
        return load(policy, "best" if checkpoint is None else checkpoint)
    if checkpoint is not None:
        raise UsageError("checkpoint applies to a run. Choose a policy's in covey.load.")
    return policy


def given_again(run: Any, algorithm: Any, network: Any) -> None:
    own = code_of(run)
    for each in filter(None, [algorithm or own.get("algorithm"), network or own.get("network")]):
        imports.keep(type(each) if isinstance(each, Options) else each)


def opponents_named(
    choices: Mapping[str, str], spaces: Spaces, stochastic: bool = False
) -> Opponents:
    """From agents' names to "random" or a run, whose best policy must fit these spaces."""
    opponents: dict[str, Player | None] = {}
    for agent, choice in choices.items():
        if not spaces.spec.agents:
            raise UsageError("--opponent needs several agents, and this policy has one.")
        refuse_unknown_agent(agent, spaces.spec.agents)
        if choice == "random":
            opponents[agent] = None
            continue
        stored = stored_policy(choice, "best")
        theirs = Metadata.from_header(stored.header).spaces
        if theirs.view.frames != spaces.view.frames:
            raise UsageError(f"--opponent {choice} needs --frame-stack {theirs.view.frames}.")
        sources = {each.view.action_mask for each in (theirs, spaces)}
        if len(sources) > 1 and theirs.view.action_mask in masks.PASSED_IN:
            raise UsageError(f"--opponent {choice} needs --action-mask {theirs.view.action_mask}.")
        if difference := theirs.mismatch(spaces):
            raise UsageError(f"--opponent {choice} does not fit this environment: {difference}.")
        opponents[agent] = player_from(stored, agent)
    return sampling(opponents) if stochastic else opponents


def stored_policy(run: str | os.PathLike[str], checkpoint: str | int) -> storage.Stored:
    if Path(run).suffix == ".safetensors" and Path(run).is_file():
        return storage.read(Path(run))
    folder = RunFolder.existing(run)
    if checkpoint not in ("best", "latest"):
        return storage.read(_kept(folder, checkpoint))
    if checkpoint == "best" and folder.best.exists():
        return storage.read(folder.best)
    return latest_checkpoint(folder)


def latest_checkpoint(folder: RunFolder) -> storage.Stored:
    stored = checkpoints.latest(folder, lambda whole: whole)
    if stored is None:
        raise UsageError(f"{folder.path} has no checkpoint yet.")
    return stored


def _kept(folder: RunFolder, checkpoint: str | int) -> Path:
    try:
        wanted = float(count(checkpoint))
    except ValueError:
        hint = suggestion(str(checkpoint), ["best", "latest"])
        raise UsageError(
            f"A checkpoint is best, latest or a step, not {checkpoint}.{hint}"
        ) from None
    kept = step_files(folder.policies)
    files = step_files(folder.checkpoints) | kept
    # Policies are kept at the end of a round, so each also answers to the multiple that it passed.
    period = changes.current(folder).keep_every
    if wanted not in files and period and wanted > 0 and wanted % period == 0:
        wanted = min((step for step in kept if step > wanted), default=wanted)
    if wanted not in files:
        steps = ", ".join(map(str, sorted(files)[-20:]))
        raise UsageError(
            f"{folder.path} has no policy at step {checkpoint}. The latest ones are at: {steps}."
            + ("" if period else " Train with --keep-every N to keep more.")
        )
    return files[int(wanted)]
