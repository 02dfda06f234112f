"""Run Covey and its peers in turn on the same cores, and print the ratios. Run nothing else."""

import json
import shlex
import subprocess
import sys
from statistics import median
from typing import Any, NamedTuple

import measuring
from measuring import HERE

PEERS = HERE / ".peers"
# Torch comes first and by itself, so that no other requirement pulls in a CUDA build.
REQUIREMENTS = (
    ["torch==2.13.0"],
    ["stable-baselines3==2.9.2", "sbx-rl==0.28.0", "gymnasium[mujoco]"],
)
REPEATS = 3

Job = dict[str, Any]
SB3 = {"library": "stable_baselines3", "threads": 1}
SBX = {"library": "sbx", "threads": 2}


class Throughput(NamedTuple):
    flags: str
    job: Job
    peers: dict[str, Job]  # every sensible way to run a peer; the fastest is the one to beat


class Race(NamedTuple):
    flags: str
    job: Job
    seeds: range
    peer_seeds: range


def ppo_throughput(env: str, flags: str = "") -> Throughput:
    return Throughput(
        f"ppo {env} --envs 8 --rollout-length 256 --batch-size 64 --epochs 10 --hidden 64 64"
        " --critic-hidden 64 64 --activation tanh --learning-rate 3e-4 --critic-learning-rate 3e-4"
        " --learning-rate-floor 1 --gamma 0.99 --horizon-steps 0 --gae-lambda 0.95 --clip 0.2"
        f" --no-normalize-observations --no-normalize-rewards {flags}",
        {"algorithm": "PPO", "env": env, "envs": 8, "warm_steps": 4096, "timed_steps": 16_384}
        | {"settings": {"n_steps": 256, "policy_kwargs": {"net_arch": [64, 64]}}},
        {
            "Stable-Baselines3": SB3,
            "Stable-Baselines3, subprocesses": SB3 | {"subprocesses": True},
            "SBX": SBX,
            "SBX, subprocesses": SBX | {"subprocesses": True},
        },
    )


