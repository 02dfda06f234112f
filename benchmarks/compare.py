"""Run Covey, its peers and the machine's limits in turn, and print the ratios. Run nothing else."""

import shlex
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

import limit
import measuring
import peers
from peers import Job

REPEATS = 3

SB3 = {"library": "stable_baselines3", "threads": 1}
SBX = {"library": "sbx", "threads": 2}


class Throughput(NamedTuple):
    flags: str
    job: Job
    peers: dict[str, Job]  # every sensible way to run a peer; the fastest is the one to beat


class Race(NamedTuple):
    flags: str
    peers: dict[str, Job]
    seeds: range
    peer_seeds: range


def rltools(threads: Sequence[int] = (1,), **settings: Any) -> dict[str, Job]:
    job = {"library": "rltools", "rltools": settings}
    return {
        f"RLtools, {blas} on {count}": job | {"blas": blas, "threads": count}
        for blas in ("MKL", "OpenBLAS")
        for count in threads
    }


def ppo_throughput(
    env: str, flags: str = "", more_peers: dict[str, Job] | None = None
) -> Throughput:
    return Throughput(
        f"ppo {env} --envs 8 --rollout-length 256 --batch-size 64 --epochs 10 --hidden 64 64"
        " --critic-hidden 64 64 --activation tanh --learning-rate 3e-4 --critic-learning-rate 3e-4"
        " --learning-rate-floor 1 --gamma 0.99 --horizon-steps 0 --gae-lambda 0.95 --clip 0.2"
        f" --no-normalize-observations --no-normalize-rewards {flags}",
        {"algorithm": "PPO", "env": env, "envs": 8, "warm_steps": 4096, "timed_steps": 32_768}
        | {"settings": {"n_steps": 256, "policy_kwargs": {"net_arch": [64, 64]}}},
        {
            "Stable-Baselines3": SB3,
            "Stable-Baselines3, subprocesses": SB3 | {"subprocesses": True},
            "SBX": SBX,
            "SBX, subprocesses": SBX | {"subprocesses": True},
        }
        | (more_peers or {}),
    )


