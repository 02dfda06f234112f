"""Noticing that `config.yaml` has been edited since a checkpoint, which records its settings."""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from covey.algorithms import registry
from covey.errors import UsageError
from covey.options import Mark, marked
from covey.runs.config import flattened
from covey.runs.metadata import Metadata
from covey.runs.settings import Config
from covey.system import imports

_SHAPES_RESULT = Mark.FIXED | Mark.SCORED | Mark.LEARNED_FROM | Mark.RECORDED

log = logging.getLogger("covey")


def recorded(config: Config) -> dict[str, str]:
    """The settings that shape the result, as text."""
    values = flattened(config)
    found = {name: _text(values[name]) for name in marked(Config, _SHAPES_RESULT)}
    for name in ("env", "wrapper", "reward"):  # a file keeps its name when its folder moves
        found[name] = re.sub(r"[^'\"]*[/\\](?=[^/\\'\"]*\.py:)", "", found[name])
    return found


def refuse_other_hyperparameters(then: Metadata, now: Metadata) -> None:
    old, new = (each.algorithm.model_dump() | each.spaces.view._asdict() for each in (then, now))
    names = [registry.name_of(each.algorithm).rpartition(":")[2] for each in (then, now)]
    changed = {name: old[name] for name in old if old[name] != new.get(name)}
    changed.pop("network", None)  # it is known by what it computes, wherever its file has gone
    _refuse({"algorithm": names[0]} if names[0] != names[1] else changed)


def review(then: Mapping[str, str], now: Mapping[str, str], given: Collection[str]) -> set[str]:
    """Refuse or announce each change, and give their names.

    Code that the call has `given` again is taken for the same, unless it has another name.
    """
    changed = {
        name: old
        for name, old in then.items()
        if old != now[name] and not (name in given and _may_be_same(old, now[name]))
    }
    if "dataset" in then and then["dataset"] != now["dataset"]:
        changed.pop("dataset", None)
        log.warning(
            "The dataset had %s, and now has %s. Training goes on with this one.",
            *(then["dataset"], now["dataset"]),
        )
    _refuse({name: changed[name] for name in marked(Config, Mark.FIXED) if name in changed})
    is_new_task = not changed.keys().isdisjoint(marked(Config, Mark.SCORED))
    if changed:
        log.warning(
            "config.yaml has been changed since the checkpoint: %s. Training goes on with the new"
            " values, so `train --config` will not repeat this run.%s",
            "; ".join(f"{name} was {old}, and is {now[name]}" for name, old in changed.items()),
            " Earlier scores do not compare, so the best policy is chosen afresh." * is_new_task,
        )
    return set(changed)


def _may_be_same(old: str, new: str) -> bool:
    names = [re.findall(r"([\w-]+)'", text) for text in (old, new)]  # without their modules
    return names[0] == names[1] or imports.UNNAMED in old + new


def _refuse(changed: Mapping[str, Any]) -> None:
    if changed:
        listed = ", ".join(f"{_SETTING.get(name, name)} was {old}" for name, old in changed.items())
        raise UsageError(
            f"config.yaml has been changed since the checkpoint: {listed}. Change it back. Then"
            " give a new number to `covey resume`, or start a new run from this one's networks with"
            " --init-from."
        )


_SETTING = {
    "frames": "frame_stack",
    "channels": "image_channels",
    "opponents": "opponent",
    "sides": "team",
}


def _text(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{key}: {_text(part)}" for key, part in value.items())) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_text, value)) + "]"
    return repr(value)
