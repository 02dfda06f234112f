"""A search as a sweep: trials that Optuna draws and prunes, and then the leaders on new seeds."""

import math
import shlex
import time
import warnings
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import TrialState
from scipy.stats import ttest_ind

from covey import seeds
from covey.cluster.pool import Cluster
from covey.errors import RunError, UsageError
from covey.experiments import search_space, sweep
from covey.processes.starting import cpus
from covey.runs import search_folder, yaml_text
from covey.runs.config import flattened, parse_config
from covey.runs.folder import RunFolder, step_files
from covey.runs.metrics import LEARNED, Record, score_key
from covey.runs.multi_seed import interval_of
from covey.runs.run import Run, unmet_limits
from covey.runs.search_folder import Journal, Trial
from covey.runs.settings import SearchOptions
from covey.seeds import Purpose
from covey.system import storage
from covey.training.display import console
from covey.training.monitor import Session
from covey.training.setup import Setup, set_up
from covey.training.verdict import score
from covey.training.warm_start import initial_state, with_source_defaults

_EVALUATIONS, _LEAST_EPISODES = 5, 10  # of a trial, by default
_RANDOM_TRIALS = 8  # the first, which need no results and so can all run at once
_SECONDS_TO_LET_GO = 40  # for a killed search's workers, which first write their checkpoints


