"""Flags derived from `Options` classes. Values stay text until those classes validate them."""

import argparse
import re
import types
import typing
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NoReturn

from pydantic.fields import FieldInfo

from covey.errors import UsageError, suggestion
from covey.options import Options, flag
from covey.runs import yaml_text

_METAVARS = {
    "env": "ENV",
    "out": "DIR",
    "init_from": "RUN",
    "replay_from": "PATH",
    "wrapper": "MODULE:NAME",
    "reward": "MODULE:NAME",
    "log_info": "KEY",
    "opponent": "AGENT=random|RUN",
    "frozen": "AGENT",
    "ship": "GLOB",
    "cluster": "ADDRESS",
    "host": "IP",
    "network": "MODULE:NAME",
    "video": "FILE",
    "onnx": "FILE",
    "agent": "AGENT",
    "checkpoint": "WHICH",
    "env_timeout": "SECONDS",
    "time_limit": "SECONDS",
}


class Parser(argparse.ArgumentParser):
    """Gives only the options that were typed, so that they can be laid over a file's."""

    def __init__(self, command: str, usage: str, description: str, epilog: str = "") -> None:
        super().__init__(
            prog=f"covey {command}",
            usage=usage,
            description=description,
            epilog=epilog,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1e3 is not a flag
        self.add_argument("--json", action="store_true", help="print the result as one JSON object")

    def add_options(self, title: str, *kinds: type[Options], skip: Sequence[str] = ()) -> None:
        group = self.add_argument_group(title)
        for name, field in (item for kind in kinds for item in kind.model_fields.items()):
            if name not in skip:
                form = _form(name, field)
                group.add_argument(
                    flag(name), help=_help(field), required=field.is_required(), **form
                )

    def values(self, arguments: Sequence[str]) -> dict[str, Any]:
        found, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            word = next((w for w in unknown if w.startswith("-")), unknown[0]).partition("=")[0]
            if word.startswith("-"):
                hint = suggestion(word, self._option_string_actions)
                self.error(f"There is no option {word}.{hint}")
            self.error(f"{word} is one argument too many.")
        return vars(found)

    def error(self, message: str) -> NoReturn:
        raise UsageError(
            f"{message.rstrip('.')}{'' if message.endswith('?') else '.'} See `{self.prog} --help`."
        )


class _Pairs(argparse.Action):
    def __call__(self, parser: Any, found: Any, text: Any, option: str | None = None) -> None:
        key, equals, value = text.partition("=")
        if not key or not equals:
            raise UsageError(f"{option} takes {self.metavar}, not {text}.")
        if self.metavar == "KEY=VALUE":  # any other value is text
            value = yaml_text.parse(value, f"{option} {key}")
        vars(found).setdefault(self.dest, {})[key] = value


def _form(name: str, field: FieldInfo) -> dict[str, Any]:
    parts = list(_parts(field.annotation))
    if bool in parts:
        return {"action": argparse.BooleanOptionalAction}
    if dict in parts:
        return {"action": _Pairs, "metavar": _METAVARS.get(name, "KEY=VALUE")}
    words = "|".join(part for part in parts if isinstance(part, str))
    number = "N" if int in parts else "X" if float in parts else ""
    form: dict[str, Any] = {
        "metavar": _METAVARS.get(name) or "|".join(filter(None, [words, number]))
    }
    if tuple in parts:
        form |= {"nargs": "*"} if number else {"action": "append"}
    return form


def _parts(annotation: Any) -> Iterator[Any]:
    """The containers, plain types and literal values that an annotation is made of."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        yield from arguments
    elif origin is Annotated:
        yield from _parts(arguments[0])
    elif origin in (typing.Union, types.UnionType, tuple):
        yield origin
        for argument in arguments:
            yield from _parts(argument)
    else:
        yield origin or annotation


def _help(field: FieldInfo) -> str:
    text, default = (field.description or "").replace("%", "%%"), field.default
    if field.is_required() or default is None or default is False or default in ((), {}):
        return text
    shown = " ".join(map(str, default)) if isinstance(default, tuple) else default
    return f"{text} (default: {'on' if default is True else shown})"
