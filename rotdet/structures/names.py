"""DOTA's class names, and normalization of class and scene names."""

import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

_DOTA_NAMES = [
    "plane",
    "baseball-diamond",
    "bridge",
    "ground-track-field",
    "small-vehicle",
    "large-vehicle",
    "ship",
    "tennis-court",
    "basketball-court",
    "storage-tank",
    "soccer-ball-field",
    "roundabout",
    "harbor",
    "swimming-pool",
    "helicopter",
    "container-crane",
    "airport",
    "helipad",
]
DOTA_CLASSES = {"dota-v1.0": _DOTA_NAMES[:15], "dota-v1.5": _DOTA_NAMES[:16], "dota-v2.0": _DOTA_NAMES}
_SURROGATES_TO_LATIN1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


def repair_encoding(text: str) -> str:
    """Interpret the bytes of a file name that are not valid UTF-8 as Latin-1, so that the text can be encoded."""
    if text.isascii():
        return text
    with suppress(UnicodeEncodeError):  # in an ASCII locale, valid UTF-8 bytes are escaped too
        text = text.encode(errors="surrogateescape").decode(errors="surrogateescape")
    return text.translate(_SURROGATES_TO_LATIN1)


def sanitize_class_name(name: str) -> str:
    """Replace whitespace and separators with hyphens, for use in DOTA rows and Task1 file names."""
    return re.sub(r"[\s,;/\\]+", "-", name.strip())


@cache
def normalize_class_name(name: str) -> str:
    """Return a comparison key that ignores letter case, hyphens for spaces, and Unicode composition."""
    return unicodedata.normalize("NFC", sanitize_class_name(name)).casefold()


def collect_classes(names: Iterable[str]) -> list[str]:
    """Return one spelling of each class: DOTA's classes in DOTA's order, then the others alphabetically."""
    spellings = {normalize_class_name(name): name for name in sorted(set(names))}
    return [name for name in _DOTA_NAMES if name in spellings] + [
        spellings[key] for key in sorted(spellings) if key not in _DOTA_NAMES
    ]


def normalize_scene_name(name: str) -> str:
    """Return a comparison key that ignores letter case, Unicode composition and the file name's encoding."""
    return unicodedata.normalize("NFC", repair_encoding(name)).casefold()
