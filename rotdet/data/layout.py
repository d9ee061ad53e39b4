"""Finds the images, label files and split lists in a data set's directory, and the split of each directory."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rotdet.data.conventions import (
    HELD_OUT_SPLITS,
    assign_scene_names,
    count_common_parts,
    find_split_word,
    get_qualifiers,
    is_image_directory,
    is_label_directory,
    parse_split_name,
)
from rotdet.data.formats.yolo_description import YAML_SUFFIXES
from rotdet.data.raster.images import IMAGE_SUFFIXES
from rotdet.structures.names import normalize_scene_name, repair_encoding
from rotdet.utils.errors import InputError
from rotdet.utils.files import has_suffix, list_files
from rotdet.utils.logging import log_message

LABEL_SUFFIXES = (".txt", ".xml", ".json", ".geojson", ".shp", ".gpkg")
UNSUPPORTED_LABEL_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".kml", ".kmz", ".mat", ".fgb", ".parquet", ".xlsx")
_MAX_DEPTH = 5


class DirectoryInfo(NamedTuple):
    """The properties of a directory that follow from its name and its parents' names below the root."""

    names: tuple[str, ...] = ()
    qualifiers: tuple[str, ...] = ()
    split: str = ""
    is_image_directory: bool = False
    is_label_directory: bool = False


@dataclass
class Layout:
    """The files of a data set. All paths start with root."""

    root: Path
    images: list[Path] = field(default_factory=list)
    labels: list[Path] = field(default_factory=list)  # files that may be labels or split lists
    yaml_files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # directories that were skipped
    _directories: dict[tuple[str, ...], DirectoryInfo] = field(default_factory=dict)

    @classmethod
    def from_directory(cls, root: Path) -> "Layout":
        """Scan root and its subdirectories."""
        layout = cls(root)
        files = layout._scan(root, 0)
        layout.yaml_files = [path for path in files if has_suffix(path, *YAML_SUFFIXES)]
        layout.labels = [path for path in files if has_suffix(path, *LABEL_SUFFIXES, *UNSUPPORTED_LABEL_SUFFIXES)]
        images = [path for path in files if has_suffix(path, *IMAGE_SUFFIXES)]
        layout.index_directories({path.parent for path in (*images, *layout.labels, *layout.yaml_files)})
        layout._select_images(images)
        return layout

    @classmethod
    def from_label_file(cls, label_file: Path) -> "Layout":
        """Return the layout of one file, with the images beside it or in the image directory parallel to its own."""
        directory, candidates = _normalize_path(label_file).parent, []
        for parent in (directory, *directory.parents[:2]):
            if is_label_directory(parent.name):
                siblings = [path for path in sorted(parent.parent.iterdir()) if is_image_directory(path.name)]
                candidates += [sibling / directory.relative_to(parent) for sibling in siblings]
        candidates += [directory, directory / "images"]
        layout = cls(Path(directory.anchor), labels=[label_file])
        for candidate in filter(Path.is_dir, candidates):
            is_nested = any(map(is_image_directory, candidate.parts[-3:]))
            layout.images += _list_images(candidate) if is_nested else list_files(candidate, *IMAGE_SUFFIXES)
        layout.images = list(dict.fromkeys(layout.images))
        return layout

    def get_info(self, path: Path) -> DirectoryInfo:
        """Return the information about a file's directory. Around a single label file, no directory has a split."""
        directory = path.parts[:-1]  # several times faster than path.parent
        if directory not in self._directories:
            names = _normalize_path(path.parent).parts[1:]
            self._directories[directory] = DirectoryInfo(names, get_qualifiers(names))
        return self._directories[directory]

    def index_directories(self, directories: set[Path], root: Path | None = None) -> None:
        """Derive the DirectoryInfo of directories from their names below root, which defaults to the layout's."""
        all_names = {directory: directory.relative_to(root or self.root).parts for directory in directories}
        children = defaultdict(set)
        for names in all_names.values():
            for depth, name in enumerate(names):
                children[names[:depth]].add(name)
        sibling_splits = {parent: set(map(find_split_word, names)) - {""} for parent, names in children.items()}
        common_depth = count_common_parts(list(all_names.values()))
        # Directories such as flight1/images and flight2/images are splits, unless the root has images too.
        batches = {names[0] for names in all_names.values() if any(map(_is_content_directory, names[1:2]))}
        if len(batches) < 2 or any(map(_is_content_directory, children[()])):
            batches = set()
        for directory, names in all_names.items():
            split = repair_encoding(names[0].casefold()) if names and names[0] in batches else ""
            for depth, name in enumerate(names):
                # A split word among other words, as in train_station, can be a coincidence. Holding out is safe.
                word = find_split_word(name) if depth >= common_depth else ""
                is_credible = word != "train" or len(sibling_splits[names[:depth]]) > 1
                split = parse_split_name(name) or (word if is_credible else "") or split
                if word in HELD_OUT_SPLITS and parse_split_name(name):
                    break  # tools name an export's only subset train, even if it is saved in test/
            flags = any(map(is_image_directory, names)), any(map(is_label_directory, names))
            self._directories[directory.parts] = DirectoryInfo(names, get_qualifiers(names), split, *flags)

    def _scan(self, directory: Path, depth: int) -> list[Path]:
        files, children = _list_directory(directory)
        names = {path.name.casefold() for path in children}
        if "fulldataset" in names:  # HRSC2016's Train and Test directories duplicate it
            children = [path for path in children if path.name.casefold() in ("fulldataset", "imagesets")]
        elif "allimages" in names:  # HRSC2016 has masks beside its images
            children = [path for path in children if path.name.casefold() != "segmentations"]
        elif "oriented bounding boxes" in names:  # DIOR-R has axis-aligned labels beside these
            children = [path for path in children if path.name.casefold().startswith("oriented")]
        is_complete = any(map(is_image_directory, names)) and any(map(is_label_directory, names))
        for child in children:
            if depth >= _MAX_DEPTH:
                self.notes.append(f"{child}: skipped, because it is more than {_MAX_DEPTH} directories deep")
            elif is_complete and not _is_conventional(child.name):
                files += self._scan_extra_directory(child, depth + 1)
            else:
                files += self._scan(child, depth + 1)
        return files

    def _scan_extra_directory(self, directory: Path, depth: int) -> list[Path]:
        """Return the files of a directory beside images and labels, unless they are masks, previews or results."""
        files = self._scan(directory, depth)
        images = [path for path in files if has_suffix(path, *IMAGE_SUFFIXES)]
        label_stems = {path.stem for path in files if has_suffix(path, *LABEL_SUFFIXES)}
        has_scenes = any(
            path.stem in label_stems or any(map(is_image_directory, path.relative_to(directory).parts[:-1]))
            for path in images
        )
        if has_scenes and not _has_generated_images(directory):
            return files
        if images or label_stems:
            reason = (
                "rotdet wrote its images" if has_scenes else "it has neither labelled images nor an images directory"
            )
            self.notes.append(f"{directory}: skipped, because {reason}")
        return []

    def _select_images(self, images: list[Path]) -> None:
        """Keep all images except the previews and masks outside the image directories of their split."""
        primary = {path for path in images if self.get_info(path).is_image_directory}
        covered_splits = {"", *(self.get_info(path).split for path in primary)} if primary else set()
        primary_keys = set(map(self._get_key, primary))
        label_keys = set(map(self._get_key, self.labels)) - primary_keys
        skipped_counts: dict[Path, int] = defaultdict(int)
        for path in images:
            if path in primary or self.get_info(path).split not in covered_splits or self._get_key(path) in label_keys:
                self.images.append(path)
            else:
                skipped_counts[path.parent] += 1
        for directory, count in skipped_counts.items():
            self.notes.append(f"{directory}: {count} unlabelled images skipped, outside an images directory")

    def _get_key(self, path: Path) -> tuple[tuple[str, ...], str]:
        return self.get_info(path).qualifiers, normalize_scene_name(path.stem)


