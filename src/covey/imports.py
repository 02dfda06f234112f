"""The user's own code, named as `module:name` or `file.py:name`."""

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from covey.errors import UsageError, missing_extra, suggestion, user_code

Reference = str | Callable[..., Any]

EXTRAS = {  # the extra that installs each optional package
    "mujoco": "mujoco",
    "Box2D": "box2d",
    "ale_py": "atari",
    "mpe2": "mpe",
    "grid2op": "grid",
    "lightsim2grid": "grid",
}
_UNNAMED = "<no import path: "
_files: dict[str, str] = {}  # the module name of each file imported by path, to that path
_kept: dict[str, Callable[..., Any]] = {}  # algorithms and networks with no path, by their markers


class Code(NamedTuple):
    """What another process needs in order to find an algorithm or a network as this one does."""

    files: dict[str, str]
    kept: dict[str, Callable[..., Any]]

    @classmethod
    def of(cls, *names: str | None) -> "Code":
        modules = [name.rpartition(":")[0] for name in names if name]
        files = {unique: file for unique, file in _files.items() if file in modules}
        return cls(files, {name: kept for name, kept in _kept.items() if name in names})

    def install(self) -> None:
        _kept.update(self.kept)
        for unique, file in self.files.items():  # a pickle names the module as it was there
            sys.modules[unique] = import_module(file)


def keep(reference: Reference) -> str:
    """As `name_of`, but `resolve` will find even a marker, for as long as this process lasts."""
    if is_unnamed(name := name_of(reference)) and callable(reference):
        _kept[name] = reference
    return name


def import_module(name: str) -> ModuleType:
    """Import a module, looking in the working directory too, or a `.py` file by its path."""
    if not name.endswith(".py") and not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name} is neither a module's name nor a file that ends in .py.")
    _search(Path.cwd())
    with user_code(f"Importing {name}"):
        try:
            return _import_file(name) if name.endswith(".py") else importlib.import_module(name)
        except ModuleNotFoundError as error:
            missing = error.name or ""
            if missing in EXTRAS:
                raise missing_extra(name, EXTRAS[missing]) from None
            if not f"{name}.".startswith(f"{missing}."):
                raise  # the module exists, and something that it imports does not
            nearby = [path.stem for path in Path.cwd().iterdir()]
            raise UsageError(
                f"There is no module {name}, either installed or in {Path.cwd()}."
                + suggestion(name, set(nearby) - {name})
            ) from None


def resolve(reference: Reference) -> Callable[..., Any]:
    """The function or class that a reference names."""
    if callable(reference):
        return reference
    if is_unnamed(reference):
        if reference not in _kept:
            raise UsageError(
                f"This run's {reference[len(_UNNAMED) : -1]} has no import path, as with a script's"
                " own class, so it was not stored. Pass it again to covey.load or covey.resume, as"
                " algorithm=... or network=...."
            )
        return _kept[reference]
    module_name, _, name = reference.rpartition(":")
    if not module_name or not name:
        raise UsageError(f"{reference} should have the form module:name or file.py:name.")
    module = import_module(module_name)
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        raise UsageError(f"{module_name} has no {name}.{suggestion(name, dir(module))}") from None
    if not callable(found):
        raise UsageError(
            f"{reference} should be a function or a class, not a {type(found).__name__}."
        )
    return found


def name_of(reference: Reference) -> str:
    """How a reference is stored: its import path, or a marker if it has none."""
    if isinstance(reference, str):
        return reference
    module = getattr(reference, "__module__", "")
    name = getattr(reference, "__qualname__", type(reference).__name__)
    try:
        importable = module != "__main__" and attrgetter(name)(sys.modules[module]) == reference
    except (KeyError, AttributeError):
        importable = False
    return f"{_files.get(module, module)}:{name}" if importable else f"{_UNNAMED}{name}>"


def is_unnamed(reference: Reference | None) -> bool:
    """Whether this is the marker that `name_of` leaves for a lambda or a script's own class."""
    return isinstance(reference, str) and reference.startswith(_UNNAMED)


def refuse_unnamed(option: str, value: Any) -> None:
    if any(map(is_unnamed, value if isinstance(value, tuple) else [value])):
        raise UsageError(
            f"This run's {option} has no import path, as with a lambda or a script's own class, so"
            f" it was not stored. Pass it again, as in covey.resume(run, {option}=...), or put it"
            f" in a file and give --{option} file.py:name."
        )


def _search(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))


def _import_file(name: str) -> ModuleType:
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        nearby = [str(Path(name).with_name(file.name)) for file in path.parent.glob("*.py")]
        raise UsageError(f"There is no file {path}.{suggestion(name, nearby)}")
    # Two projects may each have an envs.py, so the module's name carries its whole path.
    unique = f"{path.stem}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    if unique not in _files:
        _search(path.parent)
        spec = importlib.util.spec_from_file_location(unique, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[unique] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[unique])
        _files[unique] = name
    return sys.modules[unique]
