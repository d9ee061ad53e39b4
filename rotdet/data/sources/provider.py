"""The download stage: generates or downloads a known data set, or links to the user's directory."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np

from rotdet.config.data import DataSettings, GeneratedSettings
from rotdet.data.formats.dota import format_labels
from rotdet.structures.names import DOTA_CLASSES
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import SettingError
from rotdet.utils.fingerprint import fingerprint_value, hash_file, persist_digests
from rotdet.utils.logging import show_progress
from rotdet.utils.outputs import Output

KNOWN_SOURCES = ("generated", *DOTA_CLASSES)
SUBMISSION = ".submission.json"  # in the workspace of a job on a cluster
_GENERATED_SPLITS = ("train", "val", "test")


def provide_source(settings: DataSettings, splits: Sequence[str], workspace: Path, overwrite: bool = False) -> Path:
    """Link data/source in the workspace to the scene directory, and return that directory.

    The stages depend on the link, so DVC detects changes to the user's files.
    """
    data = workspace / "data"
    directory = data / "raw"
    if settings.source == "generated":
        _write_scenes(directory, _generate_files(settings.generated, splits), overwrite)
    elif settings.source in KNOWN_SOURCES:
        from rotdet.data.sources.releases import RELEASES, read_release_files

        files = read_release_files(settings.source, RELEASES[settings.source], splits, data / "archives")
        _write_scenes(directory, files, overwrite)
    elif (data / "source").is_dir() and not (data / "source").is_symlink() and (workspace / SUBMISSION).exists():
        directory = (data / "source").resolve()  # a cluster job has a copy of the submitter's directory
    else:
        directory = (workspace / Path(settings.source).expanduser()).resolve()
        if not directory.is_dir():
            raise SettingError(
                "data.source", f"is neither a directory ({directory}) nor one of {', '.join(KNOWN_SOURCES)}"
            )
        if data.resolve().is_relative_to(directory):
            raise SettingError(
                "data.source", "contains the pipeline's outputs; move the scenes to a separate directory"
            )
    link = data / "source"
    if link.is_symlink():
        link.unlink()
    if link.resolve() != directory:
        data.mkdir(exist_ok=True)
        link.symlink_to("raw" if settings.source in KNOWN_SOURCES else directory)
    record = {"version": 1, "source": settings.source} | (
        asdict(settings.generated) if settings.source == "generated" else {}
    )
    if settings.source not in KNOWN_SOURCES:
        with persist_digests(data / ".digests.json"):
            digests = {path.relative_to(directory).as_posix(): hash_file(path) for path in find_linked_files(directory)}
        record |= {"linked_files": fingerprint_value(digests)} if digests else {}
    write_atomically(data / "raw" / "source.json", json.dumps(record) + "\n")
    return directory


def find_linked_files(root: Path) -> Iterator[Path]:
    """Yield each file under a link to a directory. DVC does not follow those links."""
    visited, root = set(), root.resolve()
    for directory, children, names in root.walk(follow_symlinks=True):
        children.sort()
        if (resolved := directory.resolve()) in visited:
            children.clear()
        elif resolved != directory:
            yield from filter(Path.is_file, (directory / name for name in names))
        visited.add(resolved)


def _write_scenes(directory: Path, files: Iterable[tuple[str, bytes]], overwrite: bool) -> None:
    """Replace the files of the previous source in directory. Files that the user added or edited are kept."""
    output = Output(directory, overwrite)
    _migrate_journal(output)
    with output.stage(["*"]) as staged:
        for name, content in files:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            existing = directory / name
            if existing.is_file() and existing.read_bytes() == content:
                (staged / name).symlink_to(existing.absolute())  # avoids a second copy of DOTA on a rerun
            else:
                (staged / name).write_bytes(content)


def _migrate_journal(output: Output) -> None:
    """Convert .written, an older list of file names without digests. A file newer than the list counts as edited."""
    journal = output.destination / ".written"
    if journal.exists():
        paths = {name: output.destination / name for name in journal.read_text().splitlines()}
        written_at = journal.stat().st_mtime_ns
        unedited = {
            name: path for name, path in paths.items() if path.exists() and path.stat().st_mtime_ns <= written_at
        }
        output.write_manifest({name: [hash_file(path)] for name, path in unedited.items()})
        journal.unlink()


def _generate_files(settings: GeneratedSettings, splits: Sequence[str]) -> Iterator[tuple[str, bytes]]:
    from rotdet.data.raster.images import encode_image
    from rotdet.data.sources.generated import CLASSES, generate_scene

    for split_index, split in enumerate(_GENERATED_SPLITS):
        count = getattr(settings, f"{split}_scenes") if split in splits or split == "train" else 0
        for index in show_progress(range(count), f"generating {split}", unit="scene"):
            pixels, scene = generate_scene(
                f"{split}{index:04d}", settings.side, np.random.default_rng([settings.seed, split_index, index])
            )
            yield f"{split}/images/{scene.name}.png", encode_image(pixels, ".png")
            if split != "test":
                yield (
                    f"{split}/labelTxt/{scene.name}.txt",
                    f"imagesource:generated\ngsd:null\n{format_labels(scene, CLASSES)}".encode(),
                )
