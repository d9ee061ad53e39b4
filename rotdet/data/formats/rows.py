"""Splits label and detection text into rows of fields, with any common separator."""

import re
from collections.abc import Iterator
from typing import NamedTuple

SEPARATORS = ',;|"'
_TO_SPACES = str.maketrans(dict.fromkeys(SEPARATORS, " "))
_DECIMAL_COMMAS = re.compile(r"\d,\d+\"?[\s;]+\"?-?\d")


class Row(NamedTuple):
    """One line of data."""

    line_number: int
    line: str
    fields: list[str]

    def describe(self) -> str:
        """Return the end of an error message about this row."""
        hint = "; commas separate fields, so write decimals with a point" if _DECIMAL_COMMAS.search(self.line) else ""
        return f"got {self.line.strip()[:120]!r}{hint}"


def is_number(field: str) -> bool:
    """Return True if float can parse field."""
    try:
        float(field)
    except ValueError:
        return False
    return True


def split_fields(line: str) -> list[str]:
    """Split line at whitespace and SEPARATORS."""
    return line.translate(_TO_SPACES).split()


def split_rows(text: str, skip_comments: bool = True) -> Iterator[Row]:
    """Yield the rows of text, without blank lines, header lines and optionally # comments.

    A header line precedes the first row, does not start with a number, and contains fewer than four numbers.
    """
    is_in_header = True
    for line_number, line in enumerate(text.splitlines(), 1):
        fields = split_fields(line)
        if not fields or (skip_comments and fields[0].startswith("#")):
            continue
        if is_in_header and not is_number(fields[0]) and sum(map(is_number, fields)) < 4:
            continue
        is_in_header = False
        yield Row(line_number, line, fields)
