"""From logs to a policy, with no simulator. The final policy is then scored in the real one.

Datasets and scores are kept in benchmarks/runs/logs/, so delete that to measure afresh. `hopper`
needs D3RLPY_PYTHON, a Python with d3rlpy and onnx.
"""

import json
import os
import resource
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import mean, median
from typing import Any

import duckdb
import everyday
import gymnasium as gym
import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box

import covey

import measuring
import problems

KEPT = measuring.HERE / "runs" / "logs"
# Each operator misreads every instrument by so many spreads, and acts with so much noise: the
# chance of any option, or the spread as a share of half the range.
OPERATORS = {"mixed": [(b, n) for b in (0, 0.5, -0.5) for n in (0.1, 0.3)], "narrow": [(0, 0.02)]}
EPISODES = 1000


def kept(name: str, measure: Callable[..., Any], *arguments: Any) -> Any:
    if not (path := KEPT / f"{name}.json").exists():
        KEPT.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(*arguments)))
    return json.loads(path.read_text())


def imported(out: Path, env: gym.Env, rows: Mapping[str, Any]) -> None:
    """The observation and the action get a column for each number."""
    columns, names = {}, {}
    for key, values in rows.items():
        table = np.reshape(values, (len(values), -1))
        names[key] = [f"{key}{i}" for i in range(table.shape[1])]
        columns |= dict(zip(names[key], table.T, strict=True))
    options = {
        key: own if key in ("observation", "action") else own[0] for key, own in names.items()
    }
    if isinstance(space := env.action_space, Box):
        ends = zip(names["action"], space.low, space.high, strict=True)
        options["bounds"] = {name: f"{low}:{high}" for name, low, high in ends}
    covey.import_logs(pa.table(columns), **options, out=out)


def logs_of(kind: str, problem: str) -> Path:
    if (out := KEPT / f"{kind}-{problem}").exists():
        return out
    env, rng, rows = problems.PROBLEMS[problem](), np.random.default_rng(0), []
    space, spread = env.action_space, 0
    for episode in range(EPISODES):
        (bias, noise), seen = (
            OPERATORS[kind][episode % len(OPERATORS[kind])],
            env.reset(seed=episode)[0],
        )
        for _ in range(200):
            action = env.rule(seen + bias * spread)
            if isinstance(space, Box):
                drawn = noise * (space.high - space.low) / 2 * rng.standard_normal(space.shape, "f")
                action = np.clip(action + drawn, space.low, space.high)
            else:
                action = rng.integers(space.n) if rng.random() < noise else min(action, space.n - 1)
            after, reward, *_ = env.step(action)
            rows.append((seen, action, reward, episode))
            seen = after
        spread = spread if episode else np.std([row[0] for row in rows], 0)
    keys = ("observation", "action", "reward", "episode")
    imported(out, env, dict(zip(keys, zip(*rows, strict=True), strict=True)))
    return out


def trained(algorithm: str, dataset: Path, seed: int, **options: Any) -> tuple[Any, float]:
    with measuring.scratch_run() as out:
        options |= {"learner_threads": 1, "quiet": True}
        began = time.process_time()
        run = covey.train(algorithm, dataset=dataset, seed=seed, out=out, **options)
        return covey.load(run, "latest"), time.process_time() - began


def score(kind: str, algorithm: str, problem: str, seed: int, **options: Any) -> dict[str, float]:
    policy, seconds = trained(algorithm, logs_of(kind, problem), seed, **options)
    own = everyday.mean_return(problems.PROBLEMS[problem], policy.act_batch)
    rule, optimum = kept(f"rule-{problem}", everyday.rule_and_optimum, problem)
    found = {"share": (own - rule) / (optimum - rule), "gain": (own - rule) / abs(rule)}
    return {key: round(x, 3) for key, x in (found | {"seconds": seconds}).items()}


def of_problems(kind: str, seeds: list[int]) -> dict[str, Any]:
    """The share of the gap to the optimum; for narrow logs, the gain over the rule's size."""
    key, found = "share" if kind == "mixed" else "gain", {}
    for algorithm in ("iql", "td3bc", "bc")[: 3 if kind == "mixed" else 2]:
        each = {
            name: [
                kept(f"{kind}-{algorithm}-{name}-{seed}", score, kind, algorithm, name, seed)[key]
                for seed in (seeds if algorithm == "iql" else seeds[:1])
            ]
            for name, env in problems.PROBLEMS.items()
            if algorithm != "td3bc" or isinstance(env.action_space, Box)
        }
        summary = {
            "mean": round(mean(map(median, each.values())), 3),
            "worst": min(map(min, each.values())),
        }
        found[algorithm] = summary | each
    return found | {"seeds": seeds}


class Taped(gym.Wrapper):
    """It keeps every step of a run's training, which is what its replay holds."""

    rows: list[Any] = []

    def reset(self, **options: Any) -> Any:
        self.seen, info = self.env.reset(**options)
        self.episode = str(options["seed"])
        return self.seen, info

    def step(self, action: Any) -> Any:
        after, reward, terminated, *rest = self.env.step(action)
        self.rows.append((self.seen, np.array(action), reward, terminated, self.episode))
        self.seen = after
        return after, reward, terminated, *rest


