"""Stores each scene's detections, so that a repeated or resumed command predicts only new or changed images."""

import io
import zipfile
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np

from rotdet.structures.detections import Detections
from rotdet.structures.metadata import ModelMetadata
from rotdet.utils.atomic import write_atomically
from rotdet.utils.fingerprint import fingerprint_value, hash_file, persist_digests

# Raise this when the same weights and image give other detections. A test on recorded detections enforces that.
ALGORITHM_VERSION = 1


class PredictionCache:
    """A directory with one file for each image. An entry is valid for one model, set of options and image content."""

    def __init__(self, directory: Path, metadata: ModelMetadata, model_files: Iterable[Path]) -> None:
        options = metadata.get_options() | {"thresholds": None}  # they apply after the cache
        self.directory, self._model_key = directory, [ALGORITHM_VERSION, options, *map(hash_file, model_files)]

    def persist_digests(self) -> AbstractContextManager[None]:
        """Return a context in which unchanged images are not hashed again."""
        return persist_digests(self.directory / "digests.json")

    def get(self, image: Path, image_fingerprint: str) -> Detections | None:
        """Return the stored detections, or None."""
        try:
            with np.load(self._get_path(image)) as stored:
                arrays = dict(stored)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None
        is_current = arrays.pop("stamp", None) == fingerprint_value([self._model_key, image_fingerprint])
        return Detections(**arrays) if is_current else None

    def put(self, image: Path, image_fingerprint: str, detections: Detections) -> None:
        """Store the detections, in place of any earlier entry for this path."""
        content, stamp = io.BytesIO(), fingerprint_value([self._model_key, image_fingerprint])
        arrays = {name: value for name, value in vars(detections).items() if isinstance(value, np.ndarray)}
        np.savez(content, allow_pickle=False, stamp=stamp, **arrays)
        write_atomically(self._get_path(image), content.getvalue())

    def _get_path(self, image: Path) -> Path:
        return self.directory / f"{fingerprint_value(str(image.resolve()))[:24]}.npz"


def clear_cache(directory: Path) -> None:
    """Delete a cache's entries."""
    for path in directory.glob(f"{'[0-9a-f]' * 24}.npz"):
        path.unlink()
