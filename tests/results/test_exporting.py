import importlib.util
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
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


def played(policy, env, agent):
    """1000 real observations and the policy's actions, by the names of the file's ports."""
    rows, actions, over, team = defaultdict(list), defaultdict(list), True, policy._spaces.spec.team
    for seed in range(1000):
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
def test_onnx_runtime_alone_acts_as_the_policy_does(algorithm, env, options, agent, bare_python):
    run = harness.train(env, "run", algorithm, steps=1, eval_episodes=0, **options)
    for seed in range(5):  # a constant policy would prove nothing
        rows, wanted = played(policy := lively(run, seed), EnvFactory(env)(), agent)
        if any(len(np.unique(actions, axis=0)) > 1 for actions in wanted.values()):
            break
    else:
        pytest.fail("every policy was constant")
    covey.export(policy, "policy.onnx", agent=agent)
    np.savez("rows.npz", **rows)
    command, environ = bare_python
    subprocess.run([*command, "policy.onnx", "rows.npz", "got.npz"], env=environ, check=True)
    got = np.load("got.npz")
    assert set(got) == set(wanted)
    for name, actions in wanted.items():
        np.testing.assert_allclose(got[name], np.array(actions), 0, 1e-5, strict=True)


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
