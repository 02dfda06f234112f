import importlib.util
import json
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import run_c
from gymnasium.spaces import Box, Dict

import covey
from covey.envs.sources.factory import EnvFactory
from covey.results.output import MARK

import harness
import probes
import teams

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow

BEACONS = harness.TESTS.parent / "examples/own_network/beacons.py"


def precise():
    """Pendulum, with doubles in and both floats and integers out."""
    env = gym.wrappers.DtypeObservation(gym.make("Pendulum-v1"), np.float64)
    space = Dict(gear=Box(-3, 4, (2,), np.int16), torque=Box(-2, 1, (1,), np.float64))
    return gym.wrappers.TransformAction(env, lambda action: action["torque"], space)


@pytest.fixture(scope="module")
def bare_python(tmp_path_factory):
    site = tmp_path_factory.mktemp("bare")
    for name in ("numpy", "onnxruntime"):
        package = Path(importlib.util.find_spec(name).origin).parent
        (site / name).symlink_to(package)
    return [sys.executable, "-S", Path(__file__).with_name("run_onnx.py")], {"PYTHONPATH": site}


def leaves(name, value):
    if not isinstance(value, dict | tuple):
        return {name: np.array(value)}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {k: v for key, part in items for k, v in leaves(f"{name}.{key}", part).items()}


def lively(run, seed=0):
    """Its policy with far larger weights in the head, as a short run's hardly varies."""
    policy, rng = covey.load(run, "latest"), np.random.default_rng(seed)

    def shaken(path, x):
        wanted = "head" in str(path) and "weight" in str(path)
        return x + rng.normal(0, x.shape[-2] ** -0.5, x.shape).astype(x.dtype) if wanted else x

    return covey.Policy(jax.tree.map_with_path(shaken, policy._network), policy._spaces)


def played(policy, env, agent, count):
    """Real observations and the policy's actions, by the names of the file's ports."""
    rows, actions, over, team = defaultdict(list), defaultdict(list), True, policy._spaces.spec.team
    for seed in range(count):
        if over:
            (observation, _), _ = env.reset(seed=seed), policy.reset()
        seen = observation.acting if team else observation
        action = policy.act(seen)
        rows["first"].append(over)
        for into, kind, value in [(rows, "observation", seen), (actions, "action", action)]:
            whole = team and not agent
            parts = {f"{a}.{kind}": value[a] for a in value} if whole else {kind: value}
            for name, part in ({kind: value[agent]} if agent else parts).items():
                for key, leaf in leaves(name, part).items():
                    into[key].append(leaf)
        observation, _, *ends, _ = env.step(action)
        over = any(ends)
    return rows, actions


@pytest.mark.parametrize(
    ("algorithm", "env", "options", "agent"),
    [
        ("ppo", precise, {}, None),
        ("ppo", probes.Nested, {}, None),
        ("impala", "CartPole-v1", {"recurrent": True, "frame_stack": 2}, None),
        (
            "sac",
            lambda: probes.Spot((20, 20, 3), True, True),
            {"normalize_observations": True},
            None,
        ),
        ("sac", "Pendulum-v1", {"preset": "sample-efficient", "warmup_steps": 0}, None),
        ("td3", "Pendulum-v1", {}, None),
        ("ddpg", f"{BEACONS}:Beacons", {"network": f"{BEACONS}:SetNetwork"}, None),
        ("dqn", probes.Match, {}, None),
        ("apex", lambda: probes.Spot((64, 64)), {"frame_stack": 2, "hidden": []}, None),
        ("maddpg", teams.Mixed, {}, None),
        ("mappo", "mpe2.simple_spread_v4", {"frame_stack": 2}, "agent_1"),
        ("ippo", teams.Watched, {"recurrent": True}, None),
        ("qmix", "mpe2.simple_spread_v4", {"recurrent": True, "sequence_length": 4}, "agent_2"),
    ],
)
def test_onnx_and_c_alone_act_as_the_policy_does(algorithm, env, options, agent, bare_python):
    run = harness.train(env, "run", algorithm, steps=1, eval_episodes=0, **options)
    for seed in range(5):  # a constant policy would prove nothing
        policy = lively(run, seed)
        count = 100 if policy._spaces.spec.has_pixels else 10_000
        rows, wanted = played(policy, EnvFactory(env)(), agent, count)
        if any(len(np.unique(actions, axis=0)) > 1 for actions in wanted.values()):
            break
    else:
        pytest.fail("every policy was constant")
    ports = covey.export(policy, "policy.onnx", c="policy.c", agent=agent)
    np.savez("rows.npz", **rows)
    command, environ = bare_python
    subprocess.run([*command, "policy.onnx", "rows.npz", "got.npz"], env=environ, check=True)
    got = np.load("got.npz")
    assert set(got) == set(wanted)
    for name, actions in wanted.items():
        np.testing.assert_allclose(got[name], np.array(actions), 0, 1e-5, strict=True)
    if shutil.which("cc"):
        got = run_c.outputs(ports, rows)
        for name, actions in wanted.items():
            np.testing.assert_allclose(got[name], np.array(actions), 0, 1e-5)


