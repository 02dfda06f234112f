"""Vehicles, robots and games."""

import math
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from .task import Task, box, clip, fields

MOVES = {"north": (0, 1), "east": (1, 0), "south": (0, -1), "west": (-1, 0)}


class Ferry(Task):
    """Come to rest at a berth. Only that changes the reward, and exploration never gets there."""

    limit = 80
    spaces = box([-500, -500, -10, -10], [500, 500, 10, 10]), box([-1, -1], [1, 1])

    def start(self) -> None:
        self.place, self.speed = self.rng.uniform([120, -60], [180, 60]), np.zeros(2)

    def read(self) -> Any:
        return *self.place, *self.speed

    def move(self, action: Any) -> float:
        self.speed = 0.85 * self.speed + 0.7 * action
        self.place = self.place + self.speed
        self.over = math.hypot(*self.place) < 5 and math.hypot(*self.speed) < 1
        self.info = {"berthed": float(self.over)}
        return 100 * self.over - 1


class LaneKeeper(Task):
    """Stay within a metre of the lane's middle. The offset is stored as a whole number of metres,
    and so reads 0.
    """

    spaces = box([-1, -30, 40], [1, 30, 120]), Discrete(3)

    def start(self) -> None:
        self.offset, self.degrees, self.kmh = self.rng.uniform([-0.8, -1, 60], [0.8, 1, 100])

    def read(self) -> Any:
        return self.offset if self.mended else int(self.offset), self.degrees, self.kmh

    def move(self, action: Any) -> float:
        self.degrees = 0.7 * self.degrees + 0.8 * (action - 1) + self.rng.normal(0, 0.2)
        slide = self.kmh / 36 * math.radians(self.degrees) + self.rng.normal(0, 0.05)
        self.offset = clip(self.offset + slide, -0.95, 0.95)
        return 1 - abs(self.offset)


class Picker(Task):
    """Fetch items from a grid of shelves. The name of one direction is misspelt, so it is not
    found among the moves and the robot stays put.
    """

    limit = 50
    spaces = fields(robot=([0, 0], [4, 4]), to_item=([-4, -4], [4, 4])), Discrete(4)

    def start(self) -> None:
        self.robot, self.item = self.rng.integers(0, 5, (2, 2))

    def read(self) -> Any:
        return {"robot": self.robot, "to_item": self.item - self.robot}

    def move(self, action: Any) -> float:
        name = ("north", "east", "south", "west" if self.mended else "West")[action]
        self.robot = (self.robot + MOVES.get(name, (0, 0))).clip(0, 4)
        if found := (self.robot == self.item).all():
            self.item = self.rng.integers(0, 5, 2)
        return found - 0.02 * np.abs(self.item - self.robot).sum()


class Cruise(Task):
    """Hold a set speed over hills. It is trained on `cruise_cost`, which lacks its minus sign."""

    spaces = box([0, 50, -10], [200, 120, 10]), box(-1, 1)

    def start(self) -> None:
        self.kmh, self.wanted, self.slope = self.rng.uniform([60, 60, -2], [110, 110, 2])

    def read(self) -> Any:
        return self.kmh, self.wanted, self.slope

    def move(self, action: Any) -> float:
        pull = 4 * float(action[0]) - 0.35 * self.slope - 1e-4 * self.kmh**2
        self.kmh, self.slope = clip(self.kmh + pull, 0, 200), self.drift(self.slope, 0, 0.5)
        self.info = {"error": abs(self.kmh - self.wanted)}
        return -self.info["error"]


def cruise_cost(action: Any, info: dict[str, float]) -> float:
    return info["error"] + 0.5 * float(action[0]) ** 2


class Trolley(Task):
    """Stop a trolley at a mark. Its place is observed, and its speed is not."""

    limit = 60
    spaces = box([-10, -2], [10, 2]), box(-200, 200)

    def start(self) -> None:
        self.place, self.speed, self.mark = self.rng.uniform([-4, -1.5, -2], [4, 1.5, 2])

    def read(self) -> Any:
        return self.place, self.mark

    def move(self, action: Any) -> float:
        self.speed += 0.5 * float(action[0]) / 200
        self.place += 0.5 * self.speed
        if abs(self.place) > 10:
            self.place, self.speed = math.copysign(10, self.place), 0.0
        return -abs(self.place - self.mark)


