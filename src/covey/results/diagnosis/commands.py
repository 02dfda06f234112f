"""The command that trains a run again with other settings."""

import shlex
from typing import Any

from covey.algorithms import registry
from covey.envs.probing.signs import Finding
from covey.options import Mark, marked, words
from covey.runs.changes import is_new_task
from covey.runs.config import flattened
from covey.runs.settings import Config
from covey.spec import Spec
from covey.system.imports import UNNAMED

# Hyperparameters that choose a way of learning, on which the others' defaults depend.
_WAYS = ("preset", "recurrent", "hindsight", "prioritized")


def defaults(config: Config, spec: Spec) -> dict[str, Any]:
    """The hyperparameters that it would have had."""
    given, kind = dict(config.algorithm), type(config.algorithm)
    ways = {name: given[name] for name in _WAYS if given.get(name)}
    required = {name: given[name] for name, x in kind.model_fields.items() if x.is_required()}
    return dict(registry.resolve_defaults(kind(**ways, **required), spec))


def chosen(config: Config, spec: Spec) -> dict[str, Any]:
    """The hyperparameters that are not the defaults, but for those that follow another."""
    given, usual = dict(config.algorithm), defaults(config, spec)
    return {
        name: value
        for name, value in given.items()
        if value != usual[name]
        and not (name.startswith("critic_") and value == given.get(name.removeprefix("critic_")))
    }


def trying(finding: Finding, config: Config, spec: Spec, **changes: Any) -> Finding:
    """With the command for those changes at the end of its cure. None stands for the default."""
    stored = flattened(config)
    if config.init_from and changes.keys() & {"frame_stack", "recurrent"}:
        changes["init_from"] = None  # as those need other networks
    if any(is_new_task(each) for each in config.changes):
        finding = finding._replace(
            cure=f"{finding.cure[:-1]}, here on the curriculum's latest task:"
        )
    left_out = {*marked(Config, Mark.INTERNAL | Mark.RECORDED), "log_every", "frame_stack"}
    values = {
        name: stored[name]
        for name, field in Config.model_fields.items()
        if stored[name]
        and stored[name] != field.default
        and (name not in left_out or stored[name] is True)
    }
    values |= {"frame_stack": spec.frames} if spec.frames > 1 else {}
    values |= {name: stored[name] for name in _WAYS if stored.get(name)}
    values |= chosen(config, spec) | changes
    flags = [
        word for name, value in values.items() if value is not None for word in words(name, value)
    ]
    command = shlex.join(["covey", "train", stored["algorithm"], stored["env"], *flags])
    if UNNAMED in command:  # it was trained from a script's own objects
        given = ", ".join(f"no {k}" if x is None else f"{k}={x!r}" for k, x in changes.items())
        return finding._replace(cure=f"{finding.cure} covey.train(...) with {given}.")
    return finding._replace(cure=f"{finding.cure} {command}", command=command)
