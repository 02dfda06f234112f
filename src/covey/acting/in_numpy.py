"""A small policy's traced program as NumPy calls.

Between the steps of an environment, a call of JAX costs about as much as 40 of NumPy's, whatever it
computes. So a short program is written out as Python, in three nested functions: what depends only
on the weights, what depends on a rollout's noise too, and what is left for each step.
"""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

WEIGHTS, ROLLOUT, STEP = range(3)  # when a value is known. A rollout's have a first axis of steps.

_MOST_CALLS, _MOST_NUMBERS = 48, 16_384  # for a step, and in one array of it
# In multiplications. OpenBLAS shares a larger product among threads, which changes its rounding.
_LARGEST_PRODUCT = 2**18
_NESTED = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_UFUNCS = {name: name for name in ("add", "abs", "exp", "log", "log1p", "tanh", "sqrt", "sign")}
_UFUNCS |= {"sub": "subtract", "mul": "multiply", "neg": "negative", "square": "square"}
_UFUNCS |= {"max": "maximum", "min": "minimum", "and": "bitwise_and", "or": "bitwise_or"}
_UFUNCS |= {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "not": "invert"}
_UFUNCS |= {"gt": "greater", "ge": "greater_equal"}
_OF_FLOATS = {"div": "divide({}, {})", "rsqrt": "reciprocal(sqrt({}))"}
_OF_FLOATS |= {"erf_inv": "special().erfinv({})", "logistic": "special().expit({})"}
_REDUCTIONS = {"reduce_sum": "add", "reduce_max": "maximum", "reduce_min": "minimum"}


class _Value(NamedTuple):
    name: str
    known: int
    shape: tuple[int, ...]  # of one step
    dtype: np.dtype


class _Line(NamedTuple):
    result: _Value
    code: str | None  # with a {} for each operand; None if NumPy has no counterpart here
    operands: Sequence[_Value]


def translated(program: ClosedJaxpr, known: Sequence[int]) -> Callable[..., Any] | None:
    """None if JAX is better for it. `known` says when each of its arguments is.

    Gives f, where `f(*weights)(*rollouts)(t, *steps)` is the list of results. Call all `quietly`.
    """
    if program.effects or not _has_repeatable_products():
        return None
    writer, given = _Writer(), list[list[str]]([[], [], []])
    arguments = []
    for number, (like, when) in enumerate(zip(program.in_avals, known, strict=True)):
        raw = _Value(f"a{number}", when, like.shape, like.dtype)
        given[when].append(raw.name)
        arguments.append(writer.line(f"asarray({{}}, {writer.named(like.dtype)})", [raw], like))
    results = writer.program(program, arguments)
    needed, lines = {each.name for each in results}, list[_Line]()
    for line in reversed(writer.lines):
        if line.result.name in needed:
            needed |= {each.name for each in line.operands}
            lines.insert(0, line)
    sizes = [math.prod(line.result.shape) for line in lines if line.result.known > WEIGHTS]
    calls = sum(line.result.known == STEP for line in lines)
    is_small = calls <= _MOST_CALLS and max(sizes, default=0) <= _MOST_NUMBERS
    if not is_small or any(line.code is None for line in lines):
        return None
    exec(_source(given, lines, results), writer.scope)
    return writer.scope["of_weights"]


def quietly() -> Callable[..., Any]:
    """Calls a function with no warnings of NumPy's, as JAX gives none. For one thread."""
    with np.errstate(all="ignore"):
        return contextvars.copy_context().run


@functools.cache
def _has_repeatable_products() -> bool:
    """Those of MKL and of Accelerate may depend on where an array lies in memory."""
    return "openblas" in np.show_config("dicts")["Build Dependencies"]["blas"]["name"]


def _source(given: list[list[str]], lines: list[_Line], results: list[_Value]) -> str:
    def read(value: _Value, when: int) -> str:
        return value.name + "[t]" * (value.known == ROLLOUT and when == STEP)

    heads = ["of_weights(", "of_rollout(", "of_step(t, "]
    source = []
    for when, head in enumerate(heads):
        source.append(f"{' ' * when}def {head}{', '.join(given[when])}):")
        for result, code, operands in (line for line in lines if line.result.known == when):
            text = str(code).format(*(read(each, when) for each in operands))
            # A NumPy scalar would be turned into an array at each use.
            text = text if result.shape or when > WEIGHTS else f"asarray({text})"
            source.append(f"{' ' * when} {result.name} = {text}")
    source.append(f"   return [{', '.join(read(each, STEP) for each in results)}]")
    return "\n".join([*source, "  return of_step", " return of_rollout"])


