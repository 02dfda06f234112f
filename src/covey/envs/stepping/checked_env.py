"""The one checked edge: an environment behind its checks, with its episode's statistics."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from covey import shutdown
from covey.envs.remote.simulator import Simulator
from covey.envs.sources.copies import Copy, layers
from covey.envs.sources.joint import Joint
from covey.envs.sources.vector import AnyCopy
from covey.envs.spaces import checks, keys, masks
from covey.envs.spaces.checks import FaultError, MisfitError
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping import measures, state
from covey.envs.stepping.episodes import Episode
from covey.envs.stepping.reward import RewardFunction
from covey.errors import RunError, UsageError
from covey.spec import Status

_LARGEST = float(np.finfo(np.float32).max) * (1 + 1e-7)  # networks would see more as infinite


class CheckedEnv:
    """It gives each observation as the arrays of `spaces`, which may be the environment's own."""

    def __init__(
        self,
        env: gym.Env,
        spaces: Spaces,
        name: str,
        log_info: Sequence[str] = (),
        reward: RewardFunction | None = None,
        clip_rewards: bool = False,
        evaluates: bool = False,
    ) -> None:
        self.env: Any = env
        self.spaces = spaces = spaces.of_copy(env.observation_space, env.action_space, evaluates)
        self._name, self._evaluates, self._is_masked = name, evaluates, spaces.is_masked
        self._measures = list(map(measures.Measure.named, log_info))
        self._reward, self._clip = reward, clip_rewards
        self._plain = keys.are_plain(env.observation_space, env.action_space)
        self._total: Any = 0.0
        self._learned: Any = 0.0  # by the reward function
        self.seed, self.length, self._info = 0, 0, measures.Running()
        self.observation: Any = None  # the latest, as the environment gave it
        self.info: Any = None  # likewise
        self.notices: set[str] = set()
        self._mask_source = spaces.view.action_mask

    @functools.cached_property
    def copy(self) -> Copy:
        """Which may lie within a wrapper of Covey's own, as when it is filmed."""
        return next(layer for layer in layers(self.env) if isinstance(layer, Copy))

    @property
    def episode(self) -> Episode:
        paid = self._summed(self._total)
        return paid if self._reward is None else paid._replace(learned=self._summed(self._learned))

    def reset(self, seed: int) -> list[Any]:
        if shutdown.requested:
            raise shutdown.Terminated
        self.seed, self.length, self._total, self._learned, self._info = seed, 0, 0.0, 0.0, {}
        try:
            self.observation, self.info = checks.returned(self.env.reset(seed=seed), 2)
            arrays = self._split()
            self._include_mask(arrays, live=True)
        except MisfitError as misfit:
            raise self._fault(misfit) from None
        self._began()
        return arrays

    def step(self, action: Any) -> tuple[list[Any], Any, bool, bool]:
        """The observation, the reward to learn from, and the flags `terminal` and `last`."""
        if shutdown.requested:
            raise shutdown.Terminated
        self.length += 1
        try:
            return self._step(action if self._plain else keys.to_own(action, self.env.action_space))
        except MisfitError as misfit:
            raise self._fault(misfit) from None

    @functools.cached_property
    def announce(self) -> Callable[[Any], None] | None:
        """Tells a simulator in another process its action, unless a wrapper might change it."""
        *outer, inner = layers(self.env)
        is_direct = self._plain and all(
            type(each) in (Copy, gym.wrappers.TimeLimit) for each in outer
        )
        return inner.announce if is_direct and isinstance(inner, Simulator) else None

    def signal(self, key: str) -> Any:
        """That value of the latest step's info, in the shape of its reward."""
        try:
            return self._signal(key)
        except MisfitError as misfit:
            raise self._fault(misfit) from None

    def has_signal(self, key: str) -> bool:
        return key in self.info

    def offered_mask(self, source: masks.Source) -> Any:
        """What the environment now holds there as a mask. It is unchecked."""
        if source == "method":
            given = self.copy.action_masks()
        else:
            given = self.spaces.mask_in(self.info if source == "info" else self._shown())
        if self._plain or not isinstance(given, Mapping):
            return given
        return keys.to_plain(given, self.env.action_space)

    def ask(self, policy: Callable[[Any], Any]) -> Any:
        """The action of a function that knows only the environment's own terms."""
        action = policy(self._shown())
        return action if self._plain else keys.to_plain(action, self.env.action_space)

    def refuse_non_finite(self, arrays: Sequence[Any] = ()) -> None:
        """For one step. An actor checks a whole rollout at once."""
        total = self.episode.total_reward
        fault = self.spaces.out_of_range([np.asarray(array) for array in arrays], _LARGEST)
        if fault := fault if abs(total) < _LARGEST else f"{total} as its reward":
            raise RunError(f"{self._name} gave {fault}, {self.place}. {NOT_FINITE}")

    def save(self) -> np.ndarray:
        remembered = self._reward and self._reward.observations
        accounts = (self.seed, self.length, self._total, self._info, remembered, self._learned)
        return state.packed((self.env.save(), accounts))

    def load(self, saved: np.ndarray) -> None:
        own, (seed, length, total, info, remembered, *learned) = state.unpacked(saved)
        self.reset(seed)  # which wrappers insist on, and many environments set themselves up in
        self.env.load(own)
        self.length, self._total, self._info = length, total, info
        self._learned = learned[0] if learned else self._learned  # format 2 did not store it
        if self._reward is not None:
            self._reward.observations = remembered or {}

    def _signal(self, key: str) -> Any:
        return checks.signal(key, self.info)

    def _summed(self, total: Any) -> Episode:
        return Episode(total, self.length, measures.finished(self._info))

    def _include_mask(self, arrays: list[Any], live: bool, terminal: bool = False) -> None:
        if self._is_masked:
            is_beside = self._mask_source in masks.PASSED_IN and not terminal
            given = self.offered_mask(self._mask_source) if is_beside else None
            self.spaces.include_mask(arrays, given, live)

    def _split(self) -> list[Any]:
        return self.spaces.split(self._with_plain_keys())

    def _shown(self) -> Any:
        return self.observation

    def _began(self) -> None:
        if self._reward is not None:
            self._reward.remember(self.observation)

    def _step(self, action: Any) -> tuple[list[Any], Any, bool, bool]:
        given = self.env.step(action)
        if type(given) is not tuple or len(given) != 5:
            given = checks.returned(given, 5)
        observation, reward, terminated, truncated, info = given
        # Each test of a type spares the usual values a call.
        if type(reward) is not float:
            reward = checks.reward(reward)
        if type(terminated) is not bool:
            terminated = checks.flag(terminated, "terminated")
        if type(truncated) is not bool:
            truncated = checks.flag(truncated, "truncated")
        if type(info) is not dict:
            info = checks.info(info)
        self.observation, self.info = observation, info
        arrays = self.spaces.split(
            observation if self._plain else self._with_plain_keys(), terminated
        )
        if self._is_masked:
            self._include_mask(arrays, not (terminated or truncated), terminated)
        self._total += reward
        for measure in self._measures:
            if measure.key in info:
                measure.include(self._info, [info])
        if self._reward is not None:
            reward = self._reward(
                reward=reward,
                action=action,
                next_observation=observation,
                terminated=terminated,
                truncated=truncated,
                info=info,
            )
            self._learned += reward
        if self._clip:
            reward = max(min(reward, 1.0), -1.0)
        return arrays, reward, terminated, terminated or truncated

    def _with_plain_keys(self) -> Any:
        if self._plain:
            return self.observation
        return keys.to_plain(self.observation, self.env.observation_space)

    @property
    def place(self) -> str:
        kind = "evaluation episode" if self._evaluates else "episode"
        return f"at step {self.length} of the {kind} with seed {self.seed}"

    def _fault(self, misfit: MisfitError) -> FaultError:
        return FaultError(f"{self._name} has a fault {self.place}. {misfit}")


