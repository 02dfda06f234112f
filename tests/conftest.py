import os
import sys

import jax
import pytest
from hypothesis import settings

from covey.processes.starting import cpus
from covey.system.compilation import keep_compiled

# The tests' networks are tiny, so compiling takes most of their time. `make installs` and the
# benchmarks use XLA's usual settings. An unknown flag is fatal, and later versions drop the second.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_numpy_rank_promotion", "raise")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session", autouse=True)
def _shared_compilation(tmp_path_factory):
    """One cache for all the tests' processes, and not the user's own."""
    import harness

    base = tmp_path_factory.getbasetemp()
    cache = str(base.parent if "PYTEST_XDIST_WORKER" in os.environ else base)
    os.environ["XDG_CACHE_HOME"] = harness.CHILD_ENV["XDG_CACHE_HOME"] = cache
    keep_compiled(threads=cpus())
