"""Moves files between machines through storage. They are stored by content, so each is transferred once."""

import hashlib
import io
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from filelock import FileLock

from rotdet.api.workspace import Workspace
from rotdet.utils.atomic import atomic_file, partial_directory
from rotdet.utils.errors import InputError
from rotdet.utils.fingerprint import fingerprint_value, hash_file
from rotdet.utils.logging import show_progress
from rotdet.utils.parallel import map_ahead
from rotdet.utils.storage import StorageDirectory

Manifest = dict[str, str]  # a relative path -> its content's SHA-256, or "" for an empty directory
_THREAD_COUNT, _MAX_BUFFERED_BYTES = 8, 32 << 20


def get_node_cache() -> Path:
    """Return the directory in which this machine keeps what it has downloaded."""
    return Path(os.environ.get("ROTDET_CACHE") or Path.home() / ".cache" / "rotdet")


def list_files_recursively(path: Path, name: str) -> Iterator[tuple[str, Path]]:
    """Yield each file and empty directory under path, with its name relative to name."""
    if path.is_file() or (path.is_dir() and not any(path.iterdir())):
        yield name, path
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if child.name != "__pycache__" and not child.name.endswith(".partial"):
                yield from list_files_recursively(child, f"{name}/{child.name}")


def upload_files(storage: StorageDirectory, files: Mapping[str, Path]) -> Manifest:
    """Upload the files that the storage lacks, and return their manifest."""
    objects = storage / "objects"
    present = set(objects.list_names())

    def upload_file(path: Path) -> str:
        if path.is_dir():
            return ""
        if (digest := hash_file(path)) not in present:
            with path.open("rb") as file:
                # A small file may be changing in place, as a database does, so what is uploaded is what is hashed.
                content = io.BytesIO(file.read()) if path.stat().st_size < _MAX_BUFFERED_BYTES else file
                digest = hashlib.file_digest(content, "sha256").hexdigest()
                content.seek(0)
                objects.upload(digest, content)
        return digest

    digests = show_progress(
        map_ahead(upload_file, files.values(), _THREAD_COUNT), "storing", total=len(files), unit="file"
    )
    return dict(zip(files, digests, strict=True))


def _download_object(storage: StorageDirectory, name: str) -> Path:
    path = get_node_cache() / "objects" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f"lock-{name[:2]}")):
            if not path.exists():
                (storage / "objects").download(name, unchecked := path.with_suffix(".unchecked"))
                if hash_file(unchecked) != name:
                    raise InputError(f"{storage.location}/objects/{name} is damaged; delete it and submit again")
                unchecked.replace(path)
    return path


def download_files(storage: StorageDirectory, manifest: Manifest, directory: Path, link_data: bool = False) -> None:
    """Download into directory. With link_data, data/ holds hard links into the cache, which no stage edits."""
    for name, content in manifest.items():
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts or content.strip("0123456789abcdef"):
            raise InputError(f"{storage.location} lists {name}, which lies outside the workspace")

    def download_file(name: str) -> None:
        path = directory / name
        (path.parent if manifest[name] else path).mkdir(parents=True, exist_ok=True)
        if not manifest[name]:
            return
        if link_data and name.startswith("data/") and not path.name.startswith("."):
            path.hardlink_to(_download_object(storage, manifest[name]))
        else:
            with _download_object(storage, manifest[name]).open("rb") as source, atomic_file(path) as file:
                shutil.copyfileobj(source, file)

    for _ in show_progress(
        map_ahead(download_file, manifest, _THREAD_COUNT), "fetching", total=len(manifest), unit="file"
    ):
        pass


@dataclass(frozen=True)
class SharedFiles:
    """The part of a workspace that workers read."""

    storage: StorageDirectory
    manifest: Manifest

    @classmethod
    def upload(cls, workspace: Workspace, paths: Iterable[Path]) -> SharedFiles:
        """Upload these files and directories of the workspace to its storage."""
        files = dict(
            pair for path in paths for pair in list_files_recursively(path, path.relative_to(workspace.root).as_posix())
        )
        return cls(workspace.storage, upload_files(workspace.storage, files))

    def download(self) -> Path:
        """Return a directory on this machine that holds the files."""
        directory = get_node_cache() / "views" / fingerprint_value(self.manifest)[:24]
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not directory.exists():
                with partial_directory(directory.parent) as partial:
                    download_files(self.storage, self.manifest, partial / "view", link_data=True)
                    (partial / "view").replace(directory)
        return directory
