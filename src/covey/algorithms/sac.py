"""Soft actor-critic, for continuous, discrete and mixed actions.

Equations are numbered as in Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications".
A choice's expectations are taken exactly (Christodoulou 2019). It has a temperature of its own
(Delalleau et al. 2019), and its entropy stays out of the critics' targets (Asad et al. 2025).
Categorical critics and normalised networks are those of Palenicek et al. 2025.
"""

import functools
import math
from dataclasses import replace
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.algorithms.agents import State
from covey.algorithms.batches import Batch, every
from covey.algorithms.protocol import Metrics, Progress
from covey.algorithms.rewards import Scale
from covey.algorithms.sac_options import SACOptions
from covey.errors import UsageError
from covey.experience import TD_ERROR, Action, Array, split_action
from covey.networks.critics import Critics, Network
from covey.networks.distributions import Categorical, categorical
from covey.networks.encoder import Encoder
from covey.networks.entity_heads import EntityHead
from covey.networks.mlp import MLP, Linear
from covey.networks.normalization import calibrated, tracking, with_unit_weights
from covey.networks.optimizer import Optimizer, norm, polyak_update
from covey.networks.perception import perception
from covey.networks.policies import PolicyNetwork
from covey.networks.squashed import Sample, SoftHead, noise_sizes, noises, sample
from covey.networks.support import Support, cross_entropy
from covey.networks.torso import Torso
from covey.spec import ActionSpec, Spec

_CLONE_LOG_STD = -1.5
_ANCHOR_STIFFNESS = 10.0  # 1 / 2σ², which makes a squared distance a divergence, as a choice's is


class Model(eqx.Module):
    """What SAC's hooks get."""

    encoder: Encoder
    reward_moments: Scale
    torso: Torso
    actor: Network  # from `features.actor` to means, log standard deviations and logits
    critics: Critics  # from `features.critic` and an action to values, [K, N]
    targets: Critics
    log_alpha: Array  # of the continuous part
    choice_log_alpha: Array | None
    auxiliary: Any = None
    variables: Any = None


