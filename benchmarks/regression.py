"""The rates of the works of compare.py, against those of another commit, in turn."""

import statistics
import subprocess

import compare
import measuring


def main() -> None:
    parser = measuring.parser_for(__doc__, compare.THROUGHPUTS)
    parser.add_argument("--commit", default="HEAD")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    with measuring.scratch_run() as old:
        archive = ["git", "-C", measuring.HERE.parent, "archive", arguments.commit, "src"]
        subprocess.run(["tar", "-xC", old], input=subprocess.check_output(archive), check=True)
        # Compiled code is kept between the turns, since start-up is not what is timed.
        kept = ["env", "JAX_ENABLE_COMPILATION_CACHE=true", f"XDG_CACHE_HOME={old}"]
        prefixes = {"before": [*kept, f"PYTHONPATH={old / 'src'}"], "now": kept}
        for label in arguments.only:
            work, rates = compare.THROUGHPUTS[label], {name: list[float]() for name in prefixes}
            steps = work.job["warm_steps"], work.job["timed_steps"]
            for turn in range(arguments.turns):
                for name in sorted(prefixes, reverse=bool(turn % 2)):
                    rate = measuring.throughput(work.flags, *steps, prefixes[name])
                    rates[name].append(round(rate, 1))
            ratios = [new / old for old, new in zip(rates["before"], rates["now"], strict=True)]
            print(f"{label}: {statistics.median(ratios):.3f} times, from {rates}", flush=True)


if __name__ == "__main__":
    main()
