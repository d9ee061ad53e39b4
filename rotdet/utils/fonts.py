"""Selects an installed font that can draw a text."""

from contextlib import suppress
from functools import cache

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont
_SIZE = 13
# Fonts with wide coverage, as Linux distributions and macOS name them.
_FILE_NAMES = (
    "DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc", "wqy-zenhei.ttc", "DroidSansFallbackFull.ttf",
    "Arial Unicode.ttf",
)  # fmt: skip


def select_font(text: str) -> tuple[str, Font]:
    """Return the text and the font that covers most of it. A character that it lacks becomes its code point."""
    font = min(_load_fonts(), key=lambda font: sum(not _has_glyph(font, character) for character in text))
    return "".join(item if _has_glyph(font, item) else f"[U+{ord(item):04X}]" for item in text), font


@cache
def _load_fonts() -> list[Font]:
    fonts = [ImageFont.load_default(_SIZE)]
    for name in _FILE_NAMES:
        with suppress(OSError):
            fonts.append(ImageFont.truetype(name, _SIZE))
    return fonts


@cache
def _has_glyph(font: Font, character: str) -> bool:
    """A font draws the same placeholder for every character that it lacks."""
    return character == " " or bytes(font.getmask(character)) != bytes(font.getmask("\U0010ffff"))
