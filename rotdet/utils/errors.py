"""Errors that the user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """An invalid file, setting or argument. The message names it and its location."""


class NewerFormatError(InputError):
    """A stored file from a later release."""


class SettingError(InputError):
    """An invalid value in a settings dataclass. ``config`` uses key to find its line."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(key, reason)
        self.key, self.reason = key, reason

    def __str__(self) -> str:
        return f"{self.key} {self.reason}"


def require(condition: object, key: str, reason: str) -> None:
    """Raise SettingError(key, reason) if condition is false."""
    if not condition:
        raise SettingError(key, reason)


def require_positive(settings: object, *keys: str) -> None:
    """Raise unless each of the named fields is finite and above 0."""
    for key in keys:
        require(0 < getattr(settings, key) < float("inf"), key, "must be above 0")


def require_not_negative(settings: object, *keys: str) -> None:
    """Raise unless each of the named fields is finite and at least 0."""
    for key in keys:
        require(0 <= getattr(settings, key) < float("inf"), key, "must be 0 or more")


def require_fraction(settings: object, *keys: str) -> None:
    """Raise unless each of the named fields is from 0 to 1."""
    for key in keys:
        require(0 <= getattr(settings, key) <= 1, key, "must be from 0 to 1")


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return the end of an error message for an unknown name: the closest match in known, or else a list of them."""
    names = list(known)
    if nearest := get_close_matches(name, names, n=1):
        return f"did you mean {nearest[0]}?"
    return f"the choices are {', '.join(names[:40])}{', ...' * (len(names) > 40)}"


def check_version(path: object, version: object, newest: int) -> None:
    """Raise if a stored file's format version is not from 1 to newest."""
    if version not in range(1, newest + 1):
        raise NewerFormatError(
            f"{path} has format version {version}, and this rotdet reads up to version {newest}: upgrade rotdet"
        )
