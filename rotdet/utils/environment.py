"""Temporary changes to the environment variables."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set these variables for the duration of the block."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)
