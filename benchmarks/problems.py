"""Everyday control problems in their owners' units, each with a usual rule and a known optimum.

A problem is a Gymnasium environment with two controllers, `rule` and `optimum`. Each rule has its
best parameters, but for the furnace's cautious one. An optimum is that of the mean reward over an
endless run.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete
from scipy import linalg, sparse, stats

State = tuple[int, ...]
Chances = Sequence[tuple[float, Any]]


class Process(gym.Env):
    """It never ends, and is cut after 200 steps."""

    state: Any

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self.steps, self.state = 0, self.start()
        return self.reading(self.state), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        self.steps += 1
        self.state, reward = self.move(self.state, action)
        return self.reading(self.state), float(reward), False, self.steps == 200, {}


class Finite(Process):
    """It has finitely many states, so value iteration solves it.

    A step draws one of `events`, whatever the action, so two controllers meet the same luck.
    """

    first: State
    events: Chances
    units: tuple[tuple[float, float], ...]  # each reading's value at 0, and its size of a unit

    def outcome(self, state: State, action: Any, event: Any) -> tuple[State, float]:
        raise NotImplementedError

    def usual(self, state: State) -> Any:
        raise NotImplementedError

    def actions(self) -> Iterable[Any]:
        """A continuous action is tried at 41 levels."""
        space = self.action_space
        return range(space.n) if isinstance(space, Discrete) else np.linspace(*bounds(space), 41)

    def start(self) -> State:
        self.thresholds = np.cumsum([chance for chance, _ in self.events])[:-1]
        return self.first

    def reading(self, state: State) -> np.ndarray:
        return np.array([a + b * x for (a, b), x in zip(self.units, state, strict=True)], "f")

    def move(self, state: State, action: Any) -> tuple[State, float]:
        _, event = self.events[self.thresholds.searchsorted(self.np_random.random())]
        return self.outcome(state, action if np.ndim(action) == 0 else float(action[0]), event)

    def rule(self, observation: np.ndarray) -> Any:
        return self._as_action(self.usual(self._state_of(observation)))

    def optimum(self, observation: np.ndarray) -> Any:
        return self._as_action(_solved(type(self))[self._state_of(observation)])

    def _state_of(self, observation: np.ndarray) -> State:
        pairs = zip(self.units, observation.tolist(), strict=True)
        return tuple(round((x - a) / b) for (a, b), x in pairs)

    def _as_action(self, action: Any) -> Any:
        return int(action) if isinstance(self.action_space, Discrete) else np.float32([action])


@functools.cache
def _solved(kind: type[Finite]) -> dict[State, Any]:
    env = kind()
    actions, states, numbers = list(env.actions()), [env.first], {env.first: 0}
    rows, columns, chances, rewards = [], [], [], []
    for state in states:  # which grows, until it has all that can be reached
        for action in actions:
            rewards.append(0.0)
            for chance, event in env.events:
                after, reward = env.outcome(state, action, event)
                if after not in numbers:
                    numbers[after] = len(states)
                    states.append(after)
                rows.append(len(rewards) - 1)
                columns.append(numbers[after])
                chances.append(chance)
                rewards[-1] += chance * reward
    moves = sparse.csr_array((chances, (rows, columns)), (len(rewards), len(states)))
    value, paid = np.zeros(len(states)), np.array(rewards)
    for _ in range(2000):
        q = (paid + moves @ value).reshape(len(states), -1)
        value = (value + q.max(1) - q.max()) / 2  # half steps converge on a periodic chain too
    return {state: actions[best] for state, best in zip(states, q.argmax(1), strict=True)}


class Linear(Process):
    """x' = Ax + Bu + noise, at a cost of xᵀQx + uᵀRu. Riccati's equation gives the optimal gain.

    x and u are the distances from an operating point, which is the middle of the action's bounds.
    """

    a: np.ndarray
    b: np.ndarray
    q: np.ndarray
    r: np.ndarray
    noise: Any
    first_spread: Any
    point: Any
    usual_gain: np.ndarray

    def start(self) -> np.ndarray:
        self.middle = (self.action_space.low + self.action_space.high) / 2
        return self.first_spread * self.np_random.standard_normal(len(self.a))

    def reading(self, x: np.ndarray) -> np.ndarray:
        return (self.point + x).astype(np.float32)

    def move(self, x: np.ndarray, action: np.ndarray) -> tuple[np.ndarray, float]:
        u, noise = action - self.middle, self.noise * self.np_random.standard_normal(len(x))
        return self.a @ x + self.b @ u + noise, -(x @ self.q @ x + u @ self.r @ u)

    def rule(self, observation: np.ndarray) -> np.ndarray:
        return self._feedback(self.usual_gain, observation)

    def optimum(self, observation: np.ndarray) -> np.ndarray:
        return self._feedback(self._optimal_gain, observation)

    @functools.cached_property
    def _optimal_gain(self) -> np.ndarray:
        cost = self.b.T @ linalg.solve_discrete_are(self.a, self.b, self.q, self.r)
        return np.linalg.solve(self.r + cost @ self.b, cost @ self.a)

    def _feedback(self, gain: np.ndarray, observation: np.ndarray) -> np.ndarray:
        low, high = self.action_space.low, self.action_space.high
        return ((low + high) / 2 - gain @ (observation - self.point)).clip(low, high).astype("f")


def bounds(space: Any) -> tuple[float, float]:
    return float(space.low[0]), float(space.high[0])


def poisson(mean: float, most: int) -> Chances:
    chances = stats.poisson.pmf(range(most), mean).tolist()
    return list(zip([*chances, 1 - sum(chances)], range(most + 1), strict=True))


def evenly(values: Sequence[Any]) -> Chances:
    return [(1 / len(values), value) for value in values]


def together(*parts: Chances) -> Chances:
    def joined(each: Iterable[tuple[float, Any]]) -> tuple[float, Any]:
        chances, events = zip(*each, strict=True)
        return math.prod(chances), events

    return list(map(joined, itertools.product(*parts)))


def within(x: Any, low: Any, high: Any) -> Any:
    return min(max(x, low), high)


class Stock(Finite):
    """Lost sales (Zipkin 2008). An order takes three periods; holding costs 1, and a lost sale 9.

    The rule orders up to a base stock.
    """

    observation_space, action_space = Box(0, 100, (3,)), Discrete(13)
    first, events, units = (5, 5, 5), poisson(5, 20), ((0, 1),) * 3

    def outcome(self, state: State, order: int, demand: int) -> tuple[State, float]:
        shelf, arriving, later = state
        left, lost = max(shelf - demand, 0), max(demand - shelf, 0)
        return (min(left + arriving, 40), later, int(order)), -(left + 9 * lost)

    def usual(self, state: State) -> int:
        return within(23 - sum(state), 0, 12)


class Pump(Finite):
    """Each week a pump runs, is serviced for €1500 or is replaced for €6000. A breakdown costs
    €30,000. It shows its vibration in mm/s and its running hours. The rule replaces it by age.
    """

    observation_space, action_space = Box(np.float32([0, 0]), np.float32([20, 1e4])), Discrete(3)
    first, units = (0, 0), ((2.0, 0.5), (0, 168))
    events = together([(0.45, 0), (0.35, 1), (0.15, 2), (0.05, 4)], evenly(range(4)))

    def outcome(self, state: State, action: int, event: Any) -> tuple[State, float]:
        (wear, age), (shock, luck) = state, event
        if action == 2:
            return (0, 0), -6000
        wear = (max(wear - 4, age // 4) if action else wear) + shock + (age > 20 and luck == 0)
        if wear >= 20:
            return (0, 0), -30_000
        return (wear, min(age + 1, 50)), -1500 * action - 15 * wear

    def usual(self, state: State) -> int:
        return 2 * (state[1] >= 15)


class Routing(Finite):
    """Each minute a job may come, for a fast, a middling or a slow machine. A job in the shop costs
    €0.40 a minute, and one that finds its queue full €20. The rule joins the shortest queue.
    """

    observation_space, action_space = Box(0, 10, (3,)), Discrete(3)
    first, units = (0, 0, 0), ((0, 1),) * 3
    events = together(*([(p, 1), (1 - p, 0)] for p in (0.6, 0.5, 0.2, 0.08)))

    def outcome(self, state: State, machine: int, event: Any) -> tuple[State, float]:
        arrives, *finishes = event
        queues = [max(n - done, 0) for n, done in zip(state, finishes, strict=True)]
        refused = arrives and queues[machine] == 10
        queues[machine] += arrives and not refused
        return tuple(queues), -0.4 * sum(queues) - 20 * refused

    def usual(self, state: State) -> int:
        return state.index(min(state))


class Battery(Finite):
    """Each hour a battery of 2000 kWh sells 500, rests or buys 500, and loses a tenth of a sale.

    The price, in €/MWh, has a daily shape and a slow swing. The rule trades by the clock.
    """

    observation_space = Box(np.float32([0, 0, 0]), np.float32([2000, 24, 400]))
    action_space = Discrete(3)
    first, units = (0, 0, 9), ((0, 500), (0, 1), (0, 10))
    events = ((0.1, -3), (0.2, -1), (0.4, 0), (0.2, 1), (0.1, 3))
    shape = tuple(round(10 - 3 * math.cos(2 * math.pi * (hour - 4) / 24)) for hour in range(24))

    def outcome(self, state: State, action: int, shock: int) -> tuple[State, float]:
        charge, hour, price = state
        after, later = within(charge + int(action) - 1, 0, 4), (hour + 1) % 24
        swing = within(round(0.7 * (price - self.shape[hour])) + shock, -6, 6)
        paid = 5 * price * (charge - after) * (0.9 if after < charge else 1)
        return (after, later, self.shape[later] + swing), paid

    def usual(self, state: State) -> int:
        return 2 if 2 <= state[1] < 6 else 0 if 14 <= state[1] < 18 else 1


class Servers(Finite):
    """Requests a second wait for servers that run at up to 3000 a second, at a cost that grows with
    the square of the speed. The load drifts. The rule keeps the utilisation constant.
    """

    observation_space = Box(np.float32([0, 0]), np.float32([6000, 3000]))
    action_space = Box(0, 3000, (1,))
    first, units = (0, 2), ((0, 200), (600, 200))
    events = together(
        [(0.2, -2), (0.25, -1), (0.25, 0), (0.2, 1), (0.1, 4)],
        [(0.1, -1), (0.8, 0), (0.1, 1)],
        evenly([0.125, 0.375, 0.625, 0.875]),
    )

    def outcome(self, state: State, speed: float, event: Any) -> tuple[State, float]:
        (backlog, load), (burst, drift, rounding) = state, event
        backlog = max(math.floor(backlog + 3 + load + burst - speed / 200 + rounding), 0)
        cost = 2e-8 * speed**2 + 0.004 * backlog + 0.05 * max(backlog - 30, 0)
        return (min(backlog, 30), within(load + drift, 0, 4)), -cost

    def usual(self, state: State) -> float:
        return 1.13 * (600 + 200 * state[1])


class Reservoir(Finite):
    """A dam holds up to 40 million m³, and each week releases up to 10 through its turbines.

    Power sells at a drifting price in €/MWh, and a fuller lake gives more of it. The rule releases
    in proportion to the level.
    """

    observation_space = Box(np.float32([0, 0]), np.float32([4e7, 200]))
    action_space = Box(0, 1e7, (1,))
    first, units = (30, 3), ((0, 1e6), (10, 20))
    events = together(
        [(0.3, 1), (0.4, 3), (0.2, 5), (0.1, 9)],
        [(0.2, -3), (0.2, -1), (0.2, 0), (0.2, 1), (0.2, 3)],
        evenly([0.125, 0.375, 0.625, 0.875]),
    )

    def outcome(self, state: State, release: float, event: Any) -> tuple[State, float]:
        (level, price), (inflow, drift, rounding) = state, event
        released = min(math.floor(release / 1e6 + rounding), level)
        energy = released * (200 + level - 3 * released)  # MWh
        after = min(level - released + inflow, 40), within(price + drift, 0, 6)
        return after, energy * (10 + 20 * price)

    def usual(self, state: State) -> float:
        return within(0.3e6 * (state[0] - 21), 0, 1e7)


class Furnace(Linear):
    """Three zones are held at 900 K by two burners of up to 400 kW. The rule is a proportional
    controller for each burner, on its own zone.
    """

    observation_space, action_space = Box(600, 1200, (3,)), Box(0, 400, (2,))
    a = np.array([[0.93, 0.05, 0], [0.04, 0.91, 0.04], [0, 0.05, 0.93]])
    b = np.array([[0.03, 0], [0, 0], [0, 0.03]])
    q, r = np.eye(3), 0.01 * np.eye(2)
    noise, first_spread, point = 2, 10, 900
    usual_gain = np.array([[3, 0, 0], [0, 0, 3]])


class Dosing(Linear):
    """Chlorine is dosed at up to 8 L/h into two tanks in series, and should leave at 4e-5 mol/L.

    It shows both concentrations, and the flow in m³/h, which upsets them. The rule is a
    proportional controller on the outlet.
    """

    observation_space = Box(np.float32([0, 0, 0]), np.float32([2e-4, 2e-4, 3000]))
    action_space = Box(0, 8, (1,))
    a = np.array([[0.8, 0, -1e-8], [0.2, 0.8, 0], [0, 0, 0.95]])
    b = np.array([[1.5e-6], [0], [0]])
    q, r = np.diag([0, 1e12, 0]), np.array([[1.0]])
    noise, first_spread = np.array([5e-7, 2e-7, 50]), np.array([2e-6, 2e-6, 150])
    point = np.array([4e-5, 4e-5, 1200])
    usual_gain = np.array([[0, 7.5e5, 0]])


TUNED_ON = (Stock, Pump, Furnace, Servers)
HELD_OUT = (Routing, Battery, Dosing, Reservoir)
PROBLEMS = {kind.__name__: kind for kind in (*TUNED_ON, *HELD_OUT)}


class OtherUnits(gym.Wrapper):
    """A problem with each reading and action rescaled and moved, a constant reading added, and the
    reward rescaled, with a large constant on top.
    """

    def __init__(self, name: str) -> None:
        super().__init__(env := PROBLEMS[name]())
        low, high = (np.append(x, 7.0) for x in self._ends(env.observation_space))
        self.size = np.resize([1e3, 1e-4, 1.8], len(low))
        self.offset = self.size * (high - low + 1e-9) * np.resize([-3, 100, 40], len(low))
        self.observation_space = Box(*(self.size * x + self.offset for x in (low, high)), None, "d")
        if isinstance(env.action_space, Box):
            ends = (1e-3 * x - 5e-4 * env.action_space.high for x in self._ends(env.action_space))
            self.action_space = Box(*ends, None, "d")
        env.reset(seed=0)
        env.action_space.seed(0)
        self.constant = 1e3 * np.std([env.step(env.action_space.sample())[1] for _ in range(200)])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        observation, info = self.env.reset(seed=seed)
        return self._converted(observation), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        if isinstance(space := self.env.action_space, Box):
            action = 1e3 * action + space.high / 2
        observation, reward, *rest = self.env.step(action)
        return self._converted(observation), 1e-5 * (reward + self.constant), *rest

    def in_own_units(self, total: float) -> float:
        return 1e5 * total - 200 * self.constant

    def _converted(self, observation: np.ndarray) -> np.ndarray:
        return self.size * np.append(observation, 7.0) + self.offset

    @staticmethod
    def _ends(space: Any) -> Iterator[np.ndarray]:
        return (x.astype(np.float64) for x in (space.low, space.high))
