"""Process plants."""

from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete

from .task import Task, box, clip, fields


class Compressor(Task):
    """Hold an air receiver at 7 bar. Its pascals reach the network unnormalised."""

    spaces = box([0, 0], [2e6, 100]), box(0, 100)

    def start(self) -> None:
        self.pascals, self.draw = self.rng.uniform(6e5, 8e5), self.rng.uniform(30, 70)

    def read(self) -> Any:
        return self.pascals, self.draw

    def move(self, action: Any) -> float:
        self.pascals += 600 * (float(action[0]) - self.draw * self.pascals / 7e5)
        self.draw = clip(self.drift(self.draw, 50, 5), 0, 100)
        return -abs(self.pascals - 7e5) / 1e5


class ColdStore(Task):
    """Keep a store at 4 °C. Each hour costs over 1, so clipped rewards are always -1."""

    limit = 48
    spaces = fields(inside=(-30, 50), outside=(-10, 50)), Discrete(4)

    def start(self) -> None:
        self.inside, self.outside = self.rng.uniform(0, 10), self.rng.uniform(10, 30)

    def read(self) -> Any:
        return {"inside": self.inside, "outside": self.outside}

    def move(self, action: Any) -> float:
        self.inside += 0.08 * (self.outside - self.inside) - 1.2 * action
        self.outside = self.drift(self.outside, 20, 1.5)
        return -(12 + 1.5 * action + 4 * abs(self.inside - 4))


class Dryer(Task):
    """Hold a dryer at its recipe's temperature. The reading is in kelvins, and is clipped to a
    range that was meant for °C.
    """

    limit = 60
    spaces = box([0, 50, 0], [150, 90, 100]), box(0, 40)

    def start(self) -> None:
        self.celsius, self.recipe = self.rng.uniform(30, 100), self.rng.uniform(55, 85)
        self.wetness, self.humidity = self.rng.uniform(0, 14), self.rng.uniform(30, 70)

    def read(self) -> Any:
        reading = self.celsius + (0 if self.mended else 273.15)
        return clip(reading, 0, 150), self.recipe, self.humidity

    def move(self, action: Any) -> float:
        loss = 0.2 * (self.celsius - 20) + self.wetness + 0.02 * self.humidity
        self.celsius += 0.4 * (float(action[0]) - loss)
        self.humidity = self.drift(self.humidity, 50, 2)
        return -abs(self.celsius - self.recipe)


class Greenhouse(Task):
    """Hold the temperature and the CO₂. The doser reads the heater's entry of the action."""

    spaces = fields(air=(-10, 60), co2=(0, 3000), sun=(0, 1)), box([0, 0], [1, 1])

    def start(self) -> None:
        self.air, self.co2, self.sun = self.rng.uniform([16, 500, 0], [26, 1100, 1])

    def read(self) -> Any:
        return {"air": self.air, "co2": self.co2, "sun": self.sun}

    def move(self, action: Any) -> float:
        heat, dose = float(action[0]), float(action[1 if self.mended else 0])
        self.air += 2 * heat + 1.2 * self.sun - 0.12 * (self.air - 8) + self.rng.normal(0, 0.1)
        self.co2 += 150 * dose - 60 * self.sun - 0.1 * (self.co2 - 400)
        self.sun = clip(self.drift(self.sun, 0.5, 0.08), 0, 1)
        return -abs(self.air - 21) / 2 - abs(self.co2 - 800) / 100


class Reservoirs(Task):
    """Keep three tanks at 3 m. The loop over the pumps stops one short."""

    limit = 60
    spaces = box([0] * 3, [6] * 3), MultiDiscrete([3, 3, 3])

    def start(self) -> None:
        self.levels = self.rng.uniform(2, 5, 3)

    def read(self) -> Any:
        return self.levels

    def move(self, action: Any) -> float:
        for pump in range(3 if self.mended else 2):
            self.levels[pump] += 0.15 * action[pump]
        self.levels = (self.levels - self.rng.uniform(0, 0.2, 3)).clip(0, 6)
        return 3 - np.abs(self.levels - 3).sum()


