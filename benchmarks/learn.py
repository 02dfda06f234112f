"""Train with the defaults, score each best policy on 20 new episodes, and store the curves.

Runs go side by side, one to a core, into benchmarks/runs/. An interrupted one is resumed, so
delete that folder after changing an algorithm.
"""

import functools
import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from statistics import mean, median, stdev
from typing import Any, NamedTuple

from covey.runs import yaml_text
from covey.runs.multi_seed import half_width

import measuring

RUNS = measuring.HERE / "runs"
EXAMPLES = measuring.HERE.parent / "examples"
DEMONSTRATIONS = "hopper-demonstrations"  # in RUNS
CLONE = "bc-hopper-0"  # likewise
PREPARING = threading.RLock()
FINAL = "--checkpoint latest"
PRESET = "--preset sample-efficient"


class Task(NamedTuple):
    flags: str
    bar: float
    seeds: int = 3
    target: float | None = (
        None  # stop at an evaluation this good; above the bar, as one may be lucky
    )
    episodes: int = 20
    directory: Path | None = None
    rivals: tuple[str, ...] = ()  # each is scored by itself, with the other played at random
    evaluation: str = ""  # more flags for the score
    packages: tuple[str, ...] = ()  # that take the place of the project's own versions


def grid(algorithm: str) -> Task:
    project = EXAMPLES / "power_grid"
    return Task(f"{algorithm} --config 14_buses.yaml", 88, target=88, episodes=7, directory=project)


def cue(algorithm: str, flags: str, bar: float) -> Task:
    return Task(
        f"{algorithm} probes:Cue --steps 2e4 {flags}", bar, 3, 1, 200, EXAMPLES.parent / "tests"
    )


def team(algorithm: str, game: str, steps: str, bar: float, margin: float = 0.6) -> Task:
    return Task(f"{algorithm} mpe2.simple_{game} --steps {steps}", bar, 3, bar + margin, 200)


def foraging(algorithm: str, steps: str, seeds: int) -> Task:
    """A team's score is its mean over agents, so 0.5 stands for all the food."""
    flags = f"{algorithm} lbforaging:Foraging-8x8-2p-2f-coop-v3 --steps {steps} --eval-every 1e5"
    return Task(f"{flags} --eval-episodes 50", 0.45, seeds, 0.48, 200)


def sample_efficient(env: str, bar: float, steps: str = "1e5", seeds: int = 2) -> Task:
    flags = f"sac {env}-v5 {PRESET} --steps {steps} --eval-every 2.5e4 --eval-episodes 3"
    return Task(flags, bar, seeds, evaluation=FINAL)


def soonest(flags: str, bar: float) -> Task:
    return Task(f"{flags} --eval-every 1e4", bar, target=bar)


def unseen(flags: str, bar: float) -> Task:
    return Task(flags, bar, seeds=1, evaluation=FINAL)


def fetch(task: str, flags: str, bar: float, seeds: int) -> Task:
    """Its Fetch tasks fail to build with MuJoCo 4."""
    flags = f"sac gymnasium_robotics:Fetch{task}-v4 --hindsight --log-info is_success {flags}"
    packages = ("gymnasium-robotics==1.4.2", "mujoco==3.3.7")
    return Task(flags, bar, seeds, evaluation=FINAL, packages=packages)


def door_key(flags: str) -> Task:
    line = "restless.py:RestlessPPO minigrid:MiniGrid-DoorKey-8x8-v0 --steps 3e5 --eval-episodes 0"
    line += f" --wrapper minigrid.wrappers:ImgObsWrapper {flags}"
    return Task(line.strip(), 0.9, episodes=50, directory=EXAMPLES / "own_algorithm")


