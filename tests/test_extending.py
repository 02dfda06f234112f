import inspect
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import covey
from covey.buffers.replay import Replay
from covey.envs.spaces.translation import Spaces, View
from covey.parts import Encoder, Torso
from covey.system import imports

import harness
import probes
import teams

EXAMPLES = harness.TESTS.parent / "examples"
START = covey.parts.Progress(np.float32(0))
A2C = f"{EXAMPLES}/own_algorithm/a2c.py:A2C"


def test_a_network_sees_one_observation_in_the_structure_of_its_space():
    def echo(example, key):
        assert example["parts"][1].shape == (2, 2)
        return lambda x: jnp.hstack(
            [x["parts"][0], x["parts"][1][1], x["camera"][0, :2], x["level"]]
        )

    parts = Tuple([Discrete(3, start=4), Box(-9, 9, (2, 2))])
    space = Dict(
        [("parts", parts), ("camera", Box(0, 255, (5, 5), np.uint8)), ("level", Box(0, 9))]
    )
    spaces = Spaces(space, Discrete(2), View(network=imports.keep(echo)))
    encoder = Encoder.create(spaces.spec, normalize=False)
    seen = {"parts": (5, [[1, 2], [3, 4]]), "camera": np.eye(5) * 51, "level": [7]}
    batch = tuple(part[None, None] for part in spaces.checked(seen))
    features = Torso.create(encoder, np.random.default_rng(0))(encoder(batch))
    np.testing.assert_allclose(features, [[[0, 1, 0, 3, 4, 0.2, 0, 7]]], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_networks_weights_are_trained(algorithm):
    _, start = harness.started("Pendulum-v1", algorithm, network=probes.small_network)
    run = harness.train("Pendulum-v1", "run", algorithm, network=probes.small_network)
    before, after = (
        state.model.torso.own.weights for state in (start.algorithm, harness.state(run))
    )
    assert len(before) == 4
    assert not any(np.array_equal(before[name], after[name]) for name in before)


@pytest.mark.slow
def test_each_agent_trains_its_own_copy_of_a_network_unless_it_is_frozen():
    options = {"network": probes.small_network, "share_weights": False, "frozen": "b"}
    _, start = harness.started(teams.Recall, "maddpg", **options)
    run = harness.train(teams.Recall, "run", "maddpg", **options)
    before, after = (
        state.model.torso.own.weights for state in (start.algorithm, harness.state(run))
    )
    moved = [[not np.array_equal(before[k][i], after[k][i]) for k in before] for i in range(2)]
    assert moved == [[True] * 4, [False] * 4]
    assert set(covey.load(run).act({"a": probes.vector(1, 0)})) == {"a"}


@pytest.mark.parametrize(
    ("algorithm", "env", "network", "message"),
    [
        ("ppo", probes.Match, lambda x, key: lambda x: jnp.eye(2), r"vector.*gave \(2, 2\)"),
        ("ppo", probes.Match, lambda x, key: 1 / 0, "(?s)The network.*ZeroDivisionError"),
        ("ppo", probes.Match, "nets.py:Net", "There is no file"),
        ("covey.parts:Options", probes.Match, None, "it has no envs, rollout_length, fitted"),
    ],
)
def test_a_misfit_is_refused_before_a_run_is_made(algorithm, env, network, message):
    with pytest.raises(covey.CoveyError, match=message):
        covey.train(algorithm, env, network=network, out="run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_the_examples_from_files_resume_exactly_on_workers():
    beacons = f"{EXAMPLES}/own_network/beacons.py"
    a2c = imports.resolve(A2C)()
    covey.testing.check_repeatable(a2c, f"{beacons}:Beacons", network=f"{beacons}:SetNetwork")


@pytest.mark.slow
def test_a_scripts_own_classes_train_on_workers_and_must_be_passed_again():
    training = """
class Scale(eqx.Module):
    by: float = eqx.field(static=True, default=2.0)

class Net(eqx.Module):
    layer: eqx.nn.Linear
    scale: Scale
    def __init__(self, x, key):
        super().__init__()
        self.layer, self.scale = eqx.nn.Linear(4, 4, key=key), Scale()
    def __call__(self, x): return self.scale.by * self.layer(x)

import covey
run = covey.train(A2C(), "CartPole-v1", network=Net, steps=300, actors=2, workers=2, out="run")
assert run.policy.act(np.zeros(4)) in (0, 1)
"""
    Path("script.py").write_text(Path(A2C.rpartition(":")[0]).read_text() + training)
    subprocess.run([sys.executable, "script.py"], check=True, env=harness.CHILD_ENV)
    with pytest.raises(covey.UsageError, match="A2C has no import path.*algorithm="):
        covey.load("run")
    Path("classes.py").write_text(Path("script.py").read_text().partition("import covey\n")[0])
    again = runpy.run_path("classes.py", run_name="__main__")
    assert covey.load("run", algorithm=again["A2C"], network=again["Net"]).step >= 300


FAST = {"hidden": [32], "learning_rate": 0.01, "gamma": 0.9}
REPLAY = FAST | {"warmup_steps": 300, "batch_size": 32, "updates_per_step": 0.5, "n_step": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "steps"),
    [
        ("covey:PPO", FAST | {"rollout_length": 16, "epochs": 4}, 6000),
        ("covey:IMPALA", FAST | {"rollout_length": 8}, 8000),
        ("covey:SAC", REPLAY, 2000),
        ("covey:TD3", REPLAY, 2000),
        ("covey:DDPG", REPLAY, 2000),
        ("covey:DQN", REPLAY | {"target_every": 50}, 2000),
        ("covey:ApeX", REPLAY | {"target_every": 50, "envs": 4}, 2000),
    ],
    ids=lambda value: value.rpartition(":")[2] if isinstance(value, str) else "",
)
def test_every_algorithm_passes_the_probes(name, options, steps):
    covey.testing.check_learns(imports.resolve(name)(**options), steps)


@pytest.mark.slow
def test_the_probes_catch_a_time_limit_taken_for_an_end():
    class Careless(imports.resolve(A2C)):
        def prepare(self, state, rollout, progress):
            return super().prepare(state, rollout._replace(terminal=rollout.last), progress)

    with pytest.raises(AssertionError, match="does not tell a time limit"):
        covey.testing.check_learns(Careless(**FAST), 8000)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "env"), [("sac", probes.Aim), ("dqn", probes.Match)])
