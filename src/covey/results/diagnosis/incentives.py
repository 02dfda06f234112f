"""Experiments on what the reward and the discount ask of a policy, beside what its user wants."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from covey.envs.probing.signs import Finding
from covey.envs.spaces.translation import Spaces
from covey.envs.stepping import trajectories
from covey.envs.stepping.trajectories import Choose, SpentError, Trajectory
from covey.errors import UsageError
from covey.experience import Action, Leaves
from covey.results.diagnosis import commands
from covey.results.diagnosis.lab import FailedError, Lab, Player
from covey.training import baselines
from covey.training.verdict import broken, score

_CLEAR = 1.5  # halves of a 95% interval
_MATERIAL = 0.1  # of the policy's lead over random play
_MOST_CONSTANTS, _DETOUR_STEPS = 8, 30_000
_GAMMAS = (0.99, 0.995, 0.999, 0.9995, 0.9999)


def opposed(lab: Lab) -> Iterator[Finding]:
    """The latest policy has more of what is learned from than someone who scores better."""
    config, criteria, latest = lab.config, lab.criteria, lab.greedy(lab.latest)
    if not config.reward and (criteria.measure in (None, "return") and criteria.sign > 0):
        return
    ours, found = lab.episodes(latest, 8), []
    for name in lab.names:
        theirs = lab.of(name)[: len(ours)]
        if len(theirs) < 4 or broken(criteria.standing([each.episode for each in theirs])):
            continue
        with suppress(UsageError):  # its episodes never come to the measure
            gap = lab.judged(theirs).mean() - lab.judged(ours[: len(theirs)]).mean()
            span = abs(lab.judged(theirs).mean() - lab.judged(lab.of(lab.random.name)).mean())
            is_better = baselines.lead(lab.judged(theirs), lab.judged(ours)) > _CLEAR
            is_paid_less = baselines.lead(lab.learned(ours), lab.learned(theirs)) > _CLEAR
            if is_better and is_paid_less and gap > _MATERIAL * span:
                found.append((gap, name, theirs))
    if found:
        _, name, theirs = max(found, key=lambda each: each[0])
        both = ours[: len(theirs)], theirs
        paid = " against ".join(score(lab.learned(x).mean()) for x in both)
        scored = " against ".join(score(criteria.sign * lab.judged(x).mean()) for x in both)
        yield Finding(
            "reward-opposes-score",
            f"The latest policy gets more of the reward that it learns from than {name} ({paid}),"
            f" and a worse {criteria.label} ({scored}).",
            "Check the sign and the weight of each term of the reward.",
        )


def quitting(lab: Lab) -> Iterator[Finding]:
    """A goal also ends an episode and its costs. But a goal pays, or is hard to come by."""
    ours = lab.episodes(lab.greedy(lab.latest), 8)
    ended = [each for each in ours if each.terminal]
    others = {name: own for name in lab.names if (own := _whole(lab.of(name)))}
    length, longest = _length(ended or ours), max(x.length for own in others.values() for x in own)
    if (
        len(ended) < 0.75 * len(ours)
        or 2 * length > longest
        or (lab.criteria.metric == "length" and lab.criteria.sign < 0)
    ):
        return
    lasting = [x for own in others.values() for x in own if x.length >= 2 * length]
    costs = np.concatenate([x.reward[:-1] for x in lasting])
    final = np.mean([x.reward[-1] for x in ended])
    before = np.mean([x.reward[-2] if x.length > 1 else costs.mean() for x in ended])
    if costs.mean() >= 0 or lab.learned(ended).mean() <= lab.learned(lasting).mean():
        return
    is_paid = final > 0 or final - max(before, costs.mean()) > 0.5 * abs(costs.mean())
    blind = [own for name, own in others.items() if name.startswith(("random", "the constant"))]
    is_easy = any(
        all(x.terminal for x in own) and _length(own) <= 1.5 * length + 1 for own in blind
    )
    is_fined = final < before - 2 * costs.std() - 1e-9 * abs(before) and final < costs.mean()
    is_worse = False
    if lab.criteria.measure or lab.config.reward:
        with suppress(UsageError):
            is_worse = lab.judged(lasting).mean() > lab.judged(ours).mean()
    if is_worse or (not is_paid and (is_easy or is_fined)):
        yield Finding(
            "quitting-pays",
            f"The policy ends its episodes after {length:.3g} steps, for a return of"
            f" {score(lab.learned(ended).mean())}. Those that last, up to {longest:,} steps, pay"
            f" {score(-costs.mean())} a step, for {score(lab.learned(lasting).mean())}.",
            f"If that end is a failure, add about {-costs.mean() * 2:.2g} to each step's reward, or"
            f" charge over {-costs.mean() * longest:.2g} for it. If it is the goal, pay for that.",
        )


class _Detour(NamedTuple):
    """The latest policy, but with one action at some steps."""

    player: Player
    steps: int  # after which it is the policy again


def short_horizon(lab: Lab, is_failing: bool) -> Iterator[Finding]:
    """Another way to act earns more, and the discount counts it as less or does not see it."""
    gamma, latest = dict(lab.config.algorithm).get("gamma", 1), lab.greedy(lab.latest)
    length = round(max(_length(own) for name in lab.names if (own := _whole(lab.of(name)))))
    if gamma**length > 0.3:
        return
    usual = commands.defaults(lab.config, lab.spaces.spec)["gamma"]
    detours, horizon = list(_detours(lab, length)), 1 / (1 - gamma)
    count = min(max(_DETOUR_STEPS // (len(detours) * length), 1), 8)
    ours, gains, evidence = lab.episodes(latest, max(count, 4)), {}, None
    with lab.spending(0.6):
        for detour in detours:
            with suppress(FailedError):
                gains[detour] = _gains(lab.episodes(detour.player, count), ours).mean(0)

    def discounted(gain: np.ndarray) -> np.ndarray:
        return gain @ gamma ** np.arange(gain.shape[-1])

    span = abs(lab.learned(ours).mean() - lab.learned(lab.of(lab.random.name) or ours).mean())
    unseen = [
        x for x, gain in gains.items() if gain.sum() > max(10 * discounted(gain), _MATERIAL * span)
    ]
    for detour in sorted(unseen, key=lambda x: -gains[x].sum())[:2]:
        more = count + min(max(3000 // length, 8), 64)
        with suppress(SpentError, FailedError):  # on episodes that had no part in choosing it
            theirs, own = (lab.episodes(each, more)[count:] for each in (detour.player, latest))
            gain = _gains(theirs, own)
            total, seen = gain.sum(1).mean(), discounted(gain).mean()
            is_clear = baselines.lead(lab.learned(theirs), lab.learned(own)) > _CLEAR
            if is_clear and total > _MATERIAL * span and seen < 0.1 * total * (gamma < usual):
                evidence = (
                    f"With {detour.player.name}, the return is {score(total)} higher than the"
                    f" policy's. Discounted by γ = {gamma:g}, that difference is {score(seen)}."
                )
                break
    if not evidence and (gamma < usual or is_failing):
        brief = {x: gain for x, gain in gains.items() if x.steps < length / 2 and gain.any()}
        late = sum(abs(gain[x.steps + round(2 * horizon) :].sum()) for x, gain in brief.items())
        early = sum(abs(gain[: x.steps + round(2 * horizon)].sum()) for x, gain in brief.items())
        firsts = [np.flatnonzero(gain)[0] + 1 for gain in gains.values() if gain.any()]
        if gamma < usual and late > early:
            evidence = (
                f"Other actions at an episode's start have {late / (late + early):.0%} of their"
                f" effect on the return over {2 * horizon:.0f} steps later."
            )
        elif firsts and min(firsts) > 2 * horizon:
            evidence = f"Other actions first change the reward at step {min(firsts)}."
    if evidence:
        further = next((x for x in _GAMMAS if x >= usual and x**length > 0.5), _GAMMAS[-1])
        changes, given = {"gamma": further}, dict(lab.config.algorithm)
        if (lambda_ := given.get("gae_lambda", 1)) == "auto" or lambda_ < 0.95:
            changes["gae_lambda"] = 0.95
        if given.get("n_step") in ("auto", 1, 2, 3, 4) and not given.get("hindsight"):
            changes["n_step"] = 5
        evidence += f" The discount looks about {horizon:.0f} steps ahead."
        finding = Finding("short-horizon", evidence, "Look further ahead:")
        yield commands.trying(finding, lab.config, lab.spaces.spec, **changes)


def _detours(lab: Lab, length: int) -> Iterator[_Detour]:
    spaces, latest = lab.spaces, lab.greedy(lab.latest)
    yield from (_Detour(each, length) for each in (lab.random, lab.greedy(lab.best)))
    every = baselines.constants(spaces.spec.action)
    spans = [range(max(round(length * share), 1)) for share in (0.1, 0.3, 0.6, 1)]
    spans.append(range(0, length, 5))
    actions = every[:: -(-len(every) // _MOST_CONSTANTS)]
    for steps, action in itertools.product(dict.fromkeys(spans), actions):
        when = f"for the first {len(steps)} steps"
        if steps.step > 1:
            when = f"at every {steps.step}th step"
        name = f"the action {baselines.shown(action, spaces)} {when}"
        yield _Detour(Player(name, functools.partial(_swerving, latest, action, steps)), steps.stop)


def _swerving(player: Player, action: Action, steps: range, spaces: Spaces, seed: int) -> Choose:
    """That player, but with the action at those steps."""
    own, clock = player.begin(spaces, seed), itertools.count()
    other = trajectories.chooser(spaces, trajectories.generator(seed), action)

    def choose(seen: Leaves) -> Action:
        usual = own(seen)  # a hidden state must see every step
        return other(seen) if next(clock) in steps else usual

    return choose


def _gains(theirs: Sequence[Trajectory], ours: Sequence[Trajectory]) -> np.ndarray:
    """[episodes, steps]: how much more each step pays them."""
    pairs = list(zip(theirs, ours, strict=False))
    gains = np.zeros((len(pairs), max(each.length for pair in pairs for each in pair)))
    for row, (one, other) in zip(gains, pairs, strict=True):
        row[: one.length] += one.reward
        row[: other.length] -= other.reward
    return gains


def _whole(played: Sequence[Trajectory]) -> list[Trajectory]:
    return [each for each in played if not each.episode.capped or each.length >= 10_000]


def _length(played: Sequence[Trajectory]) -> float:
    return float(np.mean([each.length for each in played]))
