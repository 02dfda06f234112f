"""Plays the episodes of `eval` and `match`: in this process, or shared among workers."""

import itertools
import logging
import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import gymnasium as gym

from covey.acting.controllers import Controller, Seated
from covey.acting.evaluation import covering, played
from covey.acting.policy import Policy
from covey.envs.probing.probe import refusing_faults, spaces_of, with_offered_mask
from covey.envs.probing.trials import fingerprint
from covey.envs.sources.factory import EnvFactory
from covey.envs.spaces.translation import View
from covey.envs.stepping.checked_env import CheckedEnv, checked_env
from covey.envs.stepping.episodes import Episode
from covey.errors import RunError, UsageError
from covey.processes.channel import Channel
from covey.processes.children import in_process
from covey.processes.packing import pack
from covey.processes.pool import LocalPool, Lost
from covey.processes.starting import cpus
from covey.system import imports
from covey.system.compilation import keep_compiled, work_in_calling_thread
from covey.training.controllers import refuse_misfit

_SECONDS_TO_SHARE = 8  # of play that is left; a worker takes a few to start

Player = Controller | Seated

log = logging.getLogger("covey")


class Game(NamedTuple):
    scenario: int
    player: int
    seed: int


class Venue:
    """It keeps one scenario's environment open."""

    def __init__(
        self,
        factory: EnvFactory,
        players: Sequence[Player],
        log_info: Sequence[str],
        build: Callable[[], gym.Env] | None = None,  # in place of the factory
    ) -> None:
        self._factory, self._players, self._log_info = factory, players, log_info
        self._build, self.index, self._tasks = build, 0, 1
        self._open: tuple[int, gym.Env] | None = None
        self._checked: dict[int, CheckedEnv] = {}  # by player
        self._last: int | None = None  # who has played in it

    def episodes(
        self, seeds: range, workers: int | None, may_share: bool = False
    ) -> list[list[list[Episode]]]:
        """By scenario, player and seed. With `workers` left open, it `may_share` long work."""
        if workers and workers > 1 and self._factory.is_in_one_process:
            raise UsageError(
                "That environment is one copy in this process, so workers cannot apply."
            )
        count = min(cpus() if workers is None else workers, self._factory.copies or 10_000)
        shape = range(len(self._factory.scenarios)), range(len(self._players))
        with in_process(building=True), closing(self):
            for player in shape[1]:  # any that does not fit is refused at once
                self._env(0, player)
            seeds = covering(seeds, self._tasks)
            if workers and count > 1 and not self._follows_seeds(Game(0, 0, seeds[0])):
                log.warning(
                    "Two resets with one seed differ. If the environment works through a list of"
                    " its own, each worker repeats the same episodes; then use --workers 0."
                )
            left, found = deque(map(Game._make, itertools.product(*shape, seeds))), list[Episode]()
            began, is_alone = 0.0, workers is None or count < 2
            may_share &= workers is None and count > 1 and not self._factory.is_in_one_process
            while left and is_alone:
                found += self.play([game := left.popleft()])
                began = began or time.monotonic()  # the first one includes compilation
                each = (time.monotonic() - began) / max(len(found) - 1, 1)
                if may_share and len(left) > 1 and each * len(left) > _SECONDS_TO_SHARE:
                    is_alone, may_share = not self._follows_seeds(game), False
        found += self._shared(list(left), min(count, len(left))) if left else []
        episodes = iter(found)
        return [[[next(episodes) for _ in seeds] for _ in shape[1]] for _ in shape[0]]

    def play(self, games: Sequence[Game]) -> list[Episode]:
        found = []
        for scenario, player, seed in games:
            if self._last not in (None, player) and not self._build:
                self.close()  # one that works through a list of its own must begin it anew
            env, self._last = self._env(scenario, player), player
            with refusing_faults(f"Evaluating on {self._factory.name}"):
                found += played(self._players[player], env, [seed])
        return found

    def close(self) -> None:
        for notice in sorted(set().union(*(env.notices for env in self._checked.values()))):
            log.warning("%s", notice)
        opened, self._open, self._checked = self._open, None, {}
        if opened:
            opened[1].close()

    def _env(self, scenario: int, number: int) -> CheckedEnv:
        factory, first = self._factory.scenarios[scenario], _controllers(self._players[0])[0]
        if self._open is None or self._open[0] != scenario:
            self.close()
            if self._build:
                built = self._build()
            elif isinstance(first.source, Policy):
                built, self._tasks = factory.with_every_task(self.index)
            else:
                built = factory.as_it_pays(self.index)
            self._open = scenario, built
        if number not in self._checked:
            env, own = self._open[1], _controllers(self._players[number])
            with refusing_faults(f"Evaluating on {factory.name}"):
                spaces = spaces_of(env, factory.name, View(channels="none"))
                for each in own:
                    refuse_misfit(each, spaces, factory.name)
                spaces = self._spaces(env, own, first.spaces(spaces))
                self._checked[number] = checked_env(
                    env, spaces, factory.name, self._log_info, evaluates=True
                )
        return self._checked[number]

    def _spaces(self, env: gym.Env, own: Sequence[Controller], usual: Any) -> Any:
        """A policy's own. Others must know of any mask, and take that from a policy if they can."""
        every = [*own, *(each for player in self._players for each in _controllers(player))]
        if trained := [each for each in every if isinstance(each.source, Policy)]:
            return trained[0].spaces(usual)
        if not any(each.is_checked for each in own):
            return usual
        wishes = usual.view._replace(action_mask="auto")
        return with_offered_mask(env, spaces_of(env, self._factory.name, wishes), wishes, False)

    def _follows_seeds(self, game: Game) -> bool:
        """One that goes through its own list of episodes would repeat that in every worker."""
        env = self._env(game.scenario, game.player)
        with refusing_faults(f"Evaluating on {self._factory.name}"):
            return len({fingerprint(env.spaces.copied(env.reset(game.seed))) for _ in "12"}) == 1

    def _shared(self, games: list[Game], count: int) -> list[Episode]:
        size = max(len(games) // (8 * count), 1)
        todo = deque(enumerate(games[i : i + size] for i in range(0, len(games), size)))
        every = (each.source for player in self._players for each in _controllers(player))
        code = imports.Code.of(*(x._spaces.view.network for x in every if isinstance(x, Policy)))
        setup = code, pack((self._factory.portable(), self._players, self._log_info))
        found, busy = dict[int, list[Episode]](), dict[Any, int]()
        with closing(LocalPool(__name__, setup, count)) as pool:
            while todo or busy:
                for index, worker in enumerate(pool.workers):
                    if todo and worker not in busy:
                        busy[worker], part = todo.popleft()
                        worker.send((index, part))
                worker, reply = pool.receive()
                if isinstance(reply, Lost):
                    raise RunError(
                        f"A worker ended with {reply.cause}. To see whether the environment is the"
                        " cause, run it with --workers 0."
                    )
                found[busy.pop(worker)] = reply
        return [episode for _, part in sorted(found.items()) for episode in part]


def serve(channel: Channel) -> None:
    """The program of a worker."""
    work_in_calling_thread()
    keep_compiled(threads=1)
    code, packed = channel.receive()
    code.install()
    with closing(Venue(*pickle.loads(packed))) as venue:
        for venue.index, games in channel:
            channel.send(venue.play(games))


def _controllers(player: Player) -> list[Controller]:
    return [player] if isinstance(player, Controller) else [each for each, _ in player.players]
