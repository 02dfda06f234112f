"""What a worker does: it keeps some actors, and answers the learner's requests in order."""

from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from covey.acting.actor import Actor, Experience, Plan
from covey.acting.compiled import CompiledPolicy
from covey.acting.courier import Parcel, Receiver
from covey.acting.policy import Policy
from covey.acting.scoring import played
from covey.compilation import keep_compiled, work_in_calling_thread
from covey.envs import space_json, watchdog
from covey.envs.episodes import Episode
from covey.envs.position import Position
from covey.envs.tracking import Tracked, tracked
from covey.errors import RaisedError, user_code
from covey.hosting.channel import Channel


class Collect(NamedTuple):
    actor: int
    draw: tuple[int, ...]  # with the actor's number, this fixes the rollout's random numbers
    positions: Sequence[Position | None] | None = None  # given when the actor is new here


class Evaluate(NamedTuple):
    seeds: Sequence[int]
    at_random: Sequence[str] = ()  # agents that do not use the policy


class Dismiss(NamedTuple):
    actor: int  # it has moved to another worker


class Request(NamedTuple):
    task: Collect | Evaluate | Dismiss
    policy: Parcel


class Failed(NamedTuple):
    """An environment raised, and has been closed along with the others of its actor."""

    report: str


Reply = Experience | list[Episode] | Failed | None


def serve(channel: Channel) -> None:
    """The program of a worker process."""
    work_in_calling_thread()
    keep_compiled()
    plan = channel.receive()
    if plan.train_env.timeout:
        watchdog.make_fatal()
    plan.code.install()
    with closing(Station(plan)) as station:
        for request in channel:
            channel.send(station.answer(request))


class Station:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._receiver = plan, Receiver()
        self._actors: dict[int, Actor] = {}
        self._eval_env: Tracked | None = None

    def answer(self, request: Request) -> Reply:
        if self._receiver.open(request.policy):
            self._compiled = CompiledPolicy(self._receiver.network)
        task = request.task
        try:
            with user_code(self._plan.train_env.name):
                if isinstance(task, Collect):
                    return self._collect(task)
                if isinstance(task, Evaluate):
                    return self._evaluate(task)
                self._discard(task)
                return None
        except RaisedError as error:
            with suppress(Exception):  # a broken environment may not close either
                self._discard(task)
            return Failed(str(error))

    def close(self) -> None:
        for actor in self._actors.values():
            actor.close()
        if self._eval_env is not None:
            self._eval_env.env.close()

    def _discard(self, task: Collect | Evaluate | Dismiss) -> None:
        if isinstance(task, Evaluate):
            env, self._eval_env = self._eval_env, None
            if env is not None:
                env.env.close()
        elif actor := self._actors.pop(task.actor, None):
            actor.close()

    def _collect(self, task: Collect) -> Experience | None:
        if task.positions is not None:
            self._actors[task.actor] = Actor(self._plan, task.actor, task.positions)
        actor = self._actors.get(task.actor)  # after a failure, what was asked ahead is dropped
        return actor.collect(self._compiled, task.draw) if actor else None

    def _evaluate(self, task: Evaluate) -> list[Episode]:
        env = self._eval_env = self._eval_env or tracked(self._plan.eval_env(), self._plan.log_info)
        spaces = space_json.load(self._plan.spaces)
        opponents = {**self._plan.opponents, **dict.fromkeys(task.at_random)}
        policy = Policy(self._receiver.network, spaces, opponents=opponents)
        return played(policy, env, self._plan.eval_env.name, task.seeds)
