"""Pairs label files with images, and decides which images are background and which are unlabelled."""

from dataclasses import dataclass
from pathlib import Path

from rotdet.data.conventions import HELD_OUT_SPLITS, find_split_word, get_qualifiers, parse_split_name
from rotdet.data.formats.label_file import LabelFile, UnknownFormatError
from rotdet.data.layout import Layout
from rotdet.data.scene_index import SceneIndex
from rotdet.structures.names import normalize_scene_name
from rotdet.utils.errors import InputError


@dataclass
class Pair:
    """A scene's image and labels, of which at least one exists."""

    directories: tuple[str, ...]
    stem: str
    split: str
    image: Path | None
    file: LabelFile | None


def get_stated_split(directories: tuple[str, ...]) -> str:
    """Return the split that the innermost of the directories in a stated image path names, or ""."""
    return next(filter(None, map(parse_split_name, reversed(directories))), "")


class ImageFinder:
    """Finds the image that a label file describes."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._index: SceneIndex[tuple[str, Path]] = SceneIndex()
        for image in layout.images:
            info = layout.get_info(image)
            self._index.add(image.stem, info.qualifiers, (info.split, image))

    def find(self, file: LabelFile, split: str = "") -> list[Path]:
        """Return the best matches in the split of the file's directory, or else in split. Several are a tie."""
        if file.image or not self._layout.images:
            return [file.image] if file.image else []
        info, stated = self._layout.get_info(file.path), get_qualifiers(file.image_directories)
        split = info.split or split
        preferred_split = get_stated_split(file.image_directories) or split
        for stem in filter(None, (file.scene, file.image_name)):
            for candidates in self._index.search(stem, info.qualifiers, stated):
                matches = [image for image_split, image in candidates if image_split == preferred_split]
                if matches := matches or [
                    image for other, image in candidates if "" in (split, other) or split == other
                ]:
                    return matches
        return []


def pair_labels(layout: Layout, files: list[LabelFile], requires_images: bool, is_single_file: bool) -> list[Pair]:
    """Return a Pair for each labelled scene. The scenes of a single file get no split from its name."""
    finder, labelled_splits = ImageFinder(layout), set()
    pairs: dict[object, Pair] = {}
    for file in sorted(files, key=lambda file: file.is_implied):
        info = layout.get_info(file.path)
        split = file.split or (find_split_word(file.path.stem) if file.is_multi_scene and not is_single_file else "")
        split = info.split if info.split in HELD_OUT_SPLITS else split
        images = finder.find(file, split)
        if is_single_file:
            file_split = find_split_word(file.path.stem) or get_stated_split(info.names)
            images = sorted(images, key=lambda image: get_stated_split(image.parent.parts) != file_split)
        if len(images) > 1 and not is_single_file:
            raise InputError(f"{images[0]} and {images[1]} are both for the scene {file.scene}; keep one")
        if not images and requires_images:
            name = "/".join([*file.image_directories, file.scene])
            raise InputError(f"{file.path}:1: its image is missing: none is named {name}")
        key: object
        if images:
            key, image_info = images[0], layout.get_info(images[0])
            pair = Pair(image_info.names, images[0].stem, split or image_info.split or info.split, images[0], file)
        else:
            split = split or info.split or get_stated_split(file.image_directories)
            pair = Pair(info.names + file.image_directories, file.scene, split, None, file)
            key = split, get_qualifiers(pair.directories), normalize_scene_name(file.scene)
        if not file.is_implied:
            labelled_splits.add(pair.split)
        elif key in pairs or pair.split not in labelled_splits:
            continue
        if (duplicate := pairs.setdefault(key, pair).file) is not file:
            raise InputError(
                f"{duplicate and duplicate.path} and {file.path} are both for the scene {file.scene}; keep one, or if "
                "their formats differ, name one with --from or data.format"
            )
    return list(pairs.values())


def list_unlabelled(layout: Layout, pairs: list[Pair]) -> list[Pair]:
    """Return a Pair without labels for each image that is not in pairs."""
    paired_images = {pair.image for pair in pairs}
    infos = {image: layout.get_info(image) for image in layout.images if image not in paired_images}
    return [Pair(info.names, image.stem, info.split, image, None) for image, info in infos.items()]


def check_unknown_files(layout: Layout, errors: dict[Path, UnknownFormatError], pairs: list[Pair]) -> list[str]:
    """Raise for a file in an unknown format that probably contains missing labels, and return notes on the others."""
    if not errors:
        return []
    files, unlabelled = [pair.file for pair in pairs if pair.file], list_unlabelled(layout, pairs)
    image_stems = {normalize_scene_name(image.stem) for image in layout.images}
    unlabelled_stems = {normalize_scene_name(pair.stem) for pair in unlabelled}
    unlabelled_splits, labelled_splits = ({pair.split for pair in group} for group in (unlabelled, pairs))
    label_locations = {(file.path.parent, file.path.suffix.lower()) for file in files}
    for path, error in errors.items():
        info, stem = layout.get_info(path), normalize_scene_name(path.stem)
        split = info.split or (find_split_word(path.stem) if info.is_label_directory else "")
        if not files or stem in image_stems:
            is_needed = not files or stem in unlabelled_stems
        elif not layout.images:
            is_needed = (path.parent, path.suffix.lower()) in label_locations
        else:
            is_needed = split in unlabelled_splits and (info.is_label_directory or split not in labelled_splits)
        if is_needed:
            raise InputError(f"{error}; convert it to a supported format, or move it if it is not a label file")
    return [f"{error}; skipped" for error in errors.values()]


def resolve_unlabelled(pairs: list[Pair]) -> tuple[list[Pair], list[str]]:
    """Return the pairs to keep, and notes on the others. An unlabelled image is kept only in an unlabelled split."""
    labelled_splits = {pair.split for pair in pairs if pair.file}
    # YOLO omits the label file of a background image. That cannot apply to a directory that has no labels at all.
    yolo_directories = {
        (pair.split, pair.directories) for pair in pairs if pair.file and pair.file.format_name == "yolo-obb"
    }
    kept, notes = [], []
    for pair in pairs:
        if pair.image and not pair.file and pair.split in labelled_splits:
            if (pair.split, pair.directories) not in yolo_directories:
                notes.append(
                    f"{pair.image}: dropped, because it has no labels (an empty label file makes it a background scene)"
                )
                continue
            pair.file = LabelFile(pair.image, "yolo-obb")
        kept.append(pair)
    return kept, notes
