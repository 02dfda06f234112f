"""Pickling for a worker, the classes of a script or a notebook included."""

import dataclasses
import functools
import io
import pickle
import sys
import types
from typing import Any

import cloudpickle

from covey.errors import UsageError

_MADE_ANEW = ("__dataclass", "__abstract", "_abc_", "__match_args", "__dict__", "__annotat")


def pack(value: object) -> bytes:
    try:
        _Pickler(stream := io.BytesIO()).dump(value)
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            "The environment, a wrapper or the reward function cannot be sent to a worker:"
            f" {error}. Make that object inside the function, or use one process with workers=0."
        ) from None
    return stream.getvalue()


class Parcel:
    """A message for many workers, which needs no reply. It is pickled at most once."""

    def __init__(self, value: Any) -> None:
        self.value = value

    @functools.cached_property
    def content(self) -> bytes:
        return pack(self.value)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle fills a class after making it, but Equinox reads the fields as it is made."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__":
            equinox = sys.modules.get("equinox")
            if equinox and issubclass(obj, equinox.Module):
                return _module_class, (obj.__name__, obj.__bases__, *_definition(obj))
        return super().reducer_override(obj)


def _definition(kind: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    members = {name: value for name, value in vars(kind).items() if not name.startswith(_MADE_ANEW)}
    if kind.__dataclass_params__.init:
        members.pop("__init__", None)
    fields = {
        field.name: {"metadata": dict(field.metadata)}
        | {
            key: getattr(field, key)
            for key in ("default", "default_factory", "init", "kw_only")
            if getattr(field, key) is not dataclasses.MISSING
        }
        for field in dataclasses.fields(kind)
    }
    return members, fields


def _module_class(
    name: str, bases: tuple[type, ...], members: dict[str, Any], fields: dict[str, Any]
) -> type:
    members = members | {key: dataclasses.field(**options) for key, options in fields.items()}
    members["__annotations__"] = dict.fromkeys(fields, object)
    return types.new_class(name, bases, exec_body=lambda namespace: namespace.update(members))
