"""A policy as C99, with no heap and no dependency but libm."""

import ctypes
import math
import re
import shutil
import subprocess
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from covey.results.exports.c_body import Body, identifiers, type_of
from covey.results.exports.ports import Port, Signature
from covey.results.exports.program import Program
from covey.results.output import MARK

_DTYPES = {"float": "f4", "double": "f8", "int32_t": "i4", "uint8_t": "u1", "bool": "?"}


def written(
    wanted: Signature, program: Program, facts: Mapping[str, Any], header: str
) -> tuple[str, str]:
    """The source, and its header of that name. The program's last output is its fault."""
    names = identifiers([port.name for port in (*wanted.inputs, *wanted.outputs)])
    ports = list(zip(names, [*wanted.inputs, *wanted.outputs], strict=True))
    given, made = ports[: len(wanted.inputs)], ports[len(wanted.inputs) :]
    parameters = [f"{'const ' * (port in given)}{type_of(port[1])} *{port[0]}" for port in ports]
    prototype = f"int policy_act({', '.join(parameters)})"
    body = Body(program, names)
    for (name, port), value in zip(given, program.inputs, strict=True):
        body.take(name, port, value)
    body.give(made, *program.outputs)
    source = [f'/* {MARK} */\n#include "{header}"\n\n#include <math.h>', *body.definitions]
    source.append(f"{prototype} {{\n{body.text}\n}}\n")
    return "\n\n".join(source), _header(prototype, ports, facts)


def run(
    texts: Sequence[str], header: str, wanted: Signature, inputs: Mapping[str, np.ndarray]
) -> list[np.ndarray] | None:
    """The outputs for each row of those inputs. None if there is no compiler."""
    if not (compiler := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)):
        return None
    rows = len(next(iter(inputs.values())))
    given = [
        np.ascontiguousarray(inputs[x.name], _DTYPES[type_of(x)]).reshape(rows, -1)
        for x in wanted.inputs
    ]
    made = [np.zeros((rows, math.prod(x.shape)), _DTYPES[type_of(x)]) for x in wanted.outputs]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library, source = str(Path(folder, "policy.so")), Path(folder, "policy.c")
        for path, text in zip((source, Path(folder, header)), texts, strict=True):
            path.write_text(text, "utf-8")
        command = [compiler, "-std=c99", "-shared", "-fPIC", str(source), "-o", library, "-lm"]
        if (ended := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise ValueError(f"{compiler} cannot compile it: {' '.join(ended.stderr.split())}")
        act = ctypes.CDLL(library).policy_act
        for row in range(rows):
            act(*(ctypes.c_void_p(array[row].ctypes.data) for array in (*given, *made)))
    return [x.reshape(rows, *port.shape) for x, port in zip(made, wanted.outputs, strict=True)]


def _header(prototype: str, ports: Sequence[tuple[str, Port]], facts: Mapping[str, Any]) -> str:
    about = [f"{key}: {value}" for key, value in facts.items() if isinstance(value, str | int)]
    for role, columns in facts.get("columns", {}).items():
        for number, (name, labels) in enumerate(columns.items()):
            meanings = "".join(f", {i} is {x}" for i, x in enumerate(labels or ()))
            about.append(f"column {number} of the {role}: {name}{meanings}")
    for (name, port), own in zip(ports, [*facts["inputs"], *facts["outputs"]], strict=True):
        bounds = f", from {own['low']} to {own['high']}" if "low" in own else ""
        about.append(f"{name}: of shape {list(port.shape)}{bounds}")
    if any(port.name == "memory" for _, port in ports):
        about.append("Begin each episode with zeros in memory. next_memory may be the same array.")
    about.append(
        "It gives 0. If an input is not finite, a category is out of range, or a mask allows"
        " nothing, it gives 1 and writes nothing."
    )
    # A name or a path must not end the comment, by any spelling.
    safe = (re.sub(r"\*/|/\*|\?\?|\\", "_", line) for line in about)
    lines = (
        f" * {part}" for line in safe for part in textwrap.wrap(line, 96, subsequent_indent="    ")
    )
    sizes = (f"#define POLICY_{name.upper()}_SIZE {math.prod(port.shape)}" for name, port in ports)
    return "\n".join(
        [
            f"/* {MARK} */\n#ifndef COVEY_POLICY_H\n#define COVEY_POLICY_H\n",
            "#include <stdbool.h>\n#include <stdint.h>\n",
            *sizes,
            '\n#ifdef __cplusplus\nextern "C"\n#endif\n/*',
            *lines,
            f" */\n{prototype};\n\n#endif\n",
        ]
    )
