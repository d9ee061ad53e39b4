"""Applies the splits that a data set declares in list files, such as val.txt, or in a data.yaml."""

from collections import defaultdict
from pathlib import Path

from rotdet.data.conventions import (
    HELD_OUT_SPLITS,
    SPLIT_WORDS,
    find_split_word,
    get_qualifiers,
    parse_split_name,
    split_image_path,
)
from rotdet.data.formats.rows import is_number, split_fields
from rotdet.data.formats.yolo_description import read_description, select_description
from rotdet.data.layout import Layout
from rotdet.data.pairing import Pair, get_stated_split
from rotdet.data.scene_index import SceneIndex
from rotdet.structures.dataset import UNLISTED
from rotdet.structures.names import normalize_scene_name
from rotdet.utils.errors import InputError
from rotdet.utils.files import has_suffix, read_text

_SPLIT_ORDER = ("train", "val", "test")


class DeclaredSplits:
    """The split lists and the data.yaml splits of the data set in a directory."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._directory_splits: dict[Path, str] = {}  # by resolved path
        self._list_splits: dict[Path, str] = {}
        self.list_paths: set[Path] = set()  # all lists among layout.labels, including those that another overrides
        self._read_descriptions()
        self._find_lists()

    def _is_held_out(self, path: Path) -> bool:
        """Return True for a file inside val/ or test/. An export saved there still names its only subset train."""
        return self._layout.get_info(path).split in HELD_OUT_SPLITS

    def _read_descriptions(self) -> None:
        by_directory = defaultdict(list)
        paths = [path for path in self._layout.yaml_files if not self._is_held_out(path)]
        for description in filter(None, map(read_description, paths)):
            by_directory[description.path.parent].append(description)
        root, splits_by_location = self._layout.root.resolve(), defaultdict(set)
        for descriptions in by_directory.values():
            related = [item for item in descriptions if any(path.is_relative_to(root) for _, path in item.locations)]
            selected = select_description(related, "locations")
            selected = selected or next((item for item in descriptions if item.is_self_contained), None)
            for split, location in selected.locations if selected else ():
                splits_by_location[location].add(split)
        for location, splits in splits_by_location.items():
            # Ultralytics requires val, so many files repeat the train or test location there.
            named_split = get_stated_split((location.parent.name, location.stem))
            split = (
                named_split if named_split in splits and "train" not in splits else min(splits, key=_SPLIT_ORDER.index)
            )
            (self._directory_splits if location.is_dir() else self._list_splits)[location] = split

    def _find_lists(self) -> None:
        """Find lists by name. For each split, data.yaml's list overrides val.txt, which overrides autosplit_val.txt."""
        layout, yaml_lists = self._layout, dict(self._list_splits)
        candidates = [path for path in layout.labels if has_suffix(path, ".txt")]
        image_stems = {normalize_scene_name(path.stem) for path in layout.images}
        stems = image_stems | {normalize_scene_name(path.stem) for path in layout.labels}
        yaml_names = {path.name for path in yaml_lists}
        plain_lists, other_lists = {}, {}
        for path in candidates:
            if path.name in yaml_names and path.resolve() in yaml_lists:
                self.list_paths.add(path)
            elif normalize_scene_name(path.stem) not in image_stems and (split := find_split_word(path.stem)):
                lines = read_text(path).splitlines()[:10]
                if any(sum(map(is_number, split_fields(line))) >= 8 for line in lines):
                    continue  # a label file
                if path.stem.casefold() in SPLIT_WORDS:
                    plain_lists[path] = split
                elif any(normalize_scene_name(split_image_path(_clean_entry(line))[1]) in stems for line in lines):
                    other_lists[path] = split
        for lists in (plain_lists, other_lists):
            declared = set(self._list_splits.values())
            self._list_splits |= {
                path: split
                for path, split in lists.items()
                if split not in declared and not (split == "train" and self._is_held_out(path))
            }
            self.list_paths |= lists.keys()

    def apply(self, pairs: list[Pair]) -> list[str]:
        """Set the splits of pairs, and return notes. If there is a train split, scenes in no split are UNLISTED."""
        directories = {pair.image.parent for pair in pairs if pair.image} if self._directory_splits else set()
        by_directory = {directory: self._get_directory_split(directory) for directory in directories}
        is_unsplit = set(by_directory.values()) <= {"train"} and not any(pair.split for pair in pairs)
        for pair in pairs if by_directory and (self._list_splits or not is_unsplit) else ():
            pair.split = (pair.image and by_directory[pair.image.parent]) or pair.split
        notes = self._apply_lists(pairs) if self._list_splits else []
        if "train" in self._list_splits.values() or any(pair.split == "train" for pair in pairs):
            for pair in pairs:
                if not pair.split:
                    pair.split = UNLISTED
                    notes.append(f"{pair.image or pair.stem}: in none of the splits, so it is in the split {UNLISTED}")
        return notes

    def _get_directory_split(self, directory: Path) -> str:
        """Return the split of the innermost declared directory, or "" if one inside that has a split's name."""
        for parent in (directory, *directory.parents):
            if split := self._directory_splits.get(parent.resolve()):
                return split
            if parse_split_name(parent.name) or parent == self._layout.root:
                break
        return ""

    def _apply_lists(self, pairs: list[Pair]) -> list[str]:
        index: SceneIndex[int] = SceneIndex()
        for pair_index, pair in enumerate(pairs):
            index.add(pair.stem, get_qualifiers(pair.directories), pair_index)
        listed_in: dict[int, Path] = {}
        notes = []
        # trainval is read first, so that train and val can refine it.
        for path, split in sorted(self._list_splits.items(), key=lambda item: not _is_trainval(item[0])):
            base = get_qualifiers(self._layout.get_info(path).names) if path in self.list_paths else ()
            for line_number, line in enumerate(read_text(path).splitlines(), 1):
                entry = _clean_entry(line)
                matches = _match_entry(index, pairs, line, base, split) or _match_entry(
                    index, pairs, entry, base, split
                )
                if not matches and entry and not entry.startswith("#"):
                    notes.append(f"{path}:{line_number}: {entry} is listed for {split}, but was not found")
                for pair_index in matches:
                    previous = listed_in.get(pair_index, path)
                    previous_split = self._list_splits[previous]
                    if previous_split != split and not (_is_trainval(previous) and split == "val"):
                        raise InputError(
                            f"{path}:{line_number}: {entry} is listed for {previous_split} too, in {previous}"
                        )
                    listed_in[pair_index] = path
        for pair_index, path in listed_in.items():
            pairs[pair_index].split = self._list_splits[path]
        return notes


def _is_trainval(path: Path) -> bool:
    return "trainval" in path.stem.casefold().replace("_", "").replace("-", "")


def _clean_entry(line: str) -> str:
    return line.strip().strip(',;"').strip()


def _match_entry(index: SceneIndex[int], pairs: list[Pair], entry: str, base: tuple[str, ...], split: str) -> list[int]:
    """Return the indices of the pairs that a list entry names. Equal names in two splits' directories stay there."""
    directories, stem = split_image_path(entry)
    matches = next(filter(None, index.search(stem, base, get_qualifiers(directories))), [])
    if len(matches) < 2:
        return matches
    split = get_stated_split(directories) or split
    return [row for row in matches if pairs[row].split == split] or [row for row in matches if not pairs[row].split]
