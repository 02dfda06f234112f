"""Changes in the middle of a run. `config.yaml` has the first settings, and each change by step."""

from collections.abc import Mapping
from typing import Any

from covey.algorithms import hyperparameters
from covey.errors import UsageError
from covey.options import Mark, flag, marked, refuse_unknown
from covey.runs import checkpoints
from covey.runs.config import pick
from covey.runs.folder import RunFolder
from covey.runs.settings import Config

CURE = "Start a new run from this one's networks with --init-from."
_MERGED = {"env_arg", "eval_env_arg", "limit"}  # a change gives only some of their keys


def after(config: Config, count: int) -> Config:
    """The settings once so many of its changes have been applied."""
    for change in config.changes[:count]:
        config = _changed(config, {name: x for name, x in change.items() if name != "step"})
    return config


def current(folder: RunFolder) -> Config:
    """With the changes that the latest checkpoint has behind it."""
    config = folder.read_config()
    return after(config, checkpoints.ledger(folder).get("changes", 0)) if config.changes else config


def with_change(config: Config, taken: int, total: int, given: Mapping[str, Any]) -> Config:
    """With those of the values that are new recorded, after each change that is due already.

    The run has `taken` so many steps, a round's worth of which may lie beyond its old `total`.
    """
    due = (change["step"] for change in config.changes if change["step"] <= taken)
    step = max([min(taken, total), *due])
    count = sum(change["step"] <= step for change in config.changes)
    before = after(config, count)
    old = _values(before)
    given = {name: x for name, x in given.items() if name not in old or old[name] != x}
    new = _values(_changed(before, given))
    change = {name: new[name] for name in given if new[name] != old[name]}
    for name in change.keys() & _MERGED:
        change[name] = {key: new[name][key] for key in given[name]}
    entries = list(config.changes)
    entries[count:count] = [{"step": step} | change] if change else []
    return config.model_copy(update={"changes": tuple(entries)})


def is_new_task(change: Mapping[str, Any]) -> bool:
    return not change.keys().isdisjoint(marked(Config, Mark.SCORED))


def _values(config: Config) -> dict[str, Any]:
    return dict(config) | config.algorithm.model_dump()


def _is_number(name: str, value: Any) -> bool:
    return type(value) in (int, float) or (name in ("n_step", "gae_lambda") and value == "auto")


def _changed(config: Config, change: Mapping[str, Any]) -> Config:
    kind, old = type(config.algorithm), config.algorithm.model_dump()
    refuse_unknown(change, [*old, *Config.model_fields])
    own = {name: value for name, value in change.items() if name in old}
    new = pick(kind, old | own).model_dump()
    fixed = hyperparameters.marked(config.algorithm, Mark.FIXED)
    changing = marked(Config, Mark.CHANGES)
    for name in change:
        is_number = name in own and name not in fixed and _is_number(name, new[name])
        if name == "alpha" and old.get("learn_alpha"):
            is_number = False
        if not (is_number or name in changing or (name in own and new[name] == old[name])):
            raise UsageError(f"{name} ({flag(name)}) cannot change in the middle of a run. {CURE}")
    for name in own:  # a critic's value that was the actor's goes on following it
        if old.get(f"critic_{name}", ()) == old[name] and f"critic_{name}" not in own:
            new[f"critic_{name}"] = new[name]
    rest = {name: value for name, value in change.items() if name not in own}
    checked = dict(pick(Config, {"algorithm": None, "env": ""} | rest))
    settings = {
        name: getattr(config, name) | checked[name] if name in _MERGED else checked[name]
        for name in rest
    }
    return config.model_copy(update=settings | {"algorithm": kind(**new)})
