"""Lagrange multipliers, by which training works for the limits (Tessler et al. 2019).

The reward that is learned from is r − Σ λ·cost. Each λ follows the measured cost through a PI
controller (Stooke et al. 2020), whose gains here have no unit. It moves log λ, from the ratio of
the reward's size to the cost's, by the error as a share of the limit or of its own usual size.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from covey.acting.collector import Round
from covey.runs.settings import Config
from covey.runs.train_state import TrainState

_REACH = 6.0  # of log λ, to either side of that ratio
_PERIODS, _LONGEST_PERIOD = 40, 25_000  # in a run, and in steps; the time constant of the control
# An integral faster than so many steps would outrun the learner, but a run needs a few periods.
_SHORTEST_PERIOD, _FEWEST_PERIODS = 1000, 6
_LARGEST_ERROR = 1.5
_FINAL_GAIN = 0.3
_FEEDBACK = 0.3  # the least weight of an evaluation

Stored = dict[str, dict[str, float]]  # each limit's `Multiplier`, as a checkpoint keeps it


class Multiplier(NamedTuple):
    value: float = 0.0  # λ, in units of reward for a unit of cost
    integral: float = 0.0
    rate: float = 0.0  # the recent cost of a step
    length: float = 0.0  # of the recent episodes
    evaluations: float = 0.0
    deployed: float = 0.0  # the cost in the recent ones, with the margin that it must keep
    exploring: float = 0.0  # that of training at those times
    steps: float = 0.0  # over which the rest are sums
    rewarded_steps: float = 0.0
    log_reward_size: float = 0.0  # as a log, since one disaster must not set it
    cost_sum: float = 0.0
    cost_squared: float = 0.0
    error_squared: float = 0.0

    @property
    def cost(self) -> float:
        """Of an episode of training."""
        return self.rate * self.length

    @property
    def cost_size(self) -> float:
        """Of a step that has a cost."""
        return self.cost_sum and self.cost_squared / self.cost_sum

    @property
    def deployed_cost(self) -> float:
        """That of the evaluations, moved by what training has shown since."""
        slope = abs(self.deployed / self.exploring) if self.exploring else 1
        return self.deployed + min(max(slope, 0.1), 1) * (self.cost - self.exploring)

    def unseen(self, limit: float) -> float:
        """The size of a cost that a few episodes may fail to show.

        One that training has never met counts as 1, until that alone makes it rare enough. A limit
        of 0 could never be shown to hold, so no episode with a cost has to do.
        """
        is_rare = self.length and 3 * self.length <= limit * self.steps
        return limit and (self.cost_size or float(not is_rare))

    def having_seen(self, reward: np.ndarray, cost: np.ndarray, weight: float) -> "Multiplier":
        count, apart = len(reward), np.abs(reward - np.median(reward))
        size = float(np.median(apart) or apart.mean() or abs(reward[0]))
        weight = max(weight, count / (self.steps + count))
        return self._replace(
            rate=self.rate + weight * (float(cost.mean()) - self.rate),
            steps=self.steps + count,
            rewarded_steps=self.rewarded_steps + count * bool(size),
            log_reward_size=self.log_reward_size + count * math.log(size or 1),
            cost_sum=self.cost_sum + float(np.abs(cost).sum()),
            cost_squared=self.cost_squared + float((cost**2).sum()),
        )

    def steered(self, limit: float, steps: int, weight: float, gain: float) -> "Multiplier":
        error = self.deployed_cost - limit
        squared = self.error_squared + steps * error**2
        if not (self.cost_size and squared):  # until a cost has come, λ would change nothing
            return self._replace(error_squared=squared)
        # A cost can lie far above its limit and only a little below, and λ must come down too.
        usual = math.sqrt(squared / self.steps)
        error /= min(max(2 * abs(limit), usual / 20), usual) if limit else usual
        error = gain * min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        integral = min(max(self.integral + weight * error, -_REACH), _REACH)
        size = self.log_reward_size / (self.rewarded_steps or 1)
        value = math.exp(size + integral + error) / self.cost_size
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
    options = dict(config.algorithm)
    waits = options.get("critic_warmup_steps", 0)
    is_learning = not state.buffer.warming_up and state.counters.steps > waits
    learning = max(config.decay_steps - max(waits, options.get("warmup_steps", 0)), 1)
    pace = min(weight, steps / min(learning / _FEWEST_PERIODS, _SHORTEST_PERIOD))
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
            own = known.steered(limit, steps, pace, gain)._replace(length=own.length)
        found[key] = own._asdict()
    return found


def corrected(stored: Stored, deployed: Mapping[str, float]) -> Stored:
    """By an evaluation's costs, with their margins."""
    found = dict(stored)
    for key, values in stored.items():
        if (own := Multiplier(**values)).length:
            weight = max(1 / (own.evaluations + 1), _FEEDBACK)
            found[key] = own._replace(
                evaluations=own.evaluations + 1,
                deployed=own.deployed + weight * (deployed[key] - own.deployed),
                exploring=own.exploring + weight * (own.cost - own.exploring),
            )._asdict()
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
