import pickle
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
import sets
from sets import Bids, Heaviest

import covey
from covey.networks.attention import unpadded
from covey.results.judging import inspection
from covey.results.settings import InspectSettings
from covey.training import imitation

import harness

SMALL = {"entity_width": 16, "entity_layers": 1}
TABLE = SMALL | {"entities": "bids:real", "act_on": "bids"}
LISTED = SMALL | {"act_on": "bids", "max_entities": 6}
LEARNING = {"actors": 1, "hidden": [32], "learning_rate": 5e-3, "gamma": 0.0, "batch_size": 64}
ON_POLICY = LEARNING | {"envs": 16, "rollout_length": 16, "epochs": 4, "steps": 10_000}
OFF_POLICY = LEARNING | {"steps": 4000, "replay_capacity": 5000, "updates_per_step": 0.5}


def observations(env, count=20):
    return [env.reset(seed=seed) for seed in range(count)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return harness.train(Bids, tmp_path_factory.mktemp("bids") / "run", **TABLE | ON_POLICY)


def test_it_learns_to_choose_and_does_so_at_other_sizes(run):
    assert covey.evaluate(run, episodes=50).mean > 2.5
    for room, least in {3: 2.4, 12: 2.0}.items():
        found = covey.evaluate(run, episodes=50, env_arg={"room": room}, against=sets.highest)
        assert (found.mean > least, found.against["mean"]) == (True, 3)
    policy = pickle.loads(pickle.dumps(run.policy))
    seen = [env.reset(seed=4)[0] for env in (Bids(2), Bids(40), Bids(6))]
    assert policy.act_batch(seen) == list(map(policy.act, seen))
    nobody = {"clock": [0], "bids": np.zeros((9, 2)), "real": np.zeros(9)}
    assert policy.act(nobody) == 9


def test_permuting_the_entities_permutes_the_action(run):
    for seen, _ in observations(Bids(9)):
        order = np.random.default_rng(0).permutation(9)
        moved = seen | {key: seen[key][order] for key in ("bids", "real")}
        before, after = (run.policy.probabilities(each) for each in (seen, moved))
        np.testing.assert_allclose(after, [*before[order], before[9]], atol=1e-5)
        assert not before[:9][seen["real"] == 0].any()


def test_poison_in_the_padding_changes_nothing():
    for poison in (0.0, np.nan, 1e30):
        harness.train(Bids, f"{poison}", **TABLE, env_arg={"poison": poison})
    assert harness.weights("0.0") == harness.weights("nan") == harness.weights("1e+30")


def test_a_task_that_only_the_edges_can_solve_is_solved():
    options = ON_POLICY | {"act_on": "observation", "entity_width": 16, "steps": 15_000}
    run = harness.train(Heaviest, "run", **options)
    assert covey.evaluate(run, episodes=200).mean > 0.85
    assert covey.evaluate(run, episodes=100, env_arg={"nodes": 11}).mean > 0.75


@pytest.mark.parametrize(
    ("algorithm", "acts", "least"),
    [
        ("dqn", "choose", 2.2),
        ("sac", "value", 2.65),
        ("ppo", "sign", 2.85),
        ("impala", "value", 2.6),
    ],
)
def test_each_algorithm_learns_an_action_that_suits_it(algorithm, acts, least):
    options = (OFF_POLICY if algorithm in ("dqn", "sac") else ON_POLICY) | LISTED
    arguments = {"form": "stack", "acts": acts, "masked": acts == "choose"}
    run = harness.train(Bids, "run", algorithm, **options, env_arg=arguments)
    assert covey.evaluate(run, episodes=50).mean > least
    assert covey.evaluate(run, episodes=50, env_arg={"room": 9}).mean > least - 0.4


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [
        ("ppo", LISTED | {"env_arg": {"form": "dicts", "masked": True}, "recurrent": True}),
        ("sac", TABLE | {"env_arg": {"acts": "sign"}, "vary": {"room": [3, 5]}}),
    ],
)
def test_a_resume_is_exact_on_any_workers(algorithm, options):
    harness.train("sets:Bids", "whole", algorithm, **options)
    harness.train("sets:Bids", "parts", algorithm, **options, steps=128, decay_steps=256)
    harness.resume("parts", steps=256, workers=2 if algorithm == "ppo" else 0)
    assert harness.weights("parts") == harness.weights("whole")


