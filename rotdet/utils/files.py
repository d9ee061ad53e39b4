"""Lists directories, and reads UTF-8 text files with a size limit."""

from pathlib import Path, PurePosixPath

from rotdet.utils.errors import InputError

MAX_TEXT_BYTES = 2 << 30


def decode_text(name: object, content: bytes) -> str:
    """Decode UTF-8 with an optional byte-order mark. name is used in error messages."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}:{line}: this is not UTF-8 text; save the file as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{name}:1: this is not UTF-8 text; save the file as UTF-8")
    return text


def read_bytes(path: Path) -> bytes:
    """Return the content of a text file of at most MAX_TEXT_BYTES."""
    if (size := path.stat().st_size) > MAX_TEXT_BYTES:
        raise InputError(f"{path} contains {size / 2**30:.1f} GiB of text; the limit is {MAX_TEXT_BYTES >> 30} GiB")
    return path.read_bytes()


def read_text(path: Path) -> str:
    """Return the decoded content of a UTF-8 file."""
    return decode_text(path, read_bytes(path))


def has_suffix(path: Path | PurePosixPath, *suffixes: str) -> bool:
    """Return True if path has one of the lowercase suffixes, in any letter case, and is not hidden."""
    return path.suffix.lower() in suffixes and not path.name.startswith(".")


def list_files(directory: Path, *suffixes: str) -> list[Path]:
    """Return the sorted paths of the files in directory that have one of the suffixes."""
    return sorted(path for path in directory.iterdir() if has_suffix(path, *suffixes) and not path.is_dir())
