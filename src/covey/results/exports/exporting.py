"""`export`: a policy as a file that needs neither JAX nor Covey."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import jax
import numpy as np

from covey import __version__
from covey.acting.policy import Policy
from covey.errors import UsageError
from covey.results.exports import c, program
from covey.results.exports import onnx as graphs
from covey.results.exports.ports import Port, Signature
from covey.results.exports.signature import signature
from covey.results.output import whole
from covey.results.settings import ExportSettings
from covey.runs.run import breach, loaded, unmet_limits
from covey.system import storage
from covey.system.imports import require

_CHECKED_ROWS = 16

Arrays = Mapping[str, np.ndarray]

log = logging.getLogger("covey")


def export(
    policy: Policy | str | os.PathLike[str],
    onnx: str | os.PathLike[str] | None = None,
    **options: Any,
) -> dict[str, list[dict[str, Any]]]:
    """Write a policy's deterministic actions as a function of raw observations.

    `policy` is a loaded policy or a run. It goes to the file `onnx`, to the C source `c`, or to
    both. Other `options` are `checkpoint`, and `agent` for only one of several. Gives the `inputs`
    and `outputs`, each with its `name`, `dtype` and row `shape`.
    """
    options["onnx"] = onnx
    settings = ExportSettings(**options)
    if not (settings.onnx or settings.c):
        raise UsageError("Name the file to write, with --onnx policy.onnx or --c policy.c.")
    if settings.onnx:
        require("Exporting to ONNX", "onnx", "onnx", "onnxruntime")
    run = os.fspath(policy) if isinstance(policy, str | os.PathLike) else None
    if run and settings.checkpoint is None and (unmet := unmet_limits(run)):
        raise UsageError(
            f"{breach(run, unmet)} Resume with more --steps. To export one all the same, name it,"
            " as with --checkpoint best."
        )
    own = loaded(policy, settings.checkpoint)
    if settings.c and own._spaces.spec.entities:
        raise UsageError("C has arrays of fixed sizes, and this policy has entities. Use --onnx.")
    wanted = signature(own, settings.agent)
    sides = {"inputs": wanted.inputs, "outputs": wanted.outputs}
    facts: dict[str, Any] = {"run": Path(run).resolve().name} if run else {}
    facts |= {"step": own.step, "covey": __version__}
    facts |= {"columns": own.columns} if own.columns else {}
    facts |= {side: [{**_described(x), **x.bounds} for x in ports] for side, ports in sides.items()}
    with ExitStack() as stack:
        try:
            _write(own, wanted, facts, settings, stack)
        except (NotImplementedError, ValueError, TypeError) as error:
            cause = next(iter(str(error).splitlines()), "") or type(error).__name__
            raise UsageError(
                f"This policy's network cannot be exported: {cause[:300]}\nBuild it from other"
                " operations, or act through covey.load."
            ) from error
    return {side: list(map(_described, ports)) for side, ports in sides.items()}


def _write(
    policy: Policy, wanted: Signature, facts: Any, settings: ExportSettings, stack: ExitStack
) -> None:
    """No file takes its place until all have been checked."""
    paths = jax.tree.leaves_with_path(policy._network)
    names = {
        id(leaf): jax.tree_util.keystr(path[-4:], simple=True, separator="_")
        for path, leaf in paths
    }
    rows = [jax.ShapeDtypeStruct(port.shape, port.narrow) for port in wanted.inputs]
    steps = program.traced(lambda *row: [*wanted.act(*row), wanted.fault(*row)], rows, names)
    if settings.onnx:
        path = stack.enter_context(whole(settings.onnx, [".onnx"]))
        content = graphs.written(wanted, steps, facts)
        _check("ONNX Runtime", wanted, lambda inputs: graphs.run(content, inputs))
        with storage.writing(settings.onnx):
            path.write_bytes(content)
    if settings.c:
        header = Path(settings.c).with_suffix(".h")
        places = [
            stack.enter_context(whole(*each)) for each in ((settings.c, [".c"]), (header, [".h"]))
        ]
        texts = c.written(wanted, steps, facts, header.name)
        _check("The C code", wanted, lambda inputs: c.run(texts, header.name, wanted, inputs))
        with storage.writing(settings.c):
            for path, text in zip(places, texts, strict=True):
                path.write_text(text, "utf-8")


def _check(
    what: str, wanted: Signature, run: Callable[[Arrays], Sequence[np.ndarray] | None]
) -> None:
    """A mistake in a conversion would otherwise show only where the policy is deployed."""
    rng, arrays = np.random.default_rng(0), {}
    for port in wanted.inputs:
        shape = [wanted.sizes.get(str(size), size) for size in port.shape]
        arrays[port.name] = _in_range(port, 2 * rng.random((_CHECKED_ROWS, *shape)))
    is_faulty = np.asarray(jax.jit(jax.vmap(wanted.fault))(*arrays.values())) > 0
    for port, array in zip(wanted.inputs, arrays.values(), strict=True):
        array[is_faulty] = _in_range(port, np.ones(array.shape))[is_faulty]
    raw = dict(arrays)
    for port in (port for port in wanted.inputs if port.origin):
        origin = np.resize(port.origin, arrays[port.name].shape)
        raw[port.name] = (arrays[port.name] + origin).astype(port.dtype)
        arrays[port.name] = raw[port.name] - origin
    if (theirs := run(raw)) is None:
        log.warning("There is no C compiler here, so the code has not been checked against JAX.")
        return
    ours = jax.jit(jax.vmap(wanted.act))(*arrays.values())
    for port, got, right in zip(wanted.outputs, theirs, ours, strict=True):
        got = got - np.resize(port.origin, got.shape) if port.origin else got
        agree = np.isclose(got, right, 1e-3, 1e-3).reshape(_CHECKED_ROWS, -1).all(1)
        if agree.mean() < 0.8:  # rounding may settle a near tie between choices either way
            raise ValueError(f"{what} gives another {port.name} than JAX does.")


def _in_range(port: Port, values: np.ndarray) -> np.ndarray:
    """Whole numbers may be categories, which must be."""
    if np.dtype(port.dtype).kind != "f" and port.bounds and not port.origin:
        low, high = (np.resize(np.array(x, float), values.shape) for x in port.bounds.values())
        values = np.fmin(np.fmax(values, low), high)
    return values.astype(port.dtype)


def _described(port: Port) -> dict[str, Any]:
    return {"name": port.name, "shape": port.declared, "dtype": port.dtype}
