"""A policy as an ONNX graph with no loop, of operators that other runtimes than ONNX's own have."""

import ast
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.results.exports.ports import Port, Signature
from covey.results.exports.program import DTYPES, Program, Value, is_static
from covey.results.output import MARK

_OPSET, _IR_VERSION = 14, 7  # Unity takes opsets up to 15
_REFUSAL = "An input is NaN or infinite or no category, or a mask leaves no legal action"
_NAMES = {"logistic": "Sigmoid", "eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater"}
_NAMES |= {"ge": "GreaterOrEqual", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
_ARITHMETIC: dict[Any, str] = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", "floordiv": "Div"}
_ARITHMETIC |= {"max": "Max", "min": "Min", "mod": "Mod"}


def written(wanted: Signature, program: Program, facts: Mapping[str, Any]) -> bytes:
    """The program's last output is its fault. `facts` become the file's metadata."""
    from onnx import helper

    graph = _Graph(wanted.inputs)
    for port, value in zip(wanted.inputs, program.inputs, strict=True):
        graph.take(port, value)
    for value in program.steps:
        graph.compute(value)
    graph.give(wanted.outputs, *program.outputs)

    def declared(port: Port) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(port.dtype))
        return helper.make_tensor_value_info(port.name, kind, ["batch", *port.declared])

    inputs, outputs = (list(map(declared, each)) for each in (wanted.inputs, wanted.outputs))
    model = helper.make_model(
        helper.make_graph(graph.nodes, "policy", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="covey",
        doc_string=MARK,
    )
    helper.set_model_props(
        model, {k: x if isinstance(x, str) else json.dumps(x) for k, x in facts.items()}
    )
    return model.SerializeToString()


def run(content: bytes, inputs: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    from onnxruntime import InferenceSession

    return InferenceSession(content, providers=["CPUExecutionProvider"]).run(None, dict(inputs))


class _Graph:
    """Each of one row's values gets a first axis: the batch's, or of 1 if no input moves it."""

    def __init__(self, inputs: Sequence[Port]) -> None:
        self.nodes, self.constants = list[Any](), list[Any]()
        self._tensors, self._batched = dict[Value, str](), set[Value]()
        self._known = dict[Any, str]()  # the names of constants and nodes, by what they hold
        self._axes = {"batch": (inputs[0].name, 0)}
        for port in reversed(inputs):
            self._axes |= {
                str(x): (port.name, 1 + i) for i, x in enumerate(port.shape) if not is_static([x])
            }

    def take(self, port: Port, value: Value) -> None:
        name = port.name
        if port.origin:
            name = self._node("Sub", self._cast(name, np.float64), self._origin(port))
        is_as_needed = not port.origin and np.dtype(port.dtype) == DTYPES[value.kind]
        self._tensors[value] = name if is_as_needed else self._cast(name, DTYPES[value.kind])
        self._batched.add(value)

    def compute(self, value: Value) -> None:
        if value.operation:
            self._tensors[value] = self._computed(value, *value.operands)
            if self._batched.intersection(value.operands):
                self._batched.add(value)

    def give(self, ports: Sequence[Port], *outputs: Value) -> None:
        """ONNX has no assertion, so a faulty row reads past the end of a list. A runtime that
        allows that gives NaN for it, or -1.
        """
        *values, fault = outputs
        flags = self._cast(self._for_each(fault), np.int64)
        zero = self._node("Gather", self._constant(np.zeros(1, np.int32)), flags, name=_REFUSAL)
        is_faulty = self._node(
            "Greater", self._node("Add", self._for_each(fault), zero), self._constant(np.int32(0))
        )
        for port, value in zip(ports, values, strict=True):
            own = self._tensor(value)
            own = self._cast(own, np.int32) if value.kind == "b" else own
            marked = self._reshaped(is_faulty, [1] * len(value.shape))
            mark = self._constant(np.float32("nan") if value.kind == "f" else np.int32(-1))
            own = self._node("Where", marked, mark, own)
            if port.origin:
                own = self._node("Add", self._cast(own, np.float64), self._origin(port))
            self._cast(own, port.dtype)
            self.nodes[-1].output[0] = port.name

    def _computed(self, value: Value, *operands: Value) -> str:
        options, shape = value.options, value.shape
        axes = [1 + int(axis) for axis in options.get("axes", ())]
        match value.operation:
            case "reshape":
                return self._reshaped(self._tensor(operands[0]), shape)
            case "transpose":
                order = [0, *(1 + x for x in options["permutation"])]
                return self._node("Transpose", self._tensor(operands[0]), perm=order)
            case "broadcast_in_dim":
                own = dict(zip(options["broadcast_dimensions"], operands[0].shape, strict=True))
                return self._widened(self._tensor(operands[0]), own, shape)
            case "iota":
                size = shape[axis := options["dimension"]]
                end = self._node("Reshape", self._sizes([size]), self._sizes([]))
                start, step = self._constant(np.int64(0)), self._constant(np.int64(1))
                found = self._cast(self._node("Range", start, end, step), DTYPES[value.kind])
                found = self._node("Unsqueeze", found, self._sizes([0]))
                return self._widened(found, {axis: size}, shape)
            case "dim_as_value":
                return self._cast(self._sizes([options["dim"]]), np.int32)
            case "slice":
                ends = (self._sizes(options[key]) for key in ("start_indices", "limit_indices"))
                return self._node(
                    "Slice", self._tensor(operands[0]), *ends, self._sizes(range(1, len(shape) + 1))
                )
            case "concatenate":
                each = self._for_each if self._batched.intersection(operands) else self._tensor
                return self._node("Concat", *map(each, operands), axis=1 + options["dimension"])
            case "take":
                return self._reshaped(self._taken(*operands), shape)
            case "matmul":
                left, right = operands
                return self._node("MatMul", self._tensor(left), self._tensor(right, is_bare=True))
            case "argmax":
                found = self._node("ArgMax", self._tensor(operands[0]), axis=axes[0], keepdims=0)
                return self._cast(found, np.int32)
            case "reduce_sum" if axes:
                return self._node(
                    "ReduceSum", self._tensor(operands[0]), self._sizes(axes), keepdims=0
                )
            case "reduce_max" | "reduce_min" if axes:
                return self._node(
                    _NAMES[value.operation], self._tensor(operands[0]), axes=axes, keepdims=0
                )
            case "convert_element_type" | "reduce_sum" | "reduce_max" | "reduce_min":
                return self._cast(self._tensor(operands[0]), DTYPES[value.kind])
        return self._elementwise(value, operands)

    def _elementwise(self, value: Value, operands: Sequence[Value]) -> str:
        ones = [1] * len(value.shape)
        given = [
            self._tensor(x, is_bare=True)
            if x.constant is not None or len(x.shape) == len(value.shape)
            else self._reshaped(self._tensor(x), ones)
            for x in operands
        ]
        if all(each.constant is not None for each in operands):
            given[0] = self._reshaped(self._tensor(operands[0]), operands[0].shape or ones)
        if value.operation == "select_n":
            return self._node("Where", given[0], given[2], given[1])
        return self._node(_NAMES.get(value.operation, value.operation.capitalize()), *given)

    def _taken(self, source: Value, places: Value) -> str:
        if places.constant is not None:
            flat = self._reshaped(self._tensor(source), [source.size])
            return self._node("Gather", flat, self._constant(places.constant.ravel()), axis=1)
        flat, numbers = (self._reshaped(self._for_each(x), [x.size]) for x in (source, places))
        return self._node("GatherElements", flat, self._cast(numbers, np.int64), axis=1)

    def _tensor(self, value: Value, *, is_bare: bool = False) -> str:
        """A constant that `is_bare` lacks the first axis."""
        if value.constant is None:
            return self._tensors[value]
        return self._constant(value.constant if is_bare else value.constant[None])

    def _for_each(self, value: Value) -> str:
        if value in self._batched:
            return self._tensor(value)
        return self._node("Expand", self._tensor(value), self._sizes(["batch", *value.shape]))

    def _widened(self, tensor: str, own: Mapping[int, Any], shape: Sequence[Any]) -> str:
        sizes = [own.get(axis, 1) for axis in range(len(shape))]
        tensor = self._reshaped(tensor, sizes)
        if sizes == list(shape):
            return tensor
        return self._node("Expand", tensor, self._sizes([1, *shape]))

    def _reshaped(self, tensor: str, shape: Sequence[Any]) -> str:
        """There may be no entities, and a size of 0 otherwise means "as before"."""
        if is_static(shape):
            return self._node("Reshape", tensor, self._sizes([-1, *shape]))
        sizes = self._node("Concat", self._size_of(tensor, 0), self._sizes(shape), axis=0)
        return self._node("Reshape", tensor, sizes, allowzero=1)

    def _sizes(self, sizes: Sequence[Any]) -> str:
        if is_static(sizes := [int(x) if isinstance(x, np.integer) else x for x in sizes]):
            return self._constant(np.array(sizes, np.int64))
        trees = (ast.parse(str(x).replace("^", "**"), mode="eval").body for x in sizes)
        return self._node("Concat", *map(self._evaluated, trees), axis=0)

    def _evaluated(self, size: Any) -> str:
        """A symbolic size, as a tensor of one number."""
        if isinstance(size, ast.Name):
            return self._size_of(*self._axes[size.id])
        if isinstance(size, ast.Constant):
            return self._sizes([size.value])
        if isinstance(size, ast.UnaryOp):
            return self._node("Neg", self._evaluated(size.operand))
        if isinstance(size, ast.Call):
            return self._node(_ARITHMETIC[ast.unparse(size.func)], *map(self._evaluated, size.args))
        left = self._evaluated(size.left)
        if isinstance(size.op, ast.Pow):
            return functools.reduce(functools.partial(self._node, "Mul"), [left] * size.right.value)
        return self._node(_ARITHMETIC[type(size.op)], left, self._evaluated(size.right))

    def _size_of(self, tensor: str, axis: int) -> str:
        return self._node("Gather", self._node("Shape", tensor), self._sizes([axis]))

    def _origin(self, port: Port) -> str:
        shape = port.shape if is_static(port.shape) else port.shape[1:]
        return self._constant(np.resize(port.origin, shape))

    def _cast(self, tensor: str, dtype: Any) -> str:
        from onnx import helper

        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self._node("Cast", tensor, to=kind, is_new=True)

    def _constant(self, given: Any) -> str:
        from onnx import numpy_helper

        array = np.asarray(given)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._known:
            self._known[key] = f"constant_{len(self.constants)}"
            self.constants.append(numpy_helper.from_array(array, self._known[key]))
        return self._known[key]

    def _node(self, operator: str, *inputs: str, is_new: bool = False, **attributes: Any) -> str:
        """The same as an earlier one, unless it `is_new`."""
        from onnx import helper

        if is_new or (key := (operator, inputs, repr(attributes))) not in self._known:
            name = f"{operator}_{len(self.nodes)}"
            self.nodes.append(
                helper.make_node(operator, inputs, [name], **{"name": name} | attributes)
            )
            return name if is_new else self._known.setdefault(key, name)
        return self._known[key]