def test_files_say_what_they_are_and_flag_an_input_that_is_not_finite():
    import onnx
    import onnxruntime

    run = harness.train("Pendulum-v1", "swing ** up", steps=1, eval_episodes=0)
    ports = covey.export(run, "policy.onnx", c="policy.c")
    model = onnx.load("policy.onnx")
    assert not {x.op_type for x in model.graph.node} & {"Scan", "Loop", "If"}
    facts = {x.key: x.value for x in model.metadata_props}
    assert (facts["run"], int(facts["step"])) == ("swing ** up", covey.load(run).step)
    assert json.loads(facts["outputs"])[0]["high"] in (2, [2])
    assert (
        "int policy_act(const float *observation, float *action);" in Path("policy.h").read_text()
    )
    rows = np.float32([[0, 1, 0], [0, np.inf, 0], [np.nan, 0, 0]])
    session = onnxruntime.InferenceSession("policy.onnx")
    for row in rows[1:]:
        with pytest.raises(Exception, match="NaN or infinite"):
            session.run(None, {"observation": row[None]})
    if shutil.which("cc"):
        found = run_c.outputs(ports, {"observation": rows, "first": [True] * 3})
        assert found["status"].tolist() == [0, 1, 1]


def test_a_category_out_of_range_is_flagged():
    run = harness.train("FrozenLake-v1", "run", steps=1, eval_episodes=0)
    ports = covey.export(run, c="policy.c")
    found = run_c.outputs(ports, {"observation": [-1, 0, 15, 16], "first": [True] * 4})
    assert found["status"].tolist() == [1, 0, 0, 1]


OPERATIONS = {
    "sorts": lambda x: jnp.concatenate([jnp.sort(x), jax.lax.top_k(x, 2)[0], x[jnp.argsort(x)]]),
    "places": lambda x: jnp.pad(x.at[jnp.argmin(x)].set(1).at[1].add(x[0]), 1)[::-1].cumsum(),
    "loops": lambda x: jax.lax.scan(lambda a, b: (jnp.tanh(a + b), a), x[0], x, reverse=True)[1],
    "branches": lambda x: jax.lax.cond(x[0] > 0.01, jax.nn.gelu, jax.nn.softplus, x) % 0.3,
    "windows": lambda x: eqx.nn.MaxPool1d(2)(jnp.convolve(x, x[:2] + 1)[None]).ravel(),
    "flags": lambda x: jnp.concatenate(
        [order(x > 0, x[::-1] > 0.3) for order in (jax.lax.lt, jax.lax.le, jax.lax.gt, jax.lax.ge)]
    ).astype(x.dtype),
    "norms": lambda x: jax.nn.softmax(jax.nn.standardize(jnp.outer(x, x))).mean(0) + jnp.round(x),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_network_of_the_users_own_may_have_other_operations(name):
    import onnxruntime

    started = harness.started(
        "Pendulum-v1",
        network=lambda observation, key: OPERATIONS[name],
        normalize_observations=False,
    )
    policy = covey.Policy(started[1].policies[0], started[0].metadata.spaces)
    ports = covey.export(policy, "policy.onnx", c="policy.c")
    rows = np.random.default_rng(0).uniform(-1, 1, (200, 3)).astype(np.float32)
    wanted = np.array(policy.act_batch(list(rows)))
    assert wanted.std() > 1e-4
    (got,) = onnxruntime.InferenceSession("policy.onnx").run(None, {"observation": rows})
    np.testing.assert_allclose(got, wanted, 0, 1e-6)
    if shutil.which("cc"):
        got = run_c.outputs(ports, {"observation": rows, "first": [True] * 200})["action"]
        np.testing.assert_allclose(got, wanted, 0, 1e-6)


def test_what_cannot_be_exported_is_named_and_leaves_the_old_file():
    def network(observation, key):
        return lambda x: jax.pure_callback(np.sin, x, x, vmap_method="expand_dims")

    _, train_state = started = harness.started("CartPole-v1", network=network)
    policy = covey.Policy(train_state.policies[0], started[0].metadata.spaces)
    Path("policy.onnx").write_text(MARK)
    with pytest.raises(covey.UsageError, match="cannot be exported.*pure_callback"):
        covey.export(policy, "policy.onnx")
    with pytest.raises(covey.UsageError, match="--agent needs several agents"):
        covey.export(policy, "policy.onnx", agent="me")
    with pytest.raises(covey.UsageError, match="not a run folder"):
        covey.export(".", "policy.onnx")
    assert [path.read_text() for path in Path().iterdir()] == [MARK]
