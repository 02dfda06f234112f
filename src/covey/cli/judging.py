"""What `eval`, `play`, `record`, `match` and `diagnose` print."""

import itertools
from collections.abc import Sequence
from typing import Any

import covey
from covey.cli.output import Result, columns, table

_ALWAYS = ("mean", "std", "returns", "lengths", "info", "score", "step")  # in the JSON


def evaluated(result: "covey.Evaluation", **paths: str | None) -> Result:
    written = {name: path for name, path in paths.items() if path}
    text = table((_rows(result) | written).items())
    return Result(_data(result) | written, text + _scenarios(result.scenarios))


def matched(pairs: list[dict[str, Any]]) -> Result:
    lines = []
    for pair in pairs:
        lines.append(f"{pair['first']} against {pair['second']}: {_tally(pair)}")
        for seat in pair["seats"]:
            again = ", all in the very same game" * seat["is_one_repeated"]
            lines.append(f"  as {', '.join(seat['agents'])}: {_tally(seat)}{again}")
    if len(pairs) > 1:
        names = [pairs[0]["first"]]
        while len(names) * (len(names) - 1) < 2 * len(pairs):
            names.append(pairs[len(names) - 1]["second"])
        cells = [["–"] * len(names) for _ in names]
        places = itertools.combinations(range(len(names)), 2)
        for (row, column), pair in zip(places, pairs, strict=True):
            cells[row][column] = "{wins}-{draws}-{losses}".format(**pair)
            cells[column][row] = "{losses}-{draws}-{wins}".format(**pair)
        rows = [[name, *own] for name, own in zip(names, cells, strict=True)]
        lines += ["", "Each row's wins, draws and losses:", columns([["", *names], *rows])]
    return Result({"pairs": pairs}, "\n".join(lines))


def diagnosed(result: "covey.Diagnosis") -> Result:
    from covey.training.verdict import beside_baselines  # which brings JAX

    parts = [" ".join(beside_baselines(result.baselines))] if result.baselines else []
    for number, finding in enumerate(result.findings, 1):
        cure = finding["cure"].removesuffix(f" {finding['command']}")
        text = f"{number}. {finding['kind']}: {finding['evidence']}\n   {cure}"
        parts.append(text + f"\n     {finding['command']}" * bool(finding["command"]))
    parts += [] if result.findings else ["Nothing was found."]
    if shares := [(f"  {name}", f"{share:.0%}") for name, share in result.depends_on.items()]:
        parts.append(f"What its actions depend on:\n{table(shares[:12])}")
    spent = f"That took {result.steps:,} steps and {result.seconds:.0f} s."
    return Result(vars(result), "\n\n".join([*parts, " ".join([spent, *result.untried])]))


def _tally(games: dict[str, Any]) -> str:
    return "{wins} won, {draws} drawn, {losses} lost".format(**games)


def _data(result: "covey.Evaluation") -> dict[str, Any]:
    data = {k: x for k, x in vars(result).items() if x or k in _ALWAYS}
    if not (result.agents or result.runs or result.measure):
        del data["score"]
    if result.runs:
        data["runs"] = [{"run": path} | _data(run) for path, run in result.runs.items()]
    return data | ({"scenarios": list(map(_data, result.scenarios))} if result.scenarios else {})


def _rows(result: "covey.Evaluation") -> dict[str, str]:
    from covey.training.verdict import broken, standing  # which brings JAX

    returns = result.returns
    rows = {
        "episodes": str(len(returns)),
        "return": f"{result.mean:.6g} ± {result.std:.4g}",
        "range": f"{min(returns):.6g} to {max(returns):.6g}",
        "length": f"{sum(result.lengths) / len(returns):.6g}",
    } | {f"info/{key}": f"{value:.6g}" for key, value in result.info.items()}
    if result.is_one_repeated:
        cure = "; --stochastic and --stochastic-opponents vary a game" * bool(result.agents)
        rows["episodes"] = f"1, which all {len(returns)} seeds repeat{cure}"
        rows["return"] = f"{result.mean:.6g}"
        del rows["range"]
    rows |= {f"return of {name}": f"{value:.6g}" for name, value in result.agents.items()}
    rows |= {f"info/{key}:sum": standing(own, len(returns)) for key, own in result.limits.items()}
    against = ", ".join(f"{name} played by {who}" for name, who in result.opponents.items())
    differs = abs(result.score - result.mean) > 1e-9 * abs(result.mean)
    if result.runs or result.measure or differs:
        spread = result.interval and ", 95% interval {:.6g} to {:.6g}".format(*result.interval)
        for path, run in result.runs.items():
            remark = f", OVER the limit on {broken(run.limits)}" * bool(broken(run.limits))
            remark = f"; it {_ruling(run)}" if run.against else remark
            rows[f"score of {path}"] = f"{run.score:.6g}{remark}"
        whose = f", the learners' return with {against or 'any rivals acting at random'}"
        whose = f", the mean {result.measure}" if result.measure else whose * (not result.runs)
        rows = {"score": f"{result.score:.6g}{spread or ''}{whose}"} | rows
    if theirs := result.against:
        own = [f"{theirs['measure']} {theirs['mean']:.6g}"]
        own += [f"{key} {standing(x, len(returns))}" for key, x in theirs["limits"].items()]
        rows |= {
            "against": f"{theirs['name']}: {'; '.join(own)}",
            "verdict": f"It {_ruling(result)}.",
        }
    rows = ({"opponents": against} if against else {}) | rows
    if result.step is None:
        return rows
    return {"policy": f"from step {result.step:,}" + ", untrained" * (not result.step)} | rows


def _ruling(result: "covey.Evaluation") -> str:
    from covey.training.verdict import ruling

    assert result.against is not None
    return ruling(result.against, result.limits, len(result.returns) * (not result.is_one_repeated))


def _scenarios(scenarios: Sequence["covey.Evaluation"]) -> str:
    rows: list[list[tuple[str, Any]]] = []
    for each in scenarios:
        row = [*each.env_arg.items(), (each.measure or "return", f"{each.score:.5g}")]
        if theirs := each.against:
            interval = "{:.3g} to {:.3g}".format(*theirs["interval"]) if theirs["interval"] else "–"
            row += [(theirs["name"], f"{theirs['mean']:.5g}"), ("difference", interval)]
            row.append(("verdict", theirs["verdict"]))
        for key, own in each.limits.items():
            row.append((key, f"{own['mean']:.4g}" + " OVER" * (not own["met"])))
            row.append(("episodes over", f"{own['share_over']:.0%}"))
        rows.append(row)
    if not rows:
        return ""
    return "\n\n" + columns([[name for name, _ in rows[0]], *([x for _, x in r] for r in rows)])
