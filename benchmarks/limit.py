"""The most that this machine could give a run: its bare environments, and its updates alone."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from covey.algorithms.protocol import Progress
from covey.experience import OffPolicy
from covey.runs.folder import RunFolder
from covey.runs.settings import Call
from covey.training import update
from covey.training.learner import Learner
from covey.training.setup import set_up
from covey.training.warm_start import initial_state

import bare
import measuring

SECONDS, SIDE = 4, 1024


def rates(run: Path) -> dict[str, float]:
    """Environment steps a second, if the run's settings cost nothing but the part that is named."""
    found = json.loads(subprocess.check_output([sys.executable, __file__, run]).splitlines()[-1])
    env = found.pop("env")
    return found | {"environments": bare.rate(env, measuring.cores())}


def limits(rates: dict[str, float]) -> dict[str, float]:
    """Two parts by themselves, and the rates of parts that take turns on the same cores."""
    bare, updates = rates["environments"], rates["updates"]
    return {
        "environments": bare,
        "updates": updates,
        "environments and updates": 1 / (1 / bare + 1 / updates),
        "environments and arithmetic": 1 / (1 / bare + 1 / rates["arithmetic"]),
    }


def calls_per_second(call: Callable[[], Any]) -> float:
    call()
    began, calls = time.monotonic(), 0
    while (elapsed := time.monotonic() - began) < SECONDS:
        call()
        calls += 1
    return calls / elapsed


def matrix_rate() -> float:
    """Operations a second in a large float32 product, on all cores."""
    x, product = jax.numpy.ones((SIDE, SIDE)), jax.jit(jax.numpy.matmul)
    return 2 * SIDE**3 * calls_per_second(lambda: product(x, x).block_until_ready())


def operations(program: Jaxpr) -> int:
    """Those of its matrix products. A delayed part counts as if it were never skipped."""
    total = 0
    for step in program.eqns:
        if step.primitive is jax.lax.dot_general_p:
            (summed, _), _ = step.params["dimension_numbers"]
            depth = math.prod(step.invars[0].aval.shape[axis] for axis in summed)
            total += 2 * depth * step.outvars[0].aval.size
        total += step.params.get("length", 1) * sum(map(operations, jaxprs_in_params(step.params)))
    return total


def _measure(run: str) -> dict[str, Any]:
    setup = set_up(RunFolder(run).read_config(), Call())
    algorithm, train_state = setup.config.algorithm, initial_state(setup)
    rollout = setup.metadata.example(train_state.policies[0])
    batches = train_state.buffer.example(rollout)
    wanted, steps = algorithm.data(), algorithm.envs * algorithm.rollout_length
    if isinstance(wanted, OffPolicy):
        steps = len(batches.order) / wanted.updates_per_step
    learner = Learner(algorithm, setup.processor, setup.metadata.spaces.spec)
    state = learner.placed(train_state.algorithm)
    rng, progress, matrix = np.random.default_rng(0), Progress(np.float32(0)), matrix_rate()
    learner.compile(state, batches, rollout, progress)
    work = update.Work(state, batches, np.zeros(2, np.uint32), progress)
    return {
        "env": setup.config.env,
        "gflops": matrix / 1e9,
        "arithmetic": steps
        * matrix
        / operations(update.compiled(algorithm, 1).steps.trace(work).jaxpr),
        "updates": steps
        * calls_per_second(lambda: learner.means(learner.update(state, batches, rng, progress)[1])),
    }


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
