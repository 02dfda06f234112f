"""Images that tell a policy too little: with a faint range, or never drawn anew."""

from collections.abc import Iterator, Sequence

import numpy as np

from covey.envs.spaces.translation import Spaces

_HARDLY = 1 / 8  # of an image's declared range
_STILL_STEPS = 50


class Ranges:
    def __init__(self, spaces: Spaces, is_standardized: bool) -> None:
        self._spaces, self._is_standardized = spaces, is_standardized
        self._low = [np.inf] * len(spaces.spec.observation)
        self._high = [-np.inf] * len(spaces.spec.observation)
        self._steps, self._may_be_still = 0, any(field.image for field in spaces.spec.observation)

    def include(self, arrays: Sequence[np.ndarray]) -> None:
        """An array for each field, with any first axes."""
        for index, field in enumerate(self._spaces.spec.observation):
            if field.image and np.size(arrays[index]):
                self._low[index] = min(self._low[index], float(np.min(arrays[index])))
                self._high[index] = max(self._high[index], float(np.max(arrays[index])))

    def compare(
        self, before: Sequence[np.ndarray], after: Sequence[np.ndarray], steps: int
    ) -> None:
        """The observations around some steps that ended no episode."""
        self._steps += steps
        self._may_be_still = self._may_be_still and all(map(np.array_equal, before, after))

    def warnings(self) -> Iterator[str]:
        """An unused range matters only in an image that is scaled by its bounds."""
        if self._may_be_still and self._steps >= _STILL_STEPS:
            yield (
                f"None of {self._steps:,} steps changed the observation, so the policy sees nothing"
                " of what it does. An environment that draws only when it is told to render needs"
                " --env-arg render_mode=rgb_array."
            )
        for index, field in enumerate(self._spaces.spec.observation):
            low, high, image = self._low[index], self._high[index], field.image
            if (
                image
                and not self._is_standardized
                and 0 < high - low < _HARDLY * (image.high - image.low)
            ):
                yield (
                    f"The {self._spaces.field_name(index)} is read as an image with values from"
                    f" {image.low:g} to {image.high:g}, but only {low:g} to {high:g} were seen, so"
                    " its differences are faint and learning may fail. Add"
                    " --normalize-observations. If it holds codes and is no picture, MultiDiscrete"
                    " makes one-hots of them."
                )
