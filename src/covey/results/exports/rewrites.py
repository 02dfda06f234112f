"""JAX's operations in terms of the few that `program.py` keeps. Each takes JAX's options."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun


@jax.jit
def flat_take(x: jax.Array, places: jax.Array) -> jax.Array:
    """It is known by its name, and stays one operation."""
    return x.ravel()[places]


def is_simple(name: str, given: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether one that has a rewrite needs none in this form."""
    match name:
        case "dot_general":  # [M, K] or [B, M, K], by [K, N] or [B, K, N]
            forms = {2: (((1,), (0,)), ((), ())), 3: (((2,), (1,)), ((0,), (0,)))}
            axes = tuple(tuple(map(tuple, pair)) for pair in options["dimension_numbers"])
            is_even = given[0].ndim == given[1].ndim and given[0].shape[-1:] != (0,)
            is_float = given[0].dtype == given[1].dtype == "f"
            return is_even and is_float and axes == forms.get(given[0].ndim)
        case "slice":
            return set(options["strides"] or [1]) == {1}
        case "select_n":
            return given[0].dtype == bool and given[1].dtype != bool
        case "round":
            return options["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
        case "reshape":
            return options["dimensions"] is None
        case "eq" | "lt" | "le" | "gt" | "ge":
            return given[0].dtype != bool
        case "max" | "min" | "argmax" | "reduce_max" | "reduce_min":
            return given[0].dtype != bool
    return False


def _matmul(
    a: Any, b: Any, *, dimension_numbers: Any, preferred_element_type: Any = None, **_: Any
) -> Any:
    (inner_a, inner_b), (outer_a, outer_b) = (tuple(map(tuple, x)) for x in dimension_numbers)
    own_a, own_b = (
        [axis for axis in range(x.ndim) if axis not in used]
        for x, used in ((a, inner_a + outer_a), (b, inner_b + outer_b))
    )
    shape = [*(a.shape[i] for i in (*outer_a, *own_a)), *(b.shape[i] for i in own_b)]
    dtype = preferred_element_type or a.dtype

    def arranged(x: Any, *groups: Sequence[int]) -> Any:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        ordered = x.astype(np.float32).transpose([axis for group in groups for axis in group])
        return ordered.reshape(sizes[not outer_a :])

    if any(a.shape[axis] == 0 for axis in inner_a):
        return jnp.zeros(shape, dtype)
    left, right = arranged(a, outer_a, own_a, inner_a), arranged(b, outer_b, inner_b, own_b)
    axes = (((2,), (1,)), ((0,), (0,))) if outer_a else (((1,), (0,)), ((), ()))
    return lax.dot_general(left, right, axes).reshape(shape).astype(dtype)


def _moved(move: Callable[..., Any], *arrays: Any) -> Any:
    """For a function that only moves their elements about, in a way that is known now."""
    ends = np.cumsum([0, *(x.size for x in arrays)])
    with jax.ensure_compile_time_eval():
        numbers = [
            np.arange(a, b, dtype=np.int32).reshape(x.shape)
            for x, a, b in zip(arrays, ends, ends[1:], strict=False)
        ]
        places = np.asarray(move(*numbers))
    return flat_take(jnp.concatenate([jnp.ravel(x) for x in arrays]), places)


def _places(x: Any, starts: Any, dimension_numbers: Any, slice_sizes: Sequence[int]) -> Any:
    """In the flat array, of what a gather takes. A start that is out of range is clipped."""
    axes, options = list(dimension_numbers.start_index_map), (dimension_numbers, slice_sizes)
    first: Any = 0
    if all(isinstance(size, int) for size in (*x.shape, *starts.shape)):
        with jax.ensure_compile_time_eval():
            numbers = np.arange(x.size, dtype=np.int32).reshape(x.shape)
            first = np.asarray(lax.gather(numbers, np.zeros(starts.shape, np.int32), *options))
    else:  # Covey's own indexing, which has no batches
        shape = jax.eval_shape(lambda a, b: lax.gather(a, b, *options), x, starts).shape
        kept = [
            axis for axis in range(x.ndim) if axis not in dimension_numbers.collapsed_slice_dims
        ]
        for place, axis in zip(dimension_numbers.offset_dims, kept, strict=True):
            first += lax.broadcasted_iota(np.int32, shape, place) * math.prod(x.shape[axis + 1 :])
    strides = [math.prod(x.shape[axis + 1 :]) for axis in axes]
    most = [x.shape[axis] - slice_sizes[axis] for axis in axes]
    shift = sum(
        jnp.clip(starts[..., i].astype(np.int32), 0, most[i]) * strides[i] for i in range(len(axes))
    )
    return first + jnp.expand_dims(shift, dimension_numbers.offset_dims) if axes else first


def _gather(x: Any, starts: Any, *, dimension_numbers: Any, slice_sizes: Any, **_: Any) -> Any:
    return flat_take(x, _places(x, starts, dimension_numbers, slice_sizes))


def _window(x: Any, starts: Sequence[Any], sizes: Sequence[int]) -> Any:
    axes = tuple(range(x.ndim))
    return _places(x, jnp.stack(starts), lax.GatherDimensionNumbers(axes, (), axes), sizes)


def _written(x: Any, places: Any, updates: Any, adds: bool = False) -> Any:
    hits = jnp.ravel(places)[:, None] == np.arange(x.size, dtype=np.int32)[None]
    new = jnp.where(hits, jnp.ravel(updates)[:, None], 0).sum(0).reshape(x.shape).astype(x.dtype)
    return x + new if adds else jnp.where(hits.any(0).reshape(x.shape), new, x)


def _scatter(
    x: Any, starts: Any, updates: Any, *, dimension_numbers: Any, adds: bool = False, **_: Any
) -> Any:
    own = dimension_numbers
    sizes = (updates.shape[axis] for axis in own.update_window_dims)
    single = (*own.inserted_window_dims, *own.operand_batching_dims)
    window = [1 if axis in single else next(sizes) for axis in range(x.ndim)]
    return _written(x, _places(x, starts, lax.GatherDimensionNumbers(*own), window), updates, adds)


def _patches(
    x: Any, filler: Any, sizes: Any, strides: Any, padding: Any, base: Any, apart: Any
) -> Any:
    """Each window over all axes, [*windows, *sizes]."""

    def move(numbers: Any, outside: Any) -> Any:
        widths = [(*ends, n - 1) for ends, n in zip(padding, base, strict=True)]
        whole = np.asarray(lax.pad(numbers, outside, widths))
        spans = [(size - 1) * n + 1 for size, n in zip(sizes, apart, strict=True)]
        steps = tuple(slice(None, None, n) for n in (*strides, *apart))
        return np.lib.stride_tricks.sliding_window_view(whole, spans)[steps]

    return _moved(move, x, np.asarray(filler, x.dtype))


def _pooled(reduce: Callable[..., Any], filler: float, x: Any, **options: Any) -> Any:
    keys = ("window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation")
    return reduce(_patches(x, filler, *map(options.get, keys)), tuple(range(x.ndim, 2 * x.ndim)))


def _convolved(
    x: Any, kernel: Any, *, dimension_numbers: Any, feature_group_count: int, **options: Any
) -> Any:
    x = x.transpose(dimension_numbers.lhs_spec)
    kernel = kernel.transpose(dimension_numbers.rhs_spec)
    ones, groups = (1, 1), feature_group_count
    windows = _patches(
        x,
        0,
        (1, *kernel.shape[1:]),
        (1, kernel.shape[1], *options["window_strides"]),
        ((0, 0), (0, 0), *options["padding"]),
        ones + options["lhs_dilation"],
        ones + options["rhs_dilation"],
    )
    cells, inputs = windows.shape[2 : x.ndim], math.prod(kernel.shape[1:])
    windows = windows.reshape(len(x), groups, -1, inputs)
    found = jnp.einsum("ngci,goi->ngoc", windows, kernel.reshape(groups, -1, inputs))
    return found.reshape(len(x), -1, *cells).transpose(np.argsort(dimension_numbers.out_spec))


def _sorted(*arrays: Any, dimension: int, **_: Any) -> list[Any]:
    """By the first. An element's place is the number of those that come before it."""
    first, *_others = moved = [jnp.moveaxis(x, dimension, -1) for x in arrays]
    a, b = first[..., :, None], first[..., None, :]
    order = np.arange(first.shape[-1], dtype=np.int32)
    earlier = np.broadcast_to(order[None] < order[:, None], (*first.shape, len(order)))
    rank = ((b < a) | ((b == a) & earlier)).sum(-1)
    hits = rank[..., None, :] == np.broadcast_to(order[:, None], earlier.shape)
    return [
        jnp.moveaxis(jnp.where(hits, x[..., None, :], 0).sum(-1).astype(x.dtype), -1, dimension)
        for x in moved
    ]


def _top(x: Any, *, k: int, axis: int = -1, **_: Any) -> list[Any]:
    values, places = _sorted(
        -x, lax.broadcasted_iota(np.int32, x.shape, axis % x.ndim), dimension=axis
    )
    return [lax.slice_in_dim(each, 0, k, axis=axis) for each in (-values, places)]


def _cumulated(x: Any, *, axis: int, reverse: bool) -> Any:
    counted = np.tri(x.shape[axis], dtype=np.float32)
    found = jnp.tensordot(x.astype(np.float32), counted if reverse else counted.T, ((axis,), (0,)))
    return jnp.moveaxis(found, -1, axis).astype(x.dtype)


def _unrolled(
    *given: Any, jaxpr: Any, length: int, num_consts: int, num_carry: int, reverse: bool, **_: Any
) -> Any:
    fixed, rest = given[:num_consts], given[num_consts:]
    carry, rows = rest[:num_carry], rest[num_carry:]
    found = []
    for step in range(length)[:: -1 if reverse else 1]:
        results = jaxpr_as_fun(jaxpr)(*fixed, *carry, *(x[step] for x in rows))
        carry, own = results[:num_carry], results[num_carry:]
        found.append(own)
    return [*carry, *map(jnp.stack, zip(*found[:: -1 if reverse else 1], strict=True))]


def _selected(which: Any, *cases: Any) -> Any:
    if cases[0].dtype == bool:
        return lax.select_n(which, *(x.astype(np.int32) for x in cases)) > 0
    return functools.reduce(
        lambda x, i: jnp.where(which == i, cases[i], x), range(1, len(cases)), cases[0]
    )


def _branched(which: Any, *given: Any, branches: Any, **_: Any) -> Any:
    results = zip(*(jaxpr_as_fun(each)(*given) for each in branches), strict=True)
    return [_selected(which, *cases) for cases in results]


def _split(x: Any, *, sizes: Sequence[Any], axis: int) -> list[Any]:
    return [
        lax.slice_in_dim(x, sum(sizes[:i]), sum(sizes[: i + 1]), axis=axis)
        for i in range(len(sizes))
    ]


def _whole(x: Any) -> Any:
    return x.astype(np.int32)


def _unchanged(*arrays: Any, **_: Any) -> Any:
    return arrays


REWRITES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["optimization_barrier", "stop_gradient", "copy", "copy_p"], _unchanged),
    **dict.fromkeys(["name", "device_put", "reduce_precision"], _unchanged),
    "add_any": lambda a, b: a + b,
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "log1p": lambda x, **_: jnp.log(1 + x),
    "expm1": lambda x, **_: jnp.exp(x) - 1,
    "exp2": lambda x, **_: jnp.exp(x * math.log(2)),
    "erfc": lambda x: 1 - lax.erf(x),
    "tan": lambda x, **_: jnp.sin(x) / jnp.cos(x),
    "square": lambda x: x * x,
    "integer_pow": lambda x, y: (
        functools.reduce(lax.mul, [x if y > 0 else 1 / x] * abs(y)) if y else x * 0 + 1
    ),
    "rem": lambda a, b: a - b * (lax.div(a, b) if a.dtype.kind != "f" else jnp.trunc(a / b)),
    "round": lambda x, **_: jnp.sign(x) * jnp.floor(jnp.abs(x) + 0.5),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "ne": lambda a, b: ~(a == b),
    "xor": lambda a, b: (a | b) & ~(a & b),
    "eq": lambda a, b: _whole(a) == _whole(b),
    "lt": lambda a, b: ~a & b,
    "le": lambda a, b: ~a | b,
    "gt": lambda a, b: a & ~b,
    "ge": lambda a, b: a | ~b,
    "max": lambda a, b: a | b,
    "min": lambda a, b: a & b,
    "select_n": _selected,
    "argmax": lambda x, axes, **_: _whole(x).argmax(*axes),
    "argmin": lambda x, axes, **_: (-x.astype(np.float32)).argmax(*axes),
    **dict.fromkeys(["reduce_or", "reduce_max"], lambda x, axes, **_: _whole(x).sum(axes) > 0),
    **dict.fromkeys(["reduce_and", "reduce_min"], lambda x, axes, **_: _whole(~x).sum(axes) == 0),
    "squeeze": lambda x, dimensions: x.reshape(
        [n for i, n in enumerate(x.shape) if i not in dimensions]
    ),
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions).reshape(new_sizes),
    "stack": lambda *arrays, axis: jnp.concatenate(
        [jnp.expand_dims(x, axis) for x in arrays], axis
    ),
    "unstack": lambda x, axis: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])],
    "tile": lambda x, reps: _moved(lambda numbers: np.tile(numbers, reps), x),
    "split": _split,
    "slice": lambda x, **options: _moved(lambda numbers: lax.slice_p.bind(numbers, **options), x),
    "rev": lambda x, dimensions: _moved(lambda numbers: np.flip(numbers, dimensions), x),
    "pad": lambda x, filler, padding_config: _moved(
        lambda a, b: lax.pad(a, b, padding_config), x, filler
    ),
    "gather": _gather,
    "dynamic_slice": lambda x, *starts, slice_sizes: flat_take(x, _window(x, starts, slice_sizes)),
    "dynamic_update_slice": lambda x, new, *starts: _written(x, _window(x, starts, new.shape), new),
    "scatter": _scatter,
    "scatter-add": functools.partial(_scatter, adds=True),
    "dot_general": _matmul,
    "conv_general_dilated": _convolved,
    "reduce_window_sum": functools.partial(_pooled, jnp.sum, 0),
    "reduce_window_max": functools.partial(_pooled, jnp.max, -np.inf),
    "reduce_window_min": functools.partial(_pooled, jnp.min, np.inf),
    "cumsum": _cumulated,
    "sort": _sorted,
    "top_k": _top,
    "scan": _unrolled,
    "cond": _branched,
}
