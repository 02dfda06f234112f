"""Run an exported policy over recorded rows, where there is only NumPy and ONNX Runtime."""

import importlib.util
import sys

import numpy as np
import onnxruntime

assert not any(map(importlib.util.find_spec, ["jax", "covey"]))
session, rows = onnxruntime.InferenceSession(sys.argv[1]), dict(np.load(sys.argv[2]))
first, names = rows.pop("first"), [output.name for output in session.get_outputs()]
if "next_memory" in names:
    found = []
    for t in range(len(first)):
        if first[t]:
            memory = np.zeros((1, session.get_inputs()[-1].shape[1]), np.float32)
        inputs = {name: values[t : t + 1] for name, values in rows.items()}
        *actions, memory = session.run(None, inputs | {"memory": memory})
        found.append(actions)
    outputs = map(np.concatenate, zip(*found, strict=True))
else:
    outputs = session.run(None, rows)
np.savez(sys.argv[3], **dict(zip(names, outputs, strict=False)))
