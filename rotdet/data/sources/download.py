"""Resumable downloads with digest validation."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import requests

from rotdet.utils.errors import InputError
from rotdet.utils.fingerprint import hash_file
from rotdet.utils.logging import log_message, show_progress

_MAX_ATTEMPTS = 4


@dataclass(frozen=True)
class RemoteFile:
    """A file to download, and its expected digest."""

    name: str
    url: str
    sha256: str | None = None  # may be a prefix; if None, the file must be a zip, which has CRCs


def get_drive_url(file_id: str) -> str:
    """Return the direct download URL of a Google Drive file."""
    return f"https://drive.usercontent.google.com/download?id={file_id}&export=download&confirm=t"


def fetch_file(remote: RemoteFile, directory: Path) -> Path:
    """Download remote into directory unless it exists there, validate it, and return its path."""
    path = directory / remote.name
    advice = f"Fetch {remote.url} manually and save it as {path}"
    if path.exists():
        if error_message := _get_validation_error(path, remote):
            raise InputError(f"{path} {error_message}. {advice}, or delete it to download it again")
        return path
    directory.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    for attempt in range(1, _MAX_ATTEMPTS + 1):
        try:
            _download(remote, partial)
            break
        except requests.RequestException as error:
            if attempt == _MAX_ATTEMPTS or isinstance(error, requests.HTTPError):
                raise InputError(f"could not download {remote.name} ({error}). {advice}") from error
    if error_message := _get_validation_error(partial, remote):
        partial.unlink()
        raise InputError(f"the download of {remote.name} {error_message}. {advice}")
    return partial.replace(path)


def _download(remote: RemoteFile, partial: Path) -> None:
    offset = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={offset}-"} if offset else {})
    with requests.get(remote.url, headers=headers, stream=True, timeout=(15, 60)) as response:
        if offset and response.status_code == requests.codes.range_not_satisfiable:
            return
        response.raise_for_status()
        if response.status_code != requests.codes.partial_content:
            offset = 0
        total = offset + int(response.headers.get("Content-Length", 0))
        bar = show_progress(None, remote.name, total=total, initial=offset, unit="B", unit_scale=True)
        with bar, partial.open("ab" if offset else "wb") as file:
            for chunk in response.iter_content(1 << 16):
                bar.update(file.write(chunk))


def _get_validation_error(path: Path, remote: RemoteFile) -> str | None:
    if remote.sha256 is None:
        hint = "Google Drive sends a web page when its quota is exceeded"
        return None if zipfile.is_zipfile(path) else f"is not a zip file ({hint})"
    log_message(f"checking {remote.name}")
    return None if hash_file(path).startswith(remote.sha256) else "has the wrong SHA-256"
