"""The statements of the C function that computes a program."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from covey.results.exports.ports import Port
from covey.results.exports.program import ELEMENTWISE, Program, Value

_TYPES = {"f": "float", "i": "int32_t", "b": "bool"}
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "lt": "<", "le": "<="}
_OPERATORS |= {"gt": ">", "ge": ">=", "and": "&", "or": "|"}
_FUNCTIONS = {"round": "rintf", "abs": "fabsf", "logistic": "logistic", "sign": "sign"}
_FUNCTIONS |= {"max": "larger", "min": "smaller"}
_ON_THE_STACK = 16_384  # numbers in one array. A larger one, as of an image, is static.

_HELPERS = {
    "dense": """/* y = x times w, for one row x. */
static inline void dense(const float *restrict x, const float *restrict w, float *restrict y,
                         int inputs, int outputs) {
    for (int j = 0; j < outputs; j++) y[j] = 0.0f;
    for (int i = 0; i < inputs; i++)
        for (int j = 0; j < outputs; j++) y[j] += x[i] * w[i * outputs + j];
}""",
    "logistic": "static inline float logistic(float x) { return 1.0f / (1.0f + expf(-x)); }",
    "sign": "static inline float sign(float x) { return (float)((x > 0) - (x < 0)); }",
    "larger": "static inline float larger(float a, float b) { return a > b ? a : b; }",
    "smaller": "static inline float smaller(float a, float b) { return a < b ? a : b; }",
    "max_int": "static inline int32_t max_int(int32_t a, int32_t b) { return a > b ? a : b; }",
    "min_int": "static inline int32_t min_int(int32_t a, int32_t b) { return a < b ? a : b; }",
}

Element = Callable[[str], str]  # from a flat index to an expression


def type_of(port: Port) -> str:
    if port.origin:
        return "double"
    return {"f": "float", "b": "bool"}.get(np.dtype(port.dtype).kind) or (
        "uint8_t" if port.dtype == "uint8" else "double" if port.carrier == "float64" else "int32_t"
    )


class Body:
    """A value is an expression of its flat index, until something needs it in an array."""

    def __init__(self, program: Program, taken: Sequence[str]) -> None:
        self._lines, self._tables, self._names = list[str](), dict[str, str](), set(taken)
        self._elements, self._arrays = dict[Value, Element](), dict[Value, str]()
        self._uses = Counter(x for value in program.steps for x in value.operands)
        self._uses.update(program.outputs)
        self._steps = program.steps

    @property
    def text(self) -> str:
        return "\n".join(f"    {line}" for line in self._lines)

    @property
    def definitions(self) -> list[str]:
        """Of the tables and the helpers that its text uses."""
        text = self.text
        tables = [code for name, code in self._tables.items() if re.search(rf"\b{name}\b", text)]
        return tables + [code for name, code in _HELPERS.items() if f"{name}(" in text]

    def take(self, name: str, port: Port, value: Value) -> None:
        own = _TYPES[value.kind]
        if value not in self._uses:
            self._lines.append(f"(void){name};")
        elif port.origin:
            origin = self._origin(name, port, value)
            self._elements[value] = lambda i: f"({own})({name}[{i}] - {origin}[{i}])"
        elif type_of(port) == own:
            self._arrays[value] = name
        else:
            self._elements[value] = lambda i: f"({own}){name}[{i}]"

    def give(self, ports: Sequence[tuple[str, Port]], *outputs: Value) -> None:
        """The check comes first. Outputs are written last, as they may overlap the inputs."""
        *values, fault = outputs
        self._compute(fault)
        self._lines += [f"if ({self._at(fault)('0')}) return 1;", ""] * (fault.constant is None)
        for value in values:
            self._compute(value)
        arrays = [self._stored(value) for value in values]
        for (name, port), value, array in zip(ports, values, arrays, strict=True):
            more = f" + {self._origin(name, port, value)}[i]" if port.origin else ""
            cast = f"({type_of(port)})" if type_of(port) != _TYPES[value.kind] else ""
            statement = f"{name}[i] = {cast}{array}[i]{more};"
            self._lines.append(f"for (int i = 0; i < {value.size}; i++) {statement}")
        self._lines.append("return 0;")

    def _origin(self, name: str, port: Port, value: Value) -> str:
        return self._table(np.resize(port.origin, value.size), f"{name}_origin", "double")

    def _compute(self, wanted: Value) -> None:
        needed = {wanted}
        for value in reversed(self._steps):
            needed.update(value.operands if value in needed else ())
        for value in self._steps:
            is_defined = value in self._elements or value in self._arrays
            if value in needed and value.operation and not is_defined:
                self._define(value, *value.operands)
                if value.operation in ELEMENTWISE and self._uses[value] > 1:
                    self._stored(value)

    def _define(self, value: Value, *operands: Value) -> None:
        options, shape, first = value.options, value.shape, next(iter(operands), value)
        strides = _strides(first.shape)
        match value.operation:
            case "reshape":
                self._moved(value, first, _strides(shape))
            case "broadcast_in_dim":
                own = dict(zip(options["broadcast_dimensions"], _spread(first.shape), strict=True))
                self._moved(value, first, [own.get(axis, 0) for axis in range(len(shape))])
            case "transpose":
                self._moved(value, first, [strides[axis] for axis in options["permutation"]])
            case "slice":
                self._moved(value, first, strides, int(np.dot(strides, options["start_indices"])))
            case "iota":
                own_strides = [int(axis == options["dimension"]) for axis in range(len(shape))]
                self._elements[value] = lambda i: (
                    f"({_TYPES[value.kind]})({_index(i, shape, own_strides)})"
                )
            case "take":
                source, places = self._stored(first), self._at(operands[1])
                self._elements[value] = lambda i: f"{source}[{places(i)}]"
            case "concatenate":
                each, start, step = [self._at(x) for x in operands], 0, _strides(shape)
                name = self._declared(value, "joined")
                for part, element in zip(operands, each, strict=True):
                    self._copied(name, part, element, step, start)
                    start += part.shape[options["dimension"]] * step[options["dimension"]]
            case "matmul":
                self._multiplied(value, *operands)
            case "reduce_sum" | "reduce_max" | "reduce_min" | "argmax":
                self._reduced(value, first)
            case _:
                self._elements[value] = self._elementwise(value, operands)

    def _copied(self, name: str, part: Value, at: Element, strides: list[int], start: int) -> None:
        self._loop(
            part.size, lambda i: f"{name}[{_index(i, part.shape, strides, start)}] = {at(i)};"
        )

    def _moved(self, value: Value, source: Value, strides: Sequence[int], start: int = 0) -> None:
        shape, is_whole = value.shape, _index("i", value.shape, strides, start) == "i"
        is_shared = value.size > source.size or self._uses[value] > 1
        if source in self._elements and source.operation in ELEMENTWISE and is_shared:
            self._stored(source)
        if is_whole and source in self._arrays:
            self._arrays[value] = self._arrays[source]
        else:
            element = self._at(source)
            self._elements[value] = lambda i: element(_index(i, shape, strides, start))

    def _elementwise(self, value: Value, operands: Sequence[Value]) -> Element:
        name, kind = value.operation, operands[-1].kind
        for each in operands:
            if each.size < value.size and (each.size > 1 or each.operation in ELEMENTWISE):
                self._stored(each)
        elements = [(self._at(x), _spread(x.shape)) for x in operands]

        def element(i: str) -> str:
            a, *more = (at(_index(i, value.shape, own) if own else "0") for at, own in elements)
            if name == "select_n":
                return f"({a} ? {more[1]} : {more[0]})"
            if name == "convert_element_type":
                return f"({a} != 0)" if value.kind == "b" else f"({_TYPES[value.kind]}){a}"
            if name in ("neg", "not"):
                return f"({'-' if name == 'neg' else '!' if kind == 'b' else '~'}{a})"
            if name in _OPERATORS:
                return f"({a} {_OPERATORS[name] * (1 + (kind == 'b'))} {more[0]})"
            function = _FUNCTIONS.get(name, f"{name}f")
            if kind == "i" and name in ("max", "min"):
                return f"{name}_int({a}, {more[0]})"
            if kind == "i":
                return f"(int32_t){function}((float){a})"
            return f"{function}({', '.join([a, *more])})"

        return element

    def _multiplied(self, value: Value, left: Value, right: Value) -> None:
        x, w = self._stored(left), self._stored(right)
        (rows, inputs), outputs = left.shape[-2:], value.shape[-1]
        y = self._declared(value, "product")
        own = f" + i / {rows} * {inputs * outputs}" * (right.size > inputs * outputs)
        if value.size == outputs:
            self._lines.append(f"dense({x}, {w}, {y}, {inputs}, {outputs});")
        else:
            call = f"dense({x} + i * {inputs}, {w}{own}, {y} + i * {outputs}, {inputs}, {outputs});"
            self._loop(value.size // outputs, lambda i: call)

    def _reduced(self, value: Value, source: Value) -> None:
        axes, strides, operation = value.options["axes"], _strides(source.shape), value.operation
        if operation != "reduce_sum":
            self._stored(source)
        element, name = self._at(source), self._declared(value, operation.removeprefix("reduce_"))
        outer = [axis for axis in range(len(strides)) if axis not in axes]
        inner = [axis for axis in range(len(strides)) if axis in axes]

        def at(i: str, j: str) -> str:
            parts = (
                _index(x, [source.shape[a] for a in own], [strides[a] for a in own])
                for x, own in ((i, outer), (j, inner))
            )
            return element(" + ".join(x for x in parts if x != "0") or "0")

        def lines(i: str) -> str:
            own, sign = f"{name}[{i}]", "<" if operation == "reduce_min" else ">"
            first, step = "0", f"{own} += {at(i, 'j')};"
            if operation == "argmax":
                step = f"if ({at(i, 'j')} > {at(i, own)}) {own} = j;"
            elif operation != "reduce_sum":
                first, step = at(i, "0"), f"if ({at(i, 'j')} {sign} {own}) {own} = {at(i, 'j')};"
            return f"{own} = {first};\nfor (int j = 0; j < {source.size // value.size}; j++) {step}"

        self._loop(value.size, lines)

    def _at(self, value: Value) -> Element:
        if value in self._elements and value not in self._arrays:
            return self._elements[value]
        if (known := value.constant) is not None and (known == known.flat[0]).all():
            return lambda i: f"({text})" if (text := _literal(known.flat[0]))[0] == "-" else text
        name = self._stored(value)
        return lambda i: f"{name}[{i}]"

    def _stored(self, value: Value) -> str:
        if value.constant is not None and value not in self._arrays:
            stem = value.name or "table"
            self._arrays[value] = self._table(value.constant, stem, _TYPES[value.kind])
        elif value not in self._arrays:
            element, name = self._elements[value], self._declared(value, "x")
            self._loop(value.size, lambda i: f"{name}[{i}] = {_bare(element(i))};")
        return self._arrays[value]

    def _declared(self, value: Value, stem: str) -> str:
        self._arrays[value] = name = self._new_name(stem, is_numbered=True)
        static = "static " if value.size > _ON_THE_STACK else ""
        self._lines.append(f"{static}{_TYPES[value.kind]} {name}[{value.size}];")
        return name

    def _loop(self, count: int, lines: Element) -> None:
        head = f"for (int i = 0; i < {count}; i++)"
        if count == 1:
            self._lines += lines("0").split("\n")
        elif len(body := lines("i").split("\n")) == 1:
            self._lines += [head, f"    {body[0]}"]
        else:
            self._lines += [head + " {", *(f"    {x}" for x in body), "}"]

    def _table(self, array: np.ndarray, stem: str, kind: str) -> str:
        name, numbers = self._new_name(stem), ", ".join(map(_literal, array.ravel()))
        rows = textwrap.fill(
            numbers, 100, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False
        )
        self._tables[name] = f"static const {kind} {name}[{array.size}] = {{\n{rows}\n}};"
        return name

    def _new_name(self, stem: str, is_numbered: bool = False) -> str:
        (stem,), number = identifiers([stem]), int(is_numbered)
        while (name := f"{stem}_{number}" if number else stem) in self._names:
            number += 1
        self._names.add(name)
        return name


def identifiers(names: Sequence[str]) -> list[str]:
    """Which differ also in capitals."""
    found = list[str]()
    for name in names:
        own = re.sub(r"^(?=[\d_])", "agent_", re.sub(r"[^A-Za-z0-9]+", "_", name))
        while own.upper() in map(str.upper, found):
            own += "_"
        found.append(own)
    return found


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _spread(shape: Sequence[int]) -> list[int]:
    """The strides by which it broadcasts: 0 along an axis of size 1."""
    return [stride * (size > 1) for stride, size in zip(_strides(shape), shape, strict=True)]


def _index(i: str, shape: Sequence[int], strides: Sequence[int], start: int = 0) -> str:
    """Where element `i` of that shape lies in an array that has those strides."""
    axes: list[list[int]] = []  # neighbours that step alike are one axis
    for size, own, stride in zip(shape, _strides(shape), strides, strict=True):
        if size > 1 and axes and axes[-1][2] == size * stride:
            axes[-1] = [axes[-1][0] * size, own, stride]
        elif size > 1:
            axes.append([size, own, stride])
    whole, terms = f"({i})" if " " in i else i, [str(start)] * bool(start)
    for number, (size, own, stride) in enumerate(axes if i != "0" else ()):
        term = whole + f" / {own}" * (own > 1)
        term += f" % {size}" * bool(number) + f" * {stride}" * (stride > 1)
        terms += [i if term == whole else term] * bool(stride)
    return " + ".join(terms) or "0"


def _literal(number: Any) -> str:
    if number.dtype.kind != "f":
        return str(number).lower()
    if not np.isfinite(number):
        return "NAN" if np.isnan(number) else "INFINITY" if number > 0 else "-INFINITY"
    return str(number) + "f" * (number.dtype == np.float32)


def _bare(expression: str) -> str:
    """Without parentheses around the whole."""
    depths = np.cumsum([(each == "(") - (each == ")") for each in expression])
    return expression[1:-1] if expression[0] == "(" and depths[:-1].all() else expression