class SAC(SACOptions):
    """Soft actor-critic: off-policy, for any bounded actions; the choice for a slow simulator."""

    acts_on_entities: ClassVar[bool] = True

    def fitted(self, spec: Spec) -> Self:
        self = super().fitted(spec)
        if spec.acted and (self.batch_norm or self.actor_batch_norm):
            raise UsageError(
                "Batch normalisation would count padding, so it cannot apply with --act-on."
            )
        for name in ("target", "critic_loss"):
            if self.atoms and getattr(type(self), name) is not getattr(SAC, name):
                raise UsageError(
                    f"{type(self).__name__} has its own {name}, which categorical critics do not"
                    " use. Add --atoms 0."
                )
        return self

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        encoder, torso = perception(spec, self.normalize_observations, rng, self.memory_size)
        action, support = spec.action, Support(self.atoms) if self.atoms else None
        logits = sum(action.choices.counts) if action.choices else 0
        make = torso.of_options(lambda inputs, outputs: self.make_actor(inputs, outputs, rng), rng)
        actor = make(torso.size, 2 * noise_sizes(action)[0] + logits)
        values = 0 if action.choices else self.atoms or 1
        make = torso.of_options(functools.partial(self.make_critic, rng=rng), rng, True, values)
        critics = Critics.create(self.critics, torso.critic_size, action, make, support)
        if spec.format >= 3:
            self.refuse_unnormalized(actor, critics)
        log_alpha = np.array(math.log(self.alpha), np.float32)
        log_alphas = log_alpha, log_alpha.copy() if action.choices else None
        moments, running = self.first_scale(spec)
        model = Model(encoder, moments, torso, actor, critics, critics, *log_alphas)
        acting, judging = map(self._optimizer.init, (actor, (critics, torso)))
        state = State(model, acting, judging, running, None, Optimizer().init(_log_alphas(model)))
        return self.warm_started(self._extended(state, spec, rng))

    def warm_started(self, state: State) -> State:
        return replace(state, anchor=state.model.actor if self.anchor_weight else None)

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        head = SoftHead(model.actor, progress.warming_up, model.critics.action)
        return PolicyNetwork(model.encoder, model.torso, head, records_hidden_state=True)

    def target(self, model: Model, batch: Batch, noise: Any) -> jax.Array:
        """Equation 5's target, with the soft value of equation 3 and the least of the critics."""
        drawn = _next_action(model, batch, noise)
        q_next = _expected_q(model.targets, batch.later.critic, drawn, "min")
        return batch.reward + batch.discount * (q_next - self.alphas(model)[0] * drawn.log_prob)

    def target_distribution(self, model: Model, batch: Batch, noise: Any) -> jax.Array:
        """As `target`, on the atoms, [N, atoms]. The critic with the least mean gives its own."""
        features, critics, support = batch.later.critic, model.targets, Support(self.atoms)
        drawn = _next_action(model, batch, noise)
        if drawn.choices is None:
            each = jax.nn.softmax(critics.logits(features, drawn.action))
        else:
            each = jax.nn.softmax(critics.logits_of_options(features, drawn.action))
            each = (drawn.choices.probabilities()[None, ..., None] * each).sum(-2)
            each = jnp.moveaxis(critics.over_choices(jnp.moveaxis(each, -1, 0), features), 0, -1)
        least = jax.nn.one_hot(support.mean(each).argmin(0), len(each), axis=0)
        reward = batch.reward - batch.discount * self.alphas(model)[0] * drawn.log_prob
        return support.backed_up((least[..., None] * each).sum(0), reward, batch.discount)

    def actor_loss(self, model: Model, batch: Batch, drawn: Sample) -> jax.Array:
        """Equation 9, for actions drawn from the actor that is being trained."""
        alpha, choice_alpha = self.alphas(model)
        loss = alpha * drawn.log_prob
        loss -= _expected_q(model.critics, batch.now.critic, drawn, self.actor_objective)
        if drawn.choices is not None:
            loss -= choice_alpha * _entropy_per_choice(drawn.choices)
        return batch.mean(loss)

    def imitation_loss(self, actor: Network, spec: ActionSpec, batch: Batch) -> jax.Array:
        """Behaviour cloning on the demonstrations, which end a batch (Nair et al. 2018)."""
        wanted, (size, _) = self.data(), noise_sizes(spec)
        shown = jax.tree.map(lambda x: x[-wanted.demonstration_rows * wanted.sequence :], batch)
        output, (choices, continuous) = actor(shown.features), split_action(spec, shown.action)
        loss = ((jnp.tanh(output[:, :size]) - continuous) ** 2).mean(-1) if size else 0
        if spec.choices:
            loss -= categorical(output[:, 2 * size :], spec.choices.counts, shown.mask).log_prob(
                choices
            )
        return shown.mean(loss)

    def anchor_loss(
        self, actor: Network, first: Network, spec: ActionSpec, batch: Batch
    ) -> jax.Array:
        """How far an actor lies from the first one (Fujimoto and Gu 2021).

        Every other row is moved far out, where the critics know nothing and the first may know.
        """
        (size, _), far = noise_sizes(spec), np.arange(len(batch.features))[:, None] % 2
        output, then = (each(batch.features * (1 + 2.0 * far)) for each in (actor, first))
        means = jnp.tanh(output[:, :size]) - jnp.tanh(then[:, :size])
        loss = _ANCHOR_STIFFNESS * (means**2).sum(-1) / max(size, 1)
        if spec.choices:
            old, new = (
                categorical(x[:, 2 * size :], spec.choices.counts, batch.mask)
                for x in (then, output)
            )
            loss += (old.probabilities() * (old.log_p - new.log_p)).sum(-1).mean(-1)
        return batch.mean(loss)

    def anchoring(self, td_error: jax.Array, spec: ActionSpec, progress: Progress) -> jax.Array:
        """That loss's weight goes as the values' standard error.

        It begins higher, so that the steps on the way show where the policy is going. A choice
        flips at once where a mean creeps, so it is held harder until its options have been tried.
        """
        moving = jnp.maximum(progress.steps - self.critic_warmup_steps, 0) + 100
        early = 2000 / moving + ((2500 / moving) ** 2 if spec.choices else 0)
        firmness = (1 + early) * jax.lax.rsqrt(1 + progress.steps / 1000)
        return self.anchor_weight * td_error * firmness

    def wanted_entropy(self, progress: Progress) -> float | jax.Array:
        """The continuous part's target, after a start at 0. A short run reaches it by its end.

        A policy that is narrow from the start keeps the first gait that works; one that stays
        wide never refines it.
        """
        assert self.target_entropy != "auto"
        if not self.entropy_steps:
            return self.target_entropy
        done = jnp.clip(progress.steps / float(self.entropy_steps), progress.fraction, 1)
        return done * self.target_entropy

    def alpha_loss(self, log_alphas: Any, excess: Any) -> jax.Array:
        """Equation 18, in log α so that α stays positive. `excess` is entropy less its target."""
        return jax.tree.reduce(jnp.add, jax.tree.map(jnp.multiply, log_alphas, excess))

    def alphas(self, model: Model) -> tuple[Array, Array]:
        """The two temperatures. A fixed one is the option's, even after `init_from`."""
        found = model.log_alpha, model.choice_log_alpha
        return jax.tree.map(
            jnp.exp if self.learn_alpha else lambda _: jnp.float32(self.alpha), found
        )

    def step(
        self, state: State, rows: Any, key: jax.Array, progress: Progress
    ) -> tuple[State, Metrics]:
        before = state.model
        next_noise, noise = noises(key, rows.weight.size, before.critics.action)
        loss = functools.partial(self._critic_objective, before, next_noise)
        state, batch, metrics, of_batch = self._critic_step(state, rows, loss, progress)
        critics, torso = self._normalized(state.model.critics, of_batch), state.model.torso
        if self.critic_warmup_steps:  # the policy sees through the torso
            torso = polyak_update(before.torso, torso, progress.after(self.critic_warmup_steps))
        count = self._optimizer.steps_taken(state.critic_adam)
        targets, _ = every(
            self.in_updates(self.target_every) if self.target_every else 1,
            count,
            lambda targets: (polyak_update(targets, critics, self.tau), {}),
            before.targets,
        )
        model = replace(state.model, critics=critics, torso=torso, targets=targets)
        state, more = every(
            self.policy_delay,
            count,
            lambda state: self._actor_step(state, batch, noise, progress, metrics[TD_ERROR]),
            replace(state, model=model),
        )
        return state, metrics | more

    def with_clone(self, model: Model, clone: Any) -> Model:
        """The clone's outputs are logits and then means. Spreads are put beside them."""
        (size, _), whole = noise_sizes(model.critics.action), clone.actor.mlp
        if is_entities := isinstance(whole, EntityHead):
            size = size and whole.layout.outputs
        if not isinstance(mlp := whole.each if is_entities else whole, MLP):
            raise UsageError("SAC can start only from a clone whose actor is a covey.parts.MLP.")

        def laid_out(x: np.ndarray, log_std: float) -> np.ndarray:
            logits, mean = np.split(x, [x.shape[-1] - size], axis=-1)
            return np.concatenate([mean, np.full_like(mean, log_std), logits], axis=-1)

        *hidden, last = mlp.layers
        last = Linear(laid_out(last.weight, 0), laid_out(last.bias, _CLONE_LOG_STD))
        actor = replace(mlp, layers=(*hidden, last))
        actor = replace(whole, each=actor) if is_entities else actor
        return replace(model, encoder=clone.encoder, torso=clone.torso, actor=actor)

    def _critic_objective(self, model: Model, noise: Any, critics: Critics, batch: Batch) -> Any:
        fixed = jax.lax.stop_gradient(batch)
        if self.batch_norm:
            both = _both_sides(model, fixed, noise)
            critics = critics.calibrated(*both)
            model = replace(model, targets=model.targets.calibrated(*both))
        if (support := critics.support) is None:
            q, target = critics(batch.now.critic, batch.action), self.target(model, fixed, noise)
            loss = self.critic_loss(q, target, batch)
        else:
            logits = critics.logits(batch.now.critic, batch.action)
            wanted = self.target_distribution(model, fixed, noise)
            loss = (batch.weight * cross_entropy(logits, wanted).sum(0)).mean()
            q, target = support.mean(jax.nn.softmax(logits)), support.mean(wanted)
        return loss, q, target, critics

    def _normalized(self, networks: Any, of_batch: Any) -> Any:
        """After a gradient step that was taken with the statistics `of_batch`."""
        networks = tracking(networks, of_batch)
        return with_unit_weights(networks) if self.weight_norm else networks

    def _actor_step(
        self, state: State, batch: Batch, noise: Any, progress: Progress, errors: jax.Array
    ) -> tuple[State, Metrics]:
        """The delayed part: the actor, and then the temperatures."""
        model, spec = state.model, state.model.critics.action
        decay = progress.decayed(1.0, self.learning_rate_floor) * progress.after(
            self.critic_warmup_steps
        )

        def actor_loss(actor: Network) -> tuple[jax.Array, tuple[Sample, Network]]:
            actor = calibrated(actor, batch.features)
            drawn = sample(actor(batch.features), spec, batch.mask, noise)
            loss = self.actor_loss(model, batch, drawn) + self._auxiliary_of(actor, model, batch)
            if self.demonstration_share and self.imitation_weight:
                weight = self.imitation_weight * jnp.maximum(1 - 2 * progress.fraction, 0)
                loss += weight * self.imitation_loss(actor, spec, batch)
            if state.anchor is not None:
                distance = self.anchor_loss(actor, state.anchor, spec, batch)
                loss += self.anchoring(batch.mean(errors), spec, progress) * distance
            return loss, (drawn, actor)

        (loss, (drawn, of_batch)), gradient = jax.value_and_grad(actor_loss, has_aux=True)(
            model.actor
        )
        actor, adam = self._optimizer.apply_gradients(
            model.actor, gradient, state.actor_adam, decay * self.learning_rate
        )
        actor = self._normalized(actor, of_batch)
        state = replace(state, model=replace(model, actor=actor), actor_adam=adam)
        metrics = {"policy_loss": loss, "gradient_norm": norm(gradient)}
        alpha, choice_alpha = self.alphas(model)
        if spec.continuous:
            metrics |= {"entropy": -batch.mean(drawn.log_prob), "alpha": alpha}
        if drawn.choices is not None:
            entropy = batch.mean(_entropy_per_choice(drawn.choices))
            metrics |= {"choice_entropy": entropy, "choice_alpha": choice_alpha}
        if self.alpha_learning_rate is None:
            return state, metrics

        share = batch.mean(batch.mask.mean(-1)) if spec.continuous and spec.continuous.row else 1
        excess = (
            metrics["entropy"] - share * self.wanted_entropy(progress) if spec.continuous else 0.0
        )
        if spec.choices and self.choice_entropy is not None:
            logits = jnp.zeros((len(batch.features), sum(spec.choices.counts)))
            most = _entropy_per_choice(categorical(logits, spec.choices.counts, batch.mask))
            excess = excess, metrics["choice_entropy"] - self.choice_entropy * batch.mean(most)
        loss, gradient = jax.value_and_grad(self.alpha_loss)(_log_alphas(model), excess)
        log_alphas, adam = Optimizer().apply_gradients(
            _log_alphas(model), gradient, state.alpha_adam, decay * self.alpha_learning_rate
        )
        first, second = log_alphas if spec.choices else (log_alphas, None)
        model = replace(state.model, log_alpha=first, choice_log_alpha=second)
        return replace(state, model=model, alpha_adam=adam), metrics | {"alpha_loss": loss}


