"""What a search gains and how fast it runs, and the report's statistics against rliable's."""

import json
import subprocess
import sys
import time
from typing import Any

import numpy as np

from covey.results.reports import statistics

import measuring
import scale

TRIALS, SHORT = 30, 20_000
_LOOP = f"""
import covey, numpy, sys
for number, rate in enumerate(numpy.geomspace(1e-4, 1e-2, {TRIALS})):
    options = dict(steps={SHORT}, eval_every={SHORT // 5}, eval_episodes=10, quiet=True)
    options |= dict(learning_rate=rate, out=f"{{sys.argv[1]}}/{{number}}")
    covey.train("ppo", "CartPole-v1", **options)
"""
_RLIABLE = """
import json, sys, numpy as np
from rliable import library, metrics
x, y, thresholds = map(np.array, json.loads(sys.argv[1]))
iqm = library.get_interval_estimates({"": x}, metrics.aggregate_iqm, reps=10_000)
both = library.get_interval_estimates({"": (x, y)}, metrics.probability_of_improvement, reps=2000)
profile = library.create_performance_profile({"": x}, thresholds, reps=2000)
found = {"iqm": iqm, "improvement": both, "profile": profile}
print(json.dumps({k: np.hstack([np.ravel(x[""]) for x in v]).tolist() for k, v in found.items()}))
"""


def gain() -> dict[str, Any]:
    with measuring.scratch_run() as out:
        line = "tune ppo Pendulum-v1 --steps 5e4 --trials 1000 --time-limit 20m --quiet"
        found = measuring.covey(f"{line} --out {out}")
    return {"trials": len(found["trials"]), "seconds": found["wall_seconds"], "best": found["best"]}


def speed() -> dict[str, Any]:
    """Both may keep compiled code. The search's time includes the least repeats that it allows."""
    with measuring.scratch_run() as out:
        kept = ["env", "JAX_ENABLE_COMPILATION_CACHE=true"]
        line = f"tune ppo CartPole-v1 --steps {SHORT} --trials {TRIALS} --leaders 1 --seeds 2"
        line += f" --search learning_rate=1e-4:1e-2:log --quiet --out {out}/search"
        search = measuring.covey(line, [*kept, f"XDG_CACHE_HOME={out}/a"])
        began, command = time.monotonic(), [sys.executable, "-c", _LOOP, out]
        subprocess.run([*kept, f"XDG_CACHE_HOME={out}/b", *command], check=True, env=measuring.WARM)
    loop, pruned = time.monotonic() - began, sum(t["state"] == "pruned" for t in search["trials"])
    return {
        "search": search["wall_seconds"],
        "loop": loop,
        "pruned": pruned,
        "ratio": loop / search["wall_seconds"],
    }


def rliable() -> dict[str, Any]:
    """Each statistic and then its interval's ends, for 10 runs on 6 environments."""
    rng, thresholds = np.random.default_rng(0), np.array([0.3, 0.6, 0.9])
    x, y = (rng.normal(mean + rng.random(6) / 2, 0.25, (10, 6)) for mean in (0.4, 0.3))
    python = scale.installed("rliable", "rliable==1.2.0", "arch<8", "pandas<3")
    theirs = scale.output(
        python, "-c", _RLIABLE, json.dumps([a.tolist() for a in (x, y, thresholds)])
    )
    cases = {
        "iqm": (statistics.pooled_iqm, [*x.T]),
        "improvement": (statistics.improvement, [*x.T, *y.T]),
        "profile": (lambda scores: statistics.profile(scores, thresholds), [*x.T]),
    }
    return {
        name: {
            "covey": np.hstack([f(given), statistics.bootstrap(f, given).ravel()]).tolist(),
            "rliable": theirs[name],
        }
        for name, (f, given) in cases.items()
    }


if __name__ == "__main__":
    measuring.run_chosen(
        __doc__, {each.__name__: each for each in (gain, speed, rliable)}, "tuning-"
    )
