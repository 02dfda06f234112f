"""Has a run's workers play whole episodes, with one of its policies or with a controller."""

from typing import Any, NamedTuple

from covey.acting.collector import Collector, Scoring
from covey.acting.evaluation import covering
from covey.acting.opponents import STOCHASTIC, Player
from covey.acting.worker import Evaluate
from covey.envs.stepping.episodes import Episode
from covey.networks.policies import PolicyNetwork
from covey.runs.train_state import TrainState
from covey.training.monitor import Monitor
from covey.training.scores import Fixture, Played

_RATED_AGAINST = 3  # of the pool's newest policies, beside the best one


class UnderWay(NamedTuple):
    fixtures: list[Fixture]
    scoring: Scoring


class Arena:
    def __init__(self, collector: Collector, monitor: Monitor, tasks: int) -> None:
        """So many consecutive seeds cover the environment's `tasks`."""
        self._collector, self._monitor, self._tasks = collector, monitor, tasks

    def begun(
        self,
        state: TrainState,
        network: PolicyNetwork,
        fixtures: list[Fixture],
        seeds: range,
        **how: Any,
    ) -> UnderWay:
        """`how` has more fields of `Evaluate`."""
        players = {k: Player(x, {STOCHASTIC: True}) for k, x in earlier_policies(state).items()}
        seeds, seconds = covering(seeds, self._tasks), self._monitor.seconds_to_evaluate
        tasks = [
            Evaluate(seeds, dict.fromkeys(others, players.get(opponent)), seconds=seconds, **how)
            for others, opponent in fixtures
        ]
        return UnderWay(fixtures, self._collector.evaluate(network, tasks))

    def awaited(self, under_way: UnderWay) -> Played | None:
        """None if they would run well past the time limit."""
        with self._monitor.waiting(), self._monitor.clock.spending("evaluation"):
            episodes = under_way.scoring.episodes()
        return None if episodes is None else dict(zip(under_way.fixtures, episodes, strict=True))

    def judged(
        self, state: TrainState, network: PolicyNetwork, seeds: range, **how: Any
    ) -> Played | None:
        """Only the episodes that make up a score."""
        others = dict.fromkeys(map(tuple, state.counters.rivals.values())) or [()]
        return self.awaited(self.begun(state, network, list(map(Fixture, others)), seeds, **how))

    def recorded(self, state: TrainState, seeds: range, **how: Any) -> list[Episode]:
        """As a part of training, which a time limit does not cut."""
        task = Evaluate(seeds, records=True, **how)
        with self._monitor.waiting(), self._monitor.clock.spending("environments"):
            episodes = self._collector.evaluate(state.policies[-1], [task]).episodes()
        assert episodes is not None
        return episodes[0]


def earlier_policies(state: TrainState) -> dict[int, PolicyNetwork]:
    """In self-play, those that a policy is rated against, by their steps."""
    counters = state.counters
    earlier = [x for x in zip(counters.pool, state.pool, strict=True) if x[0] < counters.steps]
    best = {counters.best_step: state.best} if earlier and state.best else {}
    return dict(earlier[-_RATED_AGAINST:]) | best
