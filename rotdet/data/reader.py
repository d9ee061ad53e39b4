"""Reads a data set from a directory, a zip of text label files, or a single label file."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from rotdet.data.conventions import assign_scene_names
from rotdet.data.declared_splits import DeclaredSplits
from rotdet.data.formats.label_file import LabelFile
from rotdet.data.label_loader import LabelLoader
from rotdet.data.layout import Layout
from rotdet.data.pairing import Pair, check_unknown_files, list_unlabelled, pair_labels, resolve_unlabelled
from rotdet.data.scene_builder import SceneBuilder
from rotdet.structures.dataset import Dataset
from rotdet.structures.names import (
    DOTA_CLASSES,
    collect_classes,
    normalize_class_name,
    normalize_scene_name,
    repair_encoding,
)
from rotdet.utils.errors import InputError
from rotdet.utils.logging import show_progress

_DOTA_VERSION = re.compile(r"(?:dota|labeltxt)[-_ ]?v?([12])[._]?([05])", re.IGNORECASE)


@dataclass
class DatasetReader:
    """Reads and validates labels. After read, notes lists everything that was skipped or assumed, and why."""

    classes: Sequence[str] | None = None  # by default, the classes in the data
    images: bool = True  # if False, unlabelled images are omitted, and others are opened only if necessary
    need_images: bool = False  # if True, labels without an image are always an error
    source_format: str = "auto"
    class_field: str | None = None  # of a vector layer
    rename: Mapping[str, str] = field(default_factory=dict)  # "*" matches all other classes
    notes: list[str] = field(default_factory=list)
    files_read: set[Path] = field(default_factory=set)
    source: Path = field(init=False)
    layout: Layout = field(init=False)

    def print_notes(self) -> None:
        """Print the notes to standard output."""
        print("\n".join(self.notes) or "nothing was dropped")

    def read(self, source: Path) -> Dataset:
        """Return the data set at source. Image paths are relative to layout.root, which is source if a directory."""
        if not source.exists():
            raise InputError(f"{source} does not exist")
        self.source, is_directory = source, source.is_dir()
        self.layout = Layout.from_directory(source) if is_directory else Layout.from_label_file(source)
        pairs = self._read_pairs(is_directory)
        if not pairs:
            cause = self.notes[-1] if self.notes else "expected images, and labels in one of the known formats"
            raise InputError(f"{source} contains no scenes: {cause}")
        files = [pair.file for pair in pairs if pair.file]
        count_difficult = _is_dota_v15(files, self.classes)
        new_names = {normalize_class_name(old): new for old, new in self.rename.items()}
        for file in files if new_names else ():
            file.names = [new_names.get(normalize_class_name(name), new_names.get("*", name)) for name in file.names]
        classes = list(self.classes or collect_classes(set().union(*(file.names for file in files))))
        builder = SceneBuilder(self.layout.root, classes, self.images)
        scenes = [builder.build(*item) for item in self._show_progress(_name_scenes(pairs), "reading scenes")]
        self.notes = [repair_encoding(note) for note in self.notes + builder.notes]
        return Dataset(classes, scenes, count_difficult, image_directory=self.layout.root)

    def _read_pairs(self, is_directory: bool) -> list[Pair]:
        layout, splits = self.layout, DeclaredSplits(self.layout) if is_directory else None
        loader = LabelLoader(layout, self.source, self.source_format, self.class_field)
        paths = [path for path in layout.labels if not splits or path not in splits.list_paths]
        loader.load(self._show_progress(paths, "reading labels"))
        lists_images = self.images and is_directory
        requires_images = self.need_images or (lists_images and bool(layout.images))
        pairs = pair_labels(layout, loader.files, requires_images, is_single_file=not is_directory)
        self.files_read |= {file.path for file in loader.files}
        self.notes += layout.notes + loader.notes + [note for file in loader.files for note in file.notes]
        self.notes += check_unknown_files(layout, loader.unknown_files, pairs)
        if splits:
            pairs += list_unlabelled(layout, pairs)
            self.notes += splits.apply(pairs)
        pairs, notes = resolve_unlabelled(pairs)
        self.notes += notes
        return [pair for pair in pairs if pair.file or lists_images]

    def _show_progress[Item](self, items: list[Item], description: str) -> Iterable[Item]:
        # Importing the progress bar takes longer than reading a few hundred label files.
        return show_progress(items, description) if self.images or len(items) > 2000 else items


def _name_scenes(pairs: list[Pair]) -> list[tuple[str, Pair]]:
    """Return each pair with a name that is unique in its split, sorted by split and name."""
    named_pairs = []
    for _, group in groupby(sorted(pairs, key=lambda pair: pair.split), key=lambda pair: pair.split):
        members = list(group)
        names = assign_scene_names([(pair.directories, pair.stem) for pair in members])
        by_key: dict[str, Pair] = {}
        for name, pair in zip(names, members, strict=True):
            if (duplicate := by_key.setdefault(normalize_scene_name(name), pair)) is not pair:
                raise InputError(f"{duplicate.image} and {pair.image} are both for the scene {name}; keep one")
        named_pairs += sorted(zip(names, members, strict=True), key=lambda item: item[0].casefold())
    return named_pairs


def _is_dota_v15(files: list[LabelFile], listed_classes: Sequence[str] | None) -> bool:
    """Return True for DOTA v1.5's labels: by the version in their path, or else by its one new class."""
    v15_classes = set(DOTA_CLASSES["dota-v1.5"])
    classes = set(map(normalize_class_name, set().union(*(file.names for file in files))))
    if not classes or not classes <= v15_classes:
        return False
    directories = {file.path.parent for file in files}
    if versions := {match for path in directories for match in _DOTA_VERSION.findall(str(path.absolute()))[-1:]}:
        return versions == {("1", "5")}
    return set(listed_classes) == v15_classes if listed_classes else "container-crane" in classes