TASKS = {
    "ppo-hopper": Task("ppo Hopper-v5 --steps 1e6", 3000),
    "ppo-halfcheetah": Task("ppo HalfCheetah-v5 --steps 1e6", 4000),
    "ppo-lunarlander": Task("ppo LunarLander-v3 --steps 1e6", 240),
    "ppo-pendulum": Task("ppo Pendulum-v1 --steps 1e6", -200),
    "ppo-cartpole": Task("ppo CartPole-v1 --steps 1e6", 500),
    "sac-hopper": Task("sac Hopper-v5 --steps 4e5 --eval-every 1e4", 3000, target=3200),
    "sac-hopper-narrow": Task(
        "sac Hopper-v5 --steps 4e5 --eval-every 1e4 --hidden 128 128", 3000, target=3200
    ),
    "td3-hopper": Task("td3 Hopper-v5 --steps 4e5 --eval-every 1e4", 3000, target=3200),
    "ddpg-hopper": Task("ddpg Hopper-v5 --steps 4e5 --eval-every 1e4", 2000, target=3200),
    "sac-pendulum": Task("sac Pendulum-v1 --steps 3e4", -170),
    "td3-pendulum": Task("td3 Pendulum-v1 --steps 3e4", -170),
    "ddpg-pendulum": Task("ddpg Pendulum-v1 --steps 3e4", -170),
    "dqn-cartpole": Task("dqn CartPole-v1 --steps 1e5", 475),
    "dqn-lunarlander": Task("dqn LunarLander-v3 --steps 5e5", 200, target=250),
    "impala-cartpole": Task("impala CartPole-v1 --steps 5e5", 475, target=500),
    "impala-lunarlander": Task("impala LunarLander-v3 --steps 3e6", 200, target=250),
    "impala-hopper": Task("impala Hopper-v5 --steps 3e6", 1500, target=1800),
    "apex-cartpole": Task("apex CartPole-v1 --steps 5e5", 475, target=500),
    "apex-lunarlander": Task("apex LunarLander-v3 --steps 3e6", 200, target=250),
    "impala-pong": Task(
        "--config impala.yaml", 18, seeds=1, target=19, directory=EXAMPLES / "pong"
    ),
    "maddpg-speaker": team("maddpg", "speaker_listener_v4", "2.5e5", -10, margin=3)._replace(
        seeds=10
    ),
    "mappo-speaker": team("mappo", "speaker_listener_v4", "4e5 --decay-steps 1e6", -10, margin=3),
    "maddpg-spread": team("maddpg", "spread_v4", "7e5 --decay-steps 2e6", -14, margin=1),
    "mappo-spread": Task("mappo mpe/simple_spread-v4 --steps 2e6", -9.5, episodes=200),
    "ippo-spread": Task("ippo mpe/simple_spread-v4 --steps 5e5", -9.5, 1, episodes=200),
    "qmix-spread": Task("qmix mpe/simple_spread-v4 --steps 3e5", -9.5, 1, episodes=200),
    "mappo-foraging": foraging("mappo", "2e6", seeds=3),
    "ippo-foraging": foraging("ippo", "1e6", seeds=1),
    "qmix-foraging": foraging("qmix", "3e5", seeds=1),
    "ippo-pistonball": Task("--config ippo.yaml", 50, 1, 70, directory=EXAMPLES / "pistonball"),
    "maddpg-spread-continuous": team(
        "maddpg",
        "spread_v4 --env-arg continuous_actions=true",
        "5e5 --decay-steps 1e6",
        -15,
        margin=1,
    ),
    "maddpg-push": Task(
        "maddpg mpe2.simple_push_v3 --steps 6.25e5",
        -11,
        episodes=200,
        rivals=("agent_0", "adversary_0"),
    ),
    "sac-cartpole": Task("sac CartPole-v1 --steps 5e4 --eval-every 5000", 475, target=500),
    "sac-lunarlander": Task("sac LunarLander-v3 --steps 3e5 --eval-every 2e4", 200, target=250),
    "ppo-mixed": Task("ppo stand_ins:Heater --steps 1e5", 0.9, 3, None, 200, measuring.HERE),
    "sac-mixed": Task("sac stand_ins:Heater --steps 1e4", 0.9, 3, None, 200, measuring.HERE),
    "dqn-cue": cue("dqn", "--recurrent --eval-episodes 40", 1),
    "sac-cue": cue("sac", "--recurrent --eval-episodes 40", 1),
    "dqn-cue-feedforward": cue("dqn", "--eval-episodes 40", 0.5),
    "sac-cue-feedforward": cue("sac", "--eval-episodes 40", 0.5),
    "dqn-topology": Task(
        "--config 5_buses.yaml",
        0.8,
        episodes=5,
        directory=EXAMPLES / "power_grid",
        evaluation="--env-arg scenarios=held-out",
    ),
    # Each bar is 0.7 of the published score of SAC after a million steps.
    "preset-hopper": sample_efficient("Hopper", 1951),
    "preset-halfcheetah": sample_efficient("HalfCheetah", 7925),
    "preset-walker2d": sample_efficient("Walker2d", 3175),
    "preset-ant": sample_efficient("Ant", 4014),
    "preset-humanoid": sample_efficient("Humanoid", 4800, seeds=1),
    "sac-mountaincar": Task("sac MountainCarContinuous-v0 --steps 5e4", 90, evaluation=FINAL),
    "ppo-bipedalwalker": Task(
        "ppo BipedalWalker-v3 --steps 1e6 --eval-every 2.5e5", 250, evaluation=FINAL
    ),
    "hindsight-reach": fetch("Reach", "--steps 2e4", 0.95, seeds=3),
    "hindsight-push": Task(
        f"sac panda_gym:PandaPush-v3 --hindsight {PRESET} --noise-color 0 --recency 0 --gamma 0.95"
        " --log-info is_success --steps 1.5e5 --eval-every 1e4 --eval-episodes 10",
        0.8,
        seeds=1,
        evaluation=FINAL,
        packages=("panda-gym==3.0.7", "pybullet==3.2.7"),
    ),
    "dqn-lunarlander-soonest": soonest("dqn LunarLander-v3 --steps 3e5 --eval-episodes 10", 200),
    "preset-lunarlander": soonest(
        f"dqn LunarLander-v3 --steps 3e5 --eval-episodes 10 {PRESET}", 200
    ),
    "bc-hopper": Task(f"bc Hopper-v5 --dataset {DEMONSTRATIONS}", 2400, evaluation=FINAL),
    "sac-hopper-shown": soonest(f"sac Hopper-v5 --steps 4e5 --replay-from {DEMONSTRATIONS}", 3000),
    "sac-hopper-cloned": Task(
        f"sac Hopper-v5 --steps 4e4 --replay-from {DEMONSTRATIONS} --init-from {CLONE}"
        " --eval-every 1e4",
        3000,
        evaluation=FINAL,
    ),
    "restless-doorkey": door_key(""),
    "ppo-doorkey": door_key("--novelty 0"),
    # No default was chosen on these, but for SAC's lander and Acrobot. The bars are Gymnasium's.
    "unseen-ppo-walker2d": unseen("ppo Walker2d-v5 --steps 5e5", 0),
    "unseen-ppo-pendulums": unseen("ppo InvertedDoublePendulum-v5 --steps 2e5", 9100),
    "unseen-ppo-reacher": unseen("ppo Reacher-v5 --steps 3e5", -3.75),
    "unseen-ppo-lander": unseen("ppo LunarLanderContinuous-v3 --steps 3e5", 200),
    "unseen-sac-pendulums": unseen("sac InvertedDoublePendulum-v5 --steps 5e4", 9100),
    "unseen-sac-reacher": unseen("sac Reacher-v5 --steps 5e4", -3.75),
    "unseen-sac-lander": unseen("sac LunarLanderContinuous-v3 --steps 5e4", 200),
    "unseen-preset-acrobot": unseen(f"dqn Acrobot-v1 --steps 2e4 {PRESET}", -100),
    "brax-pendulum": Task("ppo brax:inverted_pendulum --steps 1.5e5", 950, seeds=1),
    "jaxmarl-spread": Task("mappo jaxmarl:MPE_simple_spread_v3 --steps 3e5", -20, 1, episodes=200),
    "sac-grid": grid("sac"),
    "ddpg-grid": grid("ddpg"),
}


