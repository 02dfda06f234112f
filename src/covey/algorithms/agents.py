"""What the built-in algorithms do alike, on-policy or off, for one agent or for a team."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax
import numpy as np
import optax

from covey.algorithms.batches import Batch
from covey.algorithms.protocol import AlgorithmOptions, Metrics
from covey.algorithms.rewards import Paid
from covey.algorithms.subclasses import number_and, same_shapes
from covey.experience import Array, Rollout
from covey.networks.optimizer import ADAM, Optimizer, OptimizerState
from covey.networks.statistics import reciprocal
from covey.networks.team import Roles
from covey.spec import Spec


class AgentOptions(AlgorithmOptions):
    """Its model has an `encoder` and `reward_moments`; its state `roles` and a `running_return`."""

    uses_masks: ClassVar[bool] = True
    if TYPE_CHECKING:
        gamma: float

    def make_optimizer(self) -> optax.GradientTransformation:
        """An Optax transformation with no learning rate, such as `optax.scale_by_rms()`."""
        return ADAM

    def observe(self, state: Any, rollout: Rollout) -> Any:
        model, roles = state.model, state.roles
        roles = roles and roles.including(model.encoder.status(rollout.observation), rollout)
        paid = Paid.of(rollout, roles and roles.agents(model.encoder, rollout.observation))
        scale, running = model.reward_moments.moved(paid, state.running_return, self.gamma)
        encoder = model.encoder.including(rollout, *([roles.counted] if roles else []))
        model = replace(model, encoder=encoder, reward_moments=scale)
        return replace(state, model=model, roles=roles, running_return=running)

    def in_own_units(self, model: Any, value: jax.Array) -> jax.Array:
        """Values of the environment's own rewards, from those of the scaled ones."""
        scale = model.reward_moments
        return value * reciprocal(scale.factor) + scale.value(self.gamma)

    @property
    def _optimizer(self) -> Optimizer:
        return Optimizer(self.make_optimizer())


class State(eqx.Module):
    """Of an actor and its critics."""

    model: Any
    actor_adam: OptimizerState
    critic_adam: OptimizerState
    running_return: Array  # what the rewards' scale keeps of each environment's episode
    roles: Roles | None = None  # of a team's agents
    alpha_adam: OptimizerState = None
    auxiliary_adam: OptimizerState = None
    anchor: Any = None  # the first actor, if later ones are held to it


class Hooks(AgentOptions):
    """How a subclass of PPO, IPPO, MAPPO, IMPALA, SAC, TD3 or DDPG adds to its parent's model.

    All that it adds is checkpointed, and is passed on by `--init-from`.
    """

    uses_critic_inputs: ClassVar[bool] = True

    def make_auxiliary(self, spec: Spec, torso: Any, rng: np.random.Generator) -> Any:
        """More networks, kept as `model.auxiliary` and trained at the critic's learning rate."""
        return None

    def auxiliary_loss(self, model: Any, batch: Batch) -> tuple[jax.Array, Metrics]:
        """One more loss, with its metrics. It trains whichever of the model's networks it calls."""
        raise NotImplementedError

    def init_variables(self, spec: Spec) -> Any:
        """Arrays that no gradient moves, such as a multiplier, kept as `model.variables`."""
        return None

    def update_variables(self, model: Any, rollout: Rollout) -> Any:
        """Their next values, once for each rollout, after its updates."""
        return model.variables

    def observe(self, state: Any, rollout: Rollout) -> Any:
        variables = self.update_variables(state.model, rollout)
        same_shapes(state.model.variables, variables, "update_variables", "init_variables")
        state = super().observe(state, rollout)
        return replace(state, model=replace(state.model, variables=variables))

    @property
    def _has_auxiliary_loss(self) -> bool:
        return type(self).auxiliary_loss is not Hooks.auxiliary_loss

    def _auxiliary_loss(self, model: Any, batch: Batch) -> tuple[jax.Array, Metrics]:
        return number_and(self.auxiliary_loss(model, batch), "auxiliary_loss", "a dict of metrics")

    def _extended(self, state: State, spec: Spec, rng: np.random.Generator) -> State:
        networks = self.make_auxiliary(spec, state.model.torso, rng)
        model = replace(state.model, auxiliary=networks, variables=self.init_variables(spec))
        adam = None if networks is None else self._optimizer.init(networks)
        return replace(state, model=model, auxiliary_adam=adam)

    def _auxiliary_step(self, state: State, gradient: Any, rate: Array) -> State:
        if state.model.auxiliary is None:
            return state
        networks, adam = self._optimizer.apply_gradients(
            state.model.auxiliary, gradient, state.auxiliary_adam, rate
        )
        return replace(state, model=replace(state.model, auxiliary=networks), auxiliary_adam=adam)
