"""Soft actor-critic, for continuous, discrete and mixed actions.

Equations are numbered as in Haarnoja et al. 2018, "Soft Actor-Critic Algorithms and Applications".
A choice's expectations are taken exactly (Christodoulou 2019). It has a temperature of its own
(Delalleau et al. 2019), and its entropy stays out of the critics' targets (Asad et al. 2025).
Categorical critics and normalised networks are those of Palenicek et al. 2025.
"""

import functools
import math
from dataclasses import replace
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from covey.algorithms import batches
from covey.algorithms.batches import Batch, every
from covey.algorithms.protocol import Metrics, Progress
from covey.algorithms.rewards import Scale
from covey.algorithms.sac_options import SACOptions
from covey.errors import UsageError
from covey.experience import TD_ERROR, Action, Array, Observation, join_action, split_action
from covey.networks.critics import Critics, Network
from covey.networks.distributions import Categorical, categorical, normal
from covey.networks.encoder import Encoder
from covey.networks.mlp import MLP, Linear
from covey.networks.normalization import calibrated, tracking, with_unit_weights
from covey.networks.optimizer import Optimizer, OptimizerState, polyak_update
from covey.networks.policies import Exploration, Extras, PolicyNetwork
from covey.networks.support import Support, cross_entropy
from covey.networks.torso import Torso
from covey.spec import ActionSpec, Spec

_CLONE_LOG_STD = -1.5


class Sample(NamedTuple):
    """An action drawn from the policy."""

    action: Action
    log_prob: Array  # [N], of its continuous part; 0 if it has none
    choices: Categorical | None  # the distribution of its discrete part


def sample(output: jax.Array, spec: ActionSpec, mask: Array, noise: tuple[Array, Array]) -> Sample:
    """From an actor's output: means, log standard deviations, and then the choices' logits.

    `noise` is standard normal for the first part, [N, D], and uniform for the second.
    """
    size = spec.continuous.size if spec.continuous else 0
    mean, log_std, logits = jnp.split(output, [size, 2 * size], axis=-1)
    log_std = jnp.clip(log_std, -10, 2)
    u = mean + jnp.exp(log_std) * noise[0]
    # Equation 21, for the action tanh(u). This form of log(1 - tanh²u) stays finite.
    log_slope = 2 * (math.log(2) - u - jax.nn.softplus(-2 * u))
    log_prob = (-0.5 * noise[0] ** 2 - log_std - 0.5 * math.log(2 * math.pi) - log_slope).sum(-1)
    choices = categorical(logits, spec.choices.counts, mask) if spec.choices else None
    chosen = choices and choices.sample(noise[1])
    return Sample(join_action(chosen, jnp.tanh(u) if size else None), log_prob, choices)


class SoftHead(eqx.Module):
    """SAC's policy: a Gaussian passed through tanh, and a categorical for each choice."""

    actor: Network
    warming_up: Array  # then it acts at random
    action: ActionSpec = eqx.field(static=True)

    @property
    def noise_size(self) -> int:
        return sum(_noise_sizes(self.action))

    def greedy(self, features: jax.Array, mask: Array = None) -> Action:
        output, (size, _) = self.actor(features), _noise_sizes(self.action)
        choices = self._choices(output, mask).greedy() if self.action.choices else None
        return join_action(choices, jnp.tanh(output[:, :size]) if size else None)

    def explore(
        self, features: jax.Array, exploration: Exploration, mask: Array = None
    ) -> tuple[Action, Extras]:
        output, (size, _) = self.actor(features), _noise_sizes(self.action)
        uniform, rest = jnp.split(exploration.noise, [size], axis=-1)
        action = sample(output, self.action, mask, (normal(uniform), rest)).action
        choices = self._choices(0 * output, mask).sample(rest) if self.action.choices else None
        at_random = join_action(choices, 2 * uniform - 1 if size else None)
        return jax.tree.map(lambda a, b: jnp.where(self.warming_up, a, b), at_random, action), {}

    def probabilities(self, features: jax.Array, mask: Array) -> jax.Array:
        output = jnp.where(self.warming_up, 0, self.actor(features))
        return self._choices(output, mask).probabilities()

    def _choices(self, output: jax.Array, mask: Array) -> Categorical:
        assert self.action.choices is not None
        counts = self.action.choices.counts
        return categorical(output[:, -sum(counts) :], counts, mask)


