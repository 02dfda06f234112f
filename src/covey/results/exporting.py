"""`export`: a policy as one ONNX file, which needs neither JAX nor Covey."""

import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from covey.acting.policy import Policy
from covey.errors import UsageError
from covey.results.output import whole
from covey.results.settings import ExportSettings
from covey.results.signature import Port, Signature, signature
from covey.runs.run import loaded
from covey.system import storage
from covey.system.imports import require

_OPSET = 21
_CHECKED_ROWS = 16


def export(
    policy: Policy | str | os.PathLike[str], onnx: str | os.PathLike[str], **options: Any
) -> dict[str, list[dict[str, Any]]]:
    """Write a policy's deterministic actions as a function of a batch of raw observations.

    `policy` is a loaded policy or a run. `options` are `checkpoint`, and `agent` for only one of
    several. Gives the file's `inputs` and `outputs`, each with its `name`, `dtype` and row `shape`.
    """
    settings = ExportSettings(onnx=os.fspath(onnx), **options)
    require("Exporting", "onnx", "jax2onnx", "onnxruntime")
    wanted = signature(loaded(policy, settings.checkpoint), settings.agent)
    with whole(onnx, [".onnx"]) as path:
        try:
            content = _converted(wanted).SerializeToString()
            _check(content, wanted)
        except Exception as error:
            cause = next(iter(str(error).splitlines()), "") or type(error).__name__
            raise UsageError(
                f"This policy's network cannot be exported: {cause[:300]}\nBuild it from operations"
                " that jax2onnx supports, or act through covey.load."
            ) from error
        with storage.writing(onnx):
            path.write_bytes(content)
    sides = {"inputs": wanted.inputs, "outputs": wanted.outputs}
    return {
        side: [{"name": port.name, "shape": port.shape, "dtype": port.dtype} for port in ports]
        for side, ports in sides.items()
    }


def _converted(wanted: Signature) -> Any:
    from jax2onnx import to_onnx
    from onnx import helper

    rows = [jax.ShapeDtypeStruct(port.shape, _narrow(port)) for port in wanted.inputs]
    # Traced before the converter patches JAX, so that it meets only JAX's own primitives.
    act = jax.extend.core.jaxpr_as_fun(jax.make_jaxpr(wanted.act)(*rows))
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of each untyped constant
    model = to_onnx(act, rows, model_name="row", opset=_OPSET)
    for node in model.graph.node:  # a size of 0 means an empty array, and not "as before"
        if node.op_type == "Reshape" and not node.attribute:
            node.attribute.append(helper.make_attribute("allowzero", 1))
    read = {name for node in _nodes(model.graph) for name in node.input}
    read |= {output.name for output in model.graph.output}
    for unused in [each for each in model.graph.initializer if each.name not in read]:
        model.graph.initializer.remove(unused)  # or ONNX Runtime warns of it at every load
    model.graph.CopyFrom(_batched(model.graph, wanted))
    return model


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _batched(row: Any, wanted: Signature) -> Any:
    """A graph that runs one row's over a batch, with the environment's own names and dtypes.

    Given a batch of unknown size, the converter mistakes other first axes for the batch's.
    """
    from onnx import helper

    def declared(port: Port) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
        return helper.make_tensor_value_info(port.name, kind, ["batch", *port.shape])

    def cast(source: str, target: str, like: Any) -> Any:
        return helper.make_node("Cast", [source], [target], to=like.type.tensor_type.elem_type)

    inputs, outputs = (list(map(declared, ports)) for ports in (wanted.inputs, wanted.outputs))
    given, made = ([f"{port.name}:32" for port in ports] for ports in (inputs, outputs))
    nodes = [
        *map(cast, [port.name for port in inputs], given, row.input),
        helper.make_node("Scan", given, made, body=row, num_scan_inputs=len(given)),
        *map(cast, made, [port.name for port in outputs], outputs),
    ]
    return helper.make_graph(nodes, "policy", inputs, outputs)


def _check(content: bytes, wanted: Signature) -> None:
    """A converter's mistake would otherwise show only where the policy is deployed."""
    from onnxruntime import InferenceSession

    rng = np.random.default_rng(0)
    arrays = {
        port.name: (2 * rng.random((_CHECKED_ROWS, *port.shape))).astype(port.dtype)
        for port in wanted.inputs
    }
    theirs = InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, arrays)
    ours = jax.jit(jax.vmap(wanted.act))(*arrays.values())
    for port, got, right in zip(wanted.outputs, theirs, ours, strict=True):
        agree = np.isclose(got, right, 1e-3, 1e-3).reshape(_CHECKED_ROWS, -1).all(1)
        if agree.mean() < 0.8:  # rounding may settle a near tie between choices either way
            raise ValueError(f"ONNX Runtime gives another {port.name} than JAX does.")


def _narrow(port: Port) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(port.carrier or port.dtype)
