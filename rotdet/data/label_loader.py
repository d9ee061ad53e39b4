"""Parses all label files of a data set, in whichever formats they are."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from rotdet.data.conventions import find_split_word
from rotdet.data.formats.detection import (
    NUMERIC,
    detect_text_format,
    has_format_suffix,
    read_structured,
    resolve_numeric_format,
)
from rotdet.data.formats.dota import parse_dota
from rotdet.data.formats.label_file import LabelFile, UnknownFormatError
from rotdet.data.formats.yolo import parse_yolo
from rotdet.data.formats.yolo_description import find_class_names
from rotdet.data.layout import LABEL_SUFFIXES, UNSUPPORTED_LABEL_SUFFIXES, Layout
from rotdet.data.pairing import ImageFinder
from rotdet.structures.names import normalize_scene_name
from rotdet.utils.archives import read_text_files
from rotdet.utils.errors import InputError
from rotdet.utils.files import has_suffix, read_text

if TYPE_CHECKING:
    from rotdet.data.formats.vector import Layer

_NON_LABEL_TEXT = re.compile(r"readme.*|licen[sc]e|classes|labels|images|train|val|test|trainval")
_METADATA = re.compile(r".*\.(aux|shp)|(.*[-_. ])?meta(data)?|info|manifest|notes|source|sysdata")


class LabelLoader:
    """Collects LabelFile objects. With a source_format other than "auto", files in other formats are skipped."""

    def __init__(self, layout: Layout, source: Path, source_format: str, class_field: str | None) -> None:
        self.layout, self.source, self.source_format, self.class_field = layout, source, source_format, class_field
        self.files: list[LabelFile] = []
        self.unknown_files: dict[Path, UnknownFormatError] = {}
        self.notes: list[str] = []
        self._is_directory = source.is_dir()
        self._image_stems = {normalize_scene_name(image.stem) for image in layout.images}

    def load(self, paths: Iterable[Path]) -> None:
        """Parse the files at paths into files, and record those in no known format in unknown_files."""
        texts: dict[Path, str] = {}
        layers: list[Layer] = []
        for path in paths:
            if has_suffix(path, ".zip"):
                texts |= self._read_zip(path)
            elif self._is_directory and not (has_format_suffix(path, self.source_format) and self._is_candidate(path)):
                continue
            elif path.suffix.lower() not in (*LABEL_SUFFIXES[1:], *UNSUPPORTED_LABEL_SUFFIXES) or self._is_named_text():
                texts[path] = read_text(path)
            elif not has_format_suffix(path, self.source_format):
                raise InputError(f"{path} does not have the suffix of the format {self.source_format}")
            else:
                layers += self._load_structured(path)
        self._load_texts(texts)
        if layers:
            self._load_layers(layers)
        elif self.class_field:
            raise InputError(f"the class field {self.class_field} applies to vector layers, and {self.source} has none")

    def _is_named_text(self) -> bool:
        return self.source_format in ("dota", "yolo-obb")

    def _is_candidate(self, path: Path) -> bool:
        """Return False for the readme files, class lists and per-class image lists that data sets include."""
        if path.suffix.lower() != ".txt":
            return not path.name.casefold().endswith(".aux.xml")
        names = self.layout.get_info(path).names
        if any(name.casefold() == "imagesets" for name in names):
            return False
        stem = normalize_scene_name(path.stem)
        return not _NON_LABEL_TEXT.fullmatch(stem) or stem in self._image_stems

    def _read_zip(self, path: Path) -> dict[Path, str]:
        texts = dict(read_text_files(path))
        if not texts:
            raise InputError(f"{path} contains no .txt label files; unpack it, and give its directory")
        directories = {member.parent for member in texts}
        if len(directories) > 1:
            self.layout.index_directories(directories, path)
        return {member: text for member, text in texts.items() if self._is_candidate(member)}

    def _load_structured(self, path: Path) -> list["Layer"]:
        """Add the file's labels to files, and return its vector layers."""
        try:
            items, notes = read_structured(path, self.source_format)
        except UnknownFormatError as error:
            if not self._is_directory or not _METADATA.fullmatch(path.stem.casefold()):
                self.unknown_files[path] = error
            return []
        self.notes += notes
        self.files += [item for item in items if isinstance(item, LabelFile)]
        return [item for item in items if not isinstance(item, LabelFile)]

    def _load_texts(self, texts: dict[Path, str]) -> None:
        formats_by_directory: dict[Path, dict[Path, str | None]] = defaultdict(dict)
        for path, text in texts.items():
            try:
                if (format_name := detect_text_format(path, text)) or self._is_expected(path):
                    formats_by_directory[path.parent][path] = format_name
            except UnknownFormatError as error:
                if self._is_expected(path):
                    self.unknown_files[path] = error
        requested = self.source_format if self._is_named_text() else None
        for formats in formats_by_directory.values():
            self._resolve_formats(formats, texts, requested)
        has_requested = any(requested in formats.values() for formats in formats_by_directory.values())
        for directory, formats in formats_by_directory.items():
            if requested:  # a data set may have the same scenes in both text formats
                formats = {path: requested for path, name in formats.items() if name == requested or not has_requested}
            class_names = self._find_class_names(directory) if "yolo-obb" in formats.values() else None
            self.files += [
                parse_dota(path, texts[path]) if name == "dota" else parse_yolo(path, texts[path], class_names)
                for path, name in formats.items()
            ]

    def _is_expected(self, path: Path) -> bool:
        """Return True if a text file should be a label file, judging by its name and directory."""
        if not self._is_directory or not self._image_stems:
            return True
        return normalize_scene_name(path.stem) in self._image_stems or self.layout.get_info(path).is_label_directory

    @staticmethod
    def _resolve_formats(formats: dict[Path, str | None], texts: dict[Path, str], requested: str | None) -> None:
        """Replace the undecided formats of one directory's files. An empty file gets the most common format."""
        if numeric := [path for path, name in formats.items() if name == NUMERIC]:
            is_dota = "dota" in formats.values() or "labeltxt" in str(numeric[0].parent).casefold()
            name = (
                resolve_numeric_format([texts[path] for path in numeric]) or requested or ("dota" if is_dota else None)
            )
            if name is None:
                raise InputError(
                    f"{numeric[0]}:1: the class could be the first number of a row (yolo-obb in pixels) or the ninth "
                    "(dota); name the format with --from or data.format"
                )
            formats.update(dict.fromkeys(numeric, name))
        counts = Counter(filter(None, formats.values()))
        is_yolo_directory = any(path.parent.name.casefold() == "labels" for path in formats)
        default = max(
            counts, key=counts.__getitem__, default=requested or ("yolo-obb" if is_yolo_directory else "dota")
        )
        formats.update({path: default for path, name in formats.items() if name is None})

    def _find_class_names(self, directory: Path) -> list[str] | None:
        if not directory.is_dir():  # it is inside a zip
            return None
        names, notes = find_class_names(directory, self.source if self._is_directory else None)
        self.notes += notes
        return names

    def _load_layers(self, layers: list["Layer"]) -> None:
        """Apply each layer to the raster of its name, or else to the rasters of its split."""
        from rotdet.data.layer_assignment import LayerAssigner

        assigner, finder, get_info = LayerAssigner(self.class_field), ImageFinder(self.layout), self.layout.get_info
        named_images = [next(iter(finder.find(LabelFile(layer.path))), None) for layer in layers]
        is_per_raster = len(set(named_images) - {None}) > 1
        splits = [get_info(layer.path).split or find_split_word(layer.path.stem) for layer in layers]
        images_by_split: dict[str, list[Path]] = {split: [] for split in ("", *splits)}
        for image in self.layout.images:
            images_by_split[split if (split := get_info(image).split) in images_by_split else ""].append(image)
        for layer, split, named_image in zip(layers, splits, named_images, strict=True):
            images = [named_image] if named_image and is_per_raster else images_by_split[split] or self.layout.images
            self.files += assigner.assign(layer, images, named_image)
        self.notes += assigner.notes
