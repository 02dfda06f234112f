"""A traced function as a flat list of a few simple operations, which ONNX and C both have.

Calls are inlined, loops unrolled, and whatever needs no input is computed now. JAX's other
operations are rewritten by `rewrites.py`. A size may be symbolic.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from covey.results.exports.rewrites import REWRITES, is_simple

UNARY = {"neg", "abs", "sign", "exp", "log", "sqrt", "tanh", "logistic", "erf", "sin", "cos", "not"}
UNARY |= {"floor", "ceil", "round"}
BINARY = {"add", "sub", "mul", "div", "max", "min", "pow", "and", "or"}
BINARY |= {"eq", "lt", "le", "gt", "ge"}
ELEMENTWISE = {*UNARY, *BINARY, "select_n", "convert_element_type"}
MOVING = {"reshape", "broadcast_in_dim", "transpose", "slice", "concatenate", "take", "iota"}
REDUCING = {"reduce_sum", "reduce_max", "reduce_min", "argmax"}
DTYPES: dict[str, Any] = {"f": np.float32, "i": np.int32, "b": np.bool_}  # by kind

_CALLS = ("jaxpr", "call_jaxpr", "fun_jaxpr")  # where a call keeps what it calls
# Each of these does nothing if its result has the shape and the kind of its only operand.
_MAY_KEEP = {"concatenate", "convert_element_type", "reshape", "slice", "broadcast_in_dim"}
_FOLDED = 4096  # numbers, beyond which a constant is not made larger than what it comes from


@dataclass(eq=False)
class Value:
    shape: tuple[Any, ...]
    kind: str  # "f", "i" or "b". Every integer is held in 32 bits.
    constant: np.ndarray | None = None
    name: str = ""  # of an input or a weight
    operation: str = ""  # that makes it, in JAX's words; or "take" from a flat array, or "matmul"
    operands: Sequence["Value"] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)


class Program(NamedTuple):
    inputs: list[Value]
    outputs: list[Value]
    steps: list[Value]  # all that the outputs need, each after its operands


def traced(
    function: Callable[..., Sequence[Any]], examples: Sequence[Any], names: Mapping[int, str]
) -> Program:
    """`names` has those of the function's weights, by the ids of their arrays."""
    inputs = [Value(each.shape, kind_of(each.dtype)) for each in examples]
    closed = jax.make_jaxpr(function)(*examples)
    outputs, steps = _Inliner(names).call(closed, inputs), dict[Value, None]()
    waiting = [(each, False) for each in reversed(outputs)]
    while waiting:
        value, is_ready = waiting.pop()
        if is_ready:
            steps[value] = None
        elif value not in steps:
            waiting += [(value, True), *((each, False) for each in reversed(value.operands))]
    return Program(inputs, outputs, list(steps))


def kind_of(dtype: Any) -> str:
    return {"u": "i", "V": "f"}.get(kind := np.dtype(dtype).kind, kind)


def is_static(shape: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in shape)


class _Inliner:
    def __init__(self, names: Mapping[int, str]) -> None:
        self._names, self._kept = dict(names), list[Any]()

    def call(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr, constants = getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())
        known = dict(zip(jaxpr.constvars, map(self._constant, constants), strict=True))
        known |= zip(jaxpr.invars, arguments, strict=True)

        def read(variable: Any) -> Value:
            if isinstance(variable, Literal):
                return self._constant(variable.val)
            return known[variable]

        for equation in jaxpr.eqns:
            results = self._applied(equation, list(map(read, equation.invars)))
            known |= zip(equation.outvars, results, strict=True)
        return list(map(read, jaxpr.outvars))

    def _constant(self, given: Any) -> Value:
        array = np.asarray(given)
        kind = kind_of(array.dtype)
        return Value(array.shape, kind, array.astype(DTYPES[kind]), self._names.get(id(given), ""))

    def _applied(self, equation: Any, operands: list[Value]) -> list[Value]:
        name, options = equation.primitive.name, equation.params
        given, results = [x.aval for x in equation.invars], [x.aval for x in equation.outvars]
        inner = next((options[key] for key in _CALLS if key in options), None)
        if all(is_static(each.shape) and not each.size for each in results):
            return [self._constant(np.zeros(each.shape, each.dtype)) for each in results]
        if name == "jit" and options["name"] == "flat_take":
            name = "take"
        elif inner and name not in REWRITES:
            return self.call(inner, operands)
        if self._is_foldable(operands, results):
            arrays = [
                np.asarray(x.constant, like.dtype) for x, like in zip(operands, given, strict=True)
            ]
            found = jax.tree.leaves(equation.primitive.bind(*arrays, **options))
            weight = operands[0].name if len(operands) == 1 else ""
            return [replace(self._constant(each), name=weight) for each in found]
        if name in REWRITES and not is_simple(name, given, options):
            return self._rewritten(name, operands, given, options)
        name = "matmul" if name == "dot_general" else name
        if name not in {*ELEMENTWISE, *MOVING, *REDUCING, "matmul", "dim_as_value"}:
            raise NotImplementedError(f"it uses JAX's operation {name}.")
        if name == "concatenate":
            operands = [each for each in operands if not is_static(each.shape) or each.size]
        (result,) = results
        value = Value(result.shape, kind_of(result.dtype), None, "", name, operands, options)
        is_same = [(x.shape, x.kind) for x in operands] == [(value.shape, value.kind)]
        return [operands[0] if is_same and name in _MAY_KEEP else value]

    def _rewritten(
        self, name: str, operands: list[Value], given: list[Any], options: Any
    ) -> list[Value]:
        """Constants stay constants within it, so that it can compute with them."""
        unknown = [index for index, each in enumerate(operands) if each.constant is None]

        def function(*arrays: Any) -> list[Any]:
            own = dict(zip(unknown, arrays, strict=True))
            every = [
                own[i] if i in own else np.asarray(x.constant, given[i].dtype)
                for i, x in enumerate(operands)
            ]
            self._names |= {id(a): x.name for a, x in zip(every, operands, strict=True) if x.name}
            self._kept += every  # as their ids must not be taken again
            return jax.tree.leaves(REWRITES[name](*every, **options))

        examples = [jax.ShapeDtypeStruct(given[i].shape, given[i].dtype) for i in unknown]
        return self.call(jax.make_jaxpr(function)(*examples), [operands[i] for i in unknown])

    @staticmethod
    def _is_foldable(operands: Sequence[Value], results: Sequence[Any]) -> bool:
        is_known = all(each.constant is not None for each in operands)
        if not (is_known and all(is_static(each.shape) for each in results)):
            return False
        most = max(_FOLDED, sum(each.size for each in operands))
        return bool(operands or results[0].shape) and sum(each.size for each in results) <= most
