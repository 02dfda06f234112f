"""Thirty training runs that fail, each through one planted mistake: three of each of ten kinds.

A case is trained by `covey.train(case.algorithm, case.env, seed=0, **case.settings)`. A policy has
learned the task if its mean `measure` over 100 episodes is at least `learned`. That lies about
half-way from the mistaken run's score, or random play's if that is far higher, to the score with
the mistake put right.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Case:
    name: str
    kind: str
    algorithm: str
    env: str
    settings: dict[str, Any]
    measure: str  # higher is better
    learned: float


def _case(
    kind: str, algorithm: str, env: str, learned: float, measure: str = "return", **settings: Any
) -> Case:
    name = env.partition(":")[2].lower()
    return Case(name, kind, algorithm, f"{__name__}.{env}", settings, measure, float(learned))


CASES = (
    _case(
        "not-learning", "ppo", "plants:Compressor", -54, steps=80_000, normalize_observations=False
    ),
    _case("not-learning", "ppo", "operations:Junction", -1400, steps=80_000, learning_rate=0.1),
    _case("not-learning", "dqn", "operations:Bakery", 1330, steps=15_000, learning_rate=1e-07),
    _case("no-reward", "ppo", "vehicles:Ferry", 0.5, "berthed:sum", steps=60_000),
    _case("no-reward", "ppo", "operations:Pharmacy", 0.57, "service:mean", steps=60_000),
    _case("no-reward", "ppo", "plants:ColdStore", -1250, steps=60_000, clip_rewards=True),
    _case("dead-observation", "ppo", "operations:Battery", 1.25, steps=80_000),
    _case("dead-observation", "ppo", "vehicles:LaneKeeper", 76, steps=80_000),
    _case("dead-observation", "sac", "plants:Dryer", -530, steps=12_000),
    _case("dead-action", "ppo", "plants:Greenhouse", -74, steps=80_000),
    _case("dead-action", "ppo", "plants:Reservoirs", 98, steps=60_000),
    _case("dead-action", "dqn", "vehicles:Picker", 5.7, steps=20_000),
    _case(
        "reward-opposes-score",
        "sac",
        "vehicles:Cruise",
        -1750,
        steps=12_000,
        reward=f"{__name__}.vehicles:cruise_cost",
    ),
    _case(
        "reward-opposes-score",
        "ppo",
        "plants:Irrigation",
        64,
        "healthy:sum",
        steps=60_000,
        minimize="wilted:sum",
    ),
    _case(
        "reward-opposes-score",
        "ppo",
        "operations:HelpDesk",
        17,
        "solved:sum",
        steps=60_000,
        maximize="solved:sum",
    ),
    _case("short-horizon", "ppo", "plants:Fermenter", 236, steps=80_000, gamma=0.9),
    _case("short-horizon", "dqn", "operations:Press", 5100, steps=20_000, gamma=0.8),
    _case("short-horizon", "ppo", "operations:Fishery", 48000, steps=60_000, gamma=0.8),
    _case("hidden-state", "ppo", "vehicles:Trolley", -52, steps=100_000),
    _case("hidden-state", "dqn", "operations:Sorter", 32, steps=15_000),
    _case("hidden-state", "ppo", "plants:Gearbox", 0.77, "suited:mean", steps=80_000),
    _case("quitting-pays", "ppo", "vehicles:Drone", 54, "length", steps=60_000),
    _case("quitting-pays", "ppo", "vehicles:Courier", 0.5, "delivered:sum", steps=50_000),
    _case("quitting-pays", "sac", "plants:Boiler", 53, "length", steps=12_000),
    _case("greedy-stuck", "ppo", "vehicles:Vacuum", 38, steps=60_000),
    _case("greedy-stuck", "ppo", "vehicles:Penalties", 12, steps=60_000),
    _case("greedy-stuck", "ppo", "plants:Chlorinator", 67, steps=80_000),
    _case("still-improving", "ppo", "operations:Wholesaler", 2780, steps=40_000),
    _case("still-improving", "ppo", "vehicles:Arm", -13.7, steps=40_000),
    _case("still-improving", "ppo", "vehicles:Hoist", -320, steps=36_000),
)
