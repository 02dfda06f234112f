"""Every random number in a run is a function of its seed, a purpose and a counter.

No generator outlives a round, so none is saved, and none depends on where an actor runs.
"""

from enum import IntEnum

import numpy as np

SEED_RANGE = 2**31  # many simulators keep their seed in a C int


class Purpose(IntEnum):
    """The values are part of the run format: changing one changes what a resumed run does."""

    NETWORKS = 1
    EPISODES = 2
    ACTING = 3
    LEARNING = 4
    EVALUATION = 5
    NOISE = 6
    DATASET = 7
    OPPONENTS = 8
    VERDICT = 9
    SEARCH = 10
    PLAY_OFF = 11
    DEMONSTRATIONS = 12


def generator(seed: int, purpose: Purpose, *counters: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *counters)))


def first_episode_seed(seed: int, purpose: Purpose, env: int = 0) -> int:
    """Episode k of that environment is reset with this number plus k."""
    return int(generator(seed, purpose, env).integers(SEED_RANGE // 2))