def test_q_values_are_in_the_environments_own_units(algorithm, env):
    options = REPLAY | {"steps": 2000, "replay_capacity": 2000, "warmup_steps": 1500}
    q = covey.load_q(harness.train(env, "run", algorithm, reward_scale=3, **options))
    if algorithm == "sac":
        assert q([0, 1], [[0.75, 18]] * 2) == pytest.approx([-1.1, 0], abs=0.25)
    else:
        assert q([[1], [1]], [1, -1]) == pytest.approx([1, 0], abs=0.15)


def test_a_changed_loss_is_the_one_that_is_minimised():
    name = f"{EXAMPLES}/own_algorithm/huber_sac.py:HuberSAC"
    losses = []
    for delta in (1e-3, 1e3):
        options = {"delta": delta, "normalize_rewards": False}
        config = harness.parse_config({"algorithm": name, "env": probes.Aim} | options)
        setup = harness.set_up(config, harness.Call(workers=0))
        sac, state = setup.config.algorithm, harness.initial_state(setup)
        data = jax.tree.map(
            lambda x: x[:4], state.buffer.example(setup.metadata.example(state.policies[0])).data
        )
        rows = sac.prepare(state.algorithm, data._replace(reward=np.full(4, 500.0)), START)
        _, metrics = jax.jit(sac.step)(state.algorithm, rows, jax.random.key(0), START)
        losses.append((float(metrics["q_loss"]), float(metrics["td_error"].mean())))
    (linear, error), (squared, _) = losses
    assert (linear, squared) == pytest.approx((2 * 1e-3 * error, error**2), rel=0.02)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(covey.PPO, {}), (covey.DQN, {}), (covey.DQN, {"recurrent": True, "sequence_length": 2})],
)
def test_an_intrinsic_reward_is_added_for_the_state_that_is_reached(kind, options):
    class Paid(covey.parts.IntrinsicReward, kind):
        def init_bonus(self, spec, rng):
            return np.float32(10)

        def bonus(self, state, observation):
            return state * observation["observation"][:, 0]

        def update_bonus(self, state, observation, valid):
            return state + valid.sum()

        def prepare(self, state, data, progress):
            return self._rewarded(state, data)

    spec = Spaces(Box(0, 9, (1,)), Discrete(2)).spec
    algorithm, rollout = (
        Paid(envs=1, **options).fitted(spec),
        harness.rollout_of([1, 2], terminal=[2]),
    )
    state, data = algorithm.init(spec, np.random.default_rng(0)), rollout
    if kind is covey.DQN:
        replay = Replay(algorithm.data(), spec, 1, 2)
        replay.add(rollout)
        data = replay._data(np.arange(1 if options else 2), np.ones(1 if options else 2))
    assert np.ravel(algorithm.prepare(state, data, START).reward).tolist() == [11, 2]
    assert algorithm.observe(state, rollout).bonus == 11


