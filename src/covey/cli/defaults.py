"""The defaults that `--help` shows, where an algorithm chooses them by the spaces."""

from contextlib import suppress
from typing import Any

from covey.algorithms import registry
from covey.errors import UsageError
from covey.options import shown
from covey.spec import Choices, Continuous, Field, Group, Image, Spec, Team

_VECTOR = Field((8,), "float32")
_PIXELS = Field((84, 84), "uint8", image=Image(84, 84, 1, 0, 255))
_KINDS = {
    "with discrete actions": Spec((_VECTOR,), Choices((4,))),
    "with continuous actions": Spec((_VECTOR,), Continuous(2, bounded=True)),
    "from pixels": Spec((_PIXELS,), Choices((4,))),
    "from pixels with continuous actions": Spec((_PIXELS,), Continuous(2, bounded=True)),
}


def by_spaces(kind: Any) -> dict[str, str]:
    """For each option whose declared default is not always the one that is used."""
    fitted = {}
    for label, spec in _KINDS.items():
        if kind.multi_agent:
            spec = Team.spec_of((Group(("a", "b"), spec),))
        with suppress(UsageError):
            fitted[label] = registry.resolve_defaults(kind(), spec).model_dump()
    described = {}
    for name, field in kind.model_fields.items():
        values = {label: each[name] for label, each in fitted.items()}
        # None and auto are described in words.
        if field.default not in (None, "auto") and any(v != field.default for v in values.values()):
            first, *_ = values.values()
            others = {label: value for label, value in values.items() if value != first}
            described[name] = "; ".join([shown(first), *_briefly(others)])
    return described


def _briefly(values: dict[str, Any]) -> list[str]:
    """Without a narrower kind that only repeats the broader one before it."""
    broader = {"from pixels with continuous actions": "from pixels"}
    return [
        f"{shown(value)} {label}"
        for label, value in values.items()
        if values.get(broader.get(label, "")) != value
    ]
