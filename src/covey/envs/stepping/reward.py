"""The user's reward function, which changes what is learned but not what is reported."""

import copy
import inspect
from typing import Any

from covey.envs.spaces import checks
from covey.errors import UsageError, suggestion
from covey.system import imports
from covey.system.imports import Reference

OFFERED = ["reward", "observation", "action", "next_observation", "terminated", "truncated"]
OFFERED += ["info", "agent"]


class RewardFunction:
    """Calls the function with those of `OFFERED` that it names as parameters."""

    def __init__(self, reference: Reference) -> None:
        self._function = imports.resolve(reference)
        parameters = inspect.signature(self._function).parameters.values()
        required = [
            p.name
            for p in parameters
            if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        ]
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._names = OFFERED if takes_all else [p.name for p in parameters if p.name in OFFERED]
        unknown = [name for name in required if name not in OFFERED]
        # As in Gymnasium's TransformReward, a lone parameter of any other name is the reward.
        self._of_reward_alone = len(unknown) == 1 and not self._names
        if unknown and not self._of_reward_alone:
            raise UsageError(
                f"The reward function has a parameter {unknown[0]}."
                f"{suggestion(unknown[0], OFFERED)} It may take any of: {', '.join(OFFERED)}."
            )
        self.observations: dict[int, Any] = {}  # the latest, by the agent's number

    def remember(self, observation: Any, number: int = 0) -> None:
        if "observation" in self._names:  # copied, as the environment may reuse its array
            self.observations[number] = copy.deepcopy(observation)

    def __call__(self, agent: Any = None, number: int = 0, **offered: Any) -> float:
        if self._of_reward_alone:
            reward = self._function(offered["reward"])
        else:
            offered |= {"observation": self.observations.get(number), "agent": agent}
            reward = self._function(**{name: offered[name] for name in self._names})
            if offered["next_observation"] is not None:  # an agent may have to wait for its turn
                self.remember(offered["next_observation"], number)
        return checks.reward(reward, "reward function's result")
