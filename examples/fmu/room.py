"""The reward for room.fmu, and a way to build that with a C compiler: python room.py"""

import importlib.resources
import re
import subprocess
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import fmpy

VARIABLES = [  # in the order of room.c: each one's name, causality, unit and other attributes
    ("temperature", "output", "K", 'start="288" min="250" max="350"'),
    ("power", "input", "W", 'start="0" min="0" max="4000"'),
    ("outside", "parameter", "K", 'start="278"'),
    ("energy", "output", "kWh", ""),
    ("crashes", "parameter", "1", 'start="0"'),
]


def comfort(info: dict[str, Any]) -> float:
    """Near 21 °C, with little energy."""
    return -abs(info["temperature"] - 294) - 0.5 * info["energy"]


def build(path: str | Path = "room.fmu", version: int = 2) -> None:
    source = Path(__file__).with_name("room.c")
    header = (importlib.resources.files("fmpy") / f"c-code/fmi{version}Functions.h").read_text()
    rest = set(re.findall(rf"#define (fmi{version}[A-Z]\w+) +fmi{version}FullName", header))
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path, "w") as fmu:
        # An FMU must have every function. Those that room.c lacks give an error.
        others, library = Path(folder, "others.c"), Path(folder, "room")
        others.write_text(
            "".join(f"__attribute__((weak)) int {x}() {{ return 3; }}\n" for x in rest)
        )
        flags = ["-shared", "-fPIC", "-O2", f"-DVERSION={version}"]
        subprocess.run(["cc", *flags, source, others, "-o", library], check=True)
        platform = fmpy.platform if version == 2 else fmpy.platform_tuple
        fmu.write(library, f"binaries/{platform}/room{fmpy.sharedLibraryExtension}")
        fmu.writestr("modelDescription.xml", _description(version))


def _description(version: int) -> str:
    state, variables = "FMUstate" if version == 2 else "FMUState", ""
    for number, (name, causality, unit, more) in enumerate(VARIABLES):
        first = f'name="{name}" valueReference="{number}" causality="{causality}"'
        first += ' variability="fixed"' * (causality == "parameter")
        own = f'unit="{unit}" {more}'
        if version == 2:
            variables += f"<ScalarVariable {first}><Real {own}/></ScalarVariable>"
        else:
            variables += f"<Float64 {first} {own}/>"
    return f"""<fmiModelDescription fmiVersion="{version}.0" modelName="Room" guid="room"
        instantiationToken="room">
      <CoSimulation modelIdentifier="room" canGetAndSet{state}="true" canSerialize{state}="true"/>
      <ModelVariables>{variables}</ModelVariables><ModelStructure/>
    </fmiModelDescription>"""


if __name__ == "__main__":
    build()
