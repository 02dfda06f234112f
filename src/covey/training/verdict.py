"""What a policy is worth in episodes that had no part in choosing it, and that in words."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from covey.envs.stepping.episodes import Episode, means, tally
from covey.errors import listed
from covey.training.criteria import Criteria, excess

BETTER, NO_BETTER, UNCLEAR = "better", "no better", "unclear"  # than a baseline


class Verdict(NamedTuple):
    """Of plain values, so that a checkpoint keeps it."""

    step: int
    episodes: int
    measure: str | None
    mean: float
    learned: float  # the same, but by any reward function unless a measure is named
    margin: float | None  # half of the mean's 95% interval
    opponents: list[str]
    is_one_repeated: bool  # every seed gave the same episode
    sampled: float | None  # the mean with sampled actions, if that is clearly higher
    limits: dict[str, dict[str, Any]]  # as `Criteria.standing`, but `met` only if that is shown
    against: dict[str, Any] | None  # as `comparison` gives it
    baselines: list[dict[str, Any]] | None = None  # as `baselines.compared` gives them, if tried
    baseline_steps: int = 0  # that those took

    @property
    def worth(self) -> str:
        mean, count = score(self.mean), self.episodes
        mean = f"has a mean {self.measure} of {mean}" if self.measure else f"scores {mean}"
        against = f" against {' and '.join(self.opponents)}" * bool(self.opponents)
        if self.is_one_repeated:
            return f"{mean}{against} in the one episode that every seed gives"
        spread = "" if self.margin is None else f" ± {_rounded(self.margin)} (95%)"
        return f"{mean}{spread}{against} in {count} new episode{'s' * (count > 1)}"

    @property
    def doubt(self) -> str | None:
        """The least favourable of its verdicts against the baselines, unless it beats them all."""
        found = {each["verdict"] for each in self.baselines or ()}
        return next((each for each in (NO_BETTER, UNCLEAR) if each in found), None)

    @property
    def lines(self) -> list[str]:
        count = 0 if self.is_one_repeated else self.episodes
        first = [f"It {ruling(self.against, self.limits, count)}."] if self.against else []
        first += [] if self.baselines is None else beside_baselines(self.baselines)
        theirs = self.against or {"limits": {}}
        return first + [
            f"Its {key} is {standing(own, self.episodes)}."
            + (f" With {theirs['name']} it is {score(other['mean'])}." if other else "")
            for key, own in self.limits.items()
            for other in [theirs["limits"].get(key)]
        ]


def comparison(
    criteria: Criteria, name: str, ours: Any, theirs: Any, played: Sequence[Episode], is_exact: bool
) -> dict[str, Any]:
    """With the controller of that name, which `played` those episodes, by each seed's values."""
    found = {"name": name, "measure": criteria.measure or "return"}
    found |= criteria.compared(ours, theirs, is_exact)
    return found | {"limits": criteria.standing(played), "measures": means(tally(played))}


def ruling(against: Mapping[str, Any], limits: Mapping[str, Any], episodes: int) -> str:
    """It follows "it". No `episodes` stands for one that every seed repeats."""
    name, difference, interval = against["name"], against["difference"], against["interval"]
    verb = {"better": "beats", "worse": "loses to"}.get(against["verdict"])
    measure = f" in {against['measure']}" * (against["measure"] != "return")
    if verb:
        interval = sorted(map(abs, interval))
        found = f"{verb} {name} by {_rounded(abs(difference))}{measure}"
    else:
        found = f"cannot be told from {name}: it differs by {_rounded(difference)}{measure}"
    if not episodes:
        found += " in the one episode that every seed gives"
    else:
        found += " ({} to {})".format(*map(_rounded, interval)) if interval else ""
        found += f" on {episodes} new episode{'s' * (episodes > 1)}"
    for key, own in limits.items():
        which = f" on {key}" * (len(limits) > 1)
        found += f"; {round(own['share_over'] * (episodes or 1))} over the limit{which}"
    ours, theirs = (broken(each) for each in (limits, against["limits"]))
    joint = "But it" if against["verdict"] == "better" else "It"
    found += f". {joint} breaks the limit on {ours}" * bool(ours)
    return found + f". The limit on {theirs} is broken by {name}{' too' * (ours == theirs)}" * bool(
        theirs
    )


def beside_baselines(baselines: Sequence[Mapping[str, Any]]) -> list[str]:
    if not baselines:
        return ["The run was too short to try the baselines, such as a constant action."]
    beaten = [
        f"{x['name']} by {_rounded(abs(x['own'] - x['mean']))}"
        for x in baselines
        if x["verdict"] == BETTER
    ]
    counts = sorted({x["episodes"] for x in baselines if x["verdict"] == BETTER})
    count = " to ".join(map(str, dict.fromkeys(counts[:1] + counts[-1:])))
    evidence = f"in {count} episode{'s' * (count != '1')} each"
    lines = [f"It beats {listed(beaten)}, {evidence}."] if beaten else []
    for verdict, words in {UNCLEAR: "cannot be told from", NO_BETTER: "is NO BETTER than"}.items():
        lines += [f"It {words} {margin_over(x)}." for x in baselines if x["verdict"] == verdict]
    return lines + [
        f"With {x['name']}, the limit on {x['broken']} is broken." for x in baselines if x["broken"]
    ]


def margin_over(baseline: Mapping[str, Any]) -> str:
    count, both = baseline["episodes"], (score(baseline[key]) for key in ("own", "mean"))
    return f"{baseline['name']}: {' against '.join(both)} in {count} episode{'s' * (count > 1)}"


def broken(limits: Mapping[str, Any]) -> str:
    return " and ".join(key for key, own in limits.items() if _is_over(own))


def standing(own: Mapping[str, Any], episodes: int) -> str:
    side = "within" if own["met"] else "OVER" if _is_over(own) else "perhaps by luck within"
    return (
        f"{score(own['mean'])} an episode, {side} the limit of {score(own['limit'])}, with"
        f" {round(own['share_over'] * episodes)} of {episodes} episodes over it"
    )


def shortfall(unmet: Sequence[str]) -> str:
    return (
        f"NO POLICY was shown to meet the limit on {' and '.join(unmet)}. The best is the one that"
        " came nearest. Resume with more --steps, and with a looser --limit if need be."
    )


def _is_over(own: Mapping[str, Any]) -> bool:
    return bool(excess(own["mean"], own["limit"]) > 0)


def score(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _rounded(value: float) -> str:
    return score(float(f"{value:.3g}"))