class Model(eqx.Module):
    encoder: Encoder
    reward_moments: Scale
    torso: Torso  # the critics alone train it (Yarats et al. 2021)
    actor: Network
    critics: Critics
    targets: Critics
    log_alpha: Array  # of the continuous part
    choice_log_alpha: Array | None


class State(eqx.Module):
    model: Model
    actor_adam: OptimizerState
    critic_adam: OptimizerState
    alpha_adam: OptimizerState
    running_return: Array = None


class SAC(SACOptions):
    """Soft actor-critic: off-policy, for any bounded actions; the choice for a slow simulator."""

    def fitted(self, spec: Spec) -> Self:
        self = super().fitted(spec)
        for name in ("target", "critic_loss"):
            if self.atoms and getattr(type(self), name) is not getattr(SAC, name):
                raise UsageError(
                    f"{type(self).__name__} has its own {name}, which categorical critics do not"
                    " use. Add --atoms 0."
                )
        return self

    def init(self, spec: Spec, rng: np.random.Generator) -> State:
        encoder, action = Encoder.create(spec, self.normalize_observations), spec.action
        torso = Torso.create(encoder, rng, self.memory_size)
        outputs = 2 * _noise_sizes(action)[0] + (
            sum(action.choices.counts) if action.choices else 0
        )
        actor = self.make_actor(torso.size, outputs, rng)
        make, support = functools.partial(self.make_critic, rng=rng), Support(self.atoms)
        critics = Critics.create(
            self.critics, torso.size, action, make, support if self.atoms else None
        )
        if spec.format >= 3:
            self.refuse_unnormalized(actor, critics)
        log_alpha = np.array(math.log(self.alpha), np.float32)
        log_alphas = log_alpha, log_alpha.copy() if action.choices else None
        moments, running = self.first_scale(spec)
        model = Model(encoder, moments, torso, actor, critics, critics, *log_alphas)
        optimizer = Optimizer(self.make_optimizer())
        trained = optimizer.init(actor), optimizer.init((critics, torso))
        return State(model, *trained, Optimizer().init(_log_alphas(model)), running)

    def policy(self, state: State, progress: Progress) -> PolicyNetwork:
        model = state.model
        head = SoftHead(model.actor, progress.warming_up, model.critics.action)
        return PolicyNetwork(model.encoder, model.torso, head, records_hidden_state=True)

    def target(self, model: Model, batch: Batch, noise: Any) -> jax.Array:
        """Equation 5's target, with the soft value of equation 3 and the least of the critics."""
        features, spec = batch.next_features, model.critics.action
        drawn = sample(model.actor(features), spec, batch.next_mask, noise)
        q_next = _expected_q(model.targets, features, drawn, "min")
        return batch.reward + batch.discount * (q_next - self.alphas(model)[0] * drawn.log_prob)

    def critic_loss(self, q: jax.Array, target: jax.Array, batch: Batch) -> jax.Array:
        """Equation 5: half the squared Bellman residual, summed over the estimates, [K, N]."""
        return 0.5 * (batch.weight * ((q - target[None]) ** 2).sum(0)).mean()

    def target_distribution(self, model: Model, batch: Batch, noise: Any) -> jax.Array:
        """As `target`, on the atoms, [N, atoms]. The critic with the least mean gives its own."""
        features, critics, support = batch.next_features, model.targets, Support(self.atoms)
        drawn = sample(model.actor(features), critics.action, batch.next_mask, noise)
        if drawn.choices is None:
            each = jax.nn.softmax(critics.logits(features, drawn.action))
        else:
            each = jax.nn.softmax(critics.logits_of_options(features, drawn.action))
            each = (drawn.choices.probabilities()[None, ..., None] * each).sum(-2).mean(-2)
        least = jax.nn.one_hot(support.mean(each).argmin(0), len(each), axis=0)
        reward = batch.reward - batch.discount * self.alphas(model)[0] * drawn.log_prob
        return support.backed_up((least[..., None] * each).sum(0), reward, batch.discount)

    def actor_loss(self, model: Model, batch: Batch, drawn: Sample) -> jax.Array:
        """Equation 9, for actions drawn from the actor that is being trained."""
        alpha, choice_alpha = self.alphas(model)
        loss = alpha * drawn.log_prob
        loss -= _expected_q(model.critics, batch.features, drawn, self.actor_objective)
        if drawn.choices is not None:
            loss -= choice_alpha * _entropy_per_choice(drawn.choices)
        return batch.mean(loss)

    def imitation_loss(self, actor: Network, spec: ActionSpec, batch: Batch) -> jax.Array:
        """Behaviour cloning on the demonstrations, which end a batch (Nair et al. 2018)."""
        wanted, (size, _) = self.data(), _noise_sizes(spec)
        shown = jax.tree.map(lambda x: x[-wanted.demonstration_rows * wanted.sequence :], batch)
        output, (choices, continuous) = actor(shown.features), split_action(spec, shown.action)
        loss = ((jnp.tanh(output[:, :size]) - continuous) ** 2).mean(-1) if size else 0
        if spec.choices:
            loss -= categorical(output[:, 2 * size :], spec.choices.counts, shown.mask).log_prob(
                choices
            )
        return shown.mean(loss)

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
        assert self.critic_learning_rate is not None
        model, optimizer = state.model, Optimizer(self.make_optimizer())
        next_noise, noise = _noises(key, rows.weight.size, model.critics.action)

        def loss(trained: tuple[Critics, Torso]) -> tuple[jax.Array, Any]:
            batch = batches.batch_of(rows, trained[1])
            return self._critic_objective(model, trained[0], batch, next_noise)

        trained = model.critics, model.torso
        gradient, (batch, of_batch, metrics) = jax.grad(loss, has_aux=True)(trained)
        rate = progress.decayed(1.0, self.learning_rate_floor) * self.critic_learning_rate
        (critics, torso), adam = optimizer.apply_gradients(
            trained, gradient, state.critic_adam, rate
        )
        critics = self._normalized(critics, of_batch)
        if self.critic_warmup_steps:  # the policy sees through the torso
            torso = polyak_update(model.torso, torso, progress.after(self.critic_warmup_steps))
        targets, _ = every(
            self.in_updates(self.target_every) if self.target_every else 1,
            optimizer.steps_taken(adam),
            lambda targets: (polyak_update(targets, critics, self.tau), {}),
            model.targets,
        )
        model = replace(model, critics=critics, torso=torso, targets=targets)
        state, more = every(
            self.policy_delay,
            optimizer.steps_taken(adam),
            lambda state: self._actor_step(state, batch, noise, progress),
            replace(state, model=model, critic_adam=adam),
        )
        return state, metrics | more

    def q_values(self, model: Model, observation: Observation, action: Action) -> jax.Array:
        q = model.critics(model.torso(model.encoder(observation)), action).min(0)
        return self.in_own_units(model, q)

    def with_clone(self, model: Model, clone: Any) -> Model:
        """The clone's outputs are logits and then means. Spreads are put beside them."""
        size, _ = _noise_sizes(model.critics.action)
        if not isinstance(clone.actor.mlp, MLP):
            raise UsageError("SAC can start only from a clone whose actor is a covey.parts.MLP.")

        def laid_out(x: np.ndarray, log_std: float) -> np.ndarray:
            logits, mean = np.split(x, [x.shape[-1] - size], axis=-1)
            return np.concatenate([mean, np.full_like(mean, log_std), logits], axis=-1)

        *hidden, last = clone.actor.mlp.layers
        last = Linear(laid_out(last.weight, 0), laid_out(last.bias, _CLONE_LOG_STD))
        actor = replace(clone.actor.mlp, layers=(*hidden, last))
        return replace(model, encoder=clone.encoder, torso=clone.torso, actor=actor)

    def _critic_objective(
        self, model: Model, critics: Critics, batch: Batch, noise: Any
    ) -> tuple[jax.Array, tuple[Batch, Critics, Metrics]]:
        fixed = jax.lax.stop_gradient(batch)
        if self.batch_norm:
            both = _both_sides(model, fixed, noise)
            critics = critics.calibrated(*both)
            model = replace(model, targets=model.targets.calibrated(*both))
        if (support := critics.support) is None:
            q, target = critics(batch.features, batch.action), self.target(model, fixed, noise)
            loss = self.critic_loss(q, target, batch)
        else:
            logits = critics.logits(batch.features, batch.action)
            wanted = self.target_distribution(model, fixed, noise)
            loss = (batch.weight * cross_entropy(logits, wanted).sum(0)).mean()
            q, target = support.mean(jax.nn.softmax(logits)), support.mean(wanted)
        metrics = {"q_loss": loss, "q_mean": batch.mean(q.mean(0))}
        return loss, (batch, critics, metrics | {TD_ERROR: jnp.abs(q - target[None]).mean(0)})

    def _normalized(self, networks: Any, of_batch: Any) -> Any:
        """After a gradient step that was taken with the statistics `of_batch`."""
        networks = tracking(networks, of_batch)
        return with_unit_weights(networks) if self.weight_norm else networks

    def _actor_step(
        self, state: State, batch: Batch, noise: Any, progress: Progress
    ) -> tuple[State, Metrics]:
        """The delayed part: the actor, and then the temperatures."""
        model, spec = state.model, state.model.critics.action
        decay = progress.decayed(1.0, self.learning_rate_floor) * progress.after(
            self.critic_warmup_steps
        )

        def actor_loss(actor: Network) -> tuple[jax.Array, tuple[Sample, Network]]:
            actor = calibrated(actor, batch.features)
            drawn = sample(actor(batch.features), spec, batch.mask, noise)
            loss = self.actor_loss(model, batch, drawn)
            if self.demonstration_share and self.imitation_weight:
                weight = self.imitation_weight * jnp.maximum(1 - 2 * progress.fraction, 0)
                loss += weight * self.imitation_loss(actor, spec, batch)
            return loss, (drawn, actor)

        (loss, (drawn, of_batch)), gradient = jax.value_and_grad(actor_loss, has_aux=True)(
            model.actor
        )
        actor, adam = Optimizer(self.make_optimizer()).apply_gradients(
            model.actor, gradient, state.actor_adam, decay * self.learning_rate
        )
        actor = self._normalized(actor, of_batch)
        state = replace(state, model=replace(model, actor=actor), actor_adam=adam)
        metrics, (alpha, choice_alpha) = {"policy_loss": loss}, self.alphas(model)
        if spec.continuous:
            metrics |= {"entropy": -batch.mean(drawn.log_prob), "alpha": alpha}
        if drawn.choices is not None:
            entropy = batch.mean(_entropy_per_choice(drawn.choices))
            metrics |= {"choice_entropy": entropy, "choice_alpha": choice_alpha}
        if self.alpha_learning_rate is None:
            return state, metrics

        excess = metrics["entropy"] - self.wanted_entropy(progress) if spec.continuous else 0.0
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


