"""Self-play against scripted players, and a short run on each of PettingZoo's environments."""

import functools
import os
import shlex
import subprocess
from collections import Counter
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np
import pettingzoo

import covey

import measuring

RUNS = measuring.HERE / "runs"
Board = np.ndarray  # 1 for the pieces of whoever is to move, and -1 for the other's
Player = Callable[[Board, np.random.Generator], int]
_THREES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@functools.cache
def worths(cells: tuple[int, ...]) -> dict[int, int]:
    """Of each move of tic-tac-toe, with perfect play after it."""
    found = {}
    for move in (i for i in range(9) if not cells[i]):
        after = tuple(-1 if i == move else -x for i, x in enumerate(cells))
        wins = any(all(after[i] == -1 for i in line) for line in _THREES)
        found[move] = 1 if wins else -max(worths(after).values(), default=0)
    return found


def perfect(board: Board, rng: np.random.Generator) -> int:
    found = worths(tuple(board.ravel().tolist()))
    return int(rng.choice([move for move in found if found[move] == max(found.values())]))


def dropped(board: Board, column: int) -> Board:
    """As the other player then sees it."""
    after = -board
    after[np.flatnonzero(board[:, column] == 0)[-1], column] = -1
    return after


def has_lost(board: Board) -> bool:
    theirs = np.pad(board == -1, 3)
    return any(
        np.all([np.roll(theirs, (k * down, k * across), (0, 1)) for k in range(4)], 0).any()
        for down, across in [(0, 1), (1, 0), (1, 1), (1, -1)]
    )


def at_random(board: Board, rng: np.random.Generator) -> int:
    return int(rng.choice(np.flatnonzero(board[0] == 0)))


def two_plies(board: Board, rng: np.random.Generator) -> int:
    """It wins if it can, and otherwise gives no win away if it can help that."""
    found = {}
    for column in np.flatnonzero(board[0] == 0):
        replies = np.flatnonzero((after := dropped(board, column))[0] == 0)
        found[column] = has_lost(after) or -any(has_lost(dropped(after, c)) for c in replies)
    return int(rng.choice([move for move in found if found[move] == max(found.values())]))


def played(policy: covey.Policy, name: str, player: Player, games: int) -> dict[str, Any]:
    """The policy's results in each seat."""
    env, rng, found = pettingzoo.make("aec", name), np.random.default_rng(0), {}
    for seat in env.possible_agents:
        results = Counter[str]()
        for _ in range(games):
            env.reset()
            while not any(env.terminations.values()):
                seen = env.observe(agent := env.agent_selection)
                board = seen["observation"][..., 0] - seen["observation"][..., 1]
                env.step(policy.act({seat: seen})[seat] if agent == seat else player(board, rng))
            results[{1: "won", 0: "drawn", -1: "lost"}[env.rewards[seat]]] += 1
        found[seat] = dict(results)
    return found


def self_play(
    name: str, flags: str, seed: int, games: int, *players: Player, directory: Path | None = None
) -> dict[str, Any]:
    run = RUNS / f"{name.removeprefix('classic/').replace(':', '-')}-{seed}"
    line = f"train ippo {name} --self-play {flags} --seed {seed} --out {shlex.quote(str(run))}"
    line = f"resume {shlex.quote(str(run))}" if run.exists() else line
    trained = measuring.covey(f"{line} --quiet", cwd=directory)
    with chdir(directory or "."):
        policy = covey.load(run)
    name = "classic/connect_four-v3" if name.startswith("pgx:") else name
    found = {player.__name__: played(policy, name, player, games) for player in players}
    return (
        {"seed": seed, "step": policy.step}
        | {k: trained[k] for k in ("steps", "seconds", "return")}
        | found
    )


def tictactoe() -> dict[str, Any]:
    return {
        "runs": [
            self_play("classic/tictactoe-v3", "--steps 4e5", seed, 1000, perfect)
            for seed in range(3)
        ]
    }


def connect_four() -> dict[str, Any]:
    game, example = "classic/connect_four-v3", measuring.HERE.parent / "examples/connect_four"
    return self_play(game, "--config ippo.yaml", 0, 250, at_random, two_plies, directory=example)


def pgx() -> dict[str, Any]:
    """It trains on Pgx's connect four, which must be installed, and plays PettingZoo's."""
    example = measuring.HERE.parent / "examples/connect_four"
    flags = "--config pgx.yaml"
    return self_play("pgx:connect_four", flags, 0, 250, at_random, two_plies, directory=example)


def every() -> dict[str, Any]:
    """For one short round and its update. None stands for success."""
    import mpe2  # noqa: F401  it registers its own

    found = {}
    for name in [name for name in pettingzoo.aec_registry if not name.startswith("atari/")]:
        with measuring.scratch_run() as run:
            line = f"train ippo {name} --steps 1 --max-episode-steps 30 --eval-episodes 1 --quiet"
            line += " --envs 2 --rollout-length 8 --epochs 1"
            command = [*measuring.COVEY, *shlex.split(line), "--workers", "0", "--out", run]
            ended = subprocess.run(command, capture_output=True, text=True)
        found[name] = ended.stderr[-400:] if ended.returncode else None
        print(f"{name}: {found[name] or 'trains'}", flush=True)
    return found


if __name__ == "__main__":
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    measures = {each.__name__: each for each in (tictactoe, connect_four, pgx, every)}
    measuring.run_chosen(__doc__, measures, "games-")
