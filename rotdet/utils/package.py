"""Locates rotdet's built files, and checks for optional libraries."""

import sys
from importlib.util import find_spec
from pathlib import Path

from rotdet.utils.errors import InputError


def find_installed_file(relative_path: str) -> Path | None:
    """Return the path of a build output in the package, or None. An editable install keeps it outside the source."""
    return next(
        (path for directory in sys.modules["rotdet"].__path__ if (path := Path(directory, relative_path)).exists()),
        None,
    )


def require_module(name: str, purpose: str) -> None:
    """Raise a one-line error if the optional library name is not installed."""
    if find_spec(name) is None:
        has_no_build = name in ("ray", "onnxruntime") and sys.version_info >= (3, 15)
        reason = "which has no build for this Python yet; use Python 3.14" if has_no_build else "which is not installed"
        raise InputError(f"{purpose} needs {name}, {reason}")
