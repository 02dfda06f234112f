"""`match`: games between each pair of players, in every seat."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.acting.controllers import Controller, Seated
from covey.acting.policy import Policy
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping.episodes import Episode, is_one_repeated
from covey.errors import UsageError
from covey.results.judging.trial import Trial
from covey.results.judging.venue import Venue
from covey.results.settings import MatchSettings, TrialSettings
from covey.runs.config import pick
from covey.runs.run import controller_named, is_run, loaded

Side = tuple[str, ...]


def match(*players: Any, **options: Any) -> list[dict[str, Any]]:
    """Play each pair of runs, policies or controllers against each other.

    The first player of a pair takes each side in turn, and the second all the others. Gives each
    pair's `first` and `second`, the first one's `wins`, `draws` and `losses`, and the same for each
    of its `seats`. `options` are those of `covey match`.
    """
    settings = MatchSettings(**options)
    hosts = [x for x in players if is_run(x)] or [x for x in players if isinstance(x, Policy)]
    if len(players) < 2 or not hosts:
        raise UsageError("Name at least two players, of which one is a run or a trained policy.")
    trial = Trial.of(hosts[0], pick(TrialSettings, dict(settings))).in_one_scenario()
    assert trial.policy is not None
    spaces, sides = trial.policy._spaces, _sides(trial.policy._spaces, trial.factory.name)
    every = [_player(each, settings, spaces) for each in players]
    pairs = [(a, b, _seats(a, b, sides)) for a, b in itertools.combinations(every, 2)]
    agents = {str(x): x for own, _ in spaces.agent_spaces() for x in own}
    tables = []
    for first, second, seats in pairs:
        for side in seats:
            ours = tuple(agents[name] for name in side)
            theirs = tuple(x for name, x in agents.items() if name not in side)
            tables.append(Seated(((first, ours), (second, theirs))))
    if settings.episodes < len(sides):
        raise UsageError(f"--episodes should be at least {len(sides)}, for a game in each seat.")
    count = -(-settings.episodes // min(len(seats) for *_, seats in pairs))
    with trial.building():
        (played,) = Venue(trial.factory, tables, ()).episodes(
            range(settings.seed, settings.seed + count), settings.workers, bool(trial.folder)
        )
    found, games = [], iter(played)
    for first, second, seats in pairs:
        shares = map(len, np.array_split(range(settings.episodes), len(seats)))
        each = [_outcomes(next(games)[:n], side) for side, n in zip(seats, shares, strict=True)]
        totals = {key: sum(seat[key] for seat in each) for key in ("wins", "draws", "losses")}
        found.append({"first": first.name, "second": second.name} | totals | {"seats": each})
    return found


def _sides(spaces: Spaces, name: str) -> list[Side]:
    team = spaces.spec.team
    if team and len(team.sides) > 1:
        return [tuple(side) for side in team.sides]
    if team and not team.sides and len(team.names) == 2:
        return [(each,) for each in team.names]
    raise UsageError(
        f"A match needs a game with opposing sides, and the run knows of none in {name}. Name them"
        " in training with --team. To compare policies that play alone, use `covey eval RUN"
        " --against RUN`."
    )


def _player(given: Any, settings: MatchSettings, usual: Spaces) -> Controller:
    if is_run(given):
        found = Controller(loaded(given, settings.checkpoint), os.fspath(given))
    else:
        found = controller_named(given)
    sources = [each.view.action_mask for each in (found.spaces(usual), usual)]
    if sources[0] != sources[1]:
        raise UsageError(
            f"{found.name} was trained with --action-mask {sources[0]}, and the first run with"
            f" {sources[1]}. They need the same."
        )
    return found._replace(samples=settings.stochastic)


def _seats(first: Controller, second: Controller, sides: Sequence[Side]) -> list[Side]:
    """The first one's. A run cannot take a seat that an opponent had in its training."""
    ours, theirs = (
        {*each.source._opponents} if isinstance(each.source, Policy) else set()
        for each in (first, second)
    )
    seats = [side for side in sides if ours.isdisjoint(side) and theirs <= {*side}]
    if not seats:
        raise UsageError(
            f"Neither {first.name} nor {second.name} has learned to play"
            f" {', '.join(sorted(ours & theirs or ours | theirs))}, so they cannot meet."
        )
    return seats


def _outcomes(games: Sequence[Episode], side: Side) -> dict[str, Any]:
    """A side wins if its agents' mean return is higher than that of the rest."""
    returns = np.array([list((game.agents or {}).values()) for game in games])
    is_own = np.array([name in side for name in games[0].agents or ()])
    leads = returns[:, is_own].mean(1) - returns[:, ~is_own].mean(1)
    if np.ptp(returns) and not np.ptp(returns, axis=1).any():
        raise UsageError(
            "All the agents earn the same in each episode, so they are allies, and none can win."
            " Compare teams with `covey eval RUN --against RUN`."
        )
    counts = {"wins": leads > 0, "draws": leads == 0, "losses": leads < 0}
    found = {"agents": list(side)} | {key: int(each.sum()) for key, each in counts.items()}
    return found | {"is_one_repeated": is_one_repeated(games)}
