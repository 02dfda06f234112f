"""Runs policy.c on rows of inputs, compiled strictly and with the sanitizers."""

import math
import re
import subprocess
from pathlib import Path

import numpy as np

FLAGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O1"]
FLAGS += ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
DTYPES = {"float": "f4", "double": "f8", "int32_t": "i4", "uint8_t": "u1", "bool": "?"}


def outputs(ports, rows):
    """`rows["first"]` says where an episode begins."""
    prototype = re.search(r"int policy_act\((.*)\);", Path("policy.h").read_text())[1]
    every, count = [*ports["inputs"], *ports["outputs"]], len(rows["first"])
    parameters = re.findall(r"(\w+) \*(\w+)", prototype)
    lines, names, read, written = [], [], [("first", "?", ())], [("status", "i4", ())]
    declared, before, after = ["bool first;"], [], []
    for port, (kind, name) in zip(every, parameters, strict=True):
        names.append(own := name.removeprefix("next_"))
        if own == name:
            declared.append(f"static {kind} {name}[{math.prod(port['shape'])}];")
        if name == "memory":
            before.append("if (first) memset(memory, 0, sizeof memory);")
        elif port in ports["inputs"]:
            read.append((port["name"], DTYPES[kind], port["shape"]))
            before.append(f"if (!fread({name}, sizeof {name}, 1, stdin)) return 1;")
        elif own == name:
            written.append((port["name"], DTYPES[kind], port["shape"]))
            after.append(f"fwrite({name}, sizeof {name}, 1, stdout);")
    lines += ['#include <stdio.h>\n#include <string.h>\n#include "policy.h"\nint main(void) {']
    lines += [*declared, "while (fread(&first, 1, 1, stdin)) {", *before]
    lines += [f"int32_t status = policy_act({', '.join(names)});", "fwrite(&status, 4, 1, stdout);"]
    Path("main.c").write_text("\n".join([*lines, *after, "}}\n"]))
    subprocess.run(["cc", *FLAGS, "main.c", "policy.c", "-o", "main", "-lm"], check=True)
    given = np.zeros(count, read)
    for name, *_ in read:
        given[name] = rows[name]
    ended = subprocess.run(["./main"], input=given.tobytes(), stdout=subprocess.PIPE, check=True)
    return np.frombuffer(ended.stdout, written)
