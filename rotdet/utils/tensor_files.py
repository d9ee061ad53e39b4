"""The header of rotdet's safetensors files, which can be read without torch."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from rotdet.utils.errors import InputError, check_version

WEIGHTS_FORMAT, BACKBONE_FORMAT, CHECKPOINT_FORMAT = "rotdet weights", "rotdet backbone", "rotdet checkpoint"


def read_header(path: Path, format_name: str, newest_version: int) -> dict[str, Any]:
    """Return the JSON that the file's metadata holds under format_name."""
    path.stat()  # raises the standard error for a missing file
    try:
        with safe_open(path, "np") as file:
            header = json.loads((file.metadata() or {})[format_name])
        check_version(path, header["version"], newest_version)
    except (SafetensorError, KeyError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not a valid {format_name} file ({error})") from error
    return header


def has_format(path: Path, format_name: str) -> bool:
    """Return True if the file's metadata identifies it as format_name."""
    try:
        with safe_open(path, "np") as file:
            return format_name in (file.metadata() or {})
    except SafetensorError:
        return False


def have_same_tensors(first: Path, second: Path) -> bool:
    """Return True if two safetensors files differ at most in their headers."""
    return _read_payload(first) == _read_payload(second)


def _read_payload(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(8 + int.from_bytes(file.read(8), "little"))
        return file.read()
