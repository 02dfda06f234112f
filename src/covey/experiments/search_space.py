"""What a search may try: ranges and choices, by option."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from covey.errors import UsageError, suggestion
from covey.options import unwrapped
from covey.runs import yaml_text
from covey.runs.config import parse_config

# An algorithm's default space has those that are among its options. With another value of any but
# the last, the update's code stays the same.
_USUAL = {
    "learning_rate": "5e-5:5e-3:log",
    "gamma": "0.9,0.95,0.98,0.99,0.995,0.999",
    "gae_lambda": "0.8:0.99",
    "vtrace_lambda": "0.8:1",
    "clip": "0.1:0.4",
    "entropy_bonus": "1e-4:0.1:log",
    "exploration_noise": "0.05:0.6",
    "final_epsilon": "0.005:0.2:log",
    "exploration_fraction": "0.02:0.6:log",
    "tau": "0.003:0.1:log",
    "n_step": "auto,1,3,5",
    "target_every": "100,500,2000",
}
_SETTINGS = ("frame_stack", "clip_rewards")  # the others change the task, or nothing


def usual(algorithm: Any, fixed: Mapping[str, Any]) -> dict[str, str]:
    """For an algorithm with its defaults resolved, without the options that the user has set."""
    values = algorithm.model_dump()
    unused = ["tau" if values.get("tau") == 1 else "target_every"]  # a target is moved in one way
    unused += ["n_step"] if values.get("hindsight") else []
    unused += ["gamma"] if algorithm.offline else []
    return {k: v for k, v in _USUAL.items() if k in values and k not in (*fixed, *unused)}


class Space:
    def __init__(self, ranges: Mapping[str, Any], base: Mapping[str, Any]) -> None:
        """Refuses whatever no trial could use. `base` has the settings that all trials share."""
        if not ranges:
            raise UsageError(
                "There is nothing to search. Name an option with --search KEY=LOW:HIGH."
            )
        self.distributions, self._choices = dict[str, Any](), dict[str, list[Any]]()
        known = [*parse_config(base).algorithm.model_dump(), *_SETTINGS]
        for typed, given in ranges.items():
            if (name := typed.replace("-", "_")) not in known:
                raise UsageError(
                    f"--search {typed}: there is no such hyperparameter.{suggestion(name, known)}"
                )
            self._add(name, given, base)

    def values(self, drawn: Mapping[str, Any]) -> dict[str, Any]:
        """From what Optuna draws. Three digits are plenty, and read better."""
        return {
            name: self._choices[name][x] if name in self._choices else self._rounded(name, x)
            for name, x in drawn.items()
        }

    def drawn(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse, for those of the values that lie in this space."""
        found: dict[str, Any] = {}
        for name, kind in self.distributions.items():
            value = list(x) if isinstance(x := values.get(name), tuple) else x
            if name in self._choices and value in self._choices[name]:
                found[name] = self._choices[name].index(value)
            elif (
                name not in self._choices
                and isinstance(value, int | float)
                and kind.low <= value <= kind.high
            ):
                found[name] = value
        return found

    def _rounded(self, name: str, value: float) -> float:
        kind = self.distributions[name]
        if isinstance(value, int):
            return value
        digits = 2 - math.floor(math.log10(abs(value) if kind.log else kind.high - kind.low))
        return min(max(round(value, digits), kind.low), kind.high)

    def _add(self, name: str, given: Any, base: Mapping[str, Any]) -> None:
        def checked(value: Any) -> Any:
            config = parse_config({**base, name: value})
            found = (dict(config) | config.algorithm.model_dump())[name]
            return list(found) if isinstance(found, tuple) else found

        where = f"--search {name}={given}"
        if isinstance(given, str) and ":" in given:
            low, high, *scale = (part.strip() for part in given.split(":"))
            if scale not in ([], ["log"]) or not (low and high):
                raise UsageError(f"{where}: a range is LOW:HIGH or LOW:HIGH:log.")
            ends = [yaml_text.parse(text, where) for text in (low, high)]
            if scale and any(isinstance(end, int | float) and end <= 0 for end in ends):
                raise UsageError(f"{where}: a logarithmic range must lie above zero.")
            ends = list(map(checked, ends))
            if not all(type(end) in (int, float) for end in ends):
                raise UsageError(f"{where}: only a number has a range. List choices, as in A,B,C.")
            if ends[0] >= ends[1]:
                raise UsageError(f"{where}: that range is empty. Its low end comes first.")
            kind = IntDistribution if isinstance(ends[0], int) else FloatDistribution
            self.distributions[name] = kind(ends[0], ends[1], log=bool(scale))
            return
        choices = yaml_text.parse(f"[{given}]", where) if isinstance(given, str) else given
        if not isinstance(choices, Sequence) or not choices:
            raise UsageError(f"{where}: give a range, LOW:HIGH, or some choices, A,B,C.")
        self._choices[name] = [checked(unwrapped(choice)) for choice in choices]
        self.distributions[name] = CategoricalDistribution(range(len(choices)))