class Trials:
    wants_policies = is_exhausted = False

    def __init__(
        self, journal: Journal, base: dict[str, Any], session: Session, cluster: Cluster | None
    ) -> None:
        """Checks all that it can, and changes no file."""
        self._journal, self._base, self._session, self._cluster = journal, base, session, cluster
        self._options, config = SearchOptions(**journal.options), parse_config(base)
        if config.eval_episodes == 0 or config.changes:
            raise UsageError(
                "A search needs evaluations to rank its trials by, and takes no changes."
            )
        named = {*base, *config.algorithm.model_fields_set}
        self.stated = {name: value for name, value in flattened(config).items() if name in named}
        ranges = self._options.search
        space = search_space.Space(ranges, base) if ranges else None  # before any slower check
        self._shared: dict[str, Any] = {
            "eval_every": config.eval_every or max(config.steps // _EVALUATIONS, 1),
            "against": None,  # the run that is trained with the best settings gets the verdict
        }
        if config.limit:  # evaluations steer its training, so they stay as they will be
            del self._shared["eval_every"]
        at_once = min(self._options.trials, _RANDOM_TRIALS)
        self._defaults = sweep.mapped(self._set_up({}), session.call, at_once)
        self._shared["mapped_runs"] = self._defaults.config.mapped_runs
        initial_state(self._defaults)
        usual = self._defaults.config
        self.stated["format"] = usual.format
        journal.sign, least = self._defaults.criteria.sign, self._defaults.eval_episodes
        if not (config.eval_episodes or config.limit):
            self._shared["eval_episodes"] = max(least, _LEAST_EPISODES)
        journal.options["search"] = ranges or search_space.usual(usual.algorithm, self.stated)
        self._space = space or search_space.Space(journal.options["search"], base)
        self._seeds = range(config.seed + 1, config.seed + 1 + self._options.seeds)
        self._running: dict[Path, tuple[Trial, int | None]] = {}
        self._unfinished = deque(trial for trial in journal.trials if trial.state == "running")
        self._repeats: deque[tuple[Trial, int]] | None = None
        self._console = console(session.call.quiet)

    def run(self, folder: RunFolder) -> None:
        self._folder, options, journal = folder, self._options, self._journal
        most = max(options.trials - len(journal.trials), (options.leaders + 1) * options.seeds)
        self._runner = sweep.SweepRunner(self._defaults, self._session, most)
        listed = "; ".join(f"{name}={given}" for name, given in journal.options["search"].items())
        self._say(
            f"Tuning {self._defaults.label}, {self._runner.count} at a time, into {folder.path}"
        )
        self._say(f"Searching {listed}")
        try:
            self._runner.run(self, folder)
        except BaseException:
            self._say_how_to_resume()
            raise
        self._conclude()

    def next(self) -> RunFolder | None:
        while job := self._next_job():
            trial, seed = job
            folder = search_folder.trial_folder(self._folder, trial.number, seed)
            self._running[folder.root] = job
            try:
                self._prepare(folder, trial.params | ({} if seed is None else {"seed": seed}))
                return folder
            except UsageError as error:  # its values do not go together
                self.ended(folder, None, str(error))
        return None

    def watch(self, folder: RunFolder, record: Record, run: Run) -> bool:
        trial, seed = self._running[folder.root]
        if (
            seed is not None
            or self._defaults.config.limit
            or (key := self._key(record)) not in record
        ):
            return True
        step = record["step"]
        trial.curve = [*(point for point in trial.curve if point[0] < step), [step, record[key]]]
        trial.score = record[key]
        if trial.number and step < self._defaults.config.steps and self._is_behind(trial):
            trial.state = "pruned"
        self._journal.write(self._folder)
        return trial.state == "running"

    def ended(self, folder: RunFolder, run: Run | None, failure: str | None) -> None:
        trial, seed = self._running.pop(folder.root)
        is_whole = run is not None and run.steps >= self._defaults.config.steps
        last = run.metrics[-1] if run and is_whole and run.eval_return is not None else {}
        final = last.get(self._key(last))
        if run and final is not None and self._defaults.config.limit:
            final, failure = _within_limits(run)
        if not (failure or final is not None or (seed is None and trial.state == "pruned")):
            return  # the time limit came
        outcome = (
            f"failed: {failure.splitlines()[-1]}" if failure else f"scored {score(final or 0)}"
        )
        if seed is not None:
            trial.repeats[str(seed)], name = final, f"Trial {trial.number} on seed {seed}"
        else:
            name = f"Trial {trial.number} ({_listed(trial.params)})"
            trial.seconds = run.seconds if run else 0
            if trial.state == "pruned":
                outcome = (
                    f"was pruned at step {trial.curve[-1][0]:,}, with {score(trial.curve[-1][1])}"
                )
            else:
                trial.state = "failed" if failure else "complete"
                trial.score = final
                trial.failure = failure
        self._journal.write(self._folder)
        self._say(f"{name} {outcome}")

    def _next_job(self) -> tuple[Trial, int | None] | None:
        journal = self._journal
        if self._unfinished:
            return self._unfinished.popleft(), None
        if self._repeats is None and len(journal.trials) < self._options.trials and self._has_time:
            number = len(journal.trials)
            drawn = self._study().ask(self._space.distributions).params if number else {}
            journal.trials.append(Trial(number, self._space.values(drawn)))
            journal.best = None
            journal.write(self._folder)
            return journal.trials[-1], None
        if self._repeats is None and not self._running:
            jobs = ((trial, seed) for seed in self._seeds for trial in self._leaders)
            self._repeats = deque(job for job in jobs if str(job[1]) not in job[0].repeats)
        return self._repeats.popleft() if self._repeats else None

    @property
    def _has_time(self) -> bool:
        """For one more trial, and then the repeats."""
        taken = [trial.seconds for trial in self._journal.trials if trial.state == "complete"]
        waves = 1 + math.ceil(
            (self._options.leaders + 1) * self._options.seeds / self._runner.count
        )
        left = (self._session.call.time_limit or math.inf) - self._session.clock.elapsed
        return not taken or left > 1.2 * waves * float(np.median(taken))

    @property
    def _leaders(self) -> list[Trial]:
        """After the defaults."""
        (first, *others), sign = self._journal.trials, self._journal.sign
        complete = (trial for trial in others if trial.state == "complete")
        return [
            first,
            *sorted(complete, key=lambda t: -sign * (t.score or 0))[: self._options.leaders],
        ]

    def _study(self, scores_only: bool = False) -> optuna.Study:
        """Made anew from the journal, so that a kill loses nothing of it."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        trials, config = self._journal.trials, self._defaults.config
        seed = int(seeds.generator(config.seed, Purpose.SEARCH, len(trials)).integers(2**31))
        with warnings.catch_warnings(action="ignore"):  # it calls some options experimental
            sampler = optuna.samplers.TPESampler(
                seed=seed, multivariate=True, n_startup_trials=_RANDOM_TRIALS
            )
        pruner = optuna.pruners.MedianPruner(
            n_startup_trials=4, n_warmup_steps=round(0.35 * config.steps / self._period)
        )
        direction: Any = "maximize" if self._journal.sign > 0 else "minimize"
        study = optuna.create_study(direction=direction, sampler=sampler, pruner=pruner)
        for trial in trials:
            drawn = self._space.drawn(trial.params or config.algorithm.model_dump())
            is_complete = trial.state == "complete" or (scores_only and trial.score is not None)
            if trial.state != "running" and len(drawn) == len(self._space.distributions):
                known = optuna.trial.create_trial(
                    state=TrialState.COMPLETE if is_complete else TrialState.PRUNED,
                    value=trial.score if is_complete else None,
                    params=drawn,
                    distributions=self._space.distributions,
                    intermediate_values=self._reports(trial),
                )
                study.add_trial(known)
        return study

    @property
    def _period(self) -> int:
        return self._shared.get("eval_every", 1)

    def _key(self, record: Record) -> str:
        """A trial that ignores a penalty of the reward function must not win by that."""
        is_learned = LEARNED in record and not self._defaults.criteria.measure
        return LEARNED if is_learned else score_key(record)

    def _reports(self, trial: Trial) -> dict[int, float]:
        return {int(step // self._period): value for step, value in trial.curve}

    def _is_behind(self, trial: Trial) -> bool:
        asked = self._study().ask()
        for number, value in self._reports(trial).items():
            asked.report(value, number)
        return asked.should_prune()

    def _set_up(self, params: dict[str, Any]) -> Setup:
        config = with_source_defaults(parse_config(self._base | self._shared | params))
        return set_up(config, self._session.call, cluster=self._cluster, seeds=cpus())

    def _prepare(self, folder: RunFolder, params: dict[str, Any]) -> None:
        if not step_files(folder.checkpoints):
            if folder.has_own_origin():  # a kill has left it half made
                folder.remove_unused(and_itself=False)
            sweep.create(folder, self._set_up(params))
            return
        deadline = time.monotonic() + _SECONDS_TO_LET_GO
        while time.monotonic() < deadline:
            with suppress(UsageError), self._session.interruptions.allowed(), folder.locked():
                return
        raise RunError(f"Another process is training in {folder.path}.")

    def _conclude(self) -> None:
        journal = self._journal
        if not journal.trials or any(len(t.repeats) < len(self._seeds) for t in self._leaders):
            self._say(
                "The time limit came before the leaders were repeated, so none is named best."
            )
            self._say_how_to_resume()
            return
        if (best := judged(self._leaders, journal.sign)) is None:
            failure = next((trial.failure for trial in journal.trials if trial.failure), "")
            cause = f" The first failure: {failure}" * bool(failure)
            raise RunError(f"No trial could be trained on all the new seeds.{cause}")
        journal.best, path = best, search_folder.best_file(self._folder)
        study = self._study(scores_only=True)
        if len({trial.value for trial in study.trials} - {None}) > 4:
            with warnings.catch_warnings(action="ignore"):
                evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
                found = optuna.importance.get_param_importances(study, evaluator=evaluator)
            journal.importances = {name: float(share) for name, share in found.items()}
        # With limits the verdicts have chosen the settings, and so cannot judge them again.
        unused = {"seed": self._seeds.stop} if self._defaults.config.limit else {}
        settings = self.stated | best["params"] | unused
        settings.pop("mapped_runs", None)  # it is for one run
        storage.write_atomically(path.absolute(), yaml_text.dump(settings))
        journal.write(self._folder)
        self._say(_verdict(best, len(self._seeds)))
        self._say(f"  Train with it:  covey train --config {shlex.quote(str(path))}")
        if len(journal.trials) < self._options.trials:
            self._say_how_to_resume()

    def _say_how_to_resume(self) -> None:
        self._say(f"  Go on with the search:  covey resume {shlex.quote(str(self._folder.path))}")

    def _say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True, emoji=False)


def judged(leaders: list[Trial], sign: int = 1) -> dict[str, Any] | None:
    """The one with the best mean on the new seeds, of those that never failed there.

    It beats the defaults, which come first, by Welch's test at 5% shared among the others.
    """
    scores = {t.number: [x for x in t.repeats.values() if x is not None] for t in leaders}
    if not (sound := [t for t in leaders if len(scores[t.number]) == len(t.repeats)]):
        return None
    best, usual = max(sound, key=lambda t: sign * float(np.mean(scores[t.number]))), scores[0]
    own, beats = scores[best.number], bool(best.number)
    if beats and leaders[0] in sound and (np.ptp(own) or np.ptp(usual)):
        with warnings.catch_warnings(action="ignore"):  # of scores that are all equal
            beats = bool(ttest_ind(own, usual, equal_var=False).pvalue < 0.05 / (len(leaders) - 1))

    def summary(values: list[float]) -> dict[str, Any]:
        mean, interval = float(np.mean(values)) if values else None, interval_of(values)
        return {"scores": values, "mean": mean, "interval": interval and list(interval)}

    found = {"trial": best.number, "params": best.params} | summary(own)
    return found | {"defaults": summary(usual), "beats_defaults": beats}


def _verdict(best: dict[str, Any], count: int) -> str:
    def worth(summary: dict[str, Any]) -> str:
        if len(summary["scores"]) < count:
            return f"failed on {count - len(summary['scores'])}"
        return "scored {} (95% interval {} to {})".format(
            *map(score, [summary["mean"], *summary["interval"]])
        )

    if not best["trial"]:
        return f"No trial did better than the defaults, which on {count} new seeds {worth(best)}."
    ruling = "It beats them." if best["beats_defaults"] else "That difference may be luck."
    return (
        f"The best is trial {best['trial']} ({_listed(best['params'])}). On {count} new seeds it"
        f" {worth(best)}, and the defaults {worth(best['defaults'])}. {ruling}"
    )


def _within_limits(run: Run) -> tuple[float | None, str | None]:
    """The score of the policy that it delivers, or else why it has failed."""
    if unmet := unmet_limits(run):
        return None, f"no policy was shown to meet the limit on {' and '.join(unmet)}"
    return run.verdict["learned"] if run.verdict else None, None


def _listed(params: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in params.items()) or "the defaults"