@functools.cache
def environment_with(packages: tuple[str, ...]) -> list[str]:
    """A command's prefix, under which it imports those."""
    if not packages:
        return []
    folder = RUNS / "-".join(packages)
    with PREPARING:
        if not folder.exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
            subprocess.run([*install, folder, *packages], check=True)
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return ["env", f"PYTHONPATH={os.pathsep.join(paths)}"]


def record_demonstrations() -> None:
    """20 episodes of the first policy of SAC's on Hopper that passed its target."""
    with PREPARING:
        if not (RUNS / DEMONSTRATIONS).exists():
            line = f"record {train('sac-hopper', 0).name} --episodes 20 --seed 1000"
            measuring.covey(f"{line} --out {DEMONSTRATIONS}", cwd=RUNS)


def is_finished(run: Path) -> bool:
    steps = [record["step"] for record in measuring.records(run)]
    return bool(steps) and steps[-1] >= yaml_text.read_settings(run / "config.yaml")["steps"]


def train(name: str, seed: int) -> Path:
    task, run = TASKS[name], RUNS / f"{name}-{seed}"
    if DEMONSTRATIONS in task.flags:
        record_demonstrations()
        task = task._replace(directory=RUNS)
    if CLONE in task.flags:
        with PREPARING:
            train("bc-hopper", 0)
    out = shlex.quote(str(run))
    line = f"train {task.flags} --seed {seed} --actors 2 --learner-threads 1 --out {out}"
    line = f"resume {out}" if (run / "config.yaml").exists() else line
    line += "" if task.target is None else f" --target-return {task.target}"
    reached = [p for p in measuring.curve(run) if task.target and p["return"] >= task.target]
    if not (reached or is_finished(run)):
        measuring.covey(
            f"{line} --workers 0 --quiet", environment_with(task.packages), task.directory
        )
    return run


