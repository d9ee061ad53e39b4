"""The files that describe a YOLO data set: data.yaml, with its class names and splits, and classes.txt."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from rotdet.data.conventions import is_label_directory, parse_split_name
from rotdet.structures.names import normalize_class_name
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError
from rotdet.utils.files import has_suffix, list_files, read_text

DESCRIPTION_NAME = "data.yaml"
YAML_SUFFIXES = (".yaml", ".yml")
_STANDARD_STEMS = ("data", "dataset", "classes")
_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


@dataclass
class Description:
    """The content of a data set's YAML or class list."""

    path: Path
    names: list[str]
    locations: list[tuple[str, Path]]  # a split, and the resolved path of its image directory or list file
    is_self_contained: bool  # it describes its own directory, whether or not any location exists


def read_description(path: Path) -> Description | None:
    """Parse a YAML file or a class list. Return None for a YAML that does not describe a data set."""
    if not has_suffix(path, *YAML_SUFFIXES):
        return Description(path, [line.strip() for line in read_text(path).splitlines() if line.strip()], [], True)
    is_standard = path.stem.casefold() in _STANDARD_STEMS
    try:
        tree = _read_yaml(path)
    except InputError:
        if is_standard:
            raise
        return None
    entries = [
        (split, str(entry))
        for key, split in _SPLIT_KEYS.items()
        for entry in (tree[key] if isinstance(tree.get(key), list) else [tree.get(key)])
        if isinstance(entry, str | int)
    ]
    if not ("names" in tree or (is_standard and entries)):
        return None
    bases = [path.parent]
    if isinstance(tree.get("path"), str) and _exists(base := path.parent / tree["path"]):
        # The path in a copied data set's data.yaml may still point to the original.
        bases = [path.parent, base] if is_standard else [base]
    locations = [(split, location) for split, entry in entries if (location := _resolve_entry(entry, bases))]
    return Description(path, _parse_names(tree), locations, is_standard or ("nc" in tree and not entries))


def _read_yaml(path: Path) -> dict[str, Any]:
    from rotdet.utils.yaml_files import parse_yaml

    tree = parse_yaml(read_text(path), path)
    return {str(key).casefold(): value for key, value in tree.items()} if isinstance(tree, dict) else {}


def _parse_names(tree: dict[str, Any]) -> list[str]:
    names = tree.get("names")
    if isinstance(names, dict):
        by_id = {int(key): name for key, name in names.items() if str(key).isdecimal() and int(key) < 100_000}
        names = [by_id.get(class_id, class_id) for class_id in range(max(by_id, default=-1) + 1)]
    if not isinstance(names, list):
        return [names] if isinstance(names, str) else []
    return ["" if name is None else str(name) for name in names]


def _exists(path: Path) -> bool:
    with suppress(OSError, ValueError):  # the text may be too long for a path, or name a forbidden directory
        return path.exists()
    return False


def _resolve_entry(entry: str, bases: list[Path]) -> Path | None:
    """Find a split's location. Its path often starts with ../, or is absolute and from another machine."""
    parts = PurePosixPath(entry.replace("\\", "/")).parts
    starts = [0]
    if parts and (parts[0] in ("/", "..") or parts[0].endswith(":")):
        last = next((index for index in reversed(range(len(parts))) if parse_split_name(parts[index])), len(parts) - 1)
        starts = [*range(1, last + 1), 0]
    candidates = (base.joinpath(*parts[start:]) for base in bases for start in starts)
    return next((candidate.resolve() for candidate in candidates if parts and _exists(candidate)), None)


def select_description(descriptions: Iterable[Description], field_name: str) -> Description | None:
    """Choose among one directory's descriptions, preferring standard file names. Raise if they disagree on a field."""
    candidates = [description for description in descriptions if getattr(description, field_name)]
    candidates = [description for description in candidates if description.is_self_contained] or candidates
    values = [
        list(map(normalize_class_name, description.names)) if field_name == "names" else description.locations
        for description in candidates
    ]
    for description, value in zip(candidates, values, strict=True):
        if value != values[0]:
            raise InputError(
                f"{candidates[0].path} and {description.path} disagree on the data set's {field_name}; keep one"
            )
    return next(iter(candidates), None)


def find_class_names(label_directory: Path, source_directory: Path | None) -> tuple[list[str] | None, list[str]]:
    """Return the class names of the labels in label_directory, or None, and a note for each unrelated file passed.

    A class list must be inside the data set or source_directory, unless it is a YAML whose splits point to the data.
    """
    directories = [label_directory.absolute(), *label_directory.absolute().parents]
    depth = next((index + 1 for index, path in enumerate(directories[:4]) if is_label_directory(path.name)), 0)
    depth += bool(parse_split_name(directories[depth].name))
    root = directories[depth].resolve()
    if source_directory:
        depth = max(depth, len(label_directory.parts) - len(source_directory.parts))
    notes = []
    for index, directory in enumerate(directories[: max(depth + 2, 3)]):
        descriptions = []
        for path in list_files(directory, *YAML_SUFFIXES, ".txt", ".names"):
            if (has_suffix(path, ".txt") and path.stem.casefold() != "classes") or not (
                description := _read_if_valid(path, must_be_valid=index <= depth)
            ):
                continue
            points_to_data = any(location.is_relative_to(root) for _, location in description.locations)
            if points_to_data or (description.is_self_contained and index <= depth):
                descriptions.append(description)
            elif description.names:
                notes.append(f"{path}: its class names are not used, because it does not refer to {label_directory}")
        if selected := select_description(descriptions, "names"):
            return selected.names, []
    return None, notes


def _read_if_valid(path: Path, must_be_valid: bool) -> Description | None:
    try:
        return read_description(path)
    except (InputError, OSError):
        if must_be_valid:
            raise
        return None


def format_description(path: Path, splits: dict[str, str], classes: list[str]) -> str:
    """Return the text of a data.yaml. An existing file at path keeps its text and gains the splits that it lacks."""
    from rotdet.utils.yaml_files import format_yaml, parse_yaml

    if not path.exists():
        return format_yaml({**splits, "names": dict(enumerate(classes))})
    text, tree = read_text(path), _read_yaml(path)
    if (names := _parse_names(tree)) != classes:  # other label files may depend on its class ids
        raise InputError(
            f"{path} lists the classes {names}, and these labels have {classes}; "
            "give its list with --classes, or choose another destination"
        )
    if new_splits := {split: location for split, location in splits.items() if split.casefold() not in tree}:
        text = f"{text.rstrip()}\n{format_yaml(new_splits)}"
        parse_yaml(text, f"{path} with the splits {', '.join(new_splits)} added")
    return text


def remove_splits(path: Path, splits: set[str]) -> None:
    """Remove the lines that format_description wrote for these splits from the data.yaml at path."""
    stale_lines, lines = {f"{split}: images/{split}" for split in splits}, read_text(path).splitlines(keepends=True)
    if len(kept := [line for line in lines if line.rstrip() not in stale_lines]) < len(lines):
        write_atomically(path, "".join(kept))