NOT_FINITE = "Have the environment give a finite value there, or end the episode before it."


class CheckedTeam(CheckedEnv):
    """Its rewards are arrays, in the order of the team's agents."""

    def __init__(self, env: gym.Env, *arguments: Any, **options: Any) -> None:
        super().__init__(env, *arguments, **options)
        self._joint: Any = self.env.unwrapped
        self._agents = self._joint.agents
        summed = [each.name for each in self._measures if each.how in ("sum", "mean")]
        if self._joint.convention == "turns" and (summed or self.spaces.spec.signals):
            raise UsageError(
                f"The agents of {self._name} take turns, and their infos last from one move to the"
                f" next, so {summed[0] if summed else 'info_keys'} cannot tell what one step gave."
                " Put the value into the rewards, or keep a running total and take its last."
            )

    def _summed(self, total: Any) -> Episode:
        returns = dict(zip(self.spaces.spec.agents, total.tolist(), strict=True))
        return super()._summed(float(total.mean()))._replace(agents=returns)

    def has_signal(self, key: str) -> bool:
        return bool(measures.holders(key, self.info))

    def _signal(self, key: str) -> Any:
        return [checks.signal(key, x) for x in measures.by_agent(key, self.info, self._agents)]

    def ask(self, policy: Callable[[Any], Any]) -> Any:
        if self._joint.convention != "tuples":
            return super().ask(policy)
        names = self._joint.env.possible_agents
        return dict(zip(names, policy(tuple(map(self._shown().get, names))), strict=True))

    def _split(self) -> list[Any]:
        """In self-play the seed says who plays: every other time, earlier policies take all sides
        but one, which changes.
        """
        arrays, team = super()._split(), self.spaces.spec.team
        if team and team.self_play and team.sides and not self._evaluates:
            side, is_mirrored = divmod(self.seed % (2 * len(team.sides)), 2)
            if not is_mirrored:
                (seats,) = self.spaces.spec.places("seat")
                arrays[seats][:] = [name not in team.sides[side] for name in team.names]
        return arrays

    def _shown(self) -> Any:
        return self.observation.acting

    def _began(self) -> None:
        self._total, self._learned = np.zeros((2, len(self._agents)))
        self._remember()

    def _step(self, action: Any) -> tuple[list[Any], Any, bool, bool]:
        acted, waited = self._joint.acting, self._joint.waiting
        scene, given, _, last, infos = self.env.step(action)
        self.observation, self.info = scene, (infos := checks.info(infos))
        arrays, rewards = self._split(), self._rewards(given, acted)
        self._include_mask(
            arrays,
            not last,
            terminal=Status.TRUNCATED not in scene.status.values() and not self._joint.acting,
        )
        self._total += rewards
        for measure in self._measures:
            measure.include(self._info, list(measures.holders(measure.key, infos).values()))
        if self._reward is not None:
            # One who waits or has left is paid for its last action, but only if there is news.
            ended = [a for a in waited if scene.status.get(a, Status.WAITING) > Status.ACTING]
            others = self._agents if self.spaces.view.format >= 3 else waited
            paid = [agent for agent in others if rewards[self._agents.index(agent)]]
            for agent in dict.fromkeys([*acted, *ended, *paid]):
                status, index = scene.status.get(agent), self._agents.index(agent)
                rewards[index] = self._reward(
                    agent,
                    index,
                    reward=rewards[index],
                    action=action[agent] if agent in acted else None,
                    next_observation=scene.observations.get(agent),
                    terminated=status == Status.TERMINATED,
                    truncated=status == Status.TRUNCATED or (last and status == Status.ACTING),
                    info=infos.get(agent, {}),
                )
            self._learned += rewards
            self._remember()
        return arrays, rewards.clip(-1, 1) if self._clip else rewards, False, last

    def _rewards(self, given: Any, acted: Sequence[Any]) -> np.ndarray:
        if not isinstance(given, Mapping):
            raise MisfitError(
                f"The rewards are {checks.shown(given)}, and should be a dict by agent, such as"
                f" {{{self._agents[0]!r}: 1.0}}."
            )
        own = {agent: given[agent] for agent in self._agents if agent in given}
        for agent, value in own.items():
            if type(value) is not float:
                own[agent] = checks.reward(value, f"reward of {agent}")
        if len(own) < len(given):
            # Beside a reward for each agent, another key may hold their sum or their mean.
            total, is_whole = sum(own.values()), all(agent in own for agent in acted)
            for key in given.keys() - own.keys():
                repeats = np.isclose(given[key], [total, total / max(len(own), 1)]).any()
                if np.any(given[key]) and not (
                    is_whole and (repeats or self.spaces.view.format < 3)
                ):
                    raise MisfitError(
                        f"The reward {checks.shown(given[key])} is under the key {key!r}, which is"
                        f" no agent, so none would learn from it. Add it to the rewards of any of"
                        f" {self._agents}, or move it to the infos."
                    )
        return np.array([own.get(agent, 0.0) for agent in self._agents])

    def _remember(self) -> None:
        if self._reward is not None:
            for agent, observation in self.observation.acting.items():
                self._reward.remember(observation, self._agents.index(agent))

    def _with_plain_keys(self) -> Any:
        if self._plain:
            return self.observation
        scene, space = self.observation, self.env.observation_space
        return scene._replace(
            observations=keys.to_plain(scene.observations, space),
            status=keys.to_plain(scene.status, space),
            state=scene.state and (lambda: keys.to_plain(scene.state(), self._joint.state_space)),
        )


def checked_env(env: gym.Env, *arguments: Any, **options: Any) -> CheckedEnv:
    kind = CheckedTeam if isinstance(env.unwrapped, Joint) else CheckedEnv
    return kind(env, *arguments, **options)


def episode_limit(env: gym.Env) -> int | None:
    limits = [each for each in layers(env) if isinstance(each, gym.wrappers.TimeLimit)]
    inner, cycles = env.unwrapped, None
    if isinstance(inner, Joint) and isinstance(inner.max_cycles, int):
        cycles = inner.max_cycles * (len(inner.agents) if inner.convention == "turns" else 1)
    elif isinstance(inner, AnyCopy):
        cycles = inner.max_episode_steps
    return min(filter(None, [cycles, *(each._max_episode_steps for each in limits)]), default=None)
