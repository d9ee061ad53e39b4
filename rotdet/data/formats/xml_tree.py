"""Parses XML into an element tree that has line numbers, and refuses entity declarations."""

from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from rotdet.utils.errors import InputError
from rotdet.utils.files import read_bytes

__all__ = ["Element", "read_xml_tree"]


def read_xml_tree(path: Path) -> Element:
    """Return the root. Tags are lowercase without a namespace prefix, and "@line" is each element's line number."""
    content = read_bytes(path)
    stripped = content.lstrip()  # expat rejects whitespace before the declaration
    line_offset = content.count(b"\n", 0, len(content) - len(stripped))
    parser, builder = expat.ParserCreate(), TreeBuilder()

    def get_line() -> int:
        return parser.CurrentLineNumber + line_offset

    def normalize_tag(tag: str) -> str:
        return tag.rpartition(":")[2].lower()

    def refuse_entities(*_: object) -> None:
        raise InputError(f"{path}:{get_line()}: XML entities are refused, because they can expand without limit")

    parser.StartElementHandler = lambda tag, values: builder.start(
        normalize_tag(tag), values | {"@line": str(get_line())}
    )
    parser.EndElementHandler = lambda tag: builder.end(normalize_tag(tag))
    parser.CharacterDataHandler = builder.data
    parser.EntityDeclHandler = refuse_entities
    try:
        parser.Parse(stripped, True)
    except InputError:
        raise
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise InputError(f"{path}:{get_line()}: this is not well-formed UTF-8 XML: {error}") from error
    return builder.close()
