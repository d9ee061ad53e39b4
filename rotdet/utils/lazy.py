"""Package attributes that load on first use, so that data commands never wait for torch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def create_lazy_getattr(package: str, submodules: dict[str, str]) -> Callable[[str], Any]:
    """Return a module ``__getattr__``. submodules maps each name to the submodule that defines it or has that name."""

    def load(name: str) -> Any:
        if name not in submodules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = import_module(f"{package}.{submodules[name]}")
        return module if submodules[name] == name else getattr(module, name)

    return load