def test_copies_of_several_sizes_share_a_policy_and_number_their_own_options():
    run = harness.train(Bids, "run", **LISTED, env_arg={"form": "stack"}, vary={"room": [2, 6]})
    assert len(covey.evaluate(run).scenarios) == 2  # `step` asserts that each action is its own
    empty = {"clock": [0], "bids": np.zeros((0, 2))}
    assert (run.policy.act(empty), run.policy.for_env(Bids(2, "stack")).act(empty)) == (6, 2)


def test_replay_stores_each_observation_once():
    run = harness.train(Bids, "run", "dqn", **TABLE, steps=96, replay_capacity=1000)
    rows = [covey.system.storage.read(x).arrays for x in Path(run.path, "replay").iterdir()]
    tables = [x for each in rows for x in each.values() if x.shape[1:] == (6, 2)]
    assert sum(map(len, tables)) == pytest.approx(run.steps * 4 / 3, abs=8)  # and each reset's


def test_a_set_needs_no_action_of_its_own_and_a_controller_can_be_cloned(monkeypatch):
    monkeypatch.setattr(imitation, "_ROUNDS", 6)
    run = harness.train(sets.Unacted, "any", **SMALL | ON_POLICY | {"steps": 4000}, max_entities=6)
    assert covey.evaluate(run, episodes=100, env_arg={"room": 20}).mean > 0.85
    options = TABLE | {"steps": 5000, "envs": 16, "actors": 1, "init_from": sets.highest}
    cloned = harness.train(Bids, "cloned", **options, callback=lambda *_: False)
    assert covey.evaluate(cloned, episodes=50).mean > 2.2


def test_rows_that_are_cut_give_the_values_and_gradients_of_whole_ones():
    counts = np.random.default_rng(0).integers(0, 65, 70)
    present = np.arange(64)[None] < counts[:, None]
    x = np.random.default_rng(1).standard_normal((70, 64), np.float32)

    def loss(weight, most):
        def total(weight, rows, cut):
            return (cut(rows[1]) * jax.numpy.sin(weight * cut(rows[0]))).sum(1)

        return (unpadded(total, weight, (x, present), [present], most) * np.arange(70)).sum()

    whole, cut = (jax.value_and_grad(loss)(0.7, most) for most in (0, 64))
    np.testing.assert_allclose(cut, whole, rtol=1e-4)


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (sets.Unacted, {"max_entities": 4}, "entities, and --max-entities is 4"),
        (Heaviest, {"act_on": "observation", "env_arg": {"last": 1}}, "there is no node 5 among"),
        (Heaviest, {"act_on": "observation", "max_edges": 3}, "4 edges, and --max-edges is 3"),
        (Bids, TABLE | {"env_arg": {"passes": 0}}, "no entity to choose"),
    ],
)
def test_bad_entities_are_named_with_the_seed_and_step(env, options, words):
    with pytest.raises(covey.CoveyError, match=rf"at step \d+ of the .*with seed \d+.*{words}"):
        harness.train(env, "run", **options)


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (sets.Unacted, {}, "--max-entities N"),
        (Bids, {"entities": "bid"}, "Did you mean bids"),
        (Bids, {"act_on": "bids"}, "add --entities bids"),
        (Bids, TABLE | {"frame_stack": 2}, "--recurrent"),
        (Bids, TABLE | {"algorithm": "td3", "env_arg": {"acts": "value"}}, "cannot apply to TD3"),
        ("CartPole-v1", {"max_entities": 4}, "need a Sequence or a Graph"),
        (Bids, TABLE | {"changes": [{"step": 9, "env_arg": {"room": 8}}]}, "--max-entities"),
    ],
)
def test_options_that_do_not_fit_are_refused(env, options, words):
    with pytest.raises(covey.UsageError, match=words):
        harness.started(env, **options) if "changes" not in options else harness.train(
            env, "run", **options
        )


@pytest.mark.parametrize(
    ("env", "arguments", "flags"),
    [
        (Bids, {}, "--entities bids:real --act-on bids"),
        (Bids, {"form": "dicts"}, "--act-on bids --max-entities 6"),
        (Heaviest, {}, "--act-on observation --max-entities 5"),
    ],
)
def test_inspect_suggests_the_options(env, arguments, flags, monkeypatch):
    class Lenient(env):
        def step(self, action):
            return super().step(self.room if env is Bids else action)

    monkeypatch.setattr(inspection, "EPISODES", 20)
    found = inspection.inspect(Lenient, InspectSettings(env_arg=arguments))
    assert found["recommended"].endswith(flags)