def _expected_q(critics: Critics, features: jax.Array, drawn: Sample, over: str) -> jax.Array:
    """The least or the mean of the critics, at the drawn action. Each choice is summed over."""
    reduce = jnp.min if over == "min" else jnp.mean
    if drawn.choices is None:
        return reduce(critics(features, drawn.action), 0)
    q = reduce(critics.of_options(features, drawn.action), 0)
    return (drawn.choices.probabilities() * q).sum(-1).mean(-1)


def _both_sides(model: Model, batch: Batch, noise: Any) -> tuple[jax.Array, Action]:
    """A batch in which every other (s, a) gives way to its (s′, a′).

    Both sides of the Bellman equation must share their statistics (Bhatt et al. 2024).
    """
    features = batch.next_features
    drawn = sample(model.actor(features), model.critics.action, batch.next_mask, noise)
    later = (np.arange(len(features)) % 2 == 1) & (batch.discount > 0)
    pairs = (features, drawn.action), (batch.features, batch.action)
    return jax.tree.map(lambda a, b: jnp.where(later[:, None], a, b), *pairs)


def _entropy_per_choice(choices: Categorical) -> jax.Array:
    return choices.entropy() / choices.log_p.shape[-2]


def _log_alphas(model: Model) -> Any:
    if model.choice_log_alpha is None:
        return model.log_alpha
    return model.log_alpha, model.choice_log_alpha


def _noise_sizes(action: ActionSpec) -> tuple[int, int]:
    choices, continuous = action.choices, action.continuous
    return continuous.size if continuous else 0, choices.size * max(
        choices.counts
    ) if choices else 0


def _noises(key: jax.Array, rows: int, action: ActionSpec) -> list[tuple[Array, Array]]:
    """For the target's action, and for the actor's."""
    size, options = _noise_sizes(action)
    gaussian = jax.random.normal(key, (2, rows, size), jnp.float32)
    uniform = jax.random.uniform(jax.random.fold_in(key, 1), (2, rows, options), minval=1e-7)
    return list(zip(gaussian, uniform, strict=True))
