"""Values of `info` on their way to a loss, and what a subclass can build on them."""

import runpy
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box

import covey
from covey import parts
from covey.algorithms.protocol import Progress

import batches
import harness
from privileged import Metered, Secrets, Toll, meters

START = Progress(np.float32(0))
EXAMPLES = harness.TESTS.parent / "examples/own_algorithm"


class Audit(parts.Options):
    """Reports how far a cost is from ten times the reward that it lies beside."""

    info_keys: ClassVar = ("cost",)

    def auxiliary_loss(self, model, batch):
        count = batch.now.observation["observation"][:, 0]
        gap = jnp.abs(batch.signals["cost"] - 10 * batch.reward) * batch.weight
        late = (batch.signals["cost"] < 10 * (count + 1) - 1e-3) * batch.weight
        found = {"gap": gap.max(), "late": late.max(), "cost": batch.mean(batch.signals["cost"])}
        return 0.0, found


class AuditedSAC(Audit, covey.SAC):
    pass


class AuditedPPO(Audit, covey.PPO):
    pass


class AuditedIMPALA(Audit, covey.IMPALA):
    pass


def train(kind, env, out="run", **options):
    name = next(each for each in harness.SMALL if each in kind.default_rules.split())
    options = {"workers": 0, "quiet": True} | harness.small(name, **options)
    return covey.train(kind, env, out=out, **options)


def assert_beside_its_transition(run):
    records = [record for record in run.metrics if "learn/gap" in record]
    assert max(record["learn/gap"] + record["learn/late"] for record in records) < 1e-3
    assert min(record["learn/cost"] for record in records) >= 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AuditedSAC, {"n_step": 3, "replay_capacity": 80}),
        (AuditedSAC, {"n_step": 2, "recurrent": True, "sequence_length": 4}),
        (AuditedPPO, {}),
        (AuditedPPO, {"recurrent": True}),
        (AuditedIMPALA, {}),
    ],
)
def test_a_signal_reaches_the_loss_beside_its_transition_across_a_resume(kind, options):
    options = options | {"normalize_rewards": False, "log_every": 32, "decay_steps": 400}
    run = harness.resume(train(kind, Metered, steps=200, **options), steps=400)
    assert_beside_its_transition(run)
    assert harness.weights(run) == harness.weights(
        train(kind, Metered, "twin", steps=400, **options)
    )


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_environments_signals_lie_beside_their_rewards(mode):
    given = {"algorithm": AuditedPPO, "env": meters, "env_arg": {"mode": mode}, "envs": 3}
    setup = harness.set_up(harness.parse_config(given | {"actors": 1}), harness.Call(workers=0))
    policy = harness.initial_state(setup).policies[0]
    actor = harness.Actor(setup.worker_config, 0, [None] * 3)
    rollout = actor.collect(
        harness.CompiledPolicy(policy, setup.metadata.spaces.spec), (0,)
    ).rollout
    assert rollout.last.any()
    np.testing.assert_array_equal(rollout.signals["cost"], 10 * rollout.reward)


@pytest.mark.slow
def test_stored_experience_brings_its_signals_or_is_refused():
    options = {"normalize_rewards": False, "log_every": 32, "demonstration_share": 0.5}
    first = train(AuditedSAC, Metered, "first", normalize_rewards=False)
    assert_beside_its_transition(train(AuditedSAC, Metered, replay_from=first, **options))
    with pytest.raises(covey.UsageError, match=r"holds no info\['cost'\]"):
        train(AuditedSAC, Metered, "other", replay_from=harness.train(Metered, "plain", "sac"))


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        (Metered, {"key": "costs"}, r"no step of a trial .* Did you mean costs"),
        (batches.Pure, {}, "no step of a trial of batches:Pure"),
    ],
)
def test_a_signal_that_never_comes_is_refused(env, arguments, message):
    with pytest.raises(covey.UsageError, match=message):
        train(AuditedPPO, env, env_arg=arguments)


@pytest.mark.parametrize("spoiled", [float("inf"), "high"])
def test_a_signal_that_is_no_number_is_named_with_its_step(spoiled):
    with pytest.raises(covey.CoveyError, match=r"step 1 .*info\['cost'\], which is"):
        train(AuditedPPO, lambda: Metered(spoiled=spoiled))


