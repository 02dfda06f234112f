"""Where an episode's frames go: a window, an MP4 or a GIF."""

import os
from fractions import Fraction
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from covey.errors import UsageError
from covey.results.output import MARK


class Screen(Protocol):
    def show(self, frame: np.ndarray, rate: float) -> None:
        """One frame, [H, W, 3] of uint8, of so many a second."""

    def close(self) -> None: ...


class Window:
    def __init__(self, title: str) -> None:
        os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
        import pygame

        self._pygame, self._title, self._clock = pygame, title, pygame.time.Clock()
        self._surface: Any = None

    def show(self, frame: np.ndarray, rate: float) -> None:
        pygame = self._pygame
        picture = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        picture = pygame.transform.scale_by(picture, max(480 // max(picture.get_size()), 1))
        if self._surface is None:
            try:
                self._surface = pygame.display.set_mode(picture.get_size())
            except pygame.error as error:
                raise UsageError(f"No window opens here: {error}. Use --video FILE.") from None
            pygame.display.set_caption(self._title)
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt
        self._surface.blit(picture, (0, 0))
        pygame.display.flip()
        self._clock.tick(rate)

    def close(self) -> None:
        self._pygame.display.quit()


class Mp4:
    def __init__(self, path: Path) -> None:
        import av

        self._av, self._file = av, av.open(str(path), "w")
        self._file.metadata["comment"] = MARK
        self._stream: Any = None

    def show(self, frame: np.ndarray, rate: float) -> None:
        if self._stream is None:
            self._stream = self._file.add_stream("libx264", Fraction(rate).limit_denominator(100))
            # Players want yuv420p, whose sides must be even.
            self._stream.height, self._stream.width = (side + side % 2 for side in frame.shape[:2])
            self._stream.pix_fmt = "yuv420p"
        self._file.mux(self._stream.encode(self._av.VideoFrame.from_ndarray(frame, "rgb24")))

    def close(self) -> None:
        if self._stream is not None:
            self._file.mux(self._stream.encode())
        self._file.close()


class Gif:
    def __init__(self, path: Path) -> None:
        self._path, self._frames, self._rate = path, list[Any](), 0.0

    def show(self, frame: np.ndarray, rate: float) -> None:
        from PIL import Image

        self._frames.append(Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE))
        self._rate = rate

    def close(self) -> None:
        if self._frames:
            first, *rest = self._frames
            milliseconds = 10 * round(100 / self._rate)  # the format counts in hundredths
            first.save(
                self._path,
                save_all=True,
                append_images=rest,
                duration=milliseconds,
                loop=0,
                comment=MARK,
            )
