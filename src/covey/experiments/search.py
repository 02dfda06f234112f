"""`tune`: from a call's arguments to a search's folder, and what comes of the search."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from covey.algorithms import registry
from covey.algorithms.protocol import AnAlgorithm
from covey.errors import LateUsageError, UsageError
from covey.options import flag, refuse_unknown
from covey.runs import search_folder, yaml_text
from covey.runs.config import flattened, parse_config, pick
from covey.runs.folder import RunFolder
from covey.runs.search_folder import Journal
from covey.runs.settings import Call, SearchOptions
from covey.system import imports, storage
from covey.training.clock import Clock
from covey.training.monitor import Session
from covey.training.setup import cluster_for
from covey.training.signals import Interruptions

CALL = ("workers", "cluster", "device", "time_limit", "quiet")  # the options of `Call` that apply
# These may have no import path.
_CODE = ("env", "wrapper", "reward", "network", "algorithm", "against", "init_from")


@dataclass(frozen=True)
class Search:
    """What `tune` returns."""

    path: Path
    best: dict[str, Any] | None  # None until the leaders have been repeated
    trials: list[dict[str, Any]]

    def __fspath__(self) -> str:
        return str(self.path)


def tune(algorithm: AnAlgorithm | str, env: Any = None, **options: Any) -> Search:
    """Search for hyperparameters, and write the best to `best.yaml` in the folder `out`.

    `search` maps an option to a range, as in "1e-4:1e-2:log", or to a list of choices. `trials`,
    `leaders` and `seeds` say how many to try, and to repeat on how many new seeds. Other `options`
    are those of `train`, and hold for every trial.
    """
    if options.get("target_return") is not None or options.get("callback"):
        raise UsageError(
            "Trials are compared at their last step, so none stops at a target or callback."
        )
    if env is None:
        raise UsageError("A search compares scores, so it needs an environment.")
    own, out = pick(SearchOptions, options), pick(Call, options).out
    shared = {
        k: v
        for k, v in options.items()
        if k not in (*Call.model_fields, *SearchOptions.model_fields)
    }
    if out is not None:
        RunFolder(out).refuse_overwriting(*search_folder.NAMES)
    base = {"algorithm": algorithm, "env": env} | shared
    if options.get("updates"):
        base["steps"] = parse_config(base | {"updates": options["updates"]}).steps
    return _searched(out, Journal(own.model_dump()), base, options, is_new=True)


def resume(folder: RunFolder, options: Mapping[str, Any]) -> Search:
    journal, stated = Journal.read(folder), search_folder.settings_file(folder)
    base = {"format": 2} | yaml_text.read_settings(stated)  # that one did not note its number
    for name in options.keys() - {"trials", *CALL, *_CODE}:
        refuse_unknown(
            [name],
            [*flattened(parse_config(base)), *SearchOptions.model_fields, *Call.model_fields],
        )
        raise UsageError(f"{flag(name)} cannot change during a search, whose trials must compare.")
    given = {name: value for name, value in options.items() if value is not None}
    journal.options = pick(SearchOptions, journal.options | given).model_dump()
    base |= {name: given[name] for name in _CODE if name in given}
    return _searched(folder.path, journal, base, options, is_new=False)


def _searched(
    out: str | os.PathLike[str] | None,
    journal: Journal,
    base: dict[str, Any],
    options: Mapping[str, Any],
    is_new: bool,
) -> Search:
    imports.require("A search", "tune", "optuna")
    from covey.experiments.trials import Trials

    clock, call = Clock(), pick(Call, {name: options[name] for name in CALL if name in options})
    with Interruptions() as interruptions, ExitStack() as stack:
        with interruptions.allowed():
            imports.forget_edited_files()
            config = parse_config(base)
            session = Session(call, None, clock, interruptions)
            trials = Trials(journal, base, session, cluster_for(call, config, stack))
        name = (
            f"{imports.name_of(config.env).rpartition(':')[2]}-{registry.name_of(config.algorithm)}"
        )
        folder = RunFolder.reserve(f"{name}-search") if out is None else RunFolder(out)
        stack.enter_context(folder.locked())
        if is_new:
            folder.refuse_overwriting(*search_folder.NAMES)
            storage.write_atomically(
                search_folder.settings_file(folder), yaml_text.dump(trials.stated)
            )
        journal.write(folder)
        try:
            trials.run(folder)
        except UsageError as error:
            raise LateUsageError(str(error)) from error
    return Search(folder.path, journal.best, list(map(asdict, journal.trials)))
