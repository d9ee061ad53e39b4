"""Makes files with non-UTF-8 names available to GDAL, whose Python bindings accept only UTF-8 paths."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rotdet.structures.names import repair_encoding

# Sidecars that replace the file's suffix, and sidecars that are appended to its name.
_REPLACED_SUFFIXES = (".tfw", ".jgw", ".pgw", ".j2w", ".bpw", ".wld", ".prj", ".shx", ".dbf", ".cpg")
_APPENDED_SUFFIXES = (".aux.xml", ".msk", ".ovr", "-wal")


@contextmanager
def provide_gdal_path(path: Path) -> Iterator[Path]:
    """Yield path itself if it is valid UTF-8, or else a temporary link to it, with links to its sidecars."""
    path = path.absolute()
    if repair_encoding(str(path)) == str(path):
        yield path
        return
    with tempfile.TemporaryDirectory() as directory:
        for suffix in {path.suffix, *_REPLACED_SUFFIXES, *(path.suffix + ending for ending in _APPENDED_SUFFIXES)}:
            if (target := path.with_name(path.stem + suffix)).exists():
                Path(directory, f"link{suffix}").symlink_to(target)
        yield Path(directory, f"link{path.suffix}")
