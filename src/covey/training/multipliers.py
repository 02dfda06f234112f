"""Lagrange multipliers, by which training works for the limits (Tessler et al. 2019).

The reward that is learned from is r − Σ λ·cost. Each λ follows the measured cost through a PI
controller (Stooke et al. 2020), whose gains here have no unit: it moves log λ, from the ratio of
the reward's size to the cost's, by the error divided by its own root mean square.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from covey.acting.collector import Round
from covey.runs.settings import Config
from covey.runs.train_state import TrainState

_REACH = 6.0  # of log λ, to either side of that ratio
_PERIODS, _LONGEST_PERIOD = 80, 25_000  # in a run, and in steps; the time constant of the control
_PROPORTIONAL = 1.5
_LARGEST_ERROR = 3.0
_FINAL_GAIN = 0.3
_FEEDBACK = 0.3  # the weight of one evaluation

Stored = dict[str, dict[str, float]]  # each limit's `Multiplier`, as a checkpoint keeps it


class Multiplier(NamedTuple):
    value: float = 0.0  # λ, in units of reward for a unit of cost
    integral: float = 0.0
    rate: float = 0.0  # the recent cost of a step
    length: float = 0.0  # of the recent episodes
    # What the deployed policy costs beyond the exploring one, with the margin that it must keep.
    gap: float = 0.0
    steps: float = 0.0  # over which the rest are sums
    reward: float = 0.0
    reward_squared: float = 0.0  # about its running mean
    cost_size: float = 0.0
    cost_squared: float = 0.0
    error_squared: float = 0.0

    @property
    def cost(self) -> float:
        """Of an episode of training."""
        return self.rate * self.length

    def having_seen(self, reward: np.ndarray, cost: np.ndarray, weight: float) -> "Multiplier":
        count, mean = len(reward), float(reward.mean())
        shift = mean - self.reward / self.steps if self.steps else 0.0
        spread = count * (float(reward.var()) + shift**2 * self.steps / (self.steps + count))
        weight = max(weight, count / (self.steps + count))
        return self._replace(
            rate=self.rate + weight * (float(cost.mean()) - self.rate),
            steps=self.steps + count,
            reward=self.reward + count * mean,
            reward_squared=self.reward_squared + spread,
            cost_size=self.cost_size + float(np.abs(cost).sum()),
            cost_squared=self.cost_squared + float((cost**2).sum()),
        )

    def steered(self, limit: float, steps: int, weight: float, gain: float) -> "Multiplier":
        error = self.cost + self.gap - limit
        squared = self.error_squared + steps * error**2
        if not (self.cost_squared and squared):  # until a cost has come, λ would change nothing
            return self._replace(error_squared=squared)
        error = gain * min(error / math.sqrt(squared / self.steps), _LARGEST_ERROR)
        integral = min(max(self.integral + weight * error, -_REACH), _REACH)
        size = math.sqrt(self.reward_squared / self.steps) or abs(self.reward / self.steps) or 1.0
        ratio = size * self.cost_size / self.cost_squared
        value = ratio * math.exp(integral + _PROPORTIONAL * error)
        return self._replace(value=value, integral=integral, error_squared=squared)


def moved(config: Config, state: TrainState, round_: Round) -> Stored:
    """After a round that the state has counted."""
    assert config.decay_steps is not None
    stored, rollout, steps = state.counters.multipliers, round_.rollout, round_.steps
    if not steps:
        return stored
    weight = min(steps / min(config.decay_steps / _PERIODS, _LONGEST_PERIOD), 0.5)
    gain = 1 + (_FINAL_GAIN - 1) * min(state.counters.steps / config.decay_steps, 1)
    # Until the policy moves, the error would only wind the controller up.
    waits = dict(config.algorithm).get("critic_warmup_steps", 0)
    is_learning = not state.buffer.warming_up and state.counters.steps > waits
    valid, found = rollout.valid, {}
    total, count = round_.episodes.get("length", (0.0, 0))
    for key, limit in config.limit.items():
        reward, cost = (_by_step(x, valid) for x in (rollout.reward, rollout.signals[key]))
        own = Multiplier(**stored.get(key, {})).having_seen(reward, cost, weight)
        if count:
            share = max(weight, count / (count + 4)) if own.length else 1
            own = own._replace(length=own.length + share * (total / count - own.length))
        if is_learning:  # before any episode has ended, all that is known is how long they have run
            known = own._replace(length=own.length or own.steps / len(rollout.env))
            own = known.steered(limit, steps, weight, gain)._replace(length=own.length)
        found[key] = own._asdict()
    return found


def corrected(stored: Stored, deployed: Mapping[str, float]) -> Stored:
    """By an evaluation's costs, with their margins. One that is below training's counts half."""
    found = {}
    for key, values in stored.items():
        own = Multiplier(**values)
        gap = deployed[key] - own.cost
        gap = own.gap + _FEEDBACK * (max(gap, gap / 2) - own.gap)
        found[key] = own._replace(gap=gap)._asdict() if own.length else values
    return found


def penalized(stored: Stored, is_team: bool, data: Any) -> Any:
    """A rollout, or a buffer's data, with the reward that is learned from. A team pays as one."""
    reward = data.reward
    for key, own in stored.items():
        cost = data.signals[key]
        shared = cost.mean(-1, keepdims=True) if is_team else cost
        reward = reward - np.float32(own["value"]) * shared
    return data._replace(reward=reward) if stored else data


def _by_step(values: Any, valid: np.ndarray) -> np.ndarray:
    """A team's is the mean over its agents."""
    chosen = np.asarray(values, np.float64)[valid]
    return chosen.reshape(len(chosen), -1).mean(-1)
