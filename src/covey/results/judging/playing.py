"""`play`: watch episodes in a window, or film them."""

import ctypes.util
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from covey.acting.policy import Policy
from covey.envs.sources.factory import EnvFactory
from covey.errors import CoveyError, UnknownArgumentError, UsageError, missing_extra, user_code
from covey.processes.children import in_process
from covey.results.judging.evaluation import Evaluation, watched
from covey.results.judging.screens import Gif, Mp4, Screen, Window
from covey.results.judging.trial import Trial
from covey.results.output import whole
from covey.results.settings import PlaySettings
from covey.system.imports import require

MOST_FRAMES = 50  # a second; a faster environment shows every second or third step

_HOW_TO_RENDER = (
    'Give it metadata = {"render_modes": ["rgb_array"]}, a render_mode argument, and a render()'
    " that returns a picture: uint8, height × width × 3."
)


def play(
    policy: Policy | Callable[[Any], Any] | str | os.PathLike[str],
    env: Any = None,
    **options: Any,
) -> Evaluation:
    """As `evaluate`, in a window, and by default for one episode.

    With `video`, it writes that MP4 or GIF file instead, and needs no display.
    """
    settings = PlaySettings(env=env, **options)
    require("Playing", "video", "av", "PIL", "pygame")
    if settings.video is None and not _has_display():
        raise UsageError("There is no display to open a window on. Use --video FILE.mp4 or .gif.")
    with ExitStack() as stack:
        path = settings.video and stack.enter_context(whole(settings.video, [".mp4", ".gif"]))
        stack.enter_context(_graphics())
        trial = Trial.of(policy, settings).in_one_scenario()
        with trial.building(), in_process(building=True), closing(trial.factory()) as plain:
            modes = plain.metadata.get("render_modes") or ["rgb_array"]
        if "rgb_array" not in modes and "human" in modes and not path:
            return watched(trial, lambda: _drawing(trial.factory, "human"))
        if "rgb_array" not in modes:
            raise UsageError(f"{trial.factory.name} cannot render a picture. {_HOW_TO_RENDER}")
        name = trial.factory.name
        screen = (Gif if path.suffix == ".gif" else Mp4)(path) if path else Window(name)
        with closing(screen):
            return watched(
                trial, lambda: _Watched(_drawing(trial.factory, "rgb_array"), screen, name)
            )


def _drawing(factory: EnvFactory, mode: str) -> gym.Env:
    try:
        env = replace(factory, arguments={**factory.arguments, "render_mode": mode})()
    except UnknownArgumentError as error:
        if error.key != "render_mode":
            raise
        return factory()  # its `render` may need no mode
    renderer = getattr(env.unwrapped, "mujoco_renderer", None)
    if renderer and renderer.camera_id == -1 and "camera" not in " ".join(factory.arguments):
        # Gymnasium 1.4 leaves the camera standing, and a robot soon walks out of the picture.
        cameras = map(renderer.model.camera, range(renderer.model.ncam))
        renderer.camera_id = next((each.id for each in cameras if each.name == "track"), -1)
    return env


class _Watched(gym.Wrapper):
    def __init__(self, env: gym.Env, screen: Screen, name: str) -> None:
        super().__init__(env)
        rate = env.metadata.get("render_fps") or 30
        self._screen, self._name, self._every = screen, name, math.ceil(rate / MOST_FRAMES)
        self._rate, self._steps = rate / self._every, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result = self.env.reset(seed=seed)
        self._steps = 0
        self._show()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._steps += 1
        if self._steps % self._every == 0:
            self._show()
        return result

    def _show(self) -> None:
        self._screen.show(self._frame(), self._rate)

    def _frame(self) -> np.ndarray:
        with user_code(f"Rendering {self._name}"):
            try:
                frame: Any = self.env.render()
            except NotImplementedError:
                frame = None
            except gym.error.DependencyNotInstalled:
                raise missing_extra(f"Rendering {self._name}", "video") from None
        if np.ndim(frame) != 3 or np.shape(frame)[2] not in (3, 4) or frame.dtype != np.uint8:
            given = f"{frame.dtype}, {frame.shape}" if hasattr(frame, "dtype") else repr(frame)[:40]
            raise UsageError(f"{self._name} renders no picture, but {given}. {_HOW_TO_RENDER}")
        return np.ascontiguousarray(frame[..., :3])


def _has_display() -> bool:
    names = ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER")
    return sys.platform != "linux" or any(map(os.environ.get, names))


@contextmanager
def _graphics() -> Iterator[None]:
    """MuJoCo draws with OpenGL, and must be told how where there is no display."""
    chosen = sys.platform == "linux" and not {"DISPLAY", "MUJOCO_GL"} & os.environ.keys()
    if chosen:
        found = (name.lower() for name in ("EGL", "OSMesa") if ctypes.util.find_library(name))
        os.environ["MUJOCO_GL"] = next(found, "disabled")
    try:
        yield
    except CoveyError as error:
        if "mujoco" not in str(error) or not str(error).startswith(("Rendering", "Building")):
            raise
        if not any(word in str(error) for word in ("GL", "OSMesa", "render")):
            raise
        raise UsageError(
            f"MuJoCo cannot draw with MUJOCO_GL={os.environ.get('MUJOCO_GL', 'glfw')}:"
            f" {str(error).splitlines()[-1]}\nWith no display it needs EGL or OSMesa. On Debian or"
            " Ubuntu, run: apt install libegl1 libegl-mesa0 libgl1-mesa-dri"
        ) from None
    finally:
        if chosen:
            del os.environ["MUJOCO_GL"]
