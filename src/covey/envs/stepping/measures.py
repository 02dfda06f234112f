"""Measures: the sum, mean, largest, least or last of a value of `info` over one episode."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from covey.envs.spaces import checks
from covey.envs.spaces.checks import MisfitError

HOWS = ("sum", "mean", "max", "min", "last")

Running = dict[str, Any]  # by name, within an episode. A mean is kept as a total and a count.


class Measure(NamedTuple):
    name: str  # as the user wrote it
    key: str
    how: str

    @classmethod
    def named(cls, name: str) -> "Measure":
        """A bare key stands for its last value."""
        key, _, how = name.rpartition(":")
        return cls(name, key, how) if key and how in HOWS else cls(name, name, "last")

    def include(self, running: Running, infos: Sequence[Mapping[Any, Any]]) -> None:
        """One step, by the infos that have the key. Several are those of a team's agents."""
        values = [x for info in infos if (x := self._number(info[self.key])) is not None]
        if not values:
            return
        name, how, mean = self.name, self.how, sum(values) / len(values)
        if how == "last":
            running[name] = mean
        elif how == "sum":
            running[name] = running.get(name, 0.0) + mean
        elif how == "mean":
            total, count = running.get(name, (0.0, 0))
            running[name] = (total + mean, count + 1)
        else:
            extreme: Callable[..., float] = max if how == "max" else min
            running[name] = extreme(running.get(name, values[0]), *values)

    def _number(self, value: Any) -> float | None:
        """None says that there is no value yet, and so does NaN where only the last one counts."""
        if value is None:
            return None
        try:
            number = float(value if isinstance(value, str | float) else checks.reward(value))
        except (MisfitError, ValueError):
            number = None
        if number is not None and math.isfinite(number):
            return number
        if number is not None and self.how == "last":
            return None
        raise MisfitError(
            f"The measure {self.name} needs a finite number, but info[{self.key!r}] is"
            f" {checks.shown(value)}, a {type(value).__name__}."
        )


def cure(key: str) -> str:
    """For a key that no step had."""
    if ":" in key:
        return f"A limit is on the sum of a plain key, and a measure ends in :{', :'.join(HOWS)}."
    return "If it is rare, give 0 at the other steps."


def finished(running: Running) -> dict[str, float]:
    return {k: x[0] / x[1] if isinstance(x, tuple | list) else x for k, x in running.items()}


def holders(key: str, infos: Mapping[Any, Any]) -> dict[Any, Mapping[Any, Any]]:
    """With that key: each agent's info, a shared one such as "common", or else the whole."""
    found = {
        name: each for name, each in infos.items() if isinstance(each, Mapping) and key in each
    }
    return found or ({None: infos} if key in infos else {})


def by_agent(key: str, infos: Mapping[Any, Any], agents: Sequence[Any]) -> list[Mapping[Any, Any]]:
    """Each one's own info with that key. One that is no agent's is everyone's."""
    found = holders(key, infos)
    shared = next((info for name, info in found.items() if name not in agents), {})
    return [found.get(agent, shared) for agent in agents]
