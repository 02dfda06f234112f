"""YAML 1.2, in which `1e-4` is a number."""

import io
import itertools
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.nodes import CollectionNode, MappingNode, Node

from covey.errors import UsageError

MAX_BYTES, MAX_VALUES = 1_000_000, 200_000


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
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.default_flow_style = None
    yaml.dump(values, stream)
    return stream.getvalue()