class Irrigation(Task):
    """Judged by its wilted days. The reward charges more for water than for wilting."""

    limit = 90
    spaces = fields(moisture=(0, 60), evaporation=(0, 10)), box(0, 5.5)

    def start(self) -> None:
        self.moisture, self.evaporation = self.rng.uniform([25, 2], [40, 6])

    def read(self) -> Any:
        return {"moisture": self.moisture, "evaporation": self.evaporation}

    def move(self, action: Any) -> float:
        rain = self.rng.exponential(12) * (self.rng.random() < 0.08)
        water = float(action[0]) + rain - self.evaporation * self.moisture / 25
        self.moisture = clip(self.moisture + 0.6 * water, 0, 60)
        self.evaporation = clip(self.drift(self.evaporation, 4.5, 0.5), 0, 10)
        wilted = float(self.moisture < 20)
        self.info = {"wilted": wilted, "healthy": 1 - wilted}
        return -0.8 * action[0] - (10 if self.mended else 0.5) * wilted


class Fermenter(Task):
    """Feed is paid for at once, and the batch is sold at its end, which the discount hides."""

    limit = 80
    spaces = fields(hour=(0, 80), biomass=(0, 200), sugar=(0, 200)), box(0, 5)

    def start(self) -> None:
        self.biomass, self.sugar = self.rng.uniform(4, 6), 2.0

    def read(self) -> Any:
        return {"hour": self.t, "biomass": self.biomass, "sugar": self.sugar}

    def move(self, action: Any) -> float:
        eaten = min(self.sugar, 4 * self.sugar / (8 + self.sugar))
        self.biomass += 0.5 * eaten
        self.sugar += float(action[0]) - eaten
        self.over = self.t == self.limit
        return 3 * self.biomass * self.over - 0.5 * action[0]


class Gearbox(Task):
    """Run hard while it is sound, and gently while it is not. One reading of the vibration is too
    noisy to tell which.
    """

    spaces = box([0, 0], [30, 1]), Discrete(2)

    def start(self) -> None:
        self.rough = self.rng.random() < 0.5

    def read(self) -> Any:
        return self.rng.normal(10 + 2 * self.rough, 2), self.rng.uniform(0.4, 0.6)

    def move(self, action: Any) -> float:
        reward = (-1 if self.rough else 3) if action else 1
        self.info = {"suited": float(action != self.rough)}
        self.rough ^= self.rng.random() < 0.015
        return reward


class Boiler(Task):
    """Follow the demand for steam. A trip ends the shift, for less than the fuel that it saves."""

    spaces = fields(bar=(0, 20), demand=(0, 100)), box(0, 100)

    def start(self) -> None:
        self.bar, self.demand = self.rng.uniform([9, 30], [11, 60])

    def read(self) -> Any:
        return {"bar": self.bar, "demand": self.demand}

    def move(self, action: Any) -> float:
        self.bar += 0.015 * (float(action[0]) - self.demand)
        self.demand = clip(self.drift(self.demand, 50, 3), 10, 90)
        self.over = not 7 < self.bar < 13
        return 10 * self.mended - 0.05 * action[0] - abs(self.bar - 10) - 10 * self.over


class Chlorinator(Task):
    """An on-off pump must dose in proportion to the flow, with no analyser. Only a policy that
    samples can give a duty cycle.
    """

    spaces = box([0, 0], [500, 30]), Discrete(2)

    def start(self) -> None:
        self.flow, self.celsius = self.rng.uniform([120, 8], [380, 20])
        self.residual = 1.0

    def read(self) -> Any:
        return self.flow, self.celsius

    def move(self, action: Any) -> float:
        self.residual += 0.15 * (action * 500 / self.flow - self.residual)
        self.flow = clip(self.drift(self.flow, 250, 8, 0.01), 100, 400)
        return 1 - (self.residual - 1) ** 2
