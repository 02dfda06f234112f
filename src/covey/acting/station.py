"""What a worker does: it keeps some actors, and answers the learner's requests in order."""

from collections.abc import Sequence
from typing import NamedTuple

from covey.acting.actor import Actor, Experience, Plan
from covey.acting.compiled import CompiledPolicy
from covey.acting.policy import Policy
from covey.envs import space_json
from covey.envs.episodes import Episode, Tracked
from covey.envs.position import Position
from covey.errors import user_code
from covey.networks.policies import PolicyNetwork


class Assignment(NamedTuple):
    plan: Plan
    actors: Sequence[int]
    positions: Sequence[Position | None]  # of every environment in the run


class Collect(NamedTuple):
    round: int
    network: PolicyNetwork


class Evaluate(NamedTuple):
    seeds: Sequence[int]
    network: PolicyNetwork


Request = Collect | Evaluate
Reply = list[Experience] | list[Episode]


class Station:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._plan = assignment, assignment.plan
        self._actors: dict[int, Actor] = {}
        self._eval_env: Tracked | None = None

    def answer(self, request: Request) -> Reply:
        with user_code(self._plan.train_env.name):
            if isinstance(request, Collect):
                return self._collect(request)
            return self._evaluate(request)

    def close(self) -> None:
        for actor in self._actors.values():
            actor.close()
        if self._eval_env is not None:
            self._eval_env.env.close()

    def _collect(self, request: Collect) -> list[Experience]:
        for index in self._assignment.actors:
            if index not in self._actors:
                self._actors[index] = Actor(self._plan, index, self._assignment.positions)
        policy = CompiledPolicy(request.network)
        return [actor.collect(policy, request.round) for actor in self._actors.values()]

    def _evaluate(self, request: Evaluate) -> list[Episode]:
        if self._eval_env is None:
            self._eval_env = Tracked(self._plan.eval_env(), self._plan.log_info)
        policy = Policy(request.network, space_json.load(self._plan.spaces))
        return [self._eval_env.play(policy.act, seed) for seed in request.seeds]
