"""Queues, stock and trade."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from .task import Task, box, clip, fields


class Junction(Task):
    """Give the green to one of four queues. The learning rate is a hundred times too high."""

    spaces = box([0] * 4, [20] * 4), Discrete(4)

    def start(self) -> None:
        self.cars = self.rng.integers(0, 6, 4)

    def read(self) -> Any:
        return self.cars

    def move(self, action: Any) -> float:
        self.cars[action] -= 4
        self.cars = (self.cars.clip(0) + self.rng.poisson([0.9, 0.5, 0.8, 0.4])).clip(0, 20)
        return -self.cars.sum()


class Bakery(Task):
    """Bake for the day's forecast. The learning rate is so low that the network stays as it was."""

    limit = 30
    spaces = fields(forecast=(0, 200), leftover=(0, 200)), Discrete(9)

    def start(self) -> None:
        self.forecast, self.leftover = self.rng.uniform(20, 140), 0

    def read(self) -> Any:
        return {"forecast": self.forecast, "leftover": self.leftover}

    def move(self, action: Any) -> float:
        baked = 20 * int(action)
        sold = min(baked + self.leftover, self.rng.poisson(self.forecast))
        self.leftover = min(baked, baked + self.leftover - sold) // 4
        self.forecast = self.rng.uniform(20, 140)
        return 2.5 * sold - 1.4 * baked


class Pharmacy(Task):
    """The reward is the share of the shelf's demand that was met without waste. It is computed by
    whole-number division, and so is always 0.
    """

    limit = 52
    spaces = box([0, 0], [200, 60]), Discrete(7)

    def start(self) -> None:
        self.stock, self.rate = 10, self.rng.uniform(5, 25)

    def read(self) -> Any:
        return self.stock, self.rate

    def move(self, action: Any) -> float:
        shelf, demand = min(self.stock + 5 * int(action), 200), self.rng.poisson(self.rate)
        sold, base = min(shelf, demand), max(shelf, demand) + 1
        self.stock, self.info = shelf - sold, {"service": sold / base}
        return sold / base if self.mended else sold // base


class Battery(Task):
    """Buy power cheap and sell it dear. The observed price is set at the reset and not again."""

    limit = 96
    spaces = fields(charge=(0, 10), price=(-100, 300), cell_celsius=(0, 60)), Discrete(3)

    def start(self) -> None:
        self.charge, self.price, self.quote, self.celsius = 0.0, 80.0, 80.0, 20.0

    def read(self) -> Any:
        price = self.price if self.mended else self.quote
        return {"charge": self.charge, "price": price, "cell_celsius": self.celsius}

    def move(self, action: Any) -> float:
        bought = clip(2.5 * (action - 1), -self.charge, 10 - self.charge)
        self.charge += bought
        self.celsius += 0.3 * abs(bought) - 0.1 * (self.celsius - 20)
        reward = -bought * self.price - 2 * abs(bought)
        self.price = self.drift(self.price, 80, 25, 0.4)
        return reward / 1000


class HelpDesk(Task):
    """Judged by the tickets that it solves. It is paid for closing them, solved or not."""

    spaces = box([0, 0, 0], [6, 100, 30]), Discrete(2)

    def start(self) -> None:
        self.left, self.spent, self.waiting = self.rng.integers(1, 4), 0, 10

    def read(self) -> Any:
        return self.left, self.spent, self.waiting

    def move(self, action: Any) -> float:
        solved = float(action == 1 and self.left == 0)
        self.info = {"solved": solved}
        self.waiting = clip(self.waiting + self.rng.poisson(0.4) - action, 1, 30)
        self.left, self.spent = max(self.left - 1, 0), self.spent + 1
        if action == 1:
            self.left, self.spent = self.rng.integers(1, 4), 0
        return solved if self.mended else action


class Press(Task):
    """A service costs a day and a fee, and repays them over weeks that the discount hides."""

    limit = 150
    spaces = box([0, 0], [100, 150]), Discrete(2)

    def start(self) -> None:
        self.wear, self.days = self.rng.uniform(0, 40), 0

    def read(self) -> Any:
        return self.wear, self.days

    def move(self, action: Any) -> float:
        if action:
            self.wear, self.days = 0.0, 0
            return -400
        self.wear, self.days = min(self.wear + self.rng.exponential(2), 100), self.days + 1
        return 100 - self.wear


class Fishery(Task):
    """Set each year's catch. At a steep discount it pays to empty the sea."""

    limit = 60
    spaces = fields(tonnes=(0, 12000), price=(0, 5)), box(0, 0.4)

    def start(self) -> None:
        self.tonnes, self.price = self.rng.uniform(4000, 8000), 2.0

    def read(self) -> Any:
        return {"tonnes": self.tonnes, "price": self.price}

    def move(self, action: Any) -> float:
        catch = float(action[0]) * self.tonnes
        growth = self.rng.normal(0.2, 0.03) * self.tonnes * (1 - self.tonnes / 10000)
        self.tonnes += growth - catch
        reward, self.price = self.price * catch, self.drift(self.price, 2, 0.1, 0.3)
        return reward


class Sorter(Task):
    """Send each parcel to its chute. The scanner that is observed is two places up the belt."""

    limit = 50
    spaces = fields(label=([0] * 3, [1] * 3), kilograms=(0, 30)), Discrete(3)

    def start(self) -> None:
        self.belt = list(self.rng.integers(0, 3, 3))

    def read(self) -> Any:
        return {"label": np.eye(3)[self.belt[-1]], "kilograms": self.rng.uniform(1, 30)}

    def move(self, action: Any) -> float:
        self.belt.append(self.rng.integers(3))
        return action == self.belt.pop(0)


class Wholesaler(Task):
    """Order six products, each with its own demand. The run is too short for so many choices."""

    limit = 40
    spaces = fields(stock=([0] * 6, [60] * 6), forecast=([0] * 6, [20] * 6)), MultiDiscrete([6] * 6)

    def start(self) -> None:
        self.stock, self.forecast = self.rng.integers(0, 15, 6), self.rng.uniform(1, 16, 6)

    def read(self) -> Any:
        return {"stock": self.stock, "forecast": self.forecast}

    def move(self, action: Any) -> float:
        shelf = np.minimum(self.stock + 4 * action, 60)
        sold = np.minimum(shelf, self.rng.poisson(self.forecast))
        self.stock, self.forecast = shelf - sold, self.rng.uniform(1, 16, 6)
        return (5 * sold - 12 * action - self.stock).sum()
