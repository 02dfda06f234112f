"""How an option is declared: once, with its type, range and help, for flags, YAML and Python."""

import reprlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from covey.errors import UsageError, suggestion


class Options(BaseModel):
    """A frozen set of options, whose mistakes are reported as `UsageError`."""

    model_config: ClassVar[ConfigDict] = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    def __init__(self, **values: Any) -> None:
        refuse_unknown(values, type(self).model_fields)
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise UsageError(_explain(error)) from None

    def preferring(self, **defaults: Any) -> Self:
        """With these values for the options that were not given."""
        given = self.model_fields_set
        return self.model_copy(update={k: v for k, v in defaults.items() if k not in given})


def refuse_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    known = list(known)
    for name in names:
        if name not in known:
            raise UsageError(f"There is no option {name}.{suggestion(name, known)}")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _explain(error: ValidationError) -> str:
    """A line for each option at fault. Only its first problem is told: the rest follow from it."""
    lines: dict[str, str] = {}
    for problem in error.errors():
        name = str(problem["loc"][0])
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        given = reprlib.repr(problem["input"])[:200]
        lines.setdefault(name, f"{name} ({flag(name)}) cannot be {given}: {reason}.")
    return "\n".join(lines.values())


def _whole_number(value: Any) -> Any:
    """Let `1e6` stand for an integer, and keep `true` from standing for 1."""
    if isinstance(value, bool):
        raise ValueError("it should be a whole number")
    if isinstance(value, str) and not value.isdecimal():
        with suppress(ValueError):
            return float(value)
    return value


def _several(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Whole = Annotated[int, BeforeValidator(_whole_number)]
Steps = Annotated[Whole, Field(ge=1, le=10**15)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
OneOrMore = BeforeValidator(_several)