class Drone(Task):
    """Climb to 10 m and hover. Every step costs, and a crash is free."""

    spaces = box([-5, -20], [60, 20]), box(0, 20)

    def start(self) -> None:
        self.height, self.climb = self.rng.uniform(1, 4), 0.0

    def read(self) -> Any:
        return self.height, self.climb

    def move(self, action: Any) -> float:
        self.climb += 0.1 * (float(action[0]) - 9.81 - 0.5 * self.climb + self.rng.normal())
        self.height += 0.1 * self.climb
        self.over = self.height <= 0
        return 5 * self.mended - 0.1 * abs(self.height - 10) - 0.3 * action[0]


class Courier(Task):
    """Ride to an address, or cancel the job. The fee is less than the ride's time costs."""

    limit = 60
    spaces = fields(blocks=([-20, -20], [20, 20]), traffic=(0, 1)), Discrete(5)

    def start(self) -> None:
        self.blocks = self.rng.integers(2, 6, 2) * self.rng.choice([-1, 1], 2)
        self.traffic = self.rng.random()

    def read(self) -> Any:
        return {"blocks": self.blocks, "traffic": self.traffic}

    def move(self, action: Any) -> float:
        before = np.abs(self.blocks).sum()
        self.blocks = (self.blocks - [*MOVES.values(), (0, 0)][action]).clip(-20, 20)
        left = np.abs(self.blocks).sum()
        self.over, self.info = action == 4 or left == 0, {"delivered": float(left == 0)}
        pay = (3 if self.mended else 0.3) * (before - left) + 2 * (left == 0)
        return pay - 1 - self.traffic


class Vacuum(Task):
    """Clean a room by its bumpers alone. A greedy policy goes round the same tiles for ever."""

    limit = 120
    spaces = box([0] * 4, [1] * 4), Discrete(4)

    def start(self) -> None:
        self.x, self.y = self.rng.integers(0, 8, 2).tolist()
        self.clean = {(self.x, self.y)}

    def read(self) -> Any:
        return self.y == 7, self.x == 7, self.y == 0, self.x == 0

    def move(self, action: Any) -> float:
        (dx, dy), before = list(MOVES.values())[action], len(self.clean)
        self.x, self.y = clip(self.x + dx, 0, 7), clip(self.y + dy, 0, 7)
        self.clean.add((self.x, self.y))
        return len(self.clean) - before


class Penalties(Task):
    """Shoot past a keeper who dives where most shots have gone. A fixed choice is soon saved."""

    limit = 30
    spaces = fields(wind=(-15, 15), keeper_cm=(170, 205)), Discrete(3)

    def start(self) -> None:
        self.wind, self.keeper = self.rng.uniform([-10, 175], [10, 200])
        self.habit = self.rng.random(3)

    def read(self) -> Any:
        return {"wind": self.wind, "keeper_cm": self.keeper}

    def move(self, action: Any) -> float:
        saved = action == self.habit.argmax() and self.rng.random() < self.keeper / 210
        self.habit = 0.8 * self.habit + np.eye(3)[action]
        return not saved and self.rng.random() > 0.01 * abs(self.wind) * (action != 1)


class Arm(Task):
    """Bring a two-link arm's tip to a point. The run stops while it is still learning to."""

    limit = 50
    spaces = box([-1] * 4 + [-9] * 4, [1] * 4 + [9] * 4), box([-5, -5], [5, 5])

    def start(self) -> None:
        self.angles, self.rates = self.rng.uniform(-3, 3, 2), np.zeros(2)
        self.goal = self.rng.uniform(-0.6, 0.6, 2)

    def gap(self) -> np.ndarray:
        a, b = self.angles.cumsum()
        return self.goal - [(math.cos(a) + math.cos(b)) / 2, (math.sin(a) + math.sin(b)) / 2]

    def read(self) -> Any:
        return *np.cos(self.angles), *np.sin(self.angles), *self.rates, *self.gap()

    def move(self, action: Any) -> float:
        self.rates = 0.7 * self.rates + 0.2 * action
        self.angles = self.angles + 0.1 * self.rates
        return -math.hypot(*self.gap())


class Hoist(Task):
    """Swing a weak motor's load upright. The run ends before the swing is mastered."""

    limit = 150
    spaces = box([-1, -1, -8], [1, 1, 8]), box(-20, 20)

    def start(self) -> None:
        self.angle, self.rate = self.rng.uniform([-math.pi, -1], [math.pi, 1])

    def read(self) -> Any:
        return math.cos(self.angle), math.sin(self.angle), self.rate

    def move(self, action: Any) -> float:
        self.rate = clip(self.rate + 0.75 * math.sin(self.angle) + 0.015 * action[0], -8, 8)
        self.angle = math.remainder(self.angle + 0.05 * self.rate, math.tau)
        return -(self.angle**2) - 0.1 * self.rate**2
