"""Messages and progress bars on standard error."""

import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tqdm import tqdm


def log_message(message: str) -> None:
    """Print message to standard error and flush it."""
    print(message, file=sys.stderr, flush=True)


def show_progress(items: Iterable[Any] | None, description: str, **options: Any) -> "tqdm[Any]":
    """Return a progress bar that appears after a second. Outside a terminal, it updates every 15 seconds."""
    from tqdm import tqdm

    options.setdefault("delay", 1)
    return tqdm(items, description, mininterval=0.2 if sys.stderr.isatty() else 15, **options)
