"""YAML as DVC reads it (version 1.2, so ``1e-4`` is a number), with the line of each key for messages."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import AliasEvent

from rotdet.utils.errors import InputError
from rotdet.utils.files import read_text

_MAX_CHARACTERS, _MAX_ALIASES = 1 << 20, 32  # nested aliases expand exponentially


def parse_yaml(text: str, name: object) -> Any:
    """Parse text, with limits on its size and aliases. name is used in error messages."""
    if len(text) > _MAX_CHARACTERS:
        raise InputError(f"{name} is over {_MAX_CHARACTERS:,} characters long, too long for settings")
    try:
        if sum(isinstance(event, AliasEvent) for event in YAML(typ="safe", pure=True).parse(text)) > _MAX_ALIASES:
            raise InputError(f"{name} has over {_MAX_ALIASES} YAML aliases")
        return YAML(typ="safe", pure=True).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        error_message = getattr(error, "problem", None) or error
        raise InputError(f"{name}:{mark.line + 1 if mark else 1}: this is not valid YAML: {error_message}") from error


def read_mapping(path: Path) -> dict[str, Any]:
    """Return the top-level mapping of a YAML file, or {} if it is empty."""
    tree = parse_yaml(read_text(path), path)
    if not isinstance(tree, dict | None):
        raise InputError(f"{path}:1: expected lines of the form `key: value`")
    return tree or {}


def find_key_line(path: Path, dotted_key: str) -> int:
    """Return the line number of the longest prefix of dotted_key in the file, whose keys may contain dots."""
    node, line, rest = YAML().load(read_text(path)), 0, f"{dotted_key}."
    while isinstance(node, dict) and (keys := [key for key in node if rest.startswith(f"{key}.")]):
        key = max(keys, key=lambda key: len(str(key)))
        line, node, rest = node.lc.data.get(key, [line])[0], node[key], rest.removeprefix(f"{key}.")  # type: ignore[attr-defined]
    return line + 1


def flatten_mapping(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf."""
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            yield from flatten_mapping(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", list(value) if isinstance(value, tuple) else value


def format_yaml(tree: Any) -> str:
    """Return YAML with mappings in block style and lists in flow style."""
    yaml, text = YAML(), io.StringIO()
    yaml.width = 120
    yaml.representer.ignore_aliases = lambda *_: True

    def apply_flow_style(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: apply_flow_style(value) for key, value in node.items()}
        if isinstance(node, list | tuple):
            items = yaml.seq(map(apply_flow_style, node))
            items.fa.set_flow_style()
            return items
        return node

    yaml.dump(apply_flow_style(tree), text)
    return text.getvalue()
