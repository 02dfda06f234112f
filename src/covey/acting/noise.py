"""Exploration noise that is correlated in time (Eberhard et al. 2023).

Its value depends only on the seed, the environment and the step, so a resume needs no state.
"""

import functools
from collections.abc import Sequence

import numpy as np

from covey import seeds
from covey.seeds import Purpose

SPAN = 1024  # steps that are drawn together, and so the longest correlation


class ColoredNoise:
    def __init__(self, seed: int, envs: Sequence[int], color: float) -> None:
        """Its power falls as frequency to the power of -`color`."""
        self._seed, self._envs, self._color = seed, envs, color
        self._span = functools.lru_cache(maxsize=1)(self._drawn)

    def rows(self, start: int, length: int, size: int) -> np.ndarray:
        """From that step on, [length, envs, size]. Each number alone is uniform in (0, 1)."""
        spans = range(start // SPAN, (start + length - 1) // SPAN + 1)
        return np.concatenate(
            [
                self._span(n, size)[max(start - n * SPAN, 0) : start + length - n * SPAN]
                for n in spans
            ]
        )

    def _drawn(self, number: int, size: int) -> np.ndarray:
        from scipy.special import ndtr  # it would lengthen the start of every worker

        rngs = (seeds.generator(self._seed, Purpose.NOISE, env, number) for env in self._envs)
        white = np.stack([rng.standard_normal((SPAN, size)) for rng in rngs], axis=1)
        frequency = np.maximum(np.abs(np.fft.fftfreq(SPAN)), 1 / SPAN)
        power = frequency**-self._color
        gain = np.sqrt(power / power.mean())[:, None, None]  # which keeps the variance at 1
        normal = np.fft.ifft(gain * np.fft.fft(white, axis=0), axis=0).real
        return ndtr(normal).clip(2**-24, 1 - 2**-24).astype(np.float32)
