"""Interprets the conventional names of a data set's directories and files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from rotdet.data.raster.images import IMAGE_SUFFIXES
from rotdet.structures.names import normalize_scene_name, repair_encoding

SPLIT_WORDS = dict.fromkeys(("trainval", "training", "train"), "train")
SPLIT_WORDS |= dict.fromkeys(("validation", "valid", "val"), "val")
SPLIT_WORDS |= dict.fromkeys(("testing", "test", "holdout", "heldout", "evaluation", "eval"), "test")
HELD_OUT_SPLITS = ("val", "test")
_SPLIT = "|".join(SPLIT_WORDS)
_IMAGE_WORDS, _LABEL_WORDS = "images|jpegimages|allimages|imgs?", "labeltxt|labelxml|labels|annfiles|annotations"
_FILLER = f"{_IMAGE_WORDS}|{_LABEL_WORDS}|image|label|dataset|data|set|autosplit|split|list|dev|challenge|part"
_SPLIT_NAME = re.compile(rf"(?:{_FILLER})*({_SPLIT})(?:{_FILLER})*")
_IMAGE_DIRECTORY, _LABEL_DIRECTORY = (
    re.compile(rf"(?:(?:{_SPLIT})\d*[-_ ]?)?(?:{words})(?:[-_ ].*)?") for words in (_IMAGE_WORDS, _LABEL_WORDS)
)


def is_image_directory(name: str) -> bool:
    """Return True for names such as images, JPEGImages-trainval and test_images."""
    return _IMAGE_DIRECTORY.fullmatch(name.casefold()) is not None


def is_label_directory(name: str) -> bool:
    """Return True for names such as labels, labelTxt-v1.5 and train_annotations."""
    return _LABEL_DIRECTORY.fullmatch(name.casefold()) is not None


@cache
def parse_split_name(name: str) -> str:
    """Return the split if name has no other content, as in val2017, test-dev and TrainImages. Otherwise return ""."""
    match = _SPLIT_NAME.fullmatch(re.sub(r"[\W\d_]", "", name.casefold()))
    return SPLIT_WORDS[match[1]] if match else ""


def find_split_word(name: str) -> str:
    """Return the split that a word of name refers to, as in ships_val, or "" if there is none or several."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    splits = {SPLIT_WORDS[word.lower()] for word in words if word.lower() in SPLIT_WORDS}
    return parse_split_name(name) or (
        "train" if splits == {"train", "val"} else splits.pop() if len(splits) == 1 else ""
    )


def get_qualifiers(directories: Iterable[str]) -> tuple[str, ...]:
    """Return the normalized directory names that distinguish scenes, such as a flight. Images and labels share them."""
    return tuple(normalize_scene_name(name) for name in directories if _is_qualifier(name))


@cache
def _is_qualifier(name: str) -> bool:
    return not (is_image_directory(name) or is_label_directory(name) or parse_split_name(name))


def split_image_path(path: object) -> tuple[tuple[str, ...], str]:
    """Return the directories and the stem of a Windows or POSIX path. Only an image suffix is removed."""
    *directories, name = re.split(r"[/\\]", str(path or ""))
    stem, dot, suffix = name.rpartition(".")
    directories = [directory for directory in directories if directory not in ("", ".", "..")]
    return tuple(directories), stem if stem and dot + suffix.lower() in IMAGE_SUFFIXES else name


def count_common_parts(paths: Sequence[Sequence[str]]) -> int:
    """Return the length of the common prefix of paths, each a sequence of directory names."""
    levels = list(zip(*paths, strict=False))
    return next((depth for depth, level in enumerate(levels) if len(set(level)) > 1), len(levels))


def assign_scene_names(paths: Sequence[tuple[Sequence[str], str]]) -> list[str]:
    """Return a name for each pair of directories and stem, as valid Unicode.

    The name is the stem. Equal stems are prefixed with the directories in which they differ, as in north/DJI_0001.
    """
    names = [repair_encoding(stem) for _, stem in paths]
    indices_by_stem = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_stem[normalize_scene_name(name)].append(index)
    for indices in indices_by_stem.values():
        if len(indices) == 1:
            continue
        directories = [tuple(paths[index][0]) for index in indices]
        if len(set(map(get_qualifiers, directories))) == len(indices):
            directories = [tuple(filter(_is_qualifier, parts)) for parts in directories]
        depth = count_common_parts(directories)
        for index, parts in zip(indices, directories, strict=True):
            names[index] = repair_encoding("/".join([*parts[depth:], names[index]]))
    return names
