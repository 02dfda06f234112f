"""IMPALA's real pool and learner, with stand-ins for workers: python thousand.py COUNT [arrival]

One process answers for all of them, each after the time that its steps would take, with a rollout
made beforehand. This prints the rows a second, and the learner's CPU time for each rollout.
"""

import asyncio
import json
import os
import pickle
import resource
import socket
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

STEP_SECONDS, WARM_ROUNDS, TIMED_ROUNDS = 0.02, 8, 20


async def stand_in(end: socket.socket, number: int, canned: Path) -> None:
    (reader, writer), loop = await asyncio.open_connection(sock=end), asyncio.get_running_loop()
    reply, seconds, busy_until = b"", 0.0, 0.0
    while message := await reader.readexactly(int.from_bytes(await reader.readexactly(8))):
        if b"Collect" in message[:60]:  # the others are the set-up, and weights
            if not reply:
                seconds, reply = pickle.loads((canned / str(number)).read_bytes())
            busy_until = max(busy_until, loop.time()) + seconds
            loop.call_at(busy_until, writer.write, len(reply).to_bytes(8) + reply)


async def stand_in_for_all(ends: list[socket.socket], canned: Path) -> None:
    await asyncio.gather(*(stand_in(end, number, canned) for number, end in enumerate(ends)))


def train(ends: list[socket.socket], canned: Path, arrival_order: bool) -> dict[str, float]:
    import numpy as np

    import covey
    from covey.acting.actor import Actor
    from covey.acting.compiled import CompiledPolicy
    from covey.processes import pool
    from covey.runs.config import parse_config
    from covey.runs.settings import Call
    from covey.training.setup import set_up
    from covey.training.warm_start import initial_state

    options = {"algorithm": "impala", "env": "stand_ins:Free", "env_arg": {"size": 16}}
    options |= {"envs": len(ends), "actors": len(ends), "arrival_order": arrival_order}
    setup = set_up(parse_config(options), Call(workers=0))
    policy = CompiledPolicy(initial_state(setup).policies[0], setup.metadata.spaces.spec)
    made, length = (
        Actor(setup.worker_config, 0, [None]).collect(policy, (0,)),
        setup.config.algorithm.rollout_length,
    )
    for number in range(len(ends)):
        own = made._replace(rollout=made.rollout._replace(env=np.int32([number])))
        (canned / str(number)).write_bytes(pickle.dumps((length * STEP_SECONDS, pickle.dumps(own))))
    unused, marks = iter(ends), list[tuple[float, float]]()

    def interpreter(*_: Any) -> tuple[Any, str]:
        pipes = {"stdin": (end := next(unused)).makefile("wb"), "stdout": end.makefile("rb")}
        return SimpleNamespace(**pipes, pid=0, wait=threading.Event().wait), ""

    def timing(record: dict[str, Any], run: Any) -> None:
        marks.append((time.monotonic(), time.process_time()))
        if len(marks) > WARM_ROUNDS + TIMED_ROUNDS:
            raise StopIteration

    pool.interpreter, pool.children = interpreter, SimpleNamespace(tell_guardian=lambda *_: None)
    pool.LocalPool.close = lambda self: None
    quietly = {"eval_episodes": 0, "log_every": 1, "quiet": True, "out": canned / "run"}
    with suppress(StopIteration):
        covey.train(**options, **quietly, steps=1e9, workers=len(ends), callback=timing)
    (seconds, cpu), rollouts = np.subtract(marks[-1], marks[WARM_ROUNDS]), TIMED_ROUNDS * len(ends)
    rate = rollouts * length / seconds
    return {
        "rows_per_second": rate,
        "share_of_ideal": rate * STEP_SECONDS / len(ends),
        "ms_per_rollout": 1e3 * cpu / rollouts,
    }


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    ours, theirs = zip(*(socket.socketpair() for _ in range(int(sys.argv[1]))), strict=True)
    with tempfile.TemporaryDirectory() as canned:
        if not (child := os.fork()):
            asyncio.run(stand_in_for_all(list(theirs), Path(canned)))
            os._exit(0)
        try:
            print(json.dumps(train(list(ours), Path(canned), "arrival" in sys.argv)), flush=True)
        finally:
            os.kill(child, 9)
    os._exit(0)  # the pool's threads wait for processes that never were


if __name__ == "__main__":
    main()
