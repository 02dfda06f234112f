"""Whether a node has the learner's packages, without which it would compute something else."""

import importlib.metadata
import pickle
import sys
from collections.abc import Mapping

from covey.errors import RunError, UsageError

CORE = ("covey", "jax", "jaxlib", "equinox", "optax", "numpy", "gymnasium", "cloudpickle")

Versions = Mapping[str, str | None]


def installed() -> dict[str, tuple[str, str]]:
    """For each top-level module, its distribution's name and version."""
    providers = importlib.metadata.packages_distributions()
    versions = {each.name: each.version for each in reversed([*importlib.metadata.distributions()])}
    return {
        module: (names[0], versions[names[0]])
        for module, names in providers.items()
        if len(set(names)) == 1  # a namespace that several share says nothing
    }


def refuse_differences(theirs: Versions, ours: Versions) -> None:
    if differing := [name for name in theirs if theirs[name] != ours[name]]:
        facts = (
            f"{name} is {theirs[name] or 'missing'} there, and {ours[name]} here"
            for name in differing
        )
        wanted = " ".join(f"{name}=={ours[name]}" for name in differing if name != "covey")
        cures = [f"run: pip install {wanted}"] * bool(wanted)
        cures += ["install Covey from the same source as here"] * ("covey" in differing)
        raise UsageError(f"{'; '.join(facts)}. On that machine, {', and '.join(cures[::-1])}")


def vet(trial: bytes, learners: Mapping[str, tuple[str, str]]) -> None:
    """On a worker: try an environment, and compare the packages that this imports."""
    before = set(sys.modules)
    try:
        pickle.loads(trial)()
    except (UsageError, RunError, ModuleNotFoundError) as error:
        if (module := _missing(error)) in learners:
            name, version = learners[module]
            refuse_differences({name: None}, {name: version})
        if isinstance(error.__cause__, OSError):  # as for a data file or a library that is missing
            raise RunError(
                f"{error}\nOnly Python files go to a node unless --ship names others."
            ) from None
        raise
    ours = dict(learners[module] for module in set(sys.modules) - before if module in learners)
    theirs = {}
    for name in sorted(ours):
        found = next(iter(importlib.metadata.distributions(name=name)), None)
        theirs[name] = found.version if found else ours[name]  # with no record, it was shipped
    refuse_differences(theirs, ours)


def _missing(error: BaseException | None) -> str:
    while error is not None and not isinstance(error, ModuleNotFoundError):
        error = error.__context__
    return (error.name or "") if error else ""
