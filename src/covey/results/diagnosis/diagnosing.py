"""`diagnose`: small experiments that tell why a run does not learn."""

import math
import os
import shlex
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from covey.envs.probing import signs
from covey.envs.probing.signs import Finding
from covey.envs.stepping.trajectories import Budget
from covey.errors import UsageError, listed
from covey.options import flag, shown
from covey.processes.children import in_process
from covey.results.diagnosis import commands, history, incentives, records
from covey.results.diagnosis.lab import Lab
from covey.results.diagnosis.reliance import reliance
from covey.results.settings import DiagnoseSettings
from covey.runs import metrics
from covey.runs.config import flattened
from covey.runs.folder import RunFolder
from covey.training.verdict import BETTER, score

# By default it takes this share of the run's steps, or more within so many seconds. The rest of
# half a minute is for starting up, and for the networks of `history`.
_SHARE, _SECONDS = 0.2, 18
_CONTEST_STEPS, _PLAIN_STEPS = 40_000, 4000

# Causes come before their symptoms, and facts before experiments.
_ORDER = ["no-reward", "reward-opposes-score", "quitting-pays", "short-horizon", "dead-action"]
_ORDER += ["dead-observation", "greedy-stuck", "hidden-state", "not-learning", "still-improving"]


@dataclass(frozen=True)
class Diagnosis:
    # The most important first, each with its `kind`, `evidence`, `cure` and `command`.
    findings: list[dict[str, Any]]
    baselines: list[dict[str, Any]] = field(default_factory=list)  # that the best policy met
    depends_on: dict[str, float] = field(default_factory=dict)  # if it has learned
    untried: list[str] = field(default_factory=list)  # what could not be tried, and why
    steps: int = 0
    seconds: float = 0.0


def diagnose(run: str | os.PathLike[str], **options: Any) -> Diagnosis:
    """Look for the reasons why a run does not learn. It changes nothing in the run.

    `options` are those of `covey diagnose`: `steps`, `time_limit` and `seed`.
    """
    settings, budget = DiagnoseSettings(**options), Budget(0, 0)
    lab = Lab(run, settings.seed, budget)
    known = records.findings(
        lab.path, flattened(lab.config), metrics.read(RunFolder(run)), lab.ledger
    )
    if why := lab.obstacle:
        return Diagnosis(_ranked(lab, known), untried=[f"{why} Only its records were read."])
    steps, seconds = _SHARE * lab.ledger["steps"], _SECONDS - budget.seconds
    if settings.steps or settings.time_limit:
        steps = seconds = math.inf
    lab.budget = Budget(steps, seconds, settings.steps or math.inf, settings.time_limit or math.inf)
    with in_process(building=True), closing(lab):
        lab.open()
        found, met = _experiments(lab)
    has_learned = bool(met) and all(each["verdict"] in (BETTER, None) for each in met)
    if has_learned and not lab.config.eval_env_arg:  # more episodes have overruled the run's own
        known = [each for each in known if each.kind != "not-learning"]
    kinds = {each.kind for each in found} | ({"no-reward"} if has_learned else set())
    findings = _ranked(lab, found + [each for each in known if each.kind not in kinds])
    untried = list(lab.failures)[:3]
    if lab.cut_short:
        untried.append(
            f"The budget cut short the trials of {listed(list(lab.cut_short))}. --steps raises it."
        )
    depends_on = reliance(lab) if has_learned else {}
    return Diagnosis(findings, met, depends_on, untried, lab.budget.used, budget.seconds)


def _experiments(lab: Lab) -> tuple[list[Finding], list[dict[str, Any]]]:
    """Each has a share of what those before it have left."""
    spec, is_game = lab.spaces.spec, any(lab.counters.rivals.values())
    found, met = list[Finding](), list[dict[str, Any]]()
    for player in (lab.random, lab.sampling(lab.latest)):
        with lab.spending(0.12):
            lab.at_least(player, _PLAIN_STEPS, 2)
    with lab.spending(0.4, "the baselines"):
        met = lab.contest(lab.best, _CONTEST_STEPS)
    found += _not_learning("The best policy", met)
    with lab.spending(0.25, "the latest policy"):
        if not found and lab.latest is not lab.best and not lab.config.limit:
            subject = f"The best policy is from step {lab.best.step:,}, and the latest"
            found += _not_learning(subject, lab.contest(lab.latest, _CONTEST_STEPS))
    is_failing = bool(found)
    with lab.spending(0.3, "the actions"):
        found += _dead_actions(lab)
    if not (is_game or lab.metadata.opponents):
        with lab.spending(0.25, "sampled actions"), suppress(UsageError):  # of a missing measure
            found += _greedy_stuck(lab)
        with lab.spending(0.2, "the reward's aim"), suppress(UsageError):
            found += incentives.opposed(lab)
    if not spec.agents and lab.of(lab.random.name):
        with lab.spending(0.2, "early ends"):
            found += incentives.quitting(lab)
        with lab.spending(0.6, "the discount"):
            found += incentives.short_horizon(lab, is_failing)
        with lab.spending(1, "hidden state"):
            found += history.hidden_state(lab)
    if played := lab.everything:
        found += signs.flat_reward(played) if not lab.config.dataset else ()
        lacks_state = any(each.kind == "hidden-state" for each in found)
        found += signs.constant_fields(lab.spaces, played, is_failing, lacks_state)
    return found, met


