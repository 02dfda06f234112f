"""Flags derived from `Options` classes. Values stay text until those classes validate them."""

import argparse
import ast
import datetime
import json
import re
import shlex
import types
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, NoReturn

from pydantic.fields import FieldInfo

from covey.errors import UsageError
from covey.options import Mark, Metavar, Options, flag, hint, marked, shown
from covey.runs import yaml_text


class Parser(argparse.ArgumentParser):
    """Gives only the options that were typed, so that they can be laid over a file's."""

    _common: Any = None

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

    def add_options(
        self,
        title: str,
        kind: type[Options],
        skip: Collection[str] = (),
        defaults: Mapping[str, str] = {},
    ) -> None:
        """`defaults` describes those that are not simply as their fields declare."""
        group, common = self.add_argument_group(title), marked(kind, Mark.COMMON)
        hidden = {*skip, *marked(kind, Mark.INTERNAL)}
        for name, field in kind.model_fields.items():
            if name not in hidden:
                (self._common if self._common and name in common else group).add_argument(
                    flag(name),
                    help=_help(field, defaults.get(name)),
                    required=field.is_required(),
                    **_form(field),
                )

    def put_common_first(self) -> None:
        self._common = self.add_argument_group("what most runs need")

    def add_changes(self, title: str, kind: type[Options], helps: Mapping[str, str]) -> None:
        """Some of its options, as replacements for stored values."""
        group = self.add_argument_group(title) if title else self
        for name, text in helps.items():
            group.add_argument(flag(name), help=text, **_form(kind.model_fields[name]))

    @property
    def flags(self) -> Collection[str]:
        return self._option_string_actions

    def values(self, arguments: Sequence[str]) -> dict[str, Any]:
        found, unknown = self.parse_known_intermixed_args(arguments)
        if unknown:
            word = next((w for w in unknown if w.startswith("-")), unknown[0]).partition("=")[0]
            if word.startswith("-"):
                self.error(f"There is no option {word}.{hint(word, self._option_string_actions)}")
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
            typed, value = value, yaml_text.parse(value, f"{option} {key}")
            if surprise := _surprise(f"{option} ", key, typed, value):
                raise UsageError(surprise)
            yaml_text.refuse_ambiguous(typed, f"{option} {key}", is_argument=True)
        vars(found).setdefault(self.dest, {})[key] = value


def _surprise(option: str, key: str, typed: str, value: Any) -> str | None:
    """Where YAML reads a value otherwise than its author is likely to mean: both spellings."""
    meant: Any = typed
    if (isinstance(value, str | list | dict) and value == typed) or re.search(
        r"\bNone\b|\(", typed
    ):
        try:
            meant = json.loads(json.dumps(ast.literal_eval(typed)))
        except (ValueError, SyntaxError, TypeError, RecursionError):
            meant = value if isinstance(value, list | dict) else typed
        if meant == value or json.dumps(meant) == json.dumps(value, default=str):
            return None
    elif isinstance(value, str) and typed[:1] not in "'\"" and "#" in typed:
        pass  # the rest was taken for a comment
    elif not _loses_text(typed.strip(), value):
        return None
    spelling = shlex.quote(f"{key}={json.dumps(meant, ensure_ascii=False)}")
    wanted = "the text" if isinstance(meant, str) else f"Python's {typed}"
    wanted += ", as a list," * typed.startswith("(")
    as_read = (
        f"!!timestamp {typed}"
        if isinstance(value, datetime.date)
        else json.dumps(value, default=str)
    )
    return (
        f"{option}{key}={typed} is read as YAML, which makes it {value!r}, of type"
        f" {type(value).__name__}. For that write {option}{shlex.quote(f'{key}={as_read}')}, and"
        f" for {wanted} write: {option}{spelling}"
    )


def _loses_text(typed: str, value: Any) -> bool:
    if value is None:
        return typed.lower() not in ("null", "~")  # empty, or a comment
    if isinstance(value, int | float) and not isinstance(value, bool):
        return bool(re.match(r"[-+]?0\d", typed)) or "#" in typed
    if isinstance(value, dict):
        return not typed.startswith("{") and "\n" not in typed
    return isinstance(value, datetime.date) and not typed.startswith("!!")


def _form(field: FieldInfo) -> dict[str, Any]:
    given = next((each.text for each in field.metadata if isinstance(each, Metavar)), None)
    parts = list(_parts(field.annotation))
    if bool in parts:
        return {"action": argparse.BooleanOptionalAction}
    if dict in parts:
        return {"action": _Pairs, "metavar": given or "KEY=VALUE"}
    words = "|".join(part for part in parts if isinstance(part, str))
    number = "N" if int in parts else "X" if float in parts else ""
    form: dict[str, Any] = {"metavar": given or "|".join(filter(None, [words, number]))}
    if given and given.endswith("..."):
        form |= {"metavar": given.removesuffix("..."), "nargs": "+", "action": "extend"}
    elif tuple in parts:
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


def _help(field: FieldInfo, described: str | None) -> str:
    text, default = (field.description or "").replace("%", "%%"), field.default
    if described:
        return f"{text} (default: {described})"
    if field.is_required() or default is None or default is False or default in ((), {}):
        return text
    return f"{text} (default: {shown(default)})"
