"""Which observations are pictures, and which of their axes are channels."""

from typing import Literal

import numpy as np
from gymnasium.spaces import Box

from covey.errors import UsageError
from covey.spec import Image

Channels = Literal["auto", "first", "last", "none"]

_LEAST_SIDE = 5  # anything narrower is taken as a vector
_LEAST_FLOAT_SIDE = 32  # a smaller matrix of floats is more often a table


class UnknownChannelsError(UsageError):
    pass


def image_of(space: Box, channels: Channels, name: str) -> Image | None:
    shape = space.shape
    if channels == "none" or len(shape) not in (2, 3, 4):
        return None
    if len(shape) == 2:
        is_table = channels == "auto" and space.dtype != np.uint8
        fits, last = min(shape) >= (_LEAST_FLOAT_SIDE if is_table else _LEAST_SIDE), False
    else:  # a fourth axis comes first, and holds frames
        last = _is_last(shape[-3:], name) if channels == "auto" else channels == "last"
        fits = min(shape[-3:-1] if last else shape[-2:]) >= _LEAST_SIDE
    if not fits:
        return None
    low, high = float(space.low.min()), float(space.high.max())
    if not (space.is_bounded() and 0 < high - low < 1e30):
        low, high = 0.0, 1.0
    height, width, trailing = shape[-3:] if last else (*shape[-2:], 1)
    return Image(height, width, trailing, low, high)


def _is_last(shape: tuple[int, ...], name: str) -> bool:
    first, middle, last = shape
    if min(middle, max(first, last)) < _LEAST_SIDE:
        return True  # too small for a picture either way
    if (first < _LEAST_SIDE) != (last < _LEAST_SIDE):
        return last < _LEAST_SIDE
    if (first == middle) != (middle == last):
        return first == middle  # the two equal axes are a square picture
    raise UnknownChannelsError(
        f"The {name} has shape {shape}, and its channels could be the first axis or the last."
        " Say which with --image-channels first or last, or use none if it is no picture."
    )
