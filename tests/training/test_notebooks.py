"""One long-lived process, whose classes have no import path and get redefined."""

import gc
import pickle
import weakref
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import covey
from covey.networks import own
from covey.training import update
from covey.training.learner import Learner

import harness
import probes
from harness import train, weights
from simulators import Drift


def network_with(activation, layers=1):
    class Net(eqx.Module):
        layers: list

        def __init__(self, example, key):
            self.layers = [eqx.nn.Linear(2, 2, key=key) for _ in range(layers)]

        def __call__(self, x):
            return activation(self.layers[0](x))

    return Net


def test_an_edited_class_is_another_network_and_each_run_keeps_its_own():
    one = train(Drift, "one", network=network_with(jnp.tanh))
    two = train(Drift, "two", network=network_with(jnp.sin))
    assert weights(one) != weights(two)
    assert covey.evaluate(one).returns != covey.evaluate(two).returns
    assert covey.load("one", network=network_with(jnp.tanh)).act([1, 1]) == one.policy.act([1, 1])
    for edited in (network_with(jnp.sin), network_with(jnp.tanh, layers=2)):
        with pytest.raises(covey.UsageError, match="computes something else|stored array"):
            covey.load("one", network=edited)
        with pytest.raises(covey.UsageError, match="computes something else|stored array"):
            harness.resume("one", steps=512, network=edited)
    with pytest.raises(covey.UsageError, match="computes something else"):
        train(Drift, "three", network=network_with(jnp.sin), init_from="one")


def test_an_edited_file_is_imported_again():
    source = "import equinox as eqx, jax\ndef net(x, key): return eqx.nn.Lambda(jax.numpy.{})"
    Path("net.py").write_text(source.format("sin"))
    one = train(Drift, "one", network="net.py:net")
    Path("net.py").write_text(source.format("cos"))
    assert weights(train(Drift, "two", network="net.py:net")) != weights(one)
    with pytest.raises(covey.UsageError, match="computes something else"):
        covey.load("one")


def test_a_loaded_policy_needs_its_networks_file_no_more(monkeypatch):
    Path("net.py").write_text("import equinox\ndef net(x, key): return equinox.nn.Identity()")
    action = train(Drift, "run", network="net.py:net").policy.act([1, 1])
    own._structure.cache_clear()  # as in a new process
    policy = covey.load("run")
    monkeypatch.chdir("run")
    assert policy.act_batch([[1, 1]] * 3)[0] == pytest.approx(action)


def test_a_run_can_be_evaluated_though_its_code_has_no_import_path():
    run = train(lambda: probes.Counting(3), "run", wrapper=lambda env: probes.halved(env))
    assert covey.evaluate(run).mean == 3
    assert pickle.loads(pickle.dumps(run)) == run


@pytest.mark.parametrize("options", [{}, pytest.param({"seeds": 1}, marks=pytest.mark.slow)])
def test_in_a_callback_the_policy_is_the_current_one(options):
    seen = []

    def watch(record, run):
        seen.append((record["step"], run.policy.step, float(run.policy.act([1, 1])[0])))

    train(Drift, "run", callback=watch, log_every=1, **options)
    steps, policy_steps, actions = zip(*seen, strict=True)
    assert steps == policy_steps
    assert len(set(actions)) == len(actions) > 2


def test_a_search_lets_go_of_what_it_has_compiled():
    setup, _ = harness.started(Drift, learning_rate=0.0123)
    train(Drift, "run", learning_rate=0.0123, steps=1)
    learner = Learner(setup.config.algorithm, setup.processor, setup.metadata.spaces.spec)
    assert learner._functions.small_share._cache_size()  # they are the ones that the run used
    functions = list(map(weakref.ref, learner._functions))
    del learner
    for step in range(update._ALGORITHMS_KEPT):
        update.compiled(covey.PPO(learning_rate=step + 1), threads=1)
    gc.collect()
    assert [each() for each in functions] == [None] * len(functions)


def test_stored_experience_reaches_the_normalisers():
    options = {"env_arg": {"reward": 100.0, "continuous": True}, "eval_episodes": 0}
    train(probes.Constant, "demonstrations", "sac", steps=100, **options)
    _, train_state = harness.started(
        probes.Constant, "sac", replay_from="demonstrations", **options
    )
    moments = train_state.algorithm.model.reward_moments
    assert moments.rewards.count == harness.stored("demonstrations").header["step"]
    assert moments.rewards.mean == pytest.approx(100)


def test_a_recurrent_policy_with_almost_no_gradient_through_time_is_warned_of(caplog):
    harness.started(Drift, recurrent=True, rollout_length=32)
    assert not caplog.text
    harness.started(Drift, recurrent=True, rollout_length=127)
    assert "reaches back only 1 step," in caplog.text


@pytest.mark.parametrize(("target_every", "moves"), [(None, 3), (1, 0)])
def test_sacs_target_moves_with_each_gradient_step_unless_a_period_is_stored(target_every, moves):
    options = {"updates_per_step": 8, "target_every": target_every, "tau": 1.0}
    setup, train_state = harness.started(Drift, "sac", **options)
    sac, state, moved = setup.config.algorithm, train_state.algorithm, 0
    progress = covey.parts.Progress(np.float32(0))
    example = setup.metadata.example(train_state.policies[0])
    rows = sac.prepare(state, train_state.buffer.example(example).data, progress)
    rows = rows._replace(reward=rows.reward + 1)
    for _ in range(3):
        state, _ = eqx.filter_jit(sac.step)(state, rows, jax.random.key(0), progress)
        moved += bool(eqx.tree_equal(state.model.targets, state.model.critics))
    assert moved == moves
