"""Self-play's pool of earlier policies. Each round meets one of them."""

from dataclasses import replace
from typing import Any

import numpy as np

from covey import seeds
from covey.acting.opponents import Matchup
from covey.runs.settings import Config
from covey.runs.train_state import TrainState
from covey.seeds import Purpose


def started(state: TrainState) -> TrainState:
    return replace(state, pool=state.policies[:1], past=state.policies).with_counters(pool=[0])


def acting(state: TrainState) -> list[Any]:
    """What the next round acts with, and each that may run ahead of it."""
    return list(map(Matchup, state.policies, state.past)) or state.policies


def advanced(state: TrainState, config: Config) -> TrainState:
    """After a round: with its policy in the pool if that is due, and an opponent drawn for it."""
    if not (config.pool_every and config.pool_size):
        return state
    counters = state.counters
    pool, steps = list(state.pool), list(counters.pool)
    if counters.steps // config.pool_every > steps[-1] // config.pool_every:
        pool, steps = [*pool, state.policies[-1]], [*steps, counters.steps]
    while len(pool) > config.pool_size:
        # The one that is least missed goes, so that the pool spans the run and old lessons stay.
        spare = 1 + int(np.argmin(np.subtract(steps[2:], steps[:-2])))
        del pool[spare], steps[spare]
    drawn = seeds.generator(config.seed, Purpose.OPPONENTS, counters.rounds).integers(len(pool))
    return replace(state, pool=pool, past=[*state.past[1:], pool[drawn]]).with_counters(pool=steps)