# Rounds of 32 steps with no lag keep Covey's acting policy at most 32 steps old.
PLAIN_SAC = (
    "--envs 1 --rollout-length 32 --lag 0 --updates-per-step 1 --policy-delay 1 --n-step 1"
    " --no-layer-norm --warmup-steps 100 --learning-rate 3e-4 --learning-rate-floor 1 --tau 0.005"
    " --alpha 1 --no-normalize-rewards --entropy-steps 0"
)
THROUGHPUTS = {
    "ppo-cartpole": ppo_throughput("CartPole-v1"),
    "ppo-hopper": ppo_throughput(
        "Hopper-v5",
        "--distribution gaussian --initial-std 1",
        rltools(
            N_ENVIRONMENTS=8,
            ON_POLICY_RUNNER_STEPS_PER_ENV=256,
            ACTOR_ACTIVATION_FUNCTION="FAST_TANH",
            CRITIC_ACTIVATION_FUNCTION="FAST_TANH",
        ),
    ),
    # These two have RLtools' own settings for the task.
    "ppo-pendulum": Throughput(
        "ppo Pendulum-v1 --envs 4 --rollout-length 1024 --batch-size 256 --epochs 2 --hidden 64 64"
        " --critic-hidden 64 64 --activation relu --distribution gaussian --initial-std 0.5"
        " --horizon-steps 0 --no-normalize-observations --no-normalize-rewards",
        {"algorithm": "PPO", "env": "Pendulum-v1", "warm_steps": 8192, "timed_steps": 163_840},
        rltools(N_ENVIRONMENTS=4, ON_POLICY_RUNNER_STEPS_PER_ENV=1024, BATCH_SIZE=256, N_EPOCHS=2),
    ),
    "sac-pendulum": Throughput(
        f"sac Pendulum-v1 {PLAIN_SAC} --hidden 64 64 --batch-size 100 --log-every 1000",
        {"algorithm": "SAC", "env": "Pendulum-v1", "warm_steps": 1000, "timed_steps": 10_000},
        rltools(),
    ),
    "sac-hopper": Throughput(
        f"sac Hopper-v5 {PLAIN_SAC} --hidden 256 256 --batch-size 256 --log-every 32",
        {"algorithm": "SAC", "env": "Hopper-v5", "envs": 1, "warm_steps": 200, "timed_steps": 2400}
        | {"settings": {"batch_size": 256, "policy_kwargs": {"net_arch": [256, 256]}}},
        {
            "Stable-Baselines3": SB3 | {"threads": 2},
            "SBX": SBX,
            "SBX, 32 updates a call": SBX | {"changes": {"train_freq": 32, "gradient_steps": 32}},
        }
        | rltools(
            (1, 2),
            ACTOR_BATCH_SIZE=256,
            CRITIC_BATCH_SIZE=256,
            ACTOR_HIDDEN_DIM=256,
            CRITIC_HIDDEN_DIM=256,
        ),
    ),
    "dqn-cartpole": Throughput(
        "dqn CartPole-v1 --envs 1 --rollout-length 32 --lag 0 --hidden 64 64 --batch-size 64"
        " --updates-per-step 0.25 --n-step 1 --no-layer-norm --no-double --no-dueling"
        " --warmup-steps 100 --learning-rate 1e-4 --target-every 10000 --final-epsilon 0.05"
        " --gamma 0.99 --log-every 500",
        {"algorithm": "DQN", "env": "CartPole-v1", "envs": 1, "warm_steps": 2000}
        | {"timed_steps": 16_000, "settings": {"batch_size": 64, "train_freq": 4}},
        {
            "Stable-Baselines3": SB3,
            "SBX": SBX,
            "SBX, 8 updates a call": SBX | {"changes": {"train_freq": 32, "gradient_steps": 8}},
        },
    ),
    "impala-cartpole": Throughput(
        "impala CartPole-v1 --envs 32 --rollout-length 20 --batch-size 640 --epochs 1"
        " --hidden 64 64 --no-normalize-observations --no-normalize-rewards",
        {"library": "rllib", "env": "CartPole-v1", "envs": 32, "batch_size": 640}
        | {"warm_steps": 20_000, "timed_steps": 300_000},
        {f"RLlib, {count} env runners": {"runners": count} for count in (1, 2)},
    ),
    "ppo-pong": Throughput(
        "ppo ALE/Pong-v5 --env-arg repeat_action_probability=0 --envs 8 --rollout-length 128"
        " --batch-size 256 --epochs 4 --no-normalize-observations --no-normalize-rewards",
        {"algorithm": "PPO", "env": "PongNoFrameskip-v4", "envs": 8, "atari": True}
        | {"warm_steps": 1024, "timed_steps": 3072}
        | {"settings": {"n_steps": 128, "batch_size": 256, "n_epochs": 4}},
        {
            "Stable-Baselines3": SB3 | {"threads": 2},
            "Stable-Baselines3, subprocesses": SB3 | {"threads": 2, "subprocesses": True},
        },
    ),
    "maddpg-spread": Throughput(
        "maddpg mpe2.simple_spread_v4 --hidden 64 64 --batch-size 1024 --updates-per-step 0.01"
        " --warmup-steps 1024 --no-layer-norm --log-every 1000",
        {"library": "agilerl", "env": "mpe2.simple_spread_v4", "batch_size": 1024}
        | {"update_every": 100, "warm_steps": 3000, "timed_steps": 20_000},
        {
            f"AgileRL, {envs} environments, {threads} threads": {"envs": envs, "threads": threads}
            for envs, threads in [(16, 1), (16, 2), (50, 1)]
        },
    ),
}
SAC_RACE = SBX | {"algorithm": "SAC", "env": "Hopper-v5", "envs": 1, "settings": {}}
SAC_RACE |= {"target": 3000, "steps": 1_000_000, "eval_every": 10_000, "eval_episodes": 5}
# SBX cannot express the scaled rewards, the falling step size or the falling target entropy.
AS_COVEY = {"learning_rate": 1e-3, "learning_starts": 4000, "batch_size": 256, "tau": 0.02}
AS_COVEY |= {"train_freq": 32, "gradient_steps": 32, "policy_delay": 2, "n_steps": 3}
AS_COVEY |= {"ent_coef": "auto_0.05", "policy_kwargs": {"net_arch": [128, 128], "layer_norm": True}}
RACES = {
    # Covey's default evaluation of Hopper is the peer's: 5 episodes every 40k steps.
    "ppo-hopper-race": Race(
        "ppo Hopper-v5 --steps 1e6 --target-return 2500",
        {
            "Stable-Baselines3": SB3
            | {"algorithm": "PPO", "env": "Hopper-v5", "envs": 8, "normalize": True}
            | {"settings": {"n_steps": 256}, "target": 2500, "steps": 1_000_000}
            | {"eval_every": 40_000, "eval_episodes": 5}
        },
        seeds=range(5),
        peer_seeds=range(5),
    ),
    "sac-hopper-race": Race(
        "sac Hopper-v5 --steps 4e5 --target-return 3000 --eval-every 1e4 --hidden 128 128"
        " --batch-size 256 --n-step 3 --noise-color 0 --recency 0",
        {"SBX": SAC_RACE, "SBX as Covey": SAC_RACE | {"envs": 4, "settings": AS_COVEY}},
        seeds=range(3),
        peer_seeds=range(1),
    ),
}


