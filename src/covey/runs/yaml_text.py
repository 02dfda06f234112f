"""YAML 1.2, in which `1e-4` is a number."""

import io
import itertools
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import CollectionNode, MappingNode, Node, ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from covey.errors import UsageError

MAX_BYTES, MAX_VALUES = 1_000_000, 200_000
# YAML 1.2 reads these as text, which an environment takes for true. That is seldom meant.
AMBIGUOUS = {"yes": "true", "on": "true", "no": "false", "off": "false", "none": "null"}


def parse(text: str | bytes, source: str) -> Any:
    yaml = YAML(typ="safe", pure=True)
    try:
        root = yaml.compose(text)
        if not _expands_beyond(root, MAX_VALUES):
            return root and yaml.constructor.construct_document(root)
    except RecursionError:
        raise UsageError(f"{source} is nested too deeply.") from None
    except Exception as error:  # on some mistakes the parser raises KeyError, TypeError and others
        raise UsageError(f"{source} is not valid YAML: {error}") from None
    raise UsageError(f"{source} has over {MAX_VALUES:,} values, counting each use of an alias.")


def refuse_ambiguous(text: str | bytes, source: str, is_argument: bool = False) -> None:
    """Among an environment's arguments, whose types nothing declares. It must have been parsed."""
    nodes = [(YAML(typ="safe", pure=True).compose(text), is_argument)]
    for node, is_argument in nodes:
        if isinstance(node, MappingNode):
            named = (str(key.value).replace("-", "_").endswith("env_arg") for key, _ in node.value)
            nodes += [(x, is_argument or y) for (_, x), y in zip(node.value, named, strict=True)]
        elif isinstance(node, CollectionNode):
            nodes += [(each, is_argument) for each in node.value]
        elif (
            is_argument
            and isinstance(node, ScalarNode)
            and not node.style
            and _is_ambiguous(node.value)
        ):
            raise UsageError(
                f"{source} has {node.value}, which would reach the environment as text. Write"
                f" {AMBIGUOUS[node.value.lower()]}, or for the text '{node.value}' with those"
                " quotes."
            )


def _is_ambiguous(text: str) -> bool:
    return text.lower() in AMBIGUOUS and text != "none"  # Python's None has a capital


class _Representer(SafeRepresenter):
    def represent_text(self, text: str) -> ScalarNode:
        return self.represent_scalar(
            "tag:yaml.org,2002:str", text, "'" if _is_ambiguous(text) else None
        )


_Representer.add_representer(str, _Representer.represent_text)


def _expands_beyond(root: Node | None, limit: int) -> bool:
    nodes = [root]
    for node in nodes:
        if isinstance(node, CollectionNode):
            nodes += itertools.chain(*node.value) if isinstance(node, MappingNode) else node.value
        if len(nodes) > limit:
            return True
    return False


def read_settings(path: Path) -> dict[str, Any]:
    """A file's keys and values. A key may be spelt with dashes, as its flag is."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is over the limit of {MAX_BYTES:,} bytes for settings.")
    values = parse(content, str(path))
    if not isinstance(values, dict):
        raise UsageError(f"{path} should hold lines of the form `key: value`.")
    settings = {str(key).replace("-", "_"): value for key, value in values.items()}
    if len(settings) < len(values):
        raise UsageError(f"{path} has the same key twice, once with - and once with _.")
    return settings


def dump(values: dict[str, Any]) -> bytes:
    yaml, stream = YAML(typ="safe", pure=True), io.BytesIO()
    yaml.Representer = _Representer
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.default_flow_style = None
    yaml.dump(values, stream)
    return stream.getvalue()