class _Writer:
    def __init__(self) -> None:
        self.lines: list[_Line] = []
        names = [*_UFUNCS.values(), "asarray", "concatenate", "divide", "reciprocal", "where"]
        self.scope: dict[str, Any] = {name: getattr(np, name) for name in names}
        self.scope |= {"filled": _filled, "saturated": _saturated, "special": _special}

    def named(self, constant: Any) -> str:
        self.scope[name := f"c{len(self.scope)}"] = constant
        return name

    def line(
        self, code: str | None, operands: Sequence[_Value], like: Any, least: int = 0
    ) -> _Value:
        known = max([least, *(each.known for each in operands)])
        result = _Value(f"v{len(self.lines)}", known, like.shape, like.dtype)
        is_plain = isinstance(like.dtype, np.dtype) and like.dtype.kind in "biuf"
        is_plain = is_plain and like.dtype != np.float16
        self.lines.append(_Line(result, code if is_plain else None, operands))
        return result

    def program(self, program: ClosedJaxpr, arguments: Sequence[_Value]) -> list[_Value]:
        inner = program.jaxpr
        values = dict(zip(inner.invars, arguments, strict=True))
        for variable, constant in zip(inner.constvars, program.consts, strict=True):
            values[variable] = self._constant(constant, variable.aval)

        def read(atom: Any) -> _Value:
            return (
                self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]
            )

        for step in inner.eqns:
            name, operands = step.primitive.name, list(map(read, step.invars))
            if name in _NESTED:
                results = self.program(step.params[_NESTED[name]], operands)
            else:
                results = [
                    self._result(name, step.params, operands, each.aval, number)
                    for number, each in enumerate(step.outvars)
                ]
            values |= zip(step.outvars, results, strict=True)
        return list(map(read, inner.outvars))

    def _constant(self, value: Any, like: Any) -> _Value:
        is_plain = isinstance(getattr(like, "dtype", None), np.dtype)
        return self.line(self.named(np.asarray(value, like.dtype)) if is_plain else None, [], like)

    def _result(
        self, name: str, how: Any, operands: list[_Value], like: Any, number: int
    ) -> _Value:
        is_same = len(operands) == 1 and operands[0][2:] == (like.shape, like.dtype)
        if is_same and name in ("stop_gradient", "convert_element_type", "concatenate", "split"):
            return operands[0]
        is_rollouts = max((each.known for each in operands), default=WEIGHTS) == ROLLOUT
        code = self._along_last_axes(name, how, operands, like, number, is_rollouts)
        # With a first axis of steps, a scalar would no longer broadcast.
        if code and all(x.shape or x.known != ROLLOUT for x in operands):
            return self.line(code, operands, like)
        code = self._along_last_axes(name, how, operands, like, number, False)
        return self.line(
            code or self._whole(name, how, operands, like), operands, like, STEP * is_rollouts
        )

    def _along_last_axes(
        self, name: str, how: Any, operands: list[_Value], like: Any, number: int, has_steps: bool
    ) -> str | None:
        """The operations that also take arrays with one more axis in front."""
        shape = operands[0].shape if operands else ()
        if name in _UFUNCS:
            is_mixed = name == "mul" and like.dtype != operands[0].dtype
            return None if is_mixed else f"{_UFUNCS[name]}({', '.join(['{}'] * len(operands))})"
        if name in _OF_FLOATS and like.dtype.kind == "f":
            return _OF_FLOATS[name]
        if name == "integer_pow":
            return f"{{}} ** {how['y']}"
        if name == "select_n" and operands[0].dtype == bool and len(operands) == 3:
            return "where({0}, {2}, {1})"
        if name == "convert_element_type":
            if operands[0].dtype.kind == "f" and like.dtype.kind in "iu":
                return (
                    f"saturated({{}}, {self.named(like.dtype)})"
                    if like.dtype.itemsize < 8
                    else None
                )
            return f"{{}}.astype({self.named(like.dtype)})"
        if _keeps_order(name, how) and math.prod(shape) == like.size:
            steps = "len({0}), " * has_steps
            return f"{{0}}.reshape(({steps}{''.join(f'{n}, ' for n in like.shape)}))"
        if name == "slice":
            strides = how["strides"] or [None] * len(shape)
            index = list(map(slice, how["start_indices"], how["limit_indices"], strides))
        elif name == "split":
            index, start = [slice(None)] * len(shape), sum(how["sizes"][:number])
            index[how["axis"]] = slice(start, start + how["sizes"][number])
        else:
            return None
        return f"{{}}[{self.named((..., *index))}]"

    def _whole(self, name: str, how: Any, operands: list[_Value], like: Any) -> str | None:
        dtype = self.named(like.dtype)
        if name == "dot_general":
            is_plain = how["dimension_numbers"] == (((1,), (0,)), ((), ()))
            is_plain &= all(len(x.shape) == 2 and x.dtype == like.dtype for x in operands)
            is_small = like.size * operands[0].shape[-1] <= _LARGEST_PRODUCT if is_plain else False
            return "{}.dot({})" if is_small else None
        if name == "broadcast_in_dim" and _keeps_order(name, how):
            sizes = dict(zip(how["broadcast_dimensions"], operands[0].shape, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in range(like.ndim))
            return f"filled({like.shape}, {{}}.reshape({shape}))"
        if name == "iota":
            count, after = like.shape[how["dimension"]], like.ndim - how["dimension"] - 1
            numbers = np.arange(count, dtype=like.dtype).reshape(-1, *[1] * after)
            return self.named(_filled(like.shape, numbers))
        if name in _REDUCTIONS and 0 not in operands[0].shape:
            return f"{_REDUCTIONS[name]}.reduce({{}}, {tuple(map(int, how['axes']))}, {dtype})"
        if name == "argmax":
            return f"{{}}.argmax({how['axes'][0]}).astype({dtype})"
        if name == "concatenate":
            return f"concatenate(({'{}, ' * len(operands)}), {how['dimension']})"
        return None


def _keeps_order(name: str, how: Any) -> bool:
    """Whether it only adds, drops or joins axes."""
    if name == "broadcast_in_dim":
        return sorted(how["broadcast_dimensions"]) == list(how["broadcast_dimensions"])
    return name == "squeeze" or (name == "reshape" and not how["dimensions"])


def _saturated(value: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """As XLA makes integers: NaN is 0, and nothing wraps around."""
    within = np.clip(value.astype(np.float64), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.where(np.isnan(within), 0, within).astype(dtype)


def _filled(shape: tuple[int, ...], value: np.ndarray) -> np.ndarray:
    """NumPy is quicker with whole arrays than with ones that it must broadcast."""
    whole = np.empty(shape, value.dtype)
    whole[...] = value
    return whole


def _special() -> Any:
    import scipy.special  # it would lengthen the start of every worker

    return scipy.special
