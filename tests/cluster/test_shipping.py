import sys
import zipfile
from pathlib import Path

import pytest

from covey import UsageError
from covey.cluster import shipping

PYTHON = {"envs.py", "src/sim/__init__.py", "src/sim/deep/model.py"}
OTHERS = ["data/a.csv", "data/more/b.csv", "data/.secret", "lib/fast.so", ".env", "odd[1].txt"]
LEFT = [".git/hook.py", "env/pyvenv.cfg", "env/lib/x.py", "env/lib/x.so", "src/__pycache__/c.py"]
LEFT += ["runs/a/run.json", "runs/a/config.yaml", "runs/a/notes.csv"]


@pytest.fixture(autouse=True)
def _project(tmp_path, _own_directory, monkeypatch):
    (tmp_path / "outside.py").write_text("")
    for name in [*PYTHON, *OTHERS, *LEFT]:
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text(name)
    Path("project/link.py").symlink_to(tmp_path / "outside.py")
    monkeypatch.chdir("project")


@pytest.mark.parametrize(
    ("pattern", "added"),
    [
        ("envs.py", set()),
        ("data", {"data/a.csv", "data/more/b.csv"}),
        ("./data/*.csv", {"data/a.csv"}),
        ("**/*.csv", {"data/a.csv", "data/more/b.csv"}),
        ("**/*.so", {"lib/fast.so"}),
        ("env/**/*.so", {"env/lib/x.so"}),
        (".env", {".env"}),
        ("data/.*", {"data/.secret"}),
        ("odd[1].txt", {"odd[1].txt"}),
        ("runs/a", {"runs/a/run.json", "runs/a/config.yaml", "runs/a/notes.csv"}),
    ],
)
def test_python_files_go_and_the_rest_only_when_named(pattern, added):
    sizes = shipping.select([pattern]).sizes
    assert sizes == {Path(name): len(name) for name in PYTHON | added}


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("*.so", r"matches no file.*'\*\*/\*.so'"),
        ("../outside.py", "outside the project"),
        ("/etc/*", "outside the project"),
        ("link.*", "through the link link.py, is outside"),
    ],
)
def test_a_pattern_that_ships_nothing_of_the_project_is_refused(pattern, message):
    with pytest.raises(UsageError, match=message):
        shipping.select([pattern])


def test_too_much_is_refused_with_the_largest_files():
    for name, size in {"big.bin": 400_000_000, "less.bin": 200_000_000}.items():
        with Path(name).open("wb") as file:
            file.truncate(size)
    with pytest.raises(UsageError, match=r"600 MB.*largest: big.bin \(400.0 MB\), less.bin"):
        shipping.select(["*.bin"])


def test_the_archive_keeps_run_bits_and_the_path_keeps_src():
    Path("lib/fast.so").chmod(0o755)
    sys.path[:0] = [str(Path(name).absolute()) for name in ("src", "env/lib")]
    shipment = shipping.select(["lib"])
    shipment.write(Path("../project.zip"))
    assert zipfile.ZipFile("../project.zip").getinfo("lib/fast.so").external_attr >> 16 & 0o100
    assert shipment.import_paths() == ["src", "."]
    assert shipping.within_project(f"{Path.cwd()}/envs.py:make") == "envs.py:make"
