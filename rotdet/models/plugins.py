"""Loads a user's own model or part, named in the settings as ``my_file:callable``.

Only files that the user has named are ever run. A weight file can ask for one by name, but cannot give its path.
"""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import Tensor

from rotdet.utils.errors import InputError, suggest_name

_allowed_files: ContextVar[tuple[Path, ...]] = ContextVar("allowed_files", default=())


@contextmanager
def allow_plugins(files: Iterable[str | Path]) -> Iterator[None]:
    """Let models that are built in this block use these Python files."""
    paths = [Path(file).expanduser() for file in files]
    for path in paths:
        path.stat()  # raises for a mistyped path, even if the model turns out not to need it
    token = _allowed_files.set((*paths, *_allowed_files.get()))
    try:
        yield
    finally:
        _allowed_files.reset(token)


def load_plugin(reference: str) -> Callable[..., Any]:
    """Return the callable that "my_file:callable" names, from one of the allowed files."""
    stem, _, name = reference.partition(":")
    path = next((path for path in _allowed_files.get() if path.stem == stem), None)
    if path is None:
        raise InputError(f"the model needs {reference}; if you trust that code, name its file: --plugin {stem}.py")
    module = _execute_file(path.absolute(), path.read_bytes())
    sys.modules[module.__name__] = module
    # A weight file must not be able to call what the plug-in merely imports.
    defined = {key: value for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__}
    if name not in defined:
        raise InputError(f"{path} defines no {name}: {suggest_name(name, defined)}")
    return defined[name]


@cache
def _execute_file(path: Path, source: bytes) -> ModuleType:
    """Compile the source itself, because Python's cached bytecode misses an edit made within the same second."""
    module = sys.modules[f"rotdet_plugin_{path.stem}"] = ModuleType(f"rotdet_plugin_{path.stem}")
    module.__file__ = str(path)
    exec(compile(source, path, "exec"), vars(module))
    return module


def bind_plugin(reference: str, arguments: Mapping[str, Any]) -> Callable[..., Any]:
    """Return the plug-in with its keyword arguments from the settings."""
    return partial(load_plugin(reference), **arguments)


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    """Return True if function declares this parameter. Optional inputs are computed only for parts that do."""
    return name in inspect.signature(function).parameters


def check_output_shape(part: str, output: object, expected: tuple[int, ...]) -> None:
    """Raise an error that names both shapes, unless output is a tensor of the expected shape."""
    if not isinstance(output, Tensor):
        raise InputError(
            f"{part} must return a tensor of shape {tuple(expected)}, but returned {type(output).__name__}"
        )
    if output.shape != expected:
        raise InputError(f"{part} must return a tensor of shape {tuple(expected)}, but returned {tuple(output.shape)}")