def _next_action(model: Model, batch: Batch, noise: Any) -> Sample:
    return sample(model.actor(batch.later.actor), model.critics.action, batch.later.mask, noise)


def _expected_q(critics: Critics, features: jax.Array, drawn: Sample, over: str) -> jax.Array:
    """The least or the mean of the critics, at the drawn action. Each choice is summed over."""
    reduce = jnp.min if over == "min" else jnp.mean
    if drawn.choices is None:
        return reduce(critics(features, drawn.action), 0)
    q = reduce(critics.of_options(features, drawn.action), 0)
    return critics.over_choices((drawn.choices.probabilities() * q).sum(-1), features)


def _both_sides(model: Model, batch: Batch, noise: Any) -> tuple[jax.Array, Action]:
    """A batch in which every other (s, a) gives way to its (s′, a′).

    Both sides of the Bellman equation must share their statistics (Bhatt et al. 2024).
    """
    later = (np.arange(len(batch.discount)) % 2 == 1) & (batch.discount > 0)
    action = _next_action(model, batch, noise).action
    pairs = (batch.later.critic, action), (batch.now.critic, batch.action)
    return jax.tree.map(lambda a, b: jnp.where(later[:, None], a, b), *pairs)


def _entropy_per_choice(choices: Categorical) -> jax.Array:
    return choices.entropy() / choices.log_p.shape[-2]


def _log_alphas(model: Model) -> Any:
    if model.choice_log_alpha is None:
        return model.log_alpha
    return model.log_alpha, model.choice_log_alpha
