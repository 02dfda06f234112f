"""SAC's hyperparameters and their defaults. Its equations are in sac.py."""

from typing import Annotated, Any, ClassVar, Literal, Self

import jax
import numpy as np
from pydantic import Field

from covey.algorithms import hyperparameters as hp
from covey.algorithms import off_policy
from covey.algorithms.off_policy import ActorCriticOptions
from covey.errors import UsageError
from covey.networks.critics import Network
from covey.networks.mlp import MLP
from covey.networks.normalization import with_batch_norm
from covey.options import Fraction, Mark, NonNegative, Positive, Steps, Whole, flag
from covey.spec import Spec

_ENTROPY_STEPS = 500_000


class SACOptions(ActorCriticOptions):
    default_rules: ClassVar[str] = "sac"
    takes_limits: ClassVar[bool] = True

    preset: off_policy.Preset = None
    atoms: Annotated[
        Whole,
        Field(ge=0, le=1001, description="critics learn a distribution on so many; 0 for its mean"),
        Mark.FIXED | Mark.SHAPING,
    ] = 0
    batch_norm: Annotated[
        bool, Field(description="batch normalisation in the critics' hidden layers"), Mark.SHAPING
    ] = False
    actor_batch_norm: Annotated[
        bool, Field(description="the same in the actor's"), Mark.SHAPING
    ] = False
    weight_norm: Annotated[
        bool, Field(description="keep each normalised unit's incoming weights at norm 1")
    ] = False
    critic_warmup_steps: hp.CriticWarmupSteps = 0
    imitation_weight: Annotated[
        NonNegative,
        Field(
            description="of copying the actions of --demonstration-share; it falls to 0 by mid-run"
        ),
    ] = 10.0
    anchor_weight: Annotated[
        NonNegative,
        Field(description="holds the actor to the policy of --init-from, by the critics' errors"),
        Mark.TRACED,
    ] = 0.0
    actor_objective: Annotated[
        Literal["min", "mean"], Field(description="which of the critics' values the actor raises")
    ] = "min"
    target_every: Annotated[
        Steps | None,
        Field(description="environment steps between target moves; by default every gradient step"),
    ] = None
    alpha: Annotated[Positive, Field(description="the temperature, or its first value")] = 0.05
    learn_alpha: Annotated[bool, Field(description="tune α toward --target-entropy")] = True
    alpha_learning_rate: Annotated[
        Positive | None,
        Field(description="that of log α; by default as --learning-rate"),
        Mark.TRACED,
    ] = None
    target_entropy: Annotated[
        float | Literal["auto"],
        Field(
            description="of continuous actions; auto is minus their size, or half with the preset"
        ),
    ] = "auto"
    entropy_steps: Annotated[
        Annotated[Whole, Field(ge=0)] | None,
        Field(description="steps over which the target moves there from 0; with auto, 500,000"),
    ] = None
    choice_entropy: Annotated[
        Fraction | None,
        Field(description="target for discrete actions, as a share of the most; by default 0.15"),
    ] = None

    def fitted(self, spec: Spec) -> Self:
        off_policy.require_bounded(type(self).__name__, spec)
        self = off_policy.resolve_defaults(self, spec)
        if self.atoms:
            self = self.preferring(normalize_returns=True)
        if self.atoms and (self.atoms == 1 or not self.normalize_returns or self.reward_scale > 1):
            raise UsageError(
                "--atoms should be 0 or at least 2. They span a fixed range of returns, and need"
                " --normalize-returns, and a --reward-scale of at most 1."
            )
        if self.weight_norm and not (self.batch_norm or self.actor_batch_norm or self.layer_norm):
            raise UsageError(
                "--weight-norm needs --batch-norm or --layer-norm. Add --no-weight-norm."
            )
        return self.model_copy(update=self._temperature_defaults(spec))

    def make_actor(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        actor = super().make_actor(inputs, outputs, rng)
        return with_batch_norm(actor) if self.actor_batch_norm else actor

    def make_critic(self, inputs: int, outputs: int, rng: np.random.Generator) -> Network:
        critic = super().make_critic(inputs, outputs, rng)
        return with_batch_norm(critic) if self.batch_norm else critic

    def refuse_unnormalized(self, actor: Any, critics: Any) -> None:
        """A factory of the user's own may have left out what an option asks for."""
        for option, networks in {"actor_batch_norm": actor, "batch_norm": critics}.items():
            nodes = jax.tree.leaves(networks, is_leaf=lambda node: isinstance(node, MLP))
            is_made = any(isinstance(x, MLP) and len(x.norms) == len(x.layers) - 1 for x in nodes)
            if getattr(self, option) and not is_made:
                raise UsageError(
                    f"{type(self).__name__} builds its own networks, without what {flag(option)}"
                    " asks for. Pass them through covey.parts.with_batch_norm, or add"
                    f" {flag(f'no_{option}')}."
                )

    def _temperature_defaults(self, spec: Spec) -> dict[str, Any]:
        action, auto = spec.action, self.target_entropy == "auto"
        if not action.continuous and (self.entropy_steps or not auto):
            raise UsageError(
                "--target-entropy and --entropy-steps apply to continuous actions. For discrete"
                " ones, use --choice-entropy."
            )
        if not action.choices and self.choice_entropy is not None:
            raise UsageError("--choice-entropy applies to discrete actions. Use --target-entropy.")
        if not self.learn_alpha:
            if self.alpha_learning_rate or self.entropy_steps or self.choice_entropy or not auto:
                raise UsageError(
                    "--alpha-learning-rate, --target-entropy, --choice-entropy and --entropy-steps"
                    " do not apply with --no-learn-alpha."
                )
            return {}
        chosen: dict[str, Any] = {
            "alpha_learning_rate": self.alpha_learning_rate or self.learning_rate
        }
        if action.continuous and auto:
            chosen["target_entropy"] = -action.continuous.size * (0.5 if self.preset else 1.0)
        if action.continuous and self.entropy_steps is None:
            chosen["entropy_steps"] = _ENTROPY_STEPS if auto else 0
        if action.choices and self.choice_entropy is None:
            chosen["choice_entropy"] = 0.15 if spec.format >= 3 else 0.3
        return chosen