def learn(name: str, seed: int) -> dict[str, Any]:
    task, run = TASKS[name], train(name, seed)
    out, prefix = shlex.quote(str(run)), environment_with(task.packages)
    evaluation = f"eval {out} --episodes {task.episodes} {task.evaluation}"
    scores = {
        agent: measuring.covey(f"{evaluation} --opponent {other}=random")["agents"][agent]
        for agent, other in zip(task.rivals, task.rivals[::-1], strict=True)
    } or {"score": score_of(measuring.covey(evaluation, prefix, task.directory))}
    last = measuring.records(run)[-1]
    points = [[point["step"], point["return"]] for point in measuring.curve(run)]
    return (
        {"seed": seed, "steps": last["step"], "minutes": round(last["time"] / 60, 1)}
        | {k: round(v, 2 if abs(v) < 10 else 1) for k, v in scores.items()}
        | {"reached": next((step for step, score in points if score >= task.bar), None)}
        | {"curve": points}
    )


def score_of(evaluation: dict[str, Any]) -> float:
    return evaluation["info"].get("is_success", evaluation["mean"])


def summary(scores: list[float]) -> str:
    if len(scores) == 1:
        return str(scores[0])
    half = half_width(stdev(scores), len(scores))
    return f"median {median(scores)} of {scores}, mean {mean(scores):.2f} ± {half:.2f}"


def stored_runs(name: str, but: list[int]) -> list[dict[str, Any]]:
    with suppress(FileNotFoundError):
        if (before := measuring.stored(f"learn-{name}"))["flags"] == TASKS[name].flags:
            return [run for run in before["runs"] if run["seed"] not in but]
    return []


def main() -> None:
    parser = measuring.parser_for(__doc__, TASKS)
    parser.add_argument("--jobs", type=int, default=len(measuring.cores()))
    advice = "run only these, and keep the stored results of the others"
    parser.add_argument("--seeds", type=int, nargs="+", help=advice)
    arguments = parser.parse_args()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        started = {
            name: [
                pool.submit(learn, name, seed)
                for seed in arguments.seeds or range(TASKS[name].seeds)
            ]
            for name in arguments.only
        }
        for name, futures in started.items():
            task, runs = TASKS[name], [future.result() for future in futures]
            if arguments.seeds:
                runs = sorted([*runs, *stored_runs(name, arguments.seeds)], key=itemgetter("seed"))
            scores = {key: [run[key] for run in runs] for key in task.rivals or ["score"]}
            medians = {key: median(each) for key, each in scores.items()}
            result = {"flags": task.flags, "median": medians.get("score", medians), "runs": runs}
            measuring.store(f"learn-{name}", result)
            for key, each in scores.items():
                print(f"{name}: {key} {summary(each)}; the bar is {task.bar}", flush=True)


if __name__ == "__main__":
    main()
