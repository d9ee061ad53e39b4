"""Runs a detector over many image files. It reads ahead, uses a cache, and continues past unreadable files."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from rotdet.data.raster.fingerprint import fingerprint_image
from rotdet.inference.cache import PredictionCache
from rotdet.inference.detector import Detector
from rotdet.inference.inputs import OpenScene
from rotdet.structures.detections import Detections, ImageSource
from rotdet.utils.errors import InputError
from rotdet.utils.logging import log_message, show_progress
from rotdet.utils.parallel import map_ahead


@dataclass
class FileResults:
    """The detections by scene name, and an error message for each scene that has none."""

    detections: dict[str, Detections] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)

    def add_error(self, error: Exception) -> None:
        """Record and print the error of one scene."""
        self.errors.append(str(error))
        log_message(f"skipping a scene: {error}")

    def require_complete(self) -> dict[str, Detections]:
        """Return the detections, or raise if any scene failed."""
        if self.errors:
            others = f" (and {len(self.errors) - 1} more)" * (len(self.errors) > 1)
            raise InputError(f"not every scene could be predicted: {self.errors[0]}{others}")
        return self.detections


def detect_files(
    detector: Detector, images: Mapping[str, Path], cache: PredictionCache | None = None, quiet: bool = False
) -> FileResults:
    """Predict the images, given by scene name. The results keep their order."""
    results, metadata = FileResults(), detector.metadata
    opened: deque[tuple[str, str]] = deque()  # the name and fingerprint of each scene that the detector has taken

    def load(name: str) -> tuple[str, str, Detections | OpenScene | Exception]:
        try:
            fingerprint = fingerprint_image(images[name]) if cache else ""
            cached = cache.get(images[name], fingerprint) if cache else None
            return name, fingerprint, detector.open(images[name], name) if cached is None else cached
        except (InputError, OSError) as error:
            return name, "", error

    def open_uncached_scenes() -> Iterator[OpenScene]:
        loaded = show_progress(map_ahead(load, images, 1), "predicting", total=len(images), unit="scene", disable=quiet)
        cached_count = 0
        for name, fingerprint, item in loaded:
            if isinstance(item, OpenScene):
                opened.append((name, fingerprint))
                yield item
            elif isinstance(item, Detections):
                source = ImageSource(name, images[name].absolute(), metadata.imagery)
                results.detections[name] = replace(item, classes=metadata.classes, source=source)
                cached_count += 1
            else:
                results.add_error(item)
        if cached_count:
            log_message(f"{cached_count} of the {len(images)} scenes were finished before")

    with cache.persist_digests() if cache else nullcontext():
        for result in detector.detect_scenes(open_uncached_scenes()):
            name, fingerprint = opened.popleft()
            if isinstance(result, InputError):
                results.add_error(result)
            elif cache and not (images[name].exists() and fingerprint_image(images[name]) == fingerprint):
                results.add_error(InputError(f"{images[name]} changed while it was read; repeat the command"))
            else:
                results.detections[name] = result
                if cache:
                    cache.put(images[name], fingerprint, result)
    results.detections = {name: results.detections[name] for name in images if name in results.detections}
    return results
