"""Change detection: SHA-256 of content, cached by a file's size and timestamps."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rotdet.utils.atomic import write_atomically

_MIN_AGE_NANOSECONDS = 2 * 10**9  # a newer file could change again without a change in its timestamps
_digest_cache: dict[str, tuple[list[int], str]] = {}  # path -> status, digest


def fingerprint_value(value: object) -> str:
    """Return the digest of a JSON-serializable value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_file(path: Path) -> str:
    """Return the digest of a file's content. An unchanged file is read only once."""
    key = str(path.absolute())
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        signature = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if (cached := _digest_cache.get(key)) and cached[0] == signature:
            return cached[1]
        is_cacheable = time.time_ns() - status.st_ctime_ns > _MIN_AGE_NANOSECONDS
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if is_cacheable:
        _digest_cache[key] = signature, digest
    return digest


@contextmanager
def persist_digests(cache_path: Path) -> Iterator[None]:
    """Let hash_file reuse the digests in cache_path, and store the new ones there at the end of the block."""
    with suppress(OSError, ValueError):
        _digest_cache.update(
            {key: (*entry,) for key, entry in json.loads(cache_path.read_bytes()).items()} | _digest_cache
        )
    before = _digest_cache.copy()
    try:
        yield
    finally:
        if _digest_cache != before:
            with suppress(OSError):  # a read-only directory only costs time
                write_atomically(cache_path, json.dumps(_digest_cache.copy()))