def _normalize_path(path: Path) -> Path:
    """Return path as absolute and without "..". Links are not resolved, because their names identify scenes."""
    return Path(os.path.normpath(path.absolute()))


def _is_content_directory(name: str) -> bool:
    return is_image_directory(name) or is_label_directory(name)


def _is_conventional(name: str) -> bool:
    return _is_content_directory(name) or bool(parse_split_name(name)) or name.casefold() in ("imagesets", "splits")


def _list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the sorted files and subdirectories, without hidden ones."""
    with os.scandir(directory) as iterator:
        entries = sorted((entry.name, entry.is_dir()) for entry in iterator)
    visible = [(directory / name, is_dir) for name, is_dir in entries if not name.startswith((".", "__MACOSX"))]
    return [path for path, is_dir in visible if not is_dir], [path for path, is_dir in visible if is_dir]


def _has_generated_images(directory: Path) -> bool:
    """Return True if rotdet wrote images, such as loose tiles or drawn detections, to directory."""
    from rotdet.utils.outputs import Output

    return any(name.lower().endswith(IMAGE_SUFFIXES) for name in Output(directory).read_manifest())


def _list_images(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the images in directory and all its subdirectories. Links are followed, except in cycles."""
    if (resolved := directory.resolve()) in ancestors:
        return
    files, children = _list_directory(directory)
    yield from (path for path in files if has_suffix(path, *IMAGE_SUFFIXES))
    for child in children:
        if _has_generated_images(child):
            log_message(f"skipping {child}, because rotdet wrote its images; name it as an input to include it")
        else:
            yield from _list_images(child, (*ancestors, resolved))


def find_images(inputs: Iterable[Path]) -> dict[str, Path]:
    """Return the input files, and the images anywhere under the input directories, by scene name.

    A name contains a slash if two files in different directories have the same stem.
    """
    images: dict[Path, Path] = {}
    for path in inputs:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        paths = list(_list_images(path)) if path.is_dir() else [path]
        if not paths:
            raise InputError(f"{path} contains no images")
        images |= {_normalize_path(image): image for image in paths}
    names = assign_scene_names([(path.parent.parts, path.stem) for path in images])
    images_by_key: dict[str, Path] = {}
    for name, image in zip(names, images.values(), strict=True):
        if (duplicate := images_by_key.setdefault(normalize_scene_name(name), image)) != image:
            raise InputError(f"{duplicate} and {image} are both for the scene {name}; keep one")
    return dict(zip(names, images.values(), strict=True))
