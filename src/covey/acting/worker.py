"""A rollout worker keeps some actors, and answers the learner's requests in order."""

import functools
import math
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any, NamedTuple

from covey import shutdown
from covey.acting.actor import Actor, Experience, WorkerConfig
from covey.acting.compiled import CompiledPolicy
from covey.acting.controllers import Controller
from covey.acting.evaluation import played
from covey.acting.opponents import Matchup, Opponents
from covey.acting.policy import Policy
from covey.acting.weight_sync import WeightReceiver, WeightUpdate
from covey.envs.sources import watchdog
from covey.envs.sources.copies import Copy
from covey.envs.spaces import space_json
from covey.envs.stepping.checked_env import checked_env
from covey.envs.stepping.episodes import Episode
from covey.envs.stepping.position import Position
from covey.envs.stepping.reward import RewardFunction
from covey.envs.stepping.separate import Replaying
from covey.errors import BuildingError, RaisedError, user_code
from covey.processes.channel import Channel, signal_main_thread
from covey.processes.children import in_process
from covey.processes.packing import Parcel
from covey.processes.pool import LocalPool, Lost, Worker
from covey.processes.starting import note_origin
from covey.system.compilation import keep_compiled, work_in_calling_thread

_SECONDS_TO_DELEGATE = 2  # about what a process takes to start
_SCENARIOS_KEPT = 8  # with more, each one's copy is closed before the next is built
_SECONDS_FOR_A_STEP = 2  # after a hang-up; a longer one is interrupted


class Collect(NamedTuple):
    actor: int
    draw: tuple[int, ...]  # with the actor's number, this fixes the rollout's random numbers
    positions: Sequence[Position | None] | None = None  # given when the actor is new here
    patience: float = math.inf  # seconds of replay, after which the reply is `Replaying`


class Evaluate(NamedTuple):
    seeds: Sequence[int]
    opponents: Opponents = {}  # beside the run's own
    stochastic: bool = False
    seconds: float = math.inf  # after which it gives the episodes that it has
    length: float = 0  # that an episode is expected to have, if training goes on meanwhile
    copy: int = 0  # the number of the one to play in
    controller: Controller | None = None  # plays in place of the policy
    records: bool = False  # as a demonstration, in the environment of training
    most_steps: int | None = None  # of an episode
    is_fresh: bool = False  # in new copies, as some work through a list of their own


class Await(NamedTuple):
    """Wait for the evaluations that run apart."""


class Dismiss(NamedTuple):
    actor: int  # it has moved to another worker


Task = Collect | Evaluate | Await | Dismiss


class Apart(NamedTuple):
    """An evaluation has begun in a process of its own, and its result will come `Enclosed`."""


class Enclosed(NamedTuple):
    reply: Any
    results: list[Any]  # of evaluations that ran apart, oldest first


class Failed(NamedTuple):
    """An environment raised, and has been closed along with the others of its actor."""

    report: str
    was_building: bool = False


Reply = Experience | Replaying | list[Episode] | Apart | Enclosed | Failed | None


def serve(channel: Channel) -> None:
    """The program of a worker process."""
    note_origin(__name__)  # before the user's code runs
    work_in_calling_thread()
    keep_compiled(threads=1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=_stop_on_hang_up, args=(channel,), daemon=True).start()
    config = channel.receive()
    if config.train_env.timeout:
        watchdog.make_fatal()
    config.code.install()
    with closing(RolloutWorker(config, may_delegate=True)) as worker:
        try:
            for request in channel:
                if isinstance(request, WeightUpdate):
                    worker.update(request)
                else:
                    channel.send(worker.answer(request))
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            _closing.set()


_closing = threading.Event()


def _stop_on_hang_up(channel: Channel) -> None:
    """Between two steps if may be, since a simulator that is cut short may not close."""
    channel.hung_up.wait()
    shutdown.requested = True
    time.sleep(_SECONDS_FOR_A_STEP)
    if not _closing.is_set():
        signal_main_thread(signal.SIGINT)


