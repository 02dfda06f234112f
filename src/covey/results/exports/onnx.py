"""`export`: a policy as one ONNX file, which needs neither JAX nor Covey."""

import logging
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from covey.acting.policy import Policy
from covey.errors import UsageError, missing_extra
from covey.results.exports.signature import Port, Signature, signature
from covey.results.output import MARK, whole
from covey.results.settings import ExportSettings
from covey.runs.run import breach, loaded, unmet_limits
from covey.system import storage
from covey.system.imports import require

_OPSET = 21
_CHECKED_ROWS = 16
_REFUSAL = "An input is NaN or infinite, or a mask leaves no legal action"


def export(
    policy: Policy | str | os.PathLike[str], onnx: str | os.PathLike[str], **options: Any
) -> dict[str, list[dict[str, Any]]]:
    """Write a policy's deterministic actions as a function of a batch of raw observations.

    `policy` is a loaded policy or a run. `options` are `checkpoint`, and `agent` for only one of
    several. Gives the file's `inputs` and `outputs`, each with its `name`, `dtype` and row `shape`.
    """
    settings = ExportSettings(onnx=os.fspath(onnx), **options)
    require("Exporting", "onnx", "jax2onnx", "onnxruntime")
    if jax.__version_info__ >= (0, 12):  # as after an upgrade of JAX alone
        raise missing_extra("Exporting takes a JAX before 0.12, and so", "onnx")
    is_open = isinstance(policy, str | os.PathLike) and settings.checkpoint is None
    if is_open and (unmet := unmet_limits(policy)):  # type: ignore[arg-type]
        raise UsageError(
            f"{breach(policy, unmet)} Resume with more --steps. To export one all the same,"  # type: ignore[arg-type]
            " name it, as with --checkpoint best."
        )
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
    traced = jax.make_jaxpr(lambda *row: [*wanted.act(*row), wanted.fault(*row)])(*rows)
    act = jax.extend.core.jaxpr_as_fun(traced)
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of each untyped constant
    model = to_onnx(act, rows, model_name="row", opset=_OPSET)
    for node in model.graph.node:  # a size of 0 means an empty array, and not "as before"
        if node.op_type == "Reshape" and not node.attribute:
            node.attribute.append(helper.make_attribute("allowzero", 1))
    read = {name for node in _nodes(model.graph) for name in node.input}
    read |= {output.name for output in model.graph.output}
    for unused in [each for each in model.graph.initializer if each.name not in read]:
        model.graph.initializer.remove(unused)  # or ONNX Runtime warns of it at every load
    model.doc_string = MARK
    model.graph.CopyFrom(_batched(model.graph, wanted))
    return model


def _nodes(graph: Any) -> Iterator[Any]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _batched(row: Any, wanted: Signature) -> Any:
    """A graph that runs one row's over a batch, with the environment's own names and dtypes.

    Given a batch of unknown size, the converter mistakes other first axes for the batch's. ONNX has
    no assertion, so a faulty row reads past the end of a list, on which the first output depends.
    """
    from onnx import TensorProto, helper, numpy_helper

    def declared(port: Port) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
        return helper.make_tensor_value_info(port.name, kind, ["batch", *port.shape])

    def cast(source: str, target: str, like: Any) -> Any:
        return helper.make_node("Cast", [source], [target], to=like.type.tensor_type.elem_type)

    inputs, outputs = (list(map(declared, ports)) for ports in (wanted.inputs, wanted.outputs))
    given, made = ([f"{port.name}:32" for port in ports] for ports in (inputs, outputs))
    nodes, constants, sources = [], {"zero": np.zeros(1, np.float32)}, []
    for port in wanted.inputs:
        sources.append(f"{port.name}:moved" if port.origin else port.name)
        if port.origin:
            wide, origin = f"{port.name}:64", f"{port.name}:origin"
            constants[origin] = np.resize(port.origin, port.shape)
            nodes.append(helper.make_node("Cast", [port.name], [wide], to=TensorProto.DOUBLE))
            nodes.append(helper.make_node("Sub", [wide, origin], sources[-1:]))
    nodes += [
        *map(cast, sources, given, row.input),
        helper.make_node("Scan", given, [*made, "fault"], body=row, num_scan_inputs=len(given)),
        helper.make_node("Gather", ["zero", "fault"], ["zeros"], name=_REFUSAL),
        helper.make_node("ReduceSum", ["zeros"], ["nothing"], keepdims=0),
        cast("nothing", "nothing:32", row.output[0]),
        helper.make_node("Add", [made[0], "nothing:32"], ["checked"]),
    ]
    for source, port, like in zip(["checked", *made[1:]], wanted.outputs, outputs, strict=True):
        nodes.append(cast(source, wide := f"{port.name}:64" if port.origin else port.name, like))
        if port.origin:
            constants[origin := f"{port.name}:origin"] = np.resize(port.origin, port.shape)
            nodes.append(helper.make_node("Add", [wide, origin], [port.name]))
    held = [numpy_helper.from_array(value, name) for name, value in constants.items()]
    return helper.make_graph(nodes, "policy", inputs, outputs, held)


def _check(content: bytes, wanted: Signature) -> None:
    """A converter's mistake would otherwise show only where the policy is deployed."""
    from onnxruntime import InferenceSession

    rng = np.random.default_rng(0)
    arrays = {
        port.name: (2 * rng.random((_CHECKED_ROWS, *port.shape))).astype(port.dtype)
        for port in wanted.inputs
    }
    is_faulty = np.asarray(jax.jit(jax.vmap(wanted.fault))(*arrays.values())) > 0
    for array in arrays.values():
        array[is_faulty] = 1
    raw = dict(arrays)
    for port in (port for port in wanted.inputs if port.origin):
        origin = np.resize(port.origin, port.shape)
        raw[port.name] = (arrays[port.name] + origin).astype(port.dtype)
        arrays[port.name] = raw[port.name] - origin
    theirs = InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, raw)
    ours = jax.jit(jax.vmap(wanted.act))(*arrays.values())
    for port, got, right in zip(wanted.outputs, theirs, ours, strict=True):
        got = got - np.resize(port.origin, port.shape) if port.origin else got
        agree = np.isclose(got, right, 1e-3, 1e-3).reshape(_CHECKED_ROWS, -1).all(1)
        if agree.mean() < 0.8:  # rounding may settle a near tie between choices either way
            raise ValueError(f"ONNX Runtime gives another {port.name} than JAX does.")


def _narrow(port: Port) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(port.carrier or port.dtype)