class Limited(covey.PPO):
    """A Lagrangian with a cost critic: the mean cost of a step may be 0.3."""

    info_keys: ClassVar = ("cost",)

    def make_auxiliary(self, spec, torso, rng):
        return self.make_critic(torso.critic_size, 1, rng)

    def init_variables(self, spec):
        return {"price": np.zeros((), np.float32), "rounds": np.zeros((), np.int32)}

    def update_variables(self, model, rollout):
        excess = parts.masked_mean(rollout.signals["cost"], rollout.valid) - 0.3
        return {"price": jnp.maximum(8 * excess + 1, 0), "rounds": model.variables["rounds"] + 1}

    def make_targets(self, model, features, rollout, progress):
        targets = super().make_targets(model, features, rollout, progress)
        value = model.auxiliary(features.critic)[..., 0]
        cost, _ = self.advantages(rollout._replace(reward=rollout.signals["cost"]), value, progress)
        advantage = targets.advantage - model.variables["price"] * cost
        return targets._replace(advantage=advantage, signals={"to_go": cost + value[:-1]})

    def loss(self, model, features, targets, progress):
        loss, metrics = super().loss(model, features, targets, progress)
        error = model.auxiliary(features.critic)[..., 0] - targets.signals["to_go"]
        return loss + parts.masked_mean(error**2, targets.valid), metrics


@pytest.mark.slow
def test_a_subclass_with_a_cost_critic_and_a_multiplier_keeps_to_a_limit():
    options = {"normalize_rewards": False, "envs": 16, "rollout_length": 32, "batch_size": 512}
    run = train(Limited, Toll, steps=20_000, learning_rate=0.01, **options)
    model = harness.state(run).model
    assert covey.load(run, "latest").probabilities(0)[1] == pytest.approx(0.3, abs=0.06)
    assert model.auxiliary(np.ones((1, 1), np.float32))[0, 0] == pytest.approx(0.3, abs=0.08)
    assert model.variables["rounds"] == harness.stored(run).header["ledger"]["rounds"]


def test_each_of_a_teams_agents_gets_its_own_signal():
    class Costed(covey.IPPO):
        info_keys: ClassVar = ("cost",)

    given = {"algorithm": Costed, "env": Secrets, "envs": 1, "actors": 1, "rollout_length": 4}
    setup = harness.set_up(harness.parse_config(given), harness.Call(workers=0))
    state = harness.initial_state(setup)
    policy = harness.CompiledPolicy(state.policies[0], setup.metadata.spaces.spec)
    rollout = harness.Actor(setup.worker_config, 0, [None]).collect(policy, (0,)).rollout
    (targets,) = jax.jit(setup.config.algorithm.prepare)(state.algorithm, rollout, START).targets
    np.testing.assert_array_equal(targets.signals["cost"][:, 0], [[1, 2], [0, 0], [1, 2], [0, 0]])


@pytest.mark.slow
@pytest.mark.parametrize("parent", [covey.PPO, covey.SAC])
def test_the_examples_auxiliary_loss_trains_its_network_and_the_torso(parent):
    example = runpy.run_path(EXAMPLES / "predictive.py")["PredictivePPO"]

    class Predictive(parent):
        prediction_weight: float = 1.0
        make_auxiliary, auxiliary_loss = example.make_auxiliary, example.auxiliary_loss

    options = {"recurrent": True, "batch_size": 32, "steps": 2000, "learning_rate": 0.01}
    runs = [train(Predictive, Metered, f"run{w}", prediction_weight=w, **options) for w in (1, 0)]
    errors = [run.metrics[-1]["learn/prediction_error"] for run in runs]
    assert errors[0] < errors[1] / 4
    assert not np.allclose(*(harness.state(run).model.torso.gru.of_input.weight for run in runs))


class Counting(parts.IntrinsicReward):
    """Pays the number of observations that the episode has had before this one."""

    def init_episode(self, spec):
        return np.zeros((), np.float32)

    def episodic_bonus(self, state, memory, observation):
        return memory, memory + 1


