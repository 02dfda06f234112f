"""Which episodes an evaluation plays, and the one score that it makes of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from covey.envs.stepping.episodes import Episode, means, tally
from covey.runs.metrics import LEARNED, Record
from covey.spec import Team
from covey.training import elo
from covey.training.criteria import Criteria

RIVALRY = -0.1  # two agents are taken to compete if the correlation of their rewards is below this
Rivals = dict[str, list[str]]  # for each agent that learns, the others that learn and oppose it


class Fixture(NamedTuple):
    """Some episodes in which these agents are played at random, or by an earlier policy."""

    others: tuple[str, ...] = ()
    opponent: int = elo.RANDOM


Played = dict[Fixture, list[Episode]]


def rivals_in(team: Team | None, reward_products: np.ndarray | None = None) -> Rivals:
    """By their sides, or where those are unknown by the products of their rewards in training."""
    if team is None:
        return {}
    learners = {i: name for i, name in enumerate(team.names) if name not in team.fixed}
    sides = np.array(list(map(team.side_of, team.names)))
    opposed = sides != sides[:, None]
    if not team.sides and reward_products is not None:
        spread = np.sqrt(np.diag(reward_products))
        opposed = reward_products < RIVALRY * np.outer(spread, spread)
    return {name: [learners[j] for j in learners if opposed[i, j]] for i, name in learners.items()}


def fixtures(rivals: Rivals, opponents: Sequence[int] = ()) -> list[Fixture]:
    """The first gives `eval/return`. With earlier policies as `opponents`, none plays itself."""
    others = dict.fromkeys(map(tuple, rivals.values()))
    found = [Fixture(each, step) for step in (elo.RANDOM, *opponents) for each in others]
    return found if opponents else list(dict.fromkeys([Fixture(), *found]))


def of_each_episode(rivals: Rivals, played: Mapping[Fixture, Sequence[Episode]]) -> np.ndarray:
    """The return; or the learners' mean return, each with its rivals acting at random.

    Against a rival that learns too, a return would say as much about the rival.
    """
    if not rivals:
        return np.array([episode.total_reward for episode in played[Fixture()]])
    return np.mean([_returns(played[Fixture(tuple(v))], [k]) for k, v in rivals.items()], axis=0)


def learned(played: Mapping[Fixture, Sequence[Episode]]) -> dict[Fixture, list[Episode]]:
    """With the returns of the reward that is learned from."""
    return {key: [each.learned or each for each in episodes] for key, episodes in played.items()}


def reported(criteria: Criteria, rivals: Rivals, played: Played) -> np.ndarray:
    """Each episode's measure, in its own units."""
    if criteria.measure in (None, "return"):
        return of_each_episode(rivals, played)
    return criteria.values(played[Fixture()])


def ranking(criteria: Criteria, rivals: Rivals, played: Played) -> list[float]:
    """Higher is better. Unless a measure is named, it is the reward that is learned from."""
    found = reported(criteria, rivals, played if criteria.measure else learned(played))
    return (criteria.sign * found).tolist()


def record(criteria: Criteria, rivals: Rivals, played: Played) -> Record:
    scores, episodes = of_each_episode(rivals, played), next(iter(played.values()))
    returns = [episode.total_reward for episode in episodes] if Fixture() in played else scores
    found = means(tally(episodes), "eval/") | {"eval/return_std": float(np.std(returns))}
    if Fixture() not in played:
        found = {k: v for k, v in found.items() if not k.endswith("return")} | {
            "eval/return": float(scores.mean())
        }
    for name, others in rivals.items():
        if others:
            against = _returns(played[Fixture(tuple(others))], [name])
            found[f"eval/{name}/return_against_random"] = float(against.mean())
    if episodes[0].learned:
        found[LEARNED] = float(of_each_episode(rivals, learned(played)).mean())
    if rivals or criteria.measure:
        found["eval/score"] = float(reported(criteria, rivals, played).mean())
    limits = criteria.standing(episodes).items()
    return found | {f"eval/info/{key}:sum": own["mean"] for key, own in limits}


def matches(step: int, played: Mapping[Fixture, Sequence[Episode]]) -> list[elo.Match]:
    """Of the policy of that step against each opponent, over all seats."""
    leads: dict[int, list[float]] = {}
    for (others, opponent), episodes in played.items():
        own = [name for name in episodes[0].agents or () if name not in others]
        leads.setdefault(opponent, []).extend(_returns(episodes, own) - _returns(episodes, others))
    return [elo.Match(step, k, elo.share_won(each), len(each)) for k, each in leads.items()]


def _returns(episodes: Sequence[Episode], agents: Sequence[str]) -> np.ndarray:
    return np.array([np.mean([(each.agents or {})[a] for a in agents]) for each in episodes])
