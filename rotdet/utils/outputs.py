"""Protects users' files: a command replaces a file only if a manifest shows that rotdet wrote its current content."""

import filecmp
import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from rotdet.utils.atomic import partial_directory, write_atomically
from rotdet.utils.errors import InputError, check_version
from rotdet.utils.fingerprint import hash_file

FORMAT_VERSION = 1


def get_sidecar_path(destination: Path, suffix: str) -> Path:
    """Return the hidden path beside destination, or inside it if its parent is read-only or another file system.

    Beside is preferred because other tools parse every file in a directory of labels or detections.
    """
    destination = destination.resolve()
    if destination.is_dir() and (destination.is_mount() or not os.access(destination.parent, os.W_OK)):
        return destination / f".{suffix}"
    return destination.with_name(f".{destination.name}.{suffix}")


def refuse_replacing(paths: Collection[Path]) -> None:
    """Raise the error for existing files that are not rotdet's, unless paths is empty."""
    if paths:
        others = f" (and {len(paths) - 1} more)" if len(paths) > 1 else ""
        raise InputError(
            f"{min(paths)}{others} would be overwritten, and rotdet did not write it or it was edited since; "
            "move it, choose another destination, or pass --overwrite"
        )


def refuse_replacing_inputs(inputs: Iterable[Path], outputs: Iterable[Path], description: str) -> None:
    """Raise if an output is also an input, which --overwrite does not permit either."""
    resolved_inputs = {path.resolve() for path in inputs}
    for path in outputs:
        if path.resolve() in resolved_inputs:
            raise InputError(f"writing to {path} would overwrite {description}; choose another destination")


class Output:
    """A command's destination, a file or a directory, and the manifest of the files that rotdet wrote there.

    Args:
        overwrite: replace existing files whoever wrote them.
        inputs: files that the command reads. They are never replaced.
        sidecar_of: the path beside which the manifest is stored, if that is not the destination.
    """

    def __init__(
        self, destination: Path, overwrite: bool = False, inputs: Iterable[Path] = (), sidecar_of: Path | None = None
    ) -> None:
        self.destination, self.overwrite, self.inputs = destination, overwrite, list(inputs)
        self.manifest_path = get_sidecar_path(sidecar_of or destination, "rotdet")

    def read_manifest(self) -> dict[str, list[str]]:
        """Return the SHA-256 digests that rotdet wrote, by path relative to the destination ("." is itself)."""
        try:
            stored = json.loads(self.manifest_path.read_bytes())
            version, files = stored["version"], dict(stored["files"])
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}
        check_version(self.manifest_path, version, FORMAT_VERSION)
        return {
            name: digests
            for name, digests in files.items()
            if not Path(name).is_absolute() and ".." not in Path(name).parts
        }

    def write_manifest(self, files: dict[str, list[str]]) -> None:
        """Store the mapping that read_manifest returns."""
        write_atomically(self.manifest_path, json.dumps({"version": FORMAT_VERSION, "files": files}, sort_keys=True))

    def check(self, names: Iterable[str] = (".",)) -> None:
        """Raise if one of these relative paths may not be replaced. Call it before long work, to fail early."""
        names, manifest = list(names), self.read_manifest()
        self._check_targets(names)
        if not self.overwrite:
            existing = [name for name in names if os.path.lexists(self.destination / name)]
            refuse_replacing([self.destination / name for name in existing if not self._is_recorded(name, manifest)])

    @contextmanager
    def stage(self, stale_patterns: Collection[str] = (), merged: Collection[str] = ()) -> Iterator[Path]:
        """Yield a temporary path to write instead of the destination. Its files are then all moved there, or none.

        Args:
            stale_patterns: globs. Unedited files of earlier calls that match, and that this call omits, are deleted.
            merged: relative paths whose new content includes the existing content, so that they may be replaced.
        """
        with partial_directory(self.manifest_path.parent) as directory:
            staged = directory / "output" / (self.destination.name or "output")
            staged.parent.mkdir()
            try:
                yield staged
            except OSError as error:
                error.filename = error.filename and str(error.filename).replace(str(staged), str(self.destination))
                raise
            self._commit(staged, stale_patterns, merged)

    def _commit(self, staged: Path, stale_patterns: Collection[str], merged: Collection[str]) -> None:
        paths = [path for path in (staged, *staged.rglob("*")) if path.is_file()]
        digests = {path.relative_to(staged).as_posix(): hash_file(path) for path in paths}
        self._check_targets(digests)
        # An identical file keeps its modification time, so that DVC need not hash it again.
        changed = [name for name in digests if not _have_same_content(staged / name, self.destination / name)]
        self.check(name for name in changed if name not in merged)
        manifest = self.read_manifest()
        for name in (
            digests.keys() - {*changed} - manifest.keys()
        ):  # an identical file that the user wrote is not recorded
            del digests[name]
        # Old and new digests are both valid until every file is moved, so that a killed command can be repeated.
        self.write_manifest(manifest | {name: [*manifest.get(name, ()), digests[name]] for name in digests})
        for name in changed:
            (self.destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(staged / name, self.destination / name)
        for name in manifest.keys() - digests.keys():
            if any(fnmatchcase(name, pattern) for pattern in stale_patterns) and self._is_recorded(name, manifest):
                self._remove(name)
                del manifest[name]
        self.write_manifest(manifest | {name: [digest] for name, digest in digests.items()})

    def _check_targets(self, names: Iterable[str]) -> None:
        targets = [self.destination / name for name in names]
        refuse_replacing_inputs(self.inputs, targets, "an input of this command")
        for path in targets:
            if path.exists() and not path.is_file():
                raise InputError(f"{path} must be written as a file, but it is a directory or a device")
        for directory in {parent for path in targets for parent in path.parents}:
            if directory.exists() and not directory.is_dir():
                raise InputError(f"{directory} must be a directory, but it is a file; choose another destination")

    def _is_recorded(self, name: str, manifest: dict[str, list[str]]) -> bool:
        path = self.destination / name
        return name in manifest and path.is_file() and hash_file(path) in manifest[name]

    def _remove(self, name: str) -> None:
        (self.destination / name).unlink()
        with suppress(OSError):  # raised at the first directory that is not empty
            for parent in Path(name).parents[:-1]:
                (self.destination / parent).rmdir()


def _have_same_content(first: Path, second: Path) -> bool:
    return second.is_file() and filecmp.cmp(first, second, shallow=False)