def replay_of_hopper() -> dict[str, Any]:
    def is_short(record: dict[str, Any], run: Any) -> bool:
        return record.get("train/return", 0) < 1500

    with measuring.scratch_run() as out:
        options = {"workers": 0, "eval_episodes": 0, "hidden": [128, 128], "log_every": 5000}
        run = covey.train("sac", "Hopper-v5", wrapper=Taped, callback=is_short, out=out, **options)
        found = {"steps": run.steps, "return": round(run.metrics[-1]["train/return"])}
    keys = ("observation", "action", "reward", "terminated", "episode")
    rows = dict(zip(keys, zip(*Taped.rows, strict=True), strict=True))
    imported(KEPT / "hopper", gym.make("Hopper-v5"), rows)
    return found


_PEER = """
import functools, sys, time, d3rlpy, h5py, numpy as np, torch
folder, name, updates, seed = *sys.argv[1:3], *map(int, sys.argv[3:])
torch.set_num_threads(1)
d3rlpy.seed(seed)
episodes = []
for each in h5py.File(f"{folder}/data/main_data.hdf5").values():
    seen, taken, paid = (np.float32(each[x]) for x in ("observations", "actions", "rewards"))
    is_over = bool(each["terminations"][-1])
    episodes.append(d3rlpy.dataset.Episode(seen[:-1], taken, paid[:, None], is_over))
data = d3rlpy.dataset.create_infinite_replay_buffer(episodes)
scaled = {"observation_scaler": d3rlpy.preprocessing.StandardObservationScaler()}
if name == "iql":  # as its reproductions have them
    scaled["reward_scaler"] = d3rlpy.preprocessing.ReturnBasedRewardScaler(multiplier=1000.0)
own = (d3rlpy.algos.IQLConfig if name == "iql" else d3rlpy.algos.TD3PlusBCConfig)(**scaled).create()
began, quiet = time.process_time(), d3rlpy.logging.NoopAdapterFactory()
own.fit(data, updates, updates, logger_adapter=quiet, show_progress=False)
seconds = time.process_time() - began
torch.onnx.export = functools.partial(torch.onnx.export, dynamo=False)
own.save_policy("policy.onnx")
print(seconds)
"""


def peer(algorithm: str, updates: int, seed: int) -> dict[str, float]:
    import onnxruntime

    with measuring.scratch_run() as folder:
        command = [os.environ["D3RLPY_PYTHON"], "-c", _PEER, KEPT / "hopper", algorithm]
        said = subprocess.check_output([*command, str(updates), str(seed)], cwd=folder, text=True)
        session = onnxruntime.InferenceSession(folder / "policy.onnx")
    name = session.get_inputs()[0].name
    own = covey.evaluate(lambda x: session.run(None, {name: np.float32([x])})[0][0], "Hopper-v5")
    return {"return": round(own.mean), "seconds": round(float(said.split()[-1]))}


def hopper(seeds: list[int]) -> dict[str, Any]:
    def ours(algorithm: str, seed: int) -> dict[str, float]:
        policy, seconds = trained(algorithm, KEPT / "hopper", seed)
        return {
            "return": round(covey.evaluate(policy, "Hopper-v5").mean),
            "seconds": round(seconds),
        }

    found = {"replay": kept("replay", replay_of_hopper)}
    for name in ("bc", "iql", "td3bc"):
        found[name] = [
            kept(f"hopper-{name}-{x}", ours, name, x) for x in seeds[: 1 if name == "bc" else None]
        ]
    for name in ("iql", "td3bc"):
        found[f"d3rlpy-{name}"] = kept(f"hopper-d3rlpy-{name}", peer, name, 20_000, 0)
    return found


def large(seeds: list[int]) -> dict[str, Any]:
    """Ten million rows with a timestamp, six observations, an action and a reward."""
    with measuring.scratch_run() as folder:
        numbers = ", ".join(f"round(100 * random(), 3) AS {x}" for x in "abcdefur")
        clock = "TIMESTAMP '2020-01-01' + to_seconds(10 * i + 600 * (i // 5000)) AS time"
        duckdb.sql(
            f"COPY (SELECT {clock}, {numbers} FROM range(10000000) t(i)) TO '{folder}/a.csv'"
        )
        columns = "--observation a b c d e f --action u --reward r --time time"
        found = measuring.covey(f"import a.csv {columns} --out data", cwd=folder)
        return {
            "steps": found["steps"],
            "seconds": round(found["wall_seconds"], 1),
            "file_megabytes": round((folder / "a.csv").stat().st_size / 1e6),
            "peak_megabytes": round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3),
        }


if __name__ == "__main__":
    works: dict[str, Any] = {
        kind: lambda seeds, x=kind: of_problems(x, seeds) for kind in OPERATORS
    }
    works |= {"hopper": hopper, "large": large}
    parser = measuring.parser_for(__doc__, works)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    for work in (arguments := parser.parse_args()).only:
        measuring.store(f"logs-{work}", result := works[work](arguments.seeds))
        print(f"{work}: {result}", flush=True)
