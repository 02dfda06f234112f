"""Run Windows' Python and JAX under Wine: train on workers, kill, resume, and use the policy.

It needs root, Debian's wine, wine64 and binutils-mingw-w64-x86-64, and micromamba.
Wine runs with no network.
"""

import json
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import psutil
import safetensors.numpy

import measuring

HOME = measuring.HERE.parent / ".venv-wine"
PYTHON = HOME / "python"
ENVIRON = measuring.WARM | {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEDEBUG": "-all",
    "WINEDLLOVERRIDES": "mscoree,mshtml=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b",
}
TRAIN = "train ppo CartPole-v1 --steps 1e5 --workers 2 --actors 2 --checkpoint-every 1e4 --quiet"


def install() -> None:
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--python-version", "3.12"]
    pip += ["--platform", "win_amd64", "--only-binary", ":all:"]
    pip += ["--target", str(packages := PYTHON / "Lib/site-packages")]
    if not (packages / "jax").exists():
        create = ["micromamba", "create", "-qy", "--platform", "win-64", "-c", "conda-forge"]
        subprocess.run([*create, "-p", PYTHON, "python=3.12"], check=True)
        (PYTHON / "DLLs/_wmi.pyd").unlink()  # Wine cannot answer its query
        # pip judges markers by this machine, so it would miss a dependency that only Windows has.
        subprocess.run([*pip, measuring.HERE.parent, "jax==0.10.2", "colorama"], check=True)
    # Packages written in Rust need this one function, which Wine 8 has under an older name.
    exports = HOME / "bcryptprimitives.def"
    exports.write_text("EXPORTS\nProcessPrng = advapi32.SystemFunction036\n")
    link = ["x86_64-w64-mingw32-ld", "--shared", "--entry=0", exports]
    subprocess.run([*link, "-o", PYTHON / "bcryptprimitives.dll"], check=True)
    shutil.rmtree(packages / "covey")
    shutil.copytree(measuring.HERE.parent / "src/covey", packages / "covey")


def python(directory: Path, *arguments: str) -> psutil.Popen:
    command = ["unshare", "--net", "wine", str(PYTHON / "python.exe"), *arguments]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return psutil.Popen(command, cwd=directory, env=ENVIRON, text=True, **pipes)


def finished(process: psutil.Popen) -> Any:
    out, err = process.communicate()
    assert process.returncode == 0, err
    return json.loads(out)


def main() -> None:
    install()
    with measuring.scratch_run() as directory:

        def covey(line: str) -> psutil.Popen:
            return python(directory, "-m", "covey", *shlex.split(line), "--json")

        def arrays(run: str) -> dict[str, bytes]:
            stored = safetensors.numpy.load_file(max(directory.glob(f"{run}/checkpoints/*tensors")))
            return {name: array.tobytes() for name, array in stored.items()}

        assert finished(covey("inspect CartPole-v1"))["repeatable"]
        twin = finished(covey(f"{TRAIN} --out twin"))
        process = covey(f"{TRAIN} --out run")
        while max((r["step"] for r in measuring.records(directory / "run")), default=0) < 35_000:
            assert process.poll() is None, process.communicate()
            time.sleep(0.05)
        process.kill()
        process.communicate()  # its workers hold the pipes until they end
        killed_at = measuring.records(directory / "run")[-1]["step"]
        resumed = finished(covey("resume run --workers 2 --quiet"))
        assert killed_at < resumed["steps"] == twin["steps"]
        assert arrays("run") == arrays("twin")
        program = "import covey; print(covey.load('run').act([0, 0, 0.2, 1]))"
        action = finished(python(directory, "-c", program))
        found = {"killed_at": killed_at, "steps": resumed["steps"], "action_when_falling": action}
        found["return"] = finished(covey("eval run"))["mean"]
    found["wine"] = subprocess.check_output(["wine", "--version"], env=ENVIRON, text=True).strip()
    measuring.store("wine", found)
    print(f"The killed run ended as its twin did: {found}")


if __name__ == "__main__":
    main()
