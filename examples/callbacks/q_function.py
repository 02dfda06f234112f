"""Plot SAC's Q-function on Pendulum as it trains, into the run's folder."""

import argparse
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import covey

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=30_000)
steps = parser.parse_args().steps

angle, speed = np.meshgrid(np.linspace(-np.pi, np.pi, 61), np.linspace(-8, 8, 61))
states = np.stack([np.cos(angle), np.sin(angle), speed], axis=-1).reshape(-1, 3)
torques = np.linspace(-2, 2, 5)


def plot(run: covey.Run) -> None:
    q = covey.load_q(run)
    path = run.path / f"q-{q.step:06d}.png"
    if path.exists():
        return
    values = np.stack([q(states, np.full((len(states), 1), torque)) for torque in torques])
    figure = Figure((10, 3.8), layout="constrained")
    figure.suptitle(f"After {q.step:,} steps")
    panels = [
        ("Q of the best torque", values.max(0), "viridis"),
        ("That torque", torques[values.argmax(0)], "coolwarm"),
    ]
    for axes, (title, shown, colours) in zip(figure.subplots(1, 2), panels, strict=True):
        figure.colorbar(axes.pcolormesh(angle, speed, shown.reshape(angle.shape), cmap=colours))
        axes.set(title=title, xlabel="angle from upright", ylabel="angular speed")
    figure.savefig(path)


def watch(record: dict[str, Any], run: covey.Run) -> None:
    plot(run)  # it reads the latest checkpoint, so there is a picture for each


period = steps // 6
plot(
    covey.train(
        "sac", "Pendulum-v1", steps=steps, checkpoint_every=period, log_every=period, callback=watch
    )
)
