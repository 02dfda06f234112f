"""The checks of all that an environment gives. A value passes if it can have only one meaning."""

import numbers
import reprlib
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Space

from covey.errors import RunError, UsageError
from covey.spec import Field

OLD_INTERFACE = """\
To adapt an environment written for the old Gym, subclass gymnasium.Env, use gymnasium.spaces, and:
  reset(self, *, seed=None, options=None) returns (observation, info)
  step(self, action) returns (observation, reward, terminated, truncated, info)
where `truncated` marks a time limit and `terminated` any other end.
Or add --wrapper covey.parts:old_gym. Every end then counts as a termination."""

_INT32 = np.iinfo(np.int32)
_NUMBERS = [np.dtype(code) for code in "?bBhHiIlLqQefd"]


class MisfitError(UsageError):
    """What is wrong with a value, and the cure. Whoever knows the seed and the step adds them."""


class FaultError(RunError):
    """A misfit, with its place in an episode."""


def carrier(space: Space) -> str:
    """The dtype that a leaf's values travel in. JAX would wrap 64-bit integers into 32 bits."""
    if isinstance(space, Box) and space.dtype in (np.int64, np.uint64):
        is_wide = space.low.min(initial=0) < _INT32.min or space.high.max(initial=0) > _INT32.max
        return "float64" if is_wide else str(space.dtype)
    return str(space.dtype)


class FieldCheck:
    """For one leaf of an observation. An array with its `shape` and a `safe` dtype needs none."""

    def __init__(self, space: Space, field: Field, name: str) -> None:
        self.shape, self._space, self._field, self._name = field.shape, space, field, name
        declared = self._declared = np.dtype(space.dtype)
        self._whole, self.safe = declared.kind != "f", frozenset(_NUMBERS)
        is_bytes = declared == np.uint8 and np.all(getattr(space, "high", 0) == 255)
        self._is_picture = is_bytes and len(field.shape) >= 2
        self._low: Any
        self._high: Any
        if field.choices:
            self._low = np.reshape(field.starts, field.shape)
            self._high = self._low + np.reshape(field.choices, field.shape) - 1
            self.safe = frozenset()
        elif self._whole:
            held: Any = np.dtype(np.int32) if field.dtype in ("int64", "uint64") else declared
            limits = None if held.kind == "b" else np.iinfo(held)
            self._low, self._high = (limits.min, limits.max) if limits else (0, 1)
            self.safe = frozenset(dtype for dtype in _NUMBERS if np.can_cast(dtype, held))
        is_one_category = field.choices and not field.shape
        self._categories = range(self._low, self._high + 1) if is_one_category else range(0)

    def __call__(self, value: Any, terminal: bool = False) -> Any:
        """The value, in a form that loses nothing when it is written to the field's array."""
        if type(value) in (int, np.int64) and int(value) in self._categories:
            return value
        try:
            return self._checked(value)
        except MisfitError as misfit:
            if not terminal:
                raise
            # Nothing is learned from a termination's observation, so a placeholder will do.
            placeholder = np.zeros(self.shape, self._field.dtype)
            try:
                placeholder[...] = 0 if value is None else value
            except (TypeError, ValueError, OverflowError):
                raise misfit from None
            return placeholder

    def _checked(self, value: Any) -> np.ndarray:
        array = as_numbers(value)
        if array is None:
            cure = " Only a termination may have None as its observation." * (value is None)
            raise MisfitError(
                f"The {self._name} is {shown(value)}, but its space is {self._space}."
                + (cure or f" Return numbers in the shape {self.shape}.")
            )
        if array.shape != self.shape:
            if not array.size == self._field.size == 1:
                raise MisfitError(
                    f"The {self._name} has shape {array.shape}, but its space says {self.shape}."
                    " Reshape or pad it, or correct the space."
                )
            array = array.reshape(self.shape)
        if array.dtype in self.safe or not self._whole:
            return array
        if array.dtype.kind == "f":
            array = self._rounded(array)
        if (outside := (array < self._low) | (array > self._high)).any():
            raise self._outside(array, outside)
        return array

    def _rounded(self, array: np.ndarray) -> np.ndarray:
        whole = np.rint(array)
        with np.errstate(invalid="ignore"):
            lost = ~(np.abs(array - whole) <= 1e-5)
        if not lost.any():
            return whole
        if self._is_picture and np.isfinite(array).all() and array.max() > 1:
            return np.trunc(array)  # as after a resize, where a fraction of a level means nothing
        cure = "Declare a Box with dtype=np.float32, or round the value."
        if not np.isfinite(array).all():
            cure = "Give a finite value."
        raise MisfitError(
            f"{self._element(array, lost)}, which its space's {self._declared} cannot hold. {cure}"
        )

    def _outside(self, array: np.ndarray, outside: np.ndarray) -> MisfitError:
        low, high = (np.broadcast_to(x, self.shape)[outside][0] for x in (self._low, self._high))
        if self._field.choices:
            reason = f"but its space, {self._space}, has only {low} to {high} there."
            cure = "Correct the value, or the space's size or start."
        else:
            reason = f"but its space, {self._space}, can carry only {low} to {high}."
            cure = "Give the Box bounds and a dtype that hold the value."
        return MisfitError(f"{self._element(array, outside)}, {reason} {cure}")

    def _element(self, array: np.ndarray, marked: np.ndarray) -> str:
        index = np.argwhere(marked)[0].tolist()
        return f"The {self._name}{index or ''} is {array[tuple(index)]!s}"


