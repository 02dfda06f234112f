"""Every cell of the table of faults against forms, in docs/own-environment.md."""

import re
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest

import covey
from covey.acting.collector import WorkerCollector
from covey.acting.scan import ScanCollector
from covey.acting.worker import InlinePool
from covey.envs.probing import faults
from covey.envs.sources import dataset_episodes, datasets
from covey.envs.sources.factory import EnvFactory
from covey.envs.spaces.translation import Spaces
from covey.experience import from_origins

import forms
import harness
import probes

# By the first words of its row: each fault's name in forms.py, and the words that refuse it.
FAULTS = {
    "NaN in an observation": ("nan", "nan as its|NaN or infinite"),
    "NaN as a reward": ("nan reward", r"nan]? as its reward|NaN or infinite"),
    "An observation of another shape": ("shape", "shape|does not fit"),
    "A mask is offered": ("mask", None),
    "A flat mask": ("flat mask", "Give the mask as a dict"),
    "An action without bounds": ("unbounded", "lacks a bound"),
    "A large offset": ("offset", None),
    "A constant that hides": ("constant", "Take the constant off"),
    "Running statistics": ("statistics", "keeps running statistics"),
    "Copies share": ("shared", "share a simulator|something else each time"),
    "`--max-episode-steps` above": ("longer", "own limit"),
    "Episodes outlast": ("limit", "past its max_episode_steps"),
    "Another autoreset mode": ("autoreset", "autoreset mode"),
    "Rewards that": ("rewards", "_cumulative_rewards|'A'"),
    "No seed": ("unseeded", "seeded only as it is built"),
    "Only some copies": ("batch", "Leave batch_size out"),
}
FORMS = {
    "Plain": {"plain": (forms.Plain, {})},
    "Vector": {m: (forms.Vector, {"mode": m}) for m in ("NextStep", "SameStep", "Disabled")},
    "EnvPool": {"pool": (forms.pool, {})},
    "JAX": {"jax": (forms.Jax, {})},
    "Parallel": {"parallel": (forms.Parallel, {})},
    "Turn-based": {"turns": (forms.TurnBased, {})},
    "Dataset": {"dataset": (forms.Plain, {})},
}


def cells():
    page = (Path(__file__).parents[1] / "docs/own-environment.md").read_text()
    table = re.search(r"^\| Fault \| Plain .*?\n\n", page, re.M | re.S)[0]
    (_, *columns), _, *rows = (line[2:-2].split(" | ") for line in table.strip().split("\n"))
    for title, *outcomes in rows:
        ((fault, message),) = (each for start, each in FAULTS.items() if title.startswith(start))
        for column, outcome in zip(columns, outcomes, strict=True):
            for form, (env, arguments) in FORMS[column].items() if outcome != "–" else ():
                refusal = {"refused": message, "right": None}[outcome]
                assert refusal or outcome == "right"
                yield pytest.param(form, env, arguments, fault, refusal, id=f"{fault}-{form}")


def first_rollout(form, env, arguments, fault):
    """As an algorithm gets it, after all the checks that come before a first update."""
    options = {"env_arg": arguments | {"fault": fault}, "envs": 2, "actors": 1}
    if fault == "unseeded":
        env = forms.unseeded_pool
    if fault == "longer":
        options["max_episode_steps"] = 5
        env = forms.limited(env) if form == "plain" else env
    if form == "dataset":
        return recorded(fault)
    algorithm = "ippo" if form in ("parallel", "turns") else "ppo"
    setup, state = harness.started(env, algorithm, **options)
    config = setup.worker_config
    assert setup.config.isolate == (fault == "shared")
    if form == "jax":
        collector = ScanCollector(config, jax.devices()[0])
    else:
        collector = WorkerCollector(config, InlinePool(config), False)
    collector.request(0, state.policies)
    rollout = jax.device_get(collector.collect().rollout)
    return from_origins(setup.metadata.spaces.spec.origins, rollout)


