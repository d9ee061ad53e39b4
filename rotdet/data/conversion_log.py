"""Records which source each converted label file came from, so that a reused destination loses its stale files."""

import json
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

from rotdet.structures.names import repair_encoding
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import check_version
from rotdet.utils.fingerprint import hash_file
from rotdet.utils.outputs import Output, get_sidecar_path

FORMAT_VERSION = 1


class ConversionLog:
    """A hidden file beside a destination directory that maps each label file to its source and format."""

    def __init__(self, output: Output) -> None:
        self._output, self._path = output, get_sidecar_path(output.destination, "sources")

    def record(self, source: Path, format_name: str, names: set[str]) -> list[str]:
        """Record that source was converted to the files with these relative names, and return notes.

        An earlier file is stale if it came from the same source, or if a new file in another split is identical.
        """
        destination, manifest = self._output.destination, self._output.read_manifest()
        origin = [os.path.relpath(source.resolve(), destination.resolve()), format_name]
        origins = {name: value for name, value in self._read().items() if (destination / name).is_file()}
        new_files = {(PurePosixPath(name).name, *manifest[name]) for name in names if name in manifest}
        notes, other_count = [], 0
        for name in sorted(origins.keys() - names):
            path = destination / name
            is_moved = (path.name, *manifest.get(name, ())) in new_files and path.stat().st_size > 0
            if origins[name] != origin and not is_moved:
                other_count += origins[name][1] == format_name
            elif hash_file(path) in manifest.get(name, ()):
                _remove_file(destination, name)
                del manifest[name], origins[name]
            else:
                notes.append(f"{path}: no longer in the source, but kept, because rotdet did not write this content")
        if other_count:
            notes.append(f"{destination} also contains {other_count} label files from other sources")
        self._output.write_manifest(manifest)
        origins |= dict.fromkeys(names, origin)
        write_atomically(self._path, json.dumps({"version": FORMAT_VERSION, "files": origins}, sort_keys=True))
        return list(map(repair_encoding, notes))

    def _read(self) -> dict[str, list[str]]:
        try:
            stored = json.loads(self._path.read_bytes())
            version, origins = stored["version"], {name: [*value] for name, value in stored["files"].items()}
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return {}
        check_version(self._path, version, FORMAT_VERSION)
        return origins


def _remove_file(root: Path, name: str) -> None:
    """Remove a file, and the directories below root that this leaves empty."""
    (root / name).unlink()
    with suppress(OSError):
        for parent in PurePosixPath(name).parents[:-1]:
            (root / parent).rmdir()