THROUGHPUTS = {
    "ppo-cartpole": ppo_throughput("CartPole-v1"),
    "ppo-hopper": ppo_throughput("Hopper-v5", "--distribution gaussian --initial-std 1"),
    # Rounds of 32 steps with no lag keep Covey's acting policy at most 32 steps old.
    "sac-hopper": Throughput(
        "sac Hopper-v5 --envs 1 --rollout-length 32 --lag 0 --hidden 256 256 --batch-size 256"
        " --updates-per-step 1 --policy-delay 1 --n-step 1 --no-layer-norm --warmup-steps 100"
        " --learning-rate 3e-4 --learning-rate-floor 1 --tau 0.005 --alpha 1 --no-normalize-rewards"
        " --log-every 32",
        {"algorithm": "SAC", "env": "Hopper-v5", "envs": 1, "warm_steps": 200, "timed_steps": 640}
        | {"settings": {"batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}}},
        {
            "Stable-Baselines3": SB3 | {"threads": 2},
            "SBX": SBX,
            "SBX, 32 updates a call": SBX | {"changes": {"train_freq": 32, "gradient_steps": 32}},
        },
    ),
    "dqn-cartpole": Throughput(
        "dqn CartPole-v1 --envs 1 --rollout-length 32 --lag 0 --hidden 64 64 --batch-size 64"
        " --updates-per-step 0.25 --n-step 1 --no-layer-norm --no-double --no-dueling"
        " --warmup-steps 100 --learning-rate 1e-4 --target-every 10000 --final-epsilon 0.05",
        {"algorithm": "DQN", "env": "CartPole-v1", "envs": 1, "warm_steps": 2000}
        | {"timed_steps": 8000, "settings": {"batch_size": 64, "train_freq": 4}},
        {
            "Stable-Baselines3": SB3,
            "SBX": SBX,
            "SBX, 8 updates a call": SBX | {"changes": {"train_freq": 32, "gradient_steps": 8}},
        },
    ),
}
RACES = {
    # Covey's default evaluation of Hopper is the peer's: 5 episodes every 40k steps.
    "ppo-hopper-race": Race(
        "ppo Hopper-v5 --steps 1e6 --target-return 2500",
        SB3
        | {"algorithm": "PPO", "env": "Hopper-v5", "envs": 8, "normalize": True}
        | {"settings": {"n_steps": 256}, "target": 2500, "steps": 1_000_000}
        | {"eval_every": 40_000, "eval_episodes": 5, "time_limit": 3600},
        seeds=range(5),
        peer_seeds=range(5),
    ),
}


def install_peers() -> None:
    marker = PEERS / "installed"
    if not marker.exists() or marker.read_text() != repr(REQUIREMENTS):
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        for group in REQUIREMENTS:
            subprocess.run([PEERS / "bin/pip", "install", "--quiet", *group], check=True)
        marker.write_text(repr(REQUIREMENTS))


def peer(job: Job) -> dict[str, Any]:
    command = [PEERS / "bin/python", HERE / "peer.py", json.dumps({"seed": 0} | job)]
    return json.loads(subprocess.check_output(command, env=measuring.ENVIRON).splitlines()[-1])


def compare_throughput(name: str, work: Throughput) -> None:
    def rate_of(label: str) -> float:
        return peer(work.job | work.peers[label])["steps_per_second"]

    trials = {label: rate_of(label) for label in work.peers}
    fastest = max(trials, key=trials.__getitem__)
    ours, theirs = [], []
    for _ in range(REPEATS):  # in turn, so that a change in the machine's speed falls on both
        ours.append(
            measuring.throughput(work.flags, work.job["warm_steps"], work.job["timed_steps"])
        )
        theirs.append(rate_of(fastest))
    ratio = median(ours) / median(theirs)
    measuring.store(name, {"trials": trials, "covey": ours, fastest: theirs, "ratio": ratio})
    print(
        f"{name}: {median(ours):,.0f} steps/s, {fastest} {median(theirs):,.0f}: {ratio:.2f} times"
    )


def compare_race(name: str, work: Race, reuse_peer: bool) -> None:
    if reuse_peer:
        theirs = measuring.stored(name)["peer"]
    else:
        theirs = [peer(work.job | {"seed": seed}) for seed in work.peer_seeds]
    ours = []
    for seed in work.seeds:
        with measuring.scratch_run() as run:
            out = shlex.quote(str(run))
            result = measuring.covey(f"train {work.flags} --seed {seed} --quiet --out {out}")
            ours.append(
                {"reached": result["return"] >= work.job["target"], "steps": result["steps"]}
                | {"seconds": result["wall_seconds"], "curve": measuring.curve(run)}
            )
    seconds = {}
    for label, runs in {"Covey": ours, work.job["library"]: theirs}.items():
        seconds[label] = median(run["seconds"] for run in runs)
        print(
            f"{name}: {label} stopped after a median {median(run['steps'] for run in runs):,} steps"
            f" and {seconds[label]:.0f} s; {sum(run['reached'] for run in runs)} of {len(runs)}"
            " reached the target"
        )
    ratio = seconds[work.job["library"]] / seconds["Covey"]
    measuring.store(name, {"covey": ours, "peer": theirs, "ratio": ratio})
    print(f"{name}: {ratio:.2f} times as fast")


def main() -> None:
    parser = measuring.parser_for(__doc__, THROUGHPUTS | RACES)
    parser.add_argument(
        "--reuse-peer",
        action="store_true",
        help="take a race's peer from results/; fair only on the machine that measured it",
    )
    arguments = parser.parse_args()
    install_peers()
    for name in arguments.only:
        if name in RACES:
            compare_race(name, RACES[name], arguments.reuse_peer)
        else:
            compare_throughput(name, THROUGHPUTS[name])


if __name__ == "__main__":
    main()