def recorded(fault):
    """The fault is the dataset's, and the environment has only what it needs to take it."""
    pytest.importorskip("minari")
    env = forms.Plain(fault if fault != "shape" else "none")
    (seen, info), steps = env.reset(seed=0), []
    first = (seen, info)
    while not (steps and steps[-1][4]):
        action = env.action_space.sample(info.get("action_mask")) if fault == "mask" else None
        action = env.action_space.sample() if action is None else action
        steps.append((action, *env.step(action)))
        info = steps[-1][-1]
    actions, observations, rewards, stops, cuts, infos = zip(*steps, strict=True)

    def stacked(values):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *values)

    declared = gym.spaces.Box(0, 9, (3,)) if fault == "shape" else env.observation_space
    episode = {"observations": stacked([first[0], *observations]), "actions": stacked(actions)}
    episode |= {"rewards": list(rewards), "terminations": list(stops), "truncations": list(cuts)}
    Path("data").mkdir()
    writer = datasets.Writer(
        Path("data").absolute(), "data", Spaces(declared, env.action_space), None
    )
    writer.append(0, episode | {"infos": stacked([first[1], *infos])})
    sound = {"fault": "none" if fault in ("nan", "nan reward", "shape", "constant") else fault}
    setup, _ = harness.started(forms.Plain, env_arg=sound)
    spaces = setup.metadata.spaces
    return from_origins(spaces.spec.origins, next(dataset_episodes.episodes("data", spaces)))


@pytest.mark.parametrize(("form", "env", "arguments", "fault", "refusal"), list(cells()))
def test_a_fault_is_refused_or_the_result_is_right(form, env, arguments, fault, refusal):
    if refusal:
        with pytest.raises(covey.CoveyError, match=refusal):
            first_rollout(form, env, arguments, fault)
        return
    rollout = first_rollout(form, env, arguments, fault)
    if fault == "shared":
        return
    seen = rollout.observation[form in ("parallel", "turns")]
    if fault == "mask":
        assert (rollout.reward[rollout.valid] == 1).all()
    elif fault == "offset":
        steps = np.unique(seen[..., 1][seen[..., 1] > -forms.FAR / 2].astype(np.float32))
        assert np.diff(steps).tolist() == [1, 1, 1]
    else:
        assert seen[..., 1].max() == (5 if form == "jax" else 3)


def test_the_table_has_every_fault():
    assert {cell.values[3] for cell in cells()} == {name for name, _ in FAULTS.values()}


def tasks():
    def paying(pay):
        env = gym.make("CartPole-v1", max_episode_steps=5)
        return gym.wrappers.TransformReward(env, lambda _: pay)

    return gym.vector.SyncVectorEnv([lambda: paying(1.0), lambda: paying(100.0)])


@pytest.mark.slow
def test_each_of_a_vectors_tasks_is_evaluated():
    run = harness.train(tasks, "run", envs=2, actors=1, steps=1)
    assert run.eval_return == covey.evaluate(run, episodes=3).mean == (5 + 500) / 2


class Centring:
    """Running statistics under no known name."""

    mean = 0.0

    def centred(self, seen):
        self.mean += 0.1 * (np.mean(seen) - self.mean)
        return seen - self.mean


class CentredVector(Centring, gym.vector.VectorObservationWrapper):
    observations = Centring.centred


def sound_team():
    return forms.Parallel("none")


class CentredTeam(Centring):
    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, seed=None, options=None):
        seen, infos = self.env.reset(seed)
        return {agent: self.centred(own) for agent, own in seen.items()}, infos


@pytest.mark.parametrize(
    ("env", "algorithm", "wrapper"),
    [
        ("batches:cartpoles", "ppo", CentredVector),
        (sound_team, "ippo", CentredTeam),
    ],
)
def test_statistics_are_found_by_what_they_do(env, algorithm, wrapper):
    with pytest.raises(covey.UsageError, match=f"{wrapper.__name__} keeps running"):
        harness.started(env, algorithm, wrapper=wrapper)


def test_noise_and_a_cycle_of_set_points_are_no_statistics():
    class Sensor(gym.ObservationWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.parts = {"noise": np.random.default_rng(), "calls": 0}

        def observation(self, seen):
            self.parts["calls"] += 1
            return seen + np.float32(self.parts["noise"].normal() + self.parts["calls"] % 3)

    setup, _ = harness.started("CartPole-v1", wrapper=Sensor)
    assert setup.config.wrapper == (Sensor,)


@pytest.mark.parametrize("odd", [{3}, {3, 5, 7, 9}, set(range(3, 99))])
def test_a_copy_that_differs_by_itself_at_some_resets_is_not_taken_to_share(odd):
    class Moody(probes.Match):
        resets = 0

        def reset(self, *, seed=None, options=None):
            self.resets += 1
            return super().reset(seed=seed)

        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, reward + (self.resets in odd), *rest

    spaces = Spaces(Moody().observation_space, Moody().action_space)
    assert faults.shared(EnvFactory(Moody), spaces) is None
