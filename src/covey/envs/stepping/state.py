"""An environment's own state, from `get_state`, as bytes. Nothing is pickled."""

import base64
import json
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from covey.errors import UsageError


def packed(state: Any) -> np.ndarray:
    """The length of a JSON outline, that outline, and then the arrays' contents."""
    contents: list[bytes] = []

    def outline(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray) or hasattr(value, "__array__"):
            array = np.asarray(value)
            if array.dtype.kind not in "OV":
                contents.append(array.tobytes())
                kind = "scalar" if isinstance(value, np.generic) else "array"
                return [kind, array.dtype.str, array.shape, len(contents[-1])]
        elif value is None or isinstance(value, str | int | float):
            return value
        elif isinstance(value, Mapping):
            return ["dict", *(outline(part) for item in value.items() for part in item)]
        elif isinstance(value, bytes):
            return ["bytes", base64.b64encode(value).decode()]
        elif isinstance(value, deque):
            return ["deque", value.maxlen, *map(outline, value)]
        elif isinstance(value, list | tuple | set):
            kind = next(name for name, made in _CONTAINERS.items() if isinstance(value, made))
            return [kind, *map(outline, value)]
        raise UsageError(
            f"get_state gave a {type(value).__name__}, and a state may hold only arrays, numbers"
            " and text, in dicts, lists and tuples. For a generator, give its bit_generator.state."
        )

    text = json.dumps(outline(state), separators=(",", ":")).encode()
    return np.frombuffer(b"".join([len(text).to_bytes(8), text, *contents]), np.uint8)


def unpacked(data: np.ndarray) -> Any:
    """A new value each time, so that the environment may change it."""
    content = data.tobytes()
    end = 8 + int.from_bytes(content[:8])

    def built(outline: Any) -> Any:
        nonlocal end
        match outline:
            case ["array" | "scalar" as kind, dtype, shape, size]:
                array = np.ndarray(shape, dtype, bytearray(content[end : (end := end + size)]))
                return array if kind == "array" else array[()]
            case ["dict", *parts]:
                values = list(map(built, parts))
                return dict(zip(values[::2], values[1::2], strict=True))
            case ["bytes", text]:
                return base64.b64decode(text)
            case ["deque", limit, *parts]:
                return deque(map(built, parts), limit)
            case [kind, *parts]:
                return _CONTAINERS[kind](map(built, parts))
        return outline

    return built(json.loads(content[8:end]))


_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set}


def rebased(state: Any, old: Any, new: Any) -> Any:
    """A state for an environment with other arguments, given a first state of each.

    An entry in which those two differ follows from the arguments, and so takes the new value.
    """
    if all(isinstance(x, dict) for x in (state, old, new)) and old.keys() == new.keys():
        return {k: rebased(x, old[k], new[k]) if k in old else x for k, x in state.items()}
    kinds = {(type(x), len(x)) if isinstance(x, list | tuple) else None for x in (state, old, new)}
    if len(kinds) == 1 and None not in kinds:
        return type(state)(map(rebased, state, old, new))
    return state if np.array_equal(packed(old), packed(new)) else new
