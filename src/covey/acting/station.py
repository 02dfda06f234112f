"""What a worker does: it keeps some actors, and answers the learner's requests in order."""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import jax

from covey.acting.actor import Actor, Experience, Plan
from covey.acting.compiled import CompiledPolicy
from covey.acting.courier import Parcel, Receiver
from covey.acting.policy import Policy
from covey.envs import space_json
from covey.envs.episodes import Episode, Tracked, tracked
from covey.envs.position import Position
from covey.errors import user_code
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


Reply = Experience | list[Episode] | None


def serve(channel: Channel) -> None:
    """The program of a worker process."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # each action is needed at once
    plan = channel.receive()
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
        with user_code(self._plan.train_env.name):
            if isinstance(request.task, Collect):
                return self._collect(request.task)
            if isinstance(request.task, Evaluate):
                return self._evaluate(request.task)
            if actor := self._actors.pop(request.task.actor, None):
                actor.close()
            return None

    def close(self) -> None:
        for actor in self._actors.values():
            actor.close()
        if self._eval_env is not None:
            self._eval_env.env.close()

    def _collect(self, task: Collect) -> Experience:
        if task.positions is not None:
            self._actors[task.actor] = Actor(self._plan, task.actor, task.positions)
        return self._actors[task.actor].collect(self._compiled, task.draw)

    def _evaluate(self, task: Evaluate) -> list[Episode]:
        if self._eval_env is None:
            self._eval_env = tracked(self._plan.eval_env(), self._plan.log_info)
        spaces = space_json.load(self._plan.spaces)
        opponents = {**self._plan.opponents, **dict.fromkeys(task.at_random)}
        policy = Policy(self._receiver.network, spaces, opponents=opponents)
        episodes = []
        for seed in task.seeds:
            policy.reset(seed)
            episodes.append(self._eval_env.play(policy.act, seed))
        return episodes