def test_an_episodic_bonus_follows_each_episode_from_round_to_round():
    class CountingPPO(Counting, covey.PPO):
        pass

    spec = parts.Spec((parts.Field((1,), "float32"),), parts.Continuous(1, True))
    rule = CountingPPO(envs=1).fitted(spec)
    state = rule.init(spec, np.random.default_rng(0))
    first = harness.rollout_of([0] * 7, last=[2], terminal=[5])
    np.testing.assert_array_equal(
        rule.signals_of(state, first)["episodic_bonus"][:, 0], [1, 2, 0, 1, 0, 0, 1]
    )
    second = harness.rollout_of([0, 0])._replace(first=np.zeros((3, 1), bool))
    later = rule.signals_of(rule.observe(state, first), second)
    np.testing.assert_array_equal(later["episodic_bonus"][:, 0], [2, 3])


@pytest.mark.slow
def test_replay_keeps_the_episodic_bonus_that_a_step_was_paid():
    class Endless(Metered):
        observation_space = Box(0, 1e3, (1,))

        def step(self, action):
            seen, reward, terminated, truncated, _ = super().step(action)
            return seen, 0.0, False, terminated or truncated, {"cost": 10 * reward}

    class CountingSAC(Counting, AuditedSAC):
        pass

    options = {"normalize_rewards": False, "n_step": 3, "log_every": 32, "decay_steps": 256}
    run = harness.resume(train(CountingSAC, Endless, steps=128, **options), steps=256, env=Endless)
    assert_beside_its_transition(run)  # the bonus is all of the reward, and equals the count


@pytest.mark.slow
@pytest.mark.parametrize("parent", [covey.PPO, covey.SAC, covey.TD3])
def test_an_auxiliary_loss_that_calls_the_actor_trains_it(parent):
    class Pulled(parent):
        def auxiliary_loss(self, model, batch):
            output = model.actor(batch.now.actor)
            first = output.greedy() if parent is covey.PPO else jnp.tanh(output)
            return 1e3 * batch.mean((first[:, 0] + 0.6) ** 2), {}

    run = train(Pulled, Metered, steps=2000, learning_rate=0.02)
    assert covey.load(run, "latest").act([1])[0] == pytest.approx(-0.6, abs=0.05)


@pytest.mark.slow
def test_a_run_with_an_intrinsic_reward_can_change_its_task():
    class CountingPPO(Counting, covey.PPO):
        pass

    run = harness.resume(train(CountingPPO, Metered), steps=400, env_arg={"key": "other"})
    assert harness.state(run).model.reward_moments.rewards.count < 200  # it began anew


def test_a_turn_based_games_signals_are_refused():
    class Costed(covey.IPPO):
        info_keys: ClassVar = ("cost",)

    pytest.importorskip("mpe2")
    with pytest.raises(covey.UsageError, match="take turns"):
        train(Costed, "mpe2.simple_spread_v4:env")


@pytest.mark.parametrize(
    ("parents", "members", "message"),
    [
        ([covey.DQN], {"auxiliary_loss": None}, "Nothing would call Own.auxiliary_loss. It is a"),
        ([covey.PPO], {"episodic_bonus": None}, "IntrinsicReward first"),
        ([covey.PPO, Counting], {}, "IntrinsicReward first"),
        ([covey.PPO], {"auxilary_loss": None}, "Did you mean auxiliary_loss"),
        ([covey.PPO], {"auxiliary_loss": (np.ones(3), {})}, "should give one number and a dict"),
        ([covey.PPO], {"init_variables": np.ones(1), "update_variables": None}, "must keep those"),
        ([Counting, covey.PPO], {"episodic_bonus": (1.0, np.ones(2))}, "those of init_episode"),
        ([covey.PPO], {"make_targets": None}, "(?s)Own raised an exception.*NoneType"),
    ],
)
def test_a_mistake_in_a_hook_is_named_and_leaves_no_run(parents, members, message):
    methods = {name: lambda *_, value=value: value for name, value in members.items()}
    with pytest.raises(covey.UsageError, match=message):
        train(type("Own", tuple(parents), methods | {"__module__": __name__}), Toll)
    assert not Path("run/config.yaml").exists()
