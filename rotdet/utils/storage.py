"""A local or object storage directory with atomic file writes."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from rotdet.utils.atomic import atomic_file
from rotdet.utils.errors import InputError

for _name in ("botocore", "aiobotocore"):  # a Ray worker would log the source of each credential
    logging.getLogger(_name).setLevel(logging.WARNING)


class StorageError(InputError):
    """An object storage request failed. A retry may succeed."""


@dataclass(frozen=True)
class StorageDirectory:
    """A directory given by a path or an fsspec URL. The methods' name argument is relative to it."""

    location: str  # a path, or a URL such as s3://bucket/prefix

    def __truediv__(self, name: str) -> "StorageDirectory":
        return StorageDirectory(f"{self.location.rstrip('/')}/{name}")

    @property
    def local(self) -> Path | None:
        """The directory's path, or None if its location is a URL."""
        return None if "://" in self.location else Path(self.location)

    @contextmanager
    def _open_filesystem(self, name: str = "") -> Iterator[tuple[Any, str]]:
        import fsspec

        try:
            # Other machines write here too, so listings must not be cached.
            yield fsspec.url_to_fs((self / name).location, use_listings_cache=False)
        except Exception as error:
            is_local_error = isinstance(error, OSError) and error.filename is not None
            if self.local or is_local_error or isinstance(error, FileNotFoundError):
                raise
            raise StorageError(f"{self.location} cannot be used: {type(error).__name__}: {error}") from error

    def exists(self, name: str) -> bool:
        """Return True if the file or subdirectory exists."""
        with self._open_filesystem(name) as (filesystem, path):
            return filesystem.exists(path)

    def list_names(self) -> list[str]:
        """Return the sorted names of the entries, or [] if the directory does not exist."""
        with suppress(FileNotFoundError), self._open_filesystem() as (filesystem, path):
            return sorted(entry.rstrip("/").rpartition("/")[2] for entry in filesystem.ls(path, detail=False))
        return []

    def remove(self, name: str) -> None:
        """Remove the file or subdirectory, if it exists."""
        with suppress(FileNotFoundError), self._open_filesystem(name) as (filesystem, path):
            filesystem.rm(path, recursive=True)

    def read(self, name: str) -> bytes:
        """Return the file's content."""
        with self._open_filesystem(name) as (filesystem, path):
            return filesystem.cat_file(path)

    def write(self, name: str, content: str | bytes) -> None:
        """Replace the file with content. Text is encoded as UTF-8."""
        with self._open_for_writing(name) as file:
            file.write(content.encode() if isinstance(content, str) else content)

    def upload(self, name: str, source: IO[bytes]) -> None:
        """Replace the file with the content of the stream source."""
        with self._open_for_writing(name) as file:
            shutil.copyfileobj(source, file, 8 << 20)

    def download(self, name: str, destination: Path) -> None:
        """Copy the file to the local path destination."""
        with (
            self._open_filesystem(name) as (filesystem, path),
            filesystem.open(path, "rb") as source,
            atomic_file(destination) as file,
        ):
            shutil.copyfileobj(source, file, 8 << 20)

    @contextmanager
    def as_file(self, name: str) -> Iterator[Path]:
        """Yield a local path: the file itself, or a temporary copy for the duration of the block."""
        if self.local:
            yield self.local / name
            return
        with tempfile.TemporaryDirectory() as temporary_directory:
            self.download(name, Path(temporary_directory, name))
            yield Path(temporary_directory, name)

    @contextmanager
    def _open_for_writing(self, name: str) -> Iterator[IO[bytes]]:
        if self.local:
            with atomic_file(self.local / name, durable=True) as file:
                yield file
            return
        with self._open_filesystem(name) as (filesystem, path):
            upload = filesystem.open(path, "wb")
            try:
                yield upload
            except BaseException:
                upload.discard()  # closing would publish what has been written so far
                upload.closed = True
                raise
            upload.close()
