import functools
import importlib
import pickle
import sys
from pathlib import Path

import pytest

from covey import RunError, UsageError
from covey.cluster import packages
from covey.envs.sources.factory import EnvFactory
from covey.processes.packing import pack


def vet(module, learners):
    packages.vet(pickle.dumps(functools.partial(importlib.import_module, module)), learners)


def test_a_package_that_the_environment_imports_must_have_the_learners_version():
    Path("solver.py").write_text("def close(): pass")
    Path("Solver-1.0.dist-info").mkdir()
    Path("Solver-1.0.dist-info/METADATA").write_text("Name: Solver\nVersion: 1.0\n")
    sys.path.insert(0, str(Path.cwd()))
    vet("solver", {"solver": ("Solver", "1.0"), "unused": ("pytest", "0.1")})
    del sys.modules["solver"]
    with pytest.raises(UsageError, match="Solver is 1.0 there, and 2.0 here.*install Solver==2.0"):
        vet("solver", {"solver": ("Solver", "2.0")})
    del sys.modules["solver"]


def test_a_missing_package_is_named_with_the_learners_version():
    with pytest.raises(UsageError, match="Mesher is missing there, and 3.1 here"):
        vet("mesher", {"mesher": ("Mesher", "3.1")})


def test_covey_itself_is_not_advised_from_an_index():
    with pytest.raises(UsageError, match="from the same source as here$"):
        packages.refuse_differences({"covey": None}, {"covey": "0.1.0"})


def test_a_file_that_a_node_lacks_points_to_ship():
    factory = EnvFactory(lambda: Path("gains.csv").read_text())
    with pytest.raises(RunError, match=r"(?s)gains\.csv.*--ship"):
        packages.vet(pack(factory.try_out), {})