def compare_throughput(name: str, work: Throughput, tries_peers: bool) -> None:
    def rate_of(label: str) -> float:
        return peers.run(work.job | work.peers[label])["steps_per_second"]

    if tries_peers:
        trials = {label: rate_of(label) for label in work.peers}
    else:
        trials = measuring.stored(name)["trials"]
    fastest = max(trials, key=trials.__getitem__)
    turns = []
    for _ in range(REPEATS):  # in turn, so that a change in the machine's speed falls on all
        steps = work.job["warm_steps"], work.job["timed_steps"]
        with measuring.timed_run(work.flags, *steps) as (run, rate):
            turns.append({"covey": rate} | limit.rates(run) | {"peer": rate_of(fastest)})
    rates = {key: [turn[key] for turn in turns] for key in turns[0]}
    middle = {key: median(each) for key, each in rates.items()}
    limits = limit.limits(middle) | {"peer": middle["peer"]}
    ratios = {f"ratio to {key}": round(middle["covey"] / rate, 3) for key, rate in limits.items()}
    measuring.store(name, {"trials": trials, "fastest": fastest} | rates | ratios)
    print(f"{name}: {middle['covey']:,.0f} steps/s; the fastest peer is {fastest}; {ratios}")


def covey_race(flags: str, seed: int, target: float) -> dict[str, Any]:
    with measuring.scratch_run() as run:
        out = shlex.quote(str(run))
        result = measuring.covey(f"train {flags} --seed {seed} --quiet --out {out}")
        outcome = {"reached": result["return"] >= target, "steps": result["steps"]}
        return outcome | {"seconds": result["wall_seconds"], "curve": measuring.curve(run)}


def compare_race(name: str, work: Race, runners: list[str] | None, seconds: float) -> None:
    found = measuring.stored(name) if runners else {}
    found.pop("machine", None)
    target = next(iter(work.peers.values()))["target"]
    for label in runners or ["Covey", *work.peers]:
        if label == "Covey":
            found[label] = [covey_race(work.flags, seed, target) for seed in work.seeds]
        else:
            job = work.peers[label] | {"time_limit": seconds}
            found[label] = [peers.run(job | {"seed": seed}) for seed in work.peer_seeds]
        measuring.store(name, found)
    ours = median(run["seconds"] for run in found["Covey"])
    for label in [label for label in ["Covey", *work.peers] if label in found]:
        runs = found[label]
        taken = median(run["seconds"] for run in runs)
        print(
            f"{name}: {label} stopped after a median {median(run['steps'] for run in runs):,} steps"
            f" and {taken:.0f} s, {taken / ours:.2f} times Covey's;"
            f" {sum(run['reached'] for run in runs)} of {len(runs)} reached the target"
        )


def main() -> None:
    parser = measuring.parser_for(__doc__, THROUGHPUTS | RACES)
    parser.add_argument(
        "--runners",
        nargs="+",
        help="run only these in a race, and take the others from results/ of the same machine",
    )
    parser.add_argument("--peer-seconds", type=float, default=3600, help="stop a racing peer then")
    parser.add_argument("--same-peer", action="store_true", help="the one that was fastest before")
    arguments = parser.parse_args()
    for name in arguments.only:
        if name in RACES:
            compare_race(name, RACES[name], arguments.runners, arguments.peer_seconds)
        else:
            compare_throughput(name, THROUGHPUTS[name], not arguments.same_peer)


if __name__ == "__main__":
    main()
