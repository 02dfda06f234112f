"""The user's own code, named as `module:name` or `file.py:name`."""

import importlib
import importlib.util
import itertools
import sys
import weakref
from collections.abc import Callable
from contextlib import chdir
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from covey.errors import NotFoundError, UsageError, missing_extra, suggestion, user_code
from covey.system import by_path

Reference = str | Callable[..., Any]

EXTRAS = {  # the extra that installs each optional package
    "mujoco": "mujoco",
    "Box2D": "box2d",
    "ale_py": "atari",
    "mpe2": "mpe",
    "grid2op": "grid",
    "lightsim2grid": "grid",
}
UNNAMED = "<no import path: "
_STEADY = ("covey", "builtins", "equinox")
edition = 0  # counts the calls before which the user's code may have changed
_files: dict[str, str] = {}  # the module name of each file imported by path, to that path
_sources: dict[str, bytes] = {}  # and to its content then
_directories: dict[str, Path] = {}  # where importing a module moved to, if it did
_kept: dict[str, Callable[..., Any]] = {}  # algorithms and networks with no path, by their markers
_serials, _counter = weakref.WeakKeyDictionary[Any, int](), itertools.count()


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


def is_users(kind: type) -> bool:
    module = kind.__module__
    return module.startswith(by_path.__name__) or module.partition(".")[0] not in _STEADY


def require(what: str, extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        raise missing_extra(what, extra)


def import_module(name: str) -> ModuleType:
    """Import a module, looking in the working directory too, or a `.py` file by its path."""
    if not name.endswith(".py") and not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(f"{name} is neither a module's name nor a file that ends in .py.")
    _search(Path.cwd())
    with user_code(f"Importing {name}"), chdir(home := Path.cwd()):
        try:
            module = _imported(name)
            if Path.cwd() != home:
                _directories[module.__name__] = Path.cwd()
            return module
        except ModuleNotFoundError as error:
            missing = error.name or ""
            if missing in EXTRAS:
                raise missing_extra(name, EXTRAS[missing]) from None
            if not f"{name}.".startswith(f"{missing}."):
                raise  # the module exists, and something that it imports does not
            nearby = [path.stem for path in Path.cwd().iterdir()]
            raise NotFoundError(
                f"There is no module {name}, either installed or in {Path.cwd()}."
                + suggestion(name, set(nearby) - {name})
            ) from None


def directory_of(module: ModuleType) -> Path:
    """The working directory that a module's code expects: the one that importing it chose."""
    return _directories.get(module.__name__, Path.cwd())


def imported_files() -> tuple[bytes, ...]:
    """What each file that was named by its path held when it was imported."""
    return tuple(_sources.values())


def forget_edited_files() -> None:
    """A new worker imports a file as it is now, and this process must then run the same code."""
    global edition
    edition += 1
    for unique in list(_sources):
        file = getattr(sys.modules.get(unique), "__file__", None)
        if file and Path(file).is_file() and Path(file).read_bytes() != _sources[unique]:
            del sys.modules[unique], _sources[unique]


def resolve(reference: Reference) -> Callable[..., Any]:
    """The function or class that a reference names."""
    if callable(reference):
        return reference
    if is_unnamed(reference):
        if reference not in _kept:
            raise UsageError(
                f"This run's {reference[len(UNNAMED) : -1]} has no import path, as with a script's"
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


def serial(reference: Reference) -> int:
    """A number for the very object that a reference names now."""
    found = resolve(reference)
    try:
        return _serials.setdefault(found, next(_counter))
    except TypeError:  # it cannot be hashed or weakly referred to
        return id(found)


def name_of(reference: Any) -> str:
    """How a reference is stored: its import path, or a marker if it has none."""
    if isinstance(reference, str):
        return reference
    module = getattr(reference, "__module__", "")
    name = getattr(reference, "__qualname__", type(reference).__name__)
    try:
        importable = module != "__main__" and attrgetter(name)(sys.modules[module]) == reference
    except (KeyError, AttributeError):
        importable = False
    return f"{_files.get(module, module)}:{name}" if importable else f"{UNNAMED}{name}>"


def is_unnamed(reference: Any) -> bool:
    """Whether this is the marker that `name_of` leaves for a lambda or a script's own class."""
    return isinstance(reference, str) and reference.startswith(UNNAMED)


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


def _imported(name: str) -> ModuleType:
    load = _import_file if name.endswith(".py") else importlib.import_module
    try:
        return load(name)
    except SystemExit as error:
        if error.code != 2 or len(sys.argv) < 2:
            raise
    # argparse refused arguments that were meant for a notebook's kernel, or for another program.
    arguments, sys.argv[1:] = sys.argv[1:], []
    try:
        return load(name)
    finally:
        sys.argv[1:] = arguments


def _import_file(name: str) -> ModuleType:
    path = Path(name).expanduser().resolve()
    if not path.is_file():
        nearby = [str(Path(name).with_name(file.name)) for file in path.parent.glob("*.py")]
        raise NotFoundError(f"There is no file {path}.{suggestion(name, nearby)}")
    unique = by_path.module_name(path)
    if unique not in sys.modules:
        _search(path.parent)
        spec, source = importlib.util.spec_from_file_location(unique, path), path.read_bytes()
        assert spec is not None
        sys.modules[unique] = module = importlib.util.module_from_spec(spec)
        try:  # from the source, as cached bytecode misses an edit made within a second
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[unique]
            raise
        _sources[unique] = source
    _files[unique] = name
    return sys.modules[unique]