class Flags(Bids):
    def __init__(self, room=6):
        super().__init__(room, acts="sign")
        self.action_space = gym.spaces.MultiBinary(room)

    def step(self, action):
        return super().step(np.int8(action))


def test_a_flag_for_each_entity_follows_it_and_a_rule_may_say_anything_of_padding():
    run = harness.train(Flags, "run", **TABLE)
    assert run.policy.act(Flags(9).reset(seed=1)[0]).shape == (9,)
    found = covey.evaluate(run, episodes=2, against=lambda observation: np.ones(6, np.int8))
    assert 0 < found.against["mean"] < 3


class Later(Bids):
    """Each step pays 1, and every other state has no entity."""

    def drawn(self):
        seen, info = super().drawn()
        return seen | {"real": np.float32(np.arange(self.room) < self.t % 2 * 2)}, info

    def step(self, action):
        seen, _, _, is_over, info = super().step(action)
        return seen, 1.0, is_over, False, info


def test_sacs_values_do_not_depend_on_how_many_entities_are_absent():
    options = TABLE | OFF_POLICY | {"gamma": 0.9, "tau": 0.05, "normalize_rewards": False}
    run = harness.train(Later, "run", "sac", **options | {"steps": 2500}, env_arg={"acts": "sign"})
    first, _ = Later(acts="sign").reset(seed=0)
    assert covey.load_q(run)([first], [np.zeros(6, int)]) == pytest.approx([2.71], abs=0.25)


def test_a_sequence_keeps_its_ordinary_option_through_a_curriculum_and_a_new_run():
    own = LISTED | {"env_arg": {"form": "stack", "room": 3}, "steps": 600}
    run = harness.train(Bids, "run", **own, changes=[{"step": 9, "env_arg": {"room": 6}}])
    again = harness.train(Bids, "again", init_from="run", env_arg={"form": "stack"})
    for each in (run, again):
        assert each.policy.act({"clock": [0], "bids": np.zeros((0, 2))}, mask=np.ones(7)) == 6


def test_a_run_with_entities_is_diagnosed(run):
    found = covey.diagnose(run, steps=3000)
    assert ({x["kind"] for x in found.findings} - {"still-improving"}, found.untried[1:]) == (
        set(),
        [],
    )
    assert {each["verdict"] for each in found.baselines} == {"better"}


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "sizes"),
    [
        ("ppo", Bids, TABLE | {"env_arg": {"poison": np.nan}}, {"room": 11}),
        ("dqn", Bids, LISTED | {"env_arg": {"form": "stack", "masked": True}}, {"room": 3}),
        ("sac", Bids, LISTED | {"env_arg": {"form": "stack", "acts": "value"}}, {"room": 9}),
        ("ppo", Bids, TABLE | {"env_arg": {"acts": "sign"}}, {"room": 2}),
        ("ppo", Heaviest, SMALL | {"act_on": "observation"}, {"nodes": 8}),
    ],
)
def test_onnx_acts_on_any_number_of_entities(algorithm, env, options, sizes):
    onnxruntime = pytest.importorskip("onnxruntime")
    run = harness.train(env, "run", algorithm, **options)
    covey.export(run, "policy.onnx")
    session, own = onnxruntime.InferenceSession("policy.onnx"), options.get("env_arg", {})
    for seen, info in observations(env(**own)) + observations(env(**own | sizes)):
        parts = seen._asdict() if isinstance(seen, gym.spaces.GraphInstance) else seen
        inputs = {f"observation.{key}": x for key, x in parts.items()} | info
        (found,) = session.run(None, {name: x[None] for name, x in inputs.items()})[0]
        if env is Heaviest:  # nodes that are alike tie
            assert found in np.flatnonzero((p := run.policy.probabilities(seen)) > p.max() - 1e-6)
        elif np.size(found):
            right = run.policy.act(seen, mask=info.get("action_mask"))
            np.testing.assert_allclose(
                found, right[: len(found)] if found.ndim else right, atol=1e-5
            )
