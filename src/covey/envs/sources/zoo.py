"""PettingZoo's registry of environments."""

import importlib.util
import sys
from dataclasses import dataclass
from typing import Any

from covey.errors import UsageError
from covey.system import imports


@dataclass(frozen=True)
class Registration:
    """It builds the environment, also in a process whose registry lacks the id."""

    id: str  # as the user wrote it
    spec: Any

    def __call__(self, **arguments: Any) -> Any:
        try:
            return self.spec.make(**arguments)
        except ModuleNotFoundError as error:
            if not str(self.spec.entry_point).startswith("pettingzoo."):
                raise
            raise UsageError(
                f"{self.id} needs {error.name}. Install it with:\n"
                f'  {sys.executable} -m pip install "pettingzoo[{self.spec.namespace}]"'
            ) from None

    def install(self) -> None:
        """Have this process know its id, which only the user's script may have registered."""
        _installed[self.id] = self


_installed: dict[str, Registration] = {}


def registered(name: str) -> Registration | None:
    """The parallel form, where there are both."""
    if name in _installed:
        return _installed[name]
    if name.startswith("mpe/"):
        imports.import_module("mpe2")
    for spec in specs():
        if name in (spec.id, "_v".join(spec.id.rsplit("-v", 1))):
            return Registration(name, spec)
    if name.startswith(("classic/", "butterfly/", "sisl/")) and not specs():
        raise UsageError(
            f"{name} needs PettingZoo 1.28 or later. Install it with:\n"
            f'  {sys.executable} -m pip install -U "pettingzoo[{name.partition("/")[0]}]"'
        )
    return None


def specs() -> list[Any]:
    if not importlib.util.find_spec("pettingzoo"):
        return []
    known = vars(importlib.import_module("pettingzoo"))  # its earlier versions have no registry
    return [*known.get("parallel_registry", {}).values(), *known.get("aec_registry", {}).values()]