def test_the_factories_give_the_critics_and_the_optimiser():
    class Plain(covey.SAC):
        def make_critic(self, inputs, outputs, rng):
            return covey.parts.MLP.create([inputs, outputs], "relu", rng)

        def make_optimizer(self):
            return optax.chain(optax.identity(), optax.scale(0))

    options = harness.small("sac", workers=0, quiet=True, eval_episodes=0)
    first = covey.train(Plain(), probes.Aim, **options | {"steps": 1})
    before, after = (
        harness.state(run).model for run in (first, covey.train(Plain(), probes.Aim, **options))
    )
    assert len(after.critics.members[0].layers) == 1
    np.testing.assert_equal(*(jax.tree.leaves((m.actor, m.critics)) for m in (before, after)))
    assert after.log_alpha != before.log_alpha


def test_every_part_is_described():
    named = (getattr(covey.parts, name) for name in covey.parts.__all__)
    parts = [each for each in named if isinstance(each, type) or inspect.isfunction(each)]
    generated = [p for p in parts if not p.__doc__ or p.__doc__.startswith(f"{p.__name__}(")]
    assert generated == []


WEIGHT = {"now": 0.0}


class Weighted(covey.PPO):
    def policy_loss(self, policy, targets):
        loss, metrics = super().policy_loss(policy, targets)
        return loss, metrics | {"weight": jnp.float32(WEIGHT["now"])}


@pytest.mark.slow
def test_a_changed_constant_is_the_one_that_trains_next(monkeypatch):
    for weight in (1.0, 2.0):
        monkeypatch.setitem(WEIGHT, "now", weight)
        options = harness.small(steps=1, workers=0, quiet=True, eval_episodes=0)
        run = covey.train(Weighted, "CartPole-v1", **options)
        assert run.metrics[-1]["learn/weight"] == weight


ACTOR = """
import covey, equinox as eqx

class Actor(eqx.Module):
    inner: eqx.Module

    def __call__(self, x):
        return self.inner({sign}x)

class Mine(covey.{base}):
    def make_actor(self, inputs, outputs, rng):
        return Actor(super().make_actor(inputs, outputs, rng))
"""


@pytest.mark.slow
def test_an_edited_actor_is_noticed_at_load():
    Path("mine.py").write_text(ACTOR.format(sign="", base="PPO"))
    options = harness.small(steps=1, workers=0, quiet=True, out="run")
    covey.train("mine.py:Mine", "CartPole-v1", **options)
    Path("mine.py").write_text(ACTOR.format(sign="-", base="PPO"))
    process = harness.start("eval", "run")
    assert "The actor of Mine" in process.communicate()[1]
    assert process.returncode == 2


@pytest.mark.slow
def test_a_value_in_episodes_of_one_length_counts_the_steps_that_are_left():
    options = {"env_arg": {"length": 3}, "gamma": 0.5, "steps": 1500, "replay_capacity": 2000}
    q = covey.load_q(harness.train(Steps, "run", "dqn", **REPLAY | options))
    assert q([0, 1, 2], [0] * 3, [0, 1, 2]) == pytest.approx([177.75, 153.5, 103], abs=0.3)
    with pytest.raises(covey.UsageError, match="steps_taken"):
        q([0], [0])


class Steps(probes.Counting):
    """It shows the steps taken, and pays 101, 102 and so on."""

    observation_space = Discrete(4)

    def reset(self, *, seed=None, options=None):
        return int(super().reset(seed=seed)[0][1]), {}

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return int(seen[1]), 100 + reward, *rest
