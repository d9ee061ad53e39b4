"""Tables and plots for reports. Users' names stay text in all of them."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure

from rotdet.data.raster.images import write_image
from rotdet.inference.drawing import append_legend
from rotdet.utils.tables import format_cell

_LATEX = {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def escape_markdown(value: object) -> str:
    """Return the value as one line of text that Markdown does not interpret."""
    return re.sub(r"([\\`*_\[\]<>|&#~$!])", r"\\\1", " ".join(format_cell(value).split()))


def format_markdown_table(rows: Sequence[Sequence[object]]) -> str:
    """Return a table whose first row is the header."""
    header, *body = (f"| {' | '.join(map(escape_markdown, row))} |" for row in rows)
    return "\n".join([header, "| --- |" + " ---: |" * (len(rows[0]) - 1), *body])


def format_latex_table(rows: Sequence[Sequence[object]], note: str = "") -> str:
    """Return a ``tabular`` that needs no package."""

    def format_latex_cell(value: object) -> str:
        text = " ".join(format_cell(value).split())
        return "{" + re.sub(r"[\\{}$&#%_^~<>|]", lambda match: _LATEX.get(match[0], f"\\{match[0]}"), text) + "}"

    header, *body = (" & ".join(map(format_latex_cell, row)) + r" \\" for row in rows)
    footer = [rf"\multicolumn{{{len(rows[0])}}}{{l}}{format_latex_cell(note)} \\"] if note else []
    columns = "l" + "r" * (len(rows[0]) - 1)
    return "\n".join([rf"\begin{{tabular}}{{{columns}}}", header, r"\hline", *body, *footer, "\\end{tabular}\n"])


def create_plot(x: str, y: str, title: str = "") -> Axes:
    """Return empty axes with these labels."""
    matplotlib.rcParams["text.parse_math"] = False
    axes = Figure((8, 4.5), dpi=110, layout="constrained").subplots()
    colors = matplotlib.colormaps["tab20"](range(20))
    axes.set_prop_cycle(color=[*colors[::2], *colors[1::2]])
    axes.set(xlabel=x, ylabel=y, title=title)
    axes.grid(alpha=0.3)
    return axes


def save_plot(axes: Axes, path: Path, legend: Sequence[tuple[str, Any]] = ()) -> Path:
    """Write a PNG, and return its path. legend lists each name with its Matplotlib color.

    Matplotlib's own legend omits names that start with _, lacks many scripts, and does not grow with its entries.
    """
    canvas = FigureCanvasAgg(axes.get_figure(root=True))
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba())[..., :3]
    entries = [(name, tuple(round(255 * value) for value in to_rgb(color))) for name, color in legend]
    write_image(path, append_legend(pixels, entries, background=255) if entries else pixels)
    return path
