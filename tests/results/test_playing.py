import ctypes.util
import json
from pathlib import Path

import numpy as np
import pytest

import covey
from covey.envs.sources.factory import EnvFactory
from covey.results.judging.playing import _drawing

import harness
import probes

av = pytest.importorskip("av")


class Fading(probes.Counting):
    """Its picture's grey tells the step. Its sides are odd."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}

    def __init__(self, render_mode=None, fps=20):
        super().__init__(length=6)
        self.render_mode, self.metadata = render_mode, self.metadata | {"render_fps": fps}

    def render(self):
        assert self.render_mode == "rgb_array"
        return np.full((33, 47, 3), 30 * self.shown[1], np.uint8)


def frames(path):
    with av.open(path) as file:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in file.decode(video=0)]


@pytest.mark.parametrize("name", ["clip.mp4", "new folder/clip.GIF"])
@pytest.mark.parametrize(("fps", "every"), [(20, 1), (100, 2)])
def test_a_video_has_every_episode_at_its_true_speed(name, fps, every):
    result = covey.play(lambda _: 0, Fading, video=name, episodes=2, env_arg={"fps": fps})
    assert result.lengths == [6, 6]
    times, pictures = zip(*frames(name), strict=True)
    assert [p.mean() for p in pictures] == pytest.approx([*range(0, 181, 30 * every)] * 2, abs=4)
    assert np.diff(times) == pytest.approx(every / fps)


def test_a_window_shows_the_frames(monkeypatch):
    import pygame

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    shown = []
    monkeypatch.setattr(
        pygame.display, "flip", lambda: shown.append(pygame.display.get_surface().get_at((9, 9)).r)
    )
    covey.play(lambda _: 0, Fading)
    assert shown == [*range(0, 181, 30)]


class Failing(Fading):
    def render(self):
        return super().render() if self.shown[1] < 3 else 1 / 0


@pytest.mark.parametrize(
    ("env", "video", "message"),
    [
        (probes.Match, "clip.mp4", "renders no picture.*render_modes"),
        (Failing, "clip.mp4", "(?s)Rendering.*ZeroDivisionError"),
        (Failing, "clip.gif", "(?s)Rendering.*ZeroDivisionError"),
        (Fading, "clip.avi", r"should end in \.mp4 or \.gif"),
        (Fading, None, "no display.*--video"),
    ],
)
def test_what_cannot_be_shown_is_refused_and_leaves_no_file(env, video, message, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(covey.CoveyError, match=message):
        covey.play(lambda _: 0, env, video=video)
    assert not list(Path().iterdir())


def test_the_camera_follows_a_robot_unless_one_is_chosen():
    def camera(**arguments):
        env = _drawing(EnvFactory("Hopper-v5", arguments), "rgb_array").unwrapped
        return env.mujoco_renderer.camera_id, env.model.camera("track").id

    assert camera() == (0, 0)
    assert camera(camera_id=-1) == (-1, 0)


def film(env, algorithm="ppo", **environ):
    harness.train(env, "run", algorithm, steps=1, eval_episodes=0)
    plain = {k: v for k, v in harness.CHILD_ENV.items() if k not in ("DISPLAY", "MUJOCO_GL")}
    line = "play run --video clip.mp4 --max-episode-steps 9 --json"
    return harness.start(*line.split(), env=plain | environ).communicate()


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Hopper-v5", "ALE/Pong-v5", "mpe2.simple_push_v3"])
def test_real_environments_are_filmed_with_no_display(env):
    if env == "Hopper-v5" and not ctypes.util.find_library("EGL"):
        pytest.skip("MuJoCo needs EGL")
    out, err = film(env, "mappo" if "mpe" in env else "ppo")
    assert out, err
    assert json.loads(out)["video"] == "clip.mp4"
    (_, first), *_, (_, last) = frames("clip.mp4")
    assert first.std() > 5
    assert (first != last).any()


@pytest.mark.slow
def test_a_missing_graphics_library_is_named_with_its_cure():
    _, err = film("Hopper-v5", MUJOCO_GL="egl", __EGL_VENDOR_LIBRARY_FILENAMES="/nowhere.json")
    assert "MuJoCo cannot draw" in err
    assert "apt install libegl1" in err
    assert [path.name for path in Path().iterdir()] == ["run"]
