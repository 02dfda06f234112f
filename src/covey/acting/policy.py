"""A trained policy as its user sees it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from gymnasium import Space

from covey.acting.compiled import CompiledPolicy
from covey.acting.opponents import OpponentPolicies, Opponents
from covey.envs.sources import atari
from covey.envs.spaces import frames, keys, masks, space_json
from covey.envs.spaces.checks import MisfitError
from covey.envs.spaces.entities import spaces_for
from covey.envs.spaces.translation import Spaces, View
from covey.errors import UsageError
from covey.experience import Action, Leaves
from covey.networks.entity_heads import resized
from covey.networks.policies import PolicyNetwork
from covey.networks.torso import HiddenState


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
        self._opponent_policies = OpponentPolicies(spaces, self._opponents)
        self._compiled = CompiledPolicy(network, spaces.spec)
        self._by_size: dict[int, CompiledPolicy] = {}
        self._rng = np.random.default_rng()
        self._is_stateful = bool(network.torso.memory_size) or spaces.view.frames > 1
        self.reset()

    @property
    def observation_space(self) -> Space:
        return self._spaces.observation

    @property
    def action_space(self) -> Space:
        return self._spaces.action

    def act(self, observation: Any, deterministic: bool = True, *, mask: Any = None) -> Any:
        """The action for one observation; sampled as in training if not `deterministic`.

        `mask` flags the legal actions. Any discrete policy takes one, and one that was trained with
        `action_mask="info"` or `"method"` needs it. For several agents, observations, masks and
        actions are dicts by agent. A recurrent policy, or one with a frame stack, must be shown
        each observation once.
        """
        return self.act_batch([observation], deterministic, mask=None if mask is None else [mask])[
            0
        ]

    def act_batch(
        self,
        observations: Sequence[Any],
        deterministic: bool = True,
        *,
        mask: Sequence[Any] | None = None,
        first: Sequence[bool] | None = None,
    ) -> list[Any]:
        """As `act`, for a list of observations and of their masks, in one call of the network.

        A recurrent policy, or one with a frame stack, follows an episode for each place in the
        list. `first` marks the observations that begin a new one.
        """
        if isinstance(observations, dict):
            raise UsageError("act_batch takes a list of observations, and not a dict of arrays.")
        for name, given in {"mask": mask, "first": first}.items():
            if given is not None and len(given) != len(observations):
                raise UsageError(
                    f"There are {len(observations)} observations, and {name} has {len(given)}."
                )
        if not len(observations):
            return []
        frame, narrowed, own = self._checked(observations, mask, narrow=mask is not None)
        chosen = self._actions(frame, deterministic, narrowed, first)
        if self._spaces.spec.acted:
            return [each.to_env(chosen[row : row + 1])[0] for row, each in enumerate(own)]
        actions = self._spaces.to_env(chosen)
        return list(map(self._spaces.for_user, actions, observations))

    def probabilities(self, observation: Any, *, mask: Any = None) -> Any:
        """With which `act(observation, deterministic=False)` would now take each option.

        An array for one discrete choice, or a list of arrays for several. It advances no hidden
        state or frame stack. For several agents it is a dict, of those with discrete actions.
        """
        spaces = self._spaces
        if not any(own.spec.action.choices for _, own in spaces.agent_spaces()):
            raise UsageError("Only discrete actions have probabilities, and these are continuous.")
        given = None if mask is None else [mask]
        frame, narrowed, (spaces,) = self._checked(
            [observation], given, bool(given or spaces.spec.agents)
        )
        found = self._sized(frame).probabilities(*self._seen(frame, None), narrowed)
        by_choice = spaces.by_choice(jax.tree.map(lambda rows: rows[0], found))
        if isinstance(by_choice, dict):
            by_choice = {k: v for k, v in by_choice.items() if str(k) not in self._opponents}
        return spaces.for_user(by_choice, observation)

    def log_prob(self, observation: Any, action: Any, *, mask: Any = None) -> Any:
        """The log-probability with which `act(observation, deterministic=False)` would now give it.

        A continuous action has a density, in its own units. One that was clipped to a bound has the
        probability of that. It advances nothing. For several agents it is a dict.
        """
        given = None if mask is None else [mask]
        frame, narrowed, (spaces,) = self._checked([observation], given, mask is not None)
        chosen = spaces.where_present(spaces.checked_action(action), frame)
        batch = jax.tree.map(lambda x: x[None], chosen)
        found = self._sized(frame).log_prob(*self._seen(frame, None), batch, narrowed)
        # A mask leaves an illegal option a chance that is only as good as none.
        found = jax.tree.map(lambda x: np.where(x[0] < -1e7, -np.inf, x[0]), found)
        if not spaces.spec.agents:
            return float(found) - spaces.log_unit(chosen, frame)
        asked = keys.to_plain(spaces.as_dict(action))  # type: ignore[attr-defined]
        by_agent = {
            agent: float(each[row]) - own.log_unit(jax.tree.map(itemgetter(row), group))
            for (agents, own), each, group in zip(spaces.agent_spaces(), found, chosen, strict=True)
            for row, agent in enumerate(agents)
            if agent in asked and str(agent) not in self._opponents
        }
        return spaces.for_user(by_agent, observation)

    @property
    def columns(self) -> dict[str, dict[str, list[str] | None]]:
        """If it learned from logs: the observation's and the action's, each with any categories."""
        return dict(json.loads(self._spaces.view.columns or "{}"))

    def for_env(self, env: Any) -> "Policy":
        """The same policy, for an environment that has room for other numbers of entities."""
        own = env.observation_space, env.action_space
        if difference := self._spaces.mismatch(spaces_for(*own, View(channels="none"))):
            raise UsageError(f"The policy does not fit that environment: {difference}.")
        return Policy(self._network, self._spaces.of_copy(*own, True), self.step, self._opponents)

    def reset(self, seed: int | None = None) -> None:
        """Call between episodes: it forgets the last. A seed makes sampled actions repeatable."""
        self._hidden_state: HiddenState = None
        self._their_state: HiddenState = None  # the opponents'
        self._stack: Leaves = ()
        if seed is not None:
            # Not default_rng(seed) itself: an environment reset with that seed draws from it.
            self._rng = np.random.default_rng(seed).spawn(1)[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Without its compiled code, or its episode so far."""
        return _unpickled, (
            self._network,
            space_json.dump(self._spaces),
            self.step,
            self._opponents,
        )

    def __repr__(self) -> str:
        return f"<Policy at step {self.step}: {self.observation_space} -> {self.action_space}>"

    def _checked(
        self, observations: Sequence[Any], given: Sequence[Any] | None, narrow: bool
    ) -> tuple[Leaves, Any, Sequence[Spaces]]:
        """As a batch, with the masks that then replace the observations' own, and their spaces."""
        spaces, each = self._spaces, [None] * len(observations) if given is None else given
        own, rows = zip(*map(self._frame, observations, each), strict=True)
        frame = tuple(map(_padded if spaces.spec.entities else np.array, zip(*rows, strict=True)))
        try:
            narrowed = list(map(spaces.narrowed, rows, each)) if narrow else None
        except MisfitError as misfit:
            raise UsageError(str(misfit)) from None
        return frame, narrowed and jax.tree.map(lambda *leaves: np.stack(leaves), *narrowed), own

    def _frame(self, observation: Any, mask: Any) -> tuple[Spaces, Leaves]:
        spaces = self._spaces
        size, source = spaces.view.screen_size, spaces.view.action_mask
        if mask is None and source in masks.PASSED_IN:
            raise UsageError(
                f"This policy was trained with the action mask in {masks.PLACES[source]}, and needs"
                " it with each observation: policy.act(observation, mask=...)"
            )
        try:
            in_colour = (
                size and not isinstance(observation, tuple) and np.shape(observation)[2:] == (3,)
            )
            spaces = spaces.fitting(observation, mask)
            frame = spaces.for_actor.checked(
                atari.from_colour(observation, size) if in_colour else observation, mask
            )
        except MisfitError as misfit:
            raise UsageError(self._misuse(observation) or str(misfit)) from None
        if fault := spaces.out_of_range(frame):
            raise UsageError(f"The policy was given {fault}, and no action can follow from that.")
        return spaces, frame

    def _misuse(self, given: Any) -> str | None:
        """The likely reason why something is no observation."""
        if given is None:
            return "The policy was given None, and needs an observation."
        with suppress(UsageError):
            self._spaces.fitting(given, None).for_actor.checked(given, live=False)
            return None  # its mask is at fault
        if isinstance(given, tuple) and len(given) in (2, 5) and isinstance(given[-1], dict):
            method = "reset" if len(given) == 2 else "step"
            return (
                f"The policy was given all that {method} returned, and needs only the observation,"
                " which is the first part: observation, info = env.reset()"
            )
        if isinstance(given, list | np.ndarray) and np.iterable(given) and len(given):
            with suppress(UsageError):
                self._spaces.for_actor.checked(given[0], live=False)
                return (
                    f"The policy was given a batch of {len(given)} observations, and takes one"
                    " at a time. For actions, use policy.act_batch(observations)."
                )
        return None

    def _sized(self, frame: Leaves) -> CompiledPolicy:
        """For as many entities as those observations are padded to."""
        spec = self._spaces.spec
        if spec.acted is None or spec.entities is None:
            return self._compiled
        if (count := frame[spec.acted.present].shape[1]) not in self._by_size:
            head = resized(self._network.head, count, spec.entities.ordinary_options)
            self._by_size[count] = CompiledPolicy(replace(self._network, head=head), spec)
        return self._by_size[count]

    def _seen(self, frame: Leaves, first: Sequence[bool] | None) -> tuple[Leaves, HiddenState]:
        """What the network is shown now, and its hidden state before that."""
        rows, hidden_state = len(frame[0]), self._hidden_state
        if not self._is_stateful:
            return frame, None
        before = self._stack[0] if self._stack else hidden_state
        if before is not None and len(before) != rows:
            raise UsageError(
                f"This policy is following {len(before)} episodes, and was given {rows}"
                " observations. Keep that number, or call policy.reset() first."
            )
        begins = np.zeros(rows, bool) if first is None else np.asarray(first, bool)
        if (count := self._spaces.view.frames) > 1:
            frame = frames.pushed(self._stack or frames.filled(frame, count), frame, begins)
        if hidden_state is None:
            return frame, self._compiled.empty_hidden_state(rows)
        return frame, np.where(begins[:, None], 0, hidden_state)

    def _actions(
        self,
        frame: Leaves,
        deterministic: bool,
        mask: Any = None,
        first: Sequence[bool] | None = None,
    ) -> Action:
        """In the policy's space, for a batch of checked observations."""
        rows, (seen, hidden_state) = len(frame[0]), self._seen(frame, first)
        compiled = self._sized(frame)
        given: Any = (seen, hidden_state, None, None, mask)
        if not deterministic:  # it explores as the run's first environment did
            noise, env = compiled.noise(self._rng, rows), np.zeros(rows, np.int32)
            given = (seen, hidden_state, noise, env, mask)
        if padding := (1 << (rows - 1).bit_length()) - rows:  # each size is compiled anew
            given = jax.tree.map(lambda x: np.concatenate([x, x[:padding]]), given)
        action, _, hidden_state = compiled.act(*given)
        if padding:
            action, hidden_state = jax.tree.map(
                lambda x: np.asarray(x)[:rows], (action, hidden_state)
            )
        self._hidden_state, self._stack = hidden_state, seen if self._spaces.view.frames > 1 else ()
        theirs = self._their_state
        if theirs is not None and first is not None:
            theirs = np.where(np.reshape(first, (-1, 1)), 0, theirs)
        action, self._their_state = self._opponent_policies.replaced(
            action, seen, theirs, self._rng, mask
        )
        return action


def _padded(rows: Sequence[np.ndarray]) -> np.ndarray:
    found = np.zeros((len(rows), *max(row.shape for row in rows)), rows[0].dtype)
    for place, row in zip(found[:, None], rows, strict=True):
        place[(0, *map(slice, row.shape))] = row
    return found


def _unpickled(network: PolicyNetwork, spaces: dict[str, Any], *rest: Any) -> Policy:
    return Policy(network, space_json.load(spaces), *rest)