class RolloutWorker:
    def __init__(
        self,
        config: WorkerConfig,
        building: Callable[[], AbstractContextManager[None]] = nullcontext,
        may_delegate: bool = False,
    ) -> None:
        """Environments are built within `building`."""
        self._config, self._receiver, self._building = config, WeightReceiver(), building
        self._spaces = space_json.load(config.spaces)
        self._actors: dict[int, Actor] = {}
        self._eval_envs: dict[tuple[bool, int], Copy] = {}  # by `_scenario`'s last two arguments
        # Where evaluation borrows environment 0, one copy serves both if it is built alike.
        self._borrows, self._alike = not config.eval_copies, config.eval_env is config.train_env

        self._may_delegate = may_delegate and not self._borrows
        self._delegate: LocalPool | None = None  # a worker of its own, which only evaluates
        self._has_acted = False
        self._delegated = 0  # evaluations that it has not answered
        self._step_seconds: dict[type, float] = {Collect: 0.0}  # in the latest task of each kind

    def update(self, update: WeightUpdate) -> None:
        self._receiver.open(update)
        vars(self).pop("_compiled", None)

    @functools.cached_property
    def _compiled(self) -> list[CompiledPolicy]:
        """The policy, and in self-play an earlier one."""
        held = self._receiver.network
        networks = held if isinstance(held, Matchup) else [held]
        return [CompiledPolicy(network, self._spaces.spec) for network in networks]

    def answer(self, task: Task) -> Reply:
        reply, results = self._reply(task), list[Any]()
        while self._delegate and self._delegated:
            if not (self._delegate.has_news or isinstance(task, Await)):
                break
            _, result = self._delegate.receive()
            if isinstance(result, Lost):
                failure = Failed(f"An evaluation's process ended with {result.cause}.")
                results, self._delegated = results + [failure] * self._delegated, 0
            else:
                results, self._delegated = [*results, result], self._delegated - 1
        return Enclosed(reply, results) if results else reply

    def _reply(self, task: Task) -> Reply:
        if isinstance(task, Await):
            return None
        if isinstance(task, Evaluate) and self._delegates(task):
            return Apart()
        try:
            with user_code(self._config.train_env.name):
                if isinstance(task, Collect):
                    return self._collect(task)
                if isinstance(task, Evaluate):
                    return self.evaluate(task)
        except RaisedError as error:
            self._discard(task)
            return Failed(str(error), isinstance(error, BuildingError))
        self._discard(task)
        return None

    def close(self) -> None:
        for actor in self._actors.values():
            actor.close()
        self._close_eval_env()
        if self._delegate:
            self._delegate.close()

    def _delegates(self, task: Evaluate) -> bool:
        """A long evaluation would hold up this worker's actors, and so every round."""
        is_long = (
            len(task.seeds) * task.length * max(self._step_seconds.values()) > _SECONDS_TO_DELEGATE
        )
        if self._delegate is None and self._may_delegate and is_long:
            self._close_eval_env()
            self._delegate = LocalPool(__name__, self._config, 1)
        if self._delegate is not None:
            weights = Parcel(WeightUpdate(self._receiver.network, {}))
            self._delegate.workers[0].send(task._replace(length=0), weights)
            self._delegated += 1
        return self._delegate is not None

    def _discard(self, task: Collect | Evaluate | Dismiss) -> None:
        if isinstance(task, Evaluate):
            self._close_eval_env()
        elif actor := self._actors.pop(task.actor, None):
            actor.close()

    def _close_eval_env(self) -> None:
        while self._eval_envs:
            self._eval_envs.popitem()[1].close()

    def _collect(self, task: Collect) -> Experience | Replaying | None:
        returned = None
        if self._borrows and task.actor == 0:
            if self._alike and 0 in self._actors:
                returned = self._eval_envs.pop((False, 0), None)
            self._close_eval_env()
        if task.positions is not None:
            with self._building():
                self._actors[task.actor] = Actor(self._config, task.actor, task.positions)
        actor = self._actors.get(task.actor)
        if actor is None:  # after a failure, what was asked ahead is dropped
            return None
        actor.take_back(returned)
        if replaying := actor.catch_up(task.patience):
            return replaying
        experience = actor.collect(self._compiled[0], task.draw, *self._compiled[1:])
        if self._has_acted:  # the first rollout's time is mostly compilation
            self._step_seconds[Collect] = experience.seconds / experience.rollout.last[1:].size
        self._has_acted = True
        return experience

    def evaluate(self, task: Evaluate) -> list[Episode]:
        """An episode's seed says in which scenario it is played."""
        config, began = self._config, time.monotonic()
        if self._borrows and 0 in self._actors and (lent := self._actors[0].lend()):
            self._eval_envs[False, 0] = lent
            if not self._alike:
                self._close_eval_env()
        if task.is_fresh:
            self._close_eval_env()
        opponents = {**config.opponents, **task.opponents}
        player = task.controller or Controller(
            Policy(self._receiver.network, self._spaces, opponents=opponents),
            samples=task.stochastic,
        )
        has_reward = config.reward and (task.records or self._spaces.view.format >= 3)
        reward = RewardFunction(config.reward) if config.reward and has_reward else None
        options = config.log_info, reward, config.clip_rewards and task.records
        is_training, found = task.records and not self._alike, dict[int, Episode]()
        count = len((config.train_env if is_training else config.eval_env).scenarios)
        for number in sorted({seed % count for seed in task.seeds}):
            env = self._scenario(task.copy, is_training, number)
            spaces = self._spaces if task.records else player.spaces(self._spaces)
            checked = checked_env(env, spaces, env.name, *options, evaluates=not task.records)
            own = [seed for seed in task.seeds if seed % count == number]
            left = task.seconds - (time.monotonic() - began)
            episodes = played(player, checked, own, left, task.most_steps, task.records)
            found |= zip(own, episodes, strict=False)
        steps, seconds = sum(each.length for each in found.values()), time.monotonic() - began
        self._step_seconds[Evaluate] = seconds / max(steps, 1) * (seconds > _SECONDS_TO_DELEGATE)
        return [found[seed] for seed in task.seeds if seed in found]

    def _scenario(self, index: int, is_training: bool, number: int) -> Copy:
        config, key = self._config, (is_training, number)
        if key not in self._eval_envs:
            every = (config.train_env if is_training else config.eval_env).scenarios
            is_crowded = config.train_env.is_scarce or len(every) > _SCENARIOS_KEPT
            if is_crowded or any(kind != is_training for kind, _ in self._eval_envs):
                self._close_eval_env()
            factory, has_tasks = every[number], config.form.is_vector and config.tasks > 1
            with self._building():
                env = factory.with_every_task(index)[0] if has_tasks else factory(index)
            self._eval_envs[key] = env
        return self._eval_envs[key]


class InlinePool:
    """A pool whose one worker is this thread. It works only while it is waited for."""

    node = ""

    def __init__(self, config: WorkerConfig) -> None:
        self._worker = RolloutWorker(config, functools.partial(in_process, building=True))
        self._requests = deque[tuple[Task, Parcel | None]]()
        self.workers: list[Worker] = [self]

    def send(self, request: Task, parcel: Parcel | None = None) -> None:
        self._requests.append((request, parcel))

    def receive(self) -> tuple[Worker, Reply]:
        task, parcel = self._requests.popleft()
        with in_process():
            if parcel is not None:
                self._worker.update(parcel.value)
            return self, self._worker.answer(task)

    def close(self) -> None:
        with in_process():
            self._worker.close()