_SEVERAL_REWARDS = (
    " Return their sum, or another single score. If they are several agents', give each a part of"
    " Tuple spaces, and train with mappo, ippo or qmix."
)


def reward(value: Any, name: str = "reward") -> float:
    if isinstance(value, float | int | np.floating):
        return float(value)
    array = as_numbers(value)
    if array is None or array.size != 1:
        raise MisfitError(
            f"The {name} is {shown(value)}, and should be one number."
            + (_SEVERAL_REWARDS if array is not None else "")
        )
    return float(array.item())


def flag(value: Any, name: str) -> bool:
    if value is None or isinstance(value, np.bool_ | int | np.integer):
        return bool(value)
    if isinstance(value, Mapping | list | tuple) and not value:
        return False
    array = as_numbers(value)
    if array is None or array.size != 1 or array.item() not in (0, 1):
        several = array is not None and array.size > 1
        raise MisfitError(
            f"The flag {name} is {shown(value)}, and should be True or False."
            + (" Reduce it with any() or all()." if several else f" {_ORDER}")
        )
    return bool(array.item())


_ORDER = "A step returns (observation, reward, terminated, truncated, info), in that order."


def info(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, bool | np.bool_):
        raise MisfitError(f"The info is {value}, and should be a dict. {_ORDER}")
    return value if isinstance(value, Mapping) else {}


def signal(key: str, info: Mapping[Any, Any]) -> float:
    """An info value to learn from. A step without it, or with None, counts as 0."""
    value = info.get(key)
    array = as_numbers(0.0 if value is None else value)
    if array is None or array.size != 1 or beyond(array, 1e19).any():
        raise MisfitError(
            f"The algorithm learns from info[{key!r}], which is {shown(value)}. It should be one"
            " finite number."
        )
    return float(array.item())


def returned(values: Any, count: int) -> Any:
    """What `reset` or `step` gave, which should be 2 or 5 values."""
    if not isinstance(values, tuple | list) or len(values) != count:
        given = f"{len(values)} values" if isinstance(values, tuple) else shown(values)
        method = "reset" if count == 2 else "step"
        raise MisfitError(f"Its {method} returned {given}, not {count} values.\n{OLD_INTERFACE}")
    return values


def beyond(array: np.ndarray, limit: float = np.inf) -> np.ndarray:
    """Which elements are NaN, infinite, or not smaller in size than the limit."""
    return ~(np.abs(array) < np.float64(limit))


def shown(value: Any) -> str:
    if isinstance(value, np.ndarray) and value.size > 4:
        return f"an array of {value.dtype} with shape {value.shape}"
    return " ".join(reprlib.repr(value).split())


def as_numbers(value: Any) -> np.ndarray | None:
    """As an array of real numbers, or None if it is no such thing."""
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O" and all(map(_is_number, array.flat)):
            array = array.astype(np.float64)
    except (TypeError, ValueError, RuntimeError):  # a tensor with a gradient raises the last
        return np.asarray(float(value)) if _is_number(value) else None
    return array if array.dtype.kind in "biuf" else None


def _is_number(value: Any) -> bool:
    is_scalar = not isinstance(value, Sized) or getattr(value, "ndim", None) == 0
    return isinstance(value, numbers.Real) or (is_scalar and hasattr(value, "__float__"))


def hidden_by_constant(rewards: Any) -> str | None:
    """Why rewards cannot be learned from. A constant with rounding errors is no such case."""
    rewards = np.asarray(rewards, np.float64)
    spread, size = np.ptp(rewards), abs(rewards.flat[0])
    if not (size * 2**-44 < spread < size * 2**-19 and len(np.unique(rewards)) > 5):
        return None
    return (
        f"the rewards differ by only {spread:.3g} around {rewards.flat[0]:.3g}, which is lost in"
        " the 32 bits that they are learned in. Take the constant off."
    )