def _not_learning(subject: str, met: list[dict[str, Any]]) -> Iterator[Finding]:
    if rivals := records.unbeaten(met):
        yield Finding("not-learning", f"{subject} is no better than {rivals}.", "")


def _dead_actions(lab: Lab) -> list[Finding]:
    """In the policy's episodes too, which may reach states that random play does not."""
    found = _dead_in(lab, 0)
    for scenario in range(1, lab.scenarios):  # an action may matter in only some
        places = {(each.kind, each.cure) for each in _dead_in(lab, scenario)} if found else ()
        found = [each for each in found if (each.kind, each.cure) in places]
    return found


def _dead_in(lab: Lab, scenario: int) -> list[Finding]:
    both = (
        lab.in_scenario(scenario, lab.of(x.name)) for x in (lab.random, lab.sampling(lab.latest))
    )
    played = [each for pair in zip(*both, strict=False) for each in pair]
    with lab.stepping(scenario, "other actions") as env:
        if flaw := signs.difference(env, played[:2], lab.budget):
            why = f"Its actions were not tried, as the same seed and actions gave {flaw}."
            lab.failures[why] = None
            return []
        return list(signs.dead_actions(env, played, lab.budget))


def _greedy_stuck(lab: Lab) -> Iterator[Finding]:
    """Where sampling only does as random play does, nothing has been learned that it could use."""
    sampling, greedy = lab.sampling(lab.latest), lab.greedy(lab.best)
    is_learned = lab.config.reward and not lab.criteria.measure
    value, label = (
        (lab.learned, "learned return") if is_learned else (lab.judged, lab.criteria.label)
    )
    if lab.config.limit or lab.duel(sampling, greedy, value) < 1.5:
        return
    count = min(len(lab.of(each.name)) for each in (sampling, greedy))
    drawn, own, random = (
        value(lab.of(x.name)[:count] or lab.of(sampling.name)).mean()
        for x in (sampling, greedy, lab.random)
    )
    if drawn - own > 0.25 * abs(drawn - random) and lab.duel(lab.random, sampling, value) < 1:
        latest = ["--checkpoint", "latest"] * (lab.latest is not lab.best)
        command = shlex.join(["covey", "eval", lab.path, *latest, "--stochastic"])
        drawn, own = (score(lab.criteria.sign * x) for x in (drawn, own))
        yield Finding(
            "greedy-stuck",
            f"In {count} episodes the {label} is {drawn} with sampled actions, and"
            f" {own} with greedy ones.",
            "States that need different actions may look alike, so add what tells them apart. Or"
            f" use the policy with deterministic=False: {command}",
            command,
        )


def _ranked(lab: Lab, found: list[Finding]) -> list[dict[str, Any]]:
    """With the cures that depend on the settings, or on what else was found."""
    config, spec, ranked = lab.config, lab.spaces.spec, list[dict[str, Any]]()
    if any(each.kind == "reward-opposes-score" for each in found):  # more of that is no gain
        found = [each for each in found if each.kind != "still-improving"]
    for each in sorted(found, key=lambda each: _ORDER.index(each.kind)):
        if each.kind == "reward-opposes-score" and config.reward:
            each = each._replace(cure=f"{each.cure} To learn from the environment's own:")
            each = commands.trying(each, config, spec, reward=None)
        elif each.kind == "not-learning":
            each = _with_cure(lab, each._replace(command=None), bool(ranked))
        ranked.append(each._asdict())
    return ranked


def _with_cure(lab: Lab, finding: Finding, has_cause: bool) -> Finding:
    config, spec = lab.config, lab.spaces.spec
    suspects = commands.chosen(config, spec) if not config.init_from else {}
    suspects |= {"clip_rewards": True} if config.clip_rewards and not config.screen_size else {}
    first = "Begin with the findings above. " * has_cause
    if suspects:
        named = listed([f"{flag(name)} {shown(value)}" for name, value in suspects.items()])
        finding = finding._replace(cure=f"{first}The run has {named}. Try the defaults:")
        return commands.trying(finding, config, spec, **dict.fromkeys(suspects))
    if has_cause:
        return finding._replace(cure=first.strip())
    cure = "No cause was found. Check that a rule can do better by the same observation, and allow"
    cure += " more steps:"
    return commands.trying(finding._replace(cure=cure), config, spec, steps=5 * config.steps)
