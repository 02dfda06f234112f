"""The package of the files that the user names by path.

A child that an environment starts by spawn imports its function's module by name. The name holds
a hash of the file's path, and the file's folder is on `sys.path`, which the child inherits.
"""

import hashlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from pathlib import Path

__path__: list[str] = []


def module_name(path: Path) -> str:
    """Two projects may each have an envs.py, so it carries the whole path."""
    stem = re.sub(r"\W", "_", path.stem)
    return f"{__name__}.{stem}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name.startswith(f"{__name__}."):
            for path in (file.resolve() for entry in sys.path for file in Path(entry).glob("*.py")):
                if module_name(path) == name:
                    return importlib.util.spec_from_file_location(name, path)
        return None


sys.meta_path.append(_Finder)
