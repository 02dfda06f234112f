"""A trained policy as its user sees it."""

from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import Space

from covey import frames
from covey.acting.compiled import CompiledPolicy
from covey.acting.opponents import Lineup, Opponents
from covey.envs import atari, keys
from covey.envs.checks import MisfitError
from covey.envs.spaces import Spaces
from covey.errors import UsageError
from covey.networks.policies import PolicyNetwork
from covey.networks.torso import Memory
from covey.rollout import Observation

_ENV = np.zeros(1, np.int32)  # it explores as the run's first environment did


class Policy:
    """Maps an environment's own observations to its own actions. Get one from `covey.load`."""

    def __init__(
        self,
        network: PolicyNetwork,
        spaces: Spaces,
        step: int = 0,
        opponents: Opponents | None = None,
    ) -> None:
        self.step = step  # how many environment steps it was trained for
        self._network, self._spaces = network, spaces
        self._opponents = opponents or {}
        self._lineup = Lineup(spaces.spec, self._opponents)
        self._compiled = CompiledPolicy(network)
        self._rng = np.random.default_rng()
        self._memory: Memory = self._compiled.empty_memory(1)
        self._stack: Observation = ()

    @property
    def observation_space(self) -> Space:
        return self._spaces.observation

    @property
    def action_space(self) -> Space:
        return self._spaces.action

    def act(self, observation: Any, deterministic: bool = True) -> Any:
        """The action for one observation; sampled as in training if not `deterministic`.

        A team's policy takes a dict with any of its agents' observations, and gives their actions.
        A recurrent policy, or one with a frame stack, must be shown each observation once.
        """
        action = self._action(self._frame(observation), deterministic)
        action = keys.answering(action) if self._spaces.has_labels else action
        if self._spaces.spec.team:
            return {agent: action[agent] for agent in observation if keys.plain(agent) in action}
        return action

    def reset(self, seed: int | None = None) -> None:
        """Call between episodes: it forgets the last. A seed makes sampled actions repeatable."""
        self._memory = self._compiled.empty_memory(1)
        self._stack = ()
        if seed is not None:
            # Not default_rng(seed) itself: an environment reset with that seed draws from it.
            self._rng = np.random.default_rng(seed).spawn(1)[0]

    def __repr__(self) -> str:
        return f"<Policy at step {self.step}: {self.observation_space} -> {self.action_space}>"

    def _frame(self, observation: Any) -> Observation:
        spaces, size = self._spaces, self._spaces.view.screen_size
        try:
            in_colour = (
                size and not isinstance(observation, tuple) and np.shape(observation)[2:] == (3,)
            )
            frame = spaces.checked(
                atari.from_colour(observation, size) if in_colour else observation
            )
        except MisfitError as misfit:
            raise UsageError(self._misuse(observation) or str(misfit)) from None
        if fault := spaces.out_of_range(frame):
            raise UsageError(f"The policy was given {fault}, and no action can follow from that.")
        return frame

    def _misuse(self, given: Any) -> str | None:
        """The likely reason why something is no observation."""
        if given is None:
            return "The policy was given None, and needs an observation."
        if isinstance(given, tuple) and len(given) in (2, 5) and isinstance(given[-1], dict):
            method = "reset" if len(given) == 2 else "step"
            return (
                f"The policy was given all that {method} returned, and needs only the observation,"
                " which is the first part: observation, info = env.reset()"
            )
        if isinstance(given, list | np.ndarray) and np.iterable(given) and len(given):
            with suppress(UsageError):
                self._spaces.checked(given[0])
                return (
                    f"The policy was given a batch of {len(given)} observations, and takes one at a"
                    " time: [policy.act(each) for each in batch]"
                )
        return None

    def _action(self, frame: Observation, deterministic: bool) -> Any:
        """For a team, every agent's."""
        seen, compiled = tuple(part[None] for part in frame), self._compiled
        if (count := self._spaces.view.frames) > 1:
            before = self._stack or frames.filled(seen, count)
            seen = self._stack = frames.pushed(before, seen, np.zeros(1, bool))
        if deterministic:
            action, self._memory = compiled.greedy(seen, self._memory)
        else:
            noise = compiled.noise(self._rng, 1)
            action, self._memory, _ = compiled.explore(seen, self._memory, noise, _ENV)
        return self._spaces.to_env(self._lineup.replaced(action, seen, self._rng))[0]
