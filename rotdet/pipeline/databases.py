"""Atomic creation of SQLite databases. MLflow and Optuna cannot open one whose first migration was interrupted."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from filelock import FileLock

from rotdet.utils.atomic import partial_directory, remove_abandoned_partials

_PREFIX = "sqlite:///"
_SCHEMA_TABLES = {"alembic_version", "version_info", "workspaces"}  # the migrations themselves fill these


def create_database(uri: str, initialize: Callable[[str], object]) -> None:
    """If uri names an SQLite file that is missing or has no data, run initialize on a temporary URI and rename it."""
    if not uri.startswith(_PREFIX):
        return
    path = Path(uri.removeprefix(_PREFIX).partition("?")[0])
    remove_abandoned_partials(path.parent.absolute())
    if _has_data(path):
        return
    with FileLock(f"{path}.lock"), partial_directory(path.parent) as directory:
        if not _has_data(path):
            initialize(f"{_PREFIX}{directory / path.name}")
            (directory / path.name).replace(path)


def _has_data(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with closing(sqlite3.connect(path, timeout=20)) as connection:
            tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
            quoted_names = (name.replace('"', '""') for name in tables - _SCHEMA_TABLES)
            return any(connection.execute(f'SELECT 1 FROM "{name}" LIMIT 1').fetchone() for name in quoted_names)
    except sqlite3.DatabaseError:  # not a database, or in use: its owner reports that
        return True
