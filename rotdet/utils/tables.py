"""Tables as aligned text and as CSV."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

from rotdet.utils.atomic import write_atomically


def format_cell(value: object) -> str:
    """Return value as text: four decimals for a float, and a dash for None."""
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)


def format_table(rows: Sequence[Sequence[object]]) -> str:
    """Return rows as text, with the first column left-aligned and the others right-aligned."""
    cells = [[format_cell(value) for value in row] for row in rows]
    first, *rest = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], rest)]) for row in cells)


def write_csv(path: Path, rows: Sequence[Mapping[str, object]], columns: Sequence[str] = ()) -> None:
    """Write a table, by default with all the rows' keys. Text that a spreadsheet would run as a formula is escaped."""

    def escape_formula(value: object) -> object:
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    text = io.StringIO()
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    table: list[Sequence[object]] = [columns, *([row.get(key) for key in columns] for row in rows)]
    csv.writer(text, lineterminator="\n").writerows(map(escape_formula, line) for line in table)
    write_atomically(path, text.getvalue())
