"""The one predictor: runs a back end on the windows of scenes, and merges the results."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from rotdet.config.prediction import PredictSettings
from rotdet.inference.backends import create_backend, load_backend
from rotdet.inference.inputs import OpenScene, open_scene
from rotdet.inference.tta import list_transforms
from rotdet.inference.windows import (
    Window,
    drop_truncated,
    map_to_scene,
    read_windows,
    suppress_duplicates,
    undo_stretch,
)
from rotdet.structures.detections import Detections
from rotdet.structures.metadata import ModelMetadata
from rotdet.structures.names import normalize_class_name
from rotdet.utils.errors import InputError, suggest_name
from rotdet.utils.parallel import map_ahead


@dataclass
class _SceneResult:
    """A scene whose windows are being processed."""

    scene: OpenScene
    parts: list[Detections] = field(default_factory=list)
    error: InputError | None = None


class Detector:
    """Detects oriented objects in images of any size.

    Args:
        model: a ``DetectionModel``, or a function from RGB uint8 windows (B, H, W, 3) to a list of ``Detections``,
            the candidates of each window in its pixels, before NMS. A window is smaller than ``size`` if the scene is.
        classes: the names of the labels. Required for a function.
        thresholds: the score, by class, from which ``shown`` keeps a detection.
        batch_size: the most windows in one call of the model.
        options: ``size``, ``gap``, ``scales``, and the keys of the settings ``predict`` and ``data.imagery``.
    """

    def __init__(
        self,
        model: Any,
        classes: Sequence[str] | None = None,
        thresholds: Sequence[float | None] | None = None,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        self.backend = create_backend(model)
        class_count = getattr(model, "num_classes", None)
        classes = [str(label) for label in range(class_count or 0)] if classes is None else classes
        if isinstance(classes, str) or not len(classes) or class_count not in (None, len(classes)):
            raise ValueError(
                f"classes must list the name of each of the model's {class_count or 'integer'} labels, got {classes!r}"
            )
        self.metadata = ModelMetadata.from_options(classes, thresholds=thresholds, **options)
        self.batch_size = batch_size or self.backend.batch_size

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: Any = None,
        plugins: Sequence[str | Path] = (),
        backend: str = "auto",
        batch_size: int | None = None,
        **options: Any,
    ) -> Self:
        """Load a weight file or an exported ``.onnx`` model. Options override those that the file stores.

        Args:
            device: by default a GPU, if there is one.
            plugins: the Python files of a model that was built with plug-ins.
            backend: "auto", "torch" or "onnxruntime".
        """
        model, metadata = load_backend(Path(path).expanduser(), backend, device, plugins)
        return cls(model, metadata.classes, batch_size=batch_size, **metadata.with_options(**options).get_options())

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the labels."""
        return list(self.metadata.classes)

    def __call__(self, images: Any, score: float | None = None, classes: Iterable[str | int] | None = None) -> Any:
        """Return the ``Detections`` in an image, or a list of them for a list or a batch of images.

        Args:
            images: a path, RGB uint8 pixels (H, W, 3), a PIL image, or a tensor (3, H, W) of uint8 or in 0..1.
            score: the lowest score to keep in this call.
            classes: the names or labels to keep in this call.
        """
        settings = self.metadata.predict if score is None else replace(self.metadata.predict, score=score)
        labels = None if classes is None else self._get_labels(classes)
        is_batch = isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4
        scenes = map_ahead(self.open, images, 1) if is_batch else [self.open(images)]
        results = []
        for result in self.detect_scenes(scenes, settings, labels):
            if isinstance(result, InputError):
                raise result
            results.append(result)
        return results if is_batch else results[0]

    def shown(self, detections: Detections) -> Detections:
        """Return the detections at or above their class's threshold, which are those that a map shows."""
        return detections[
            detections.scores >= np.array(self.metadata.display_thresholds, np.float32)[detections.labels]
        ]

    def open(self, image: Any, name: str | None = None) -> OpenScene:
        """Open an image for ``detect_scenes``."""
        return open_scene(image, self.metadata.imagery, name)

    def detect_scenes(
        self, scenes: Iterable[OpenScene], settings: PredictSettings | None = None, labels: list[int] | None = None
    ) -> Iterator[Detections | InputError]:
        """Yield each scene's detections, or the error that reading it raised. A batch may span several scenes."""
        settings = settings or self.metadata.predict
        unfinished: deque[_SceneResult] = deque()
        batch: list[tuple[_SceneResult, Window]] = []
        for scene in scenes:
            unfinished.append(result := _SceneResult(scene))
            for window in self._read_windows(result):
                if batch and batch[0][1].pixels.shape != window.pixels.shape:
                    self._run_batch(batch, settings, labels)
                batch.append((result, window))
                if len(batch) == self.batch_size:
                    self._run_batch(batch, settings, labels)
            if len(unfinished) > self.batch_size:  # scenes with no window must not accumulate in memory
                self._run_batch(batch, settings, labels)
            while unfinished and not (batch and batch[0][0] is unfinished[0]):
                yield self._merge(unfinished.popleft(), settings)
        self._run_batch(batch, settings, labels)
        yield from (self._merge(result, settings) for result in unfinished)

    def _read_windows(self, result: _SceneResult) -> Iterator[Window]:
        try:
            yield from read_windows(result.scene, self.metadata.windows)
        except InputError as error:  # a large file's damage shows only in its windows
            result.error = error

    def _run_batch(
        self, batch: list[tuple[_SceneResult, Window]], settings: PredictSettings, labels: list[int] | None
    ) -> None:
        """Add the detections to each window's scene, and empty the batch."""
        for transform in list_transforms(settings.flips, settings.turns) if batch else ():
            pixels = transform.apply(np.stack([window.pixels for _, window in batch]))
            for (result, window), candidates in zip(batch, self._predict(pixels, settings), strict=True):
                keep = candidates.scores > settings.score
                candidates = candidates[keep if labels is None else keep & np.isin(candidates.labels, labels)]
                detections = suppress_duplicates(candidates, settings)[: settings.most_per_window]
                detections.boxes = transform.invert_boxes(detections.boxes, *pixels.shape[1:3])
                if settings.merge == "whole":
                    detections = drop_truncated(detections, window.extent, result.scene, self.metadata.windows)
                detections.boxes = map_to_scene(
                    detections.boxes, window.extent, result.scene, self.metadata.windows.size
                )
                result.parts.append(detections)
        batch.clear()

    def _predict(self, pixels: np.ndarray, settings: PredictSettings) -> list[Detections]:
        outputs, class_count = self.backend.predict(pixels, settings), len(self.metadata.classes)
        outputs = [] if isinstance(outputs, Detections) else list(outputs)
        if len(outputs) != len(pixels) or not all(isinstance(output, Detections) for output in outputs):
            types = [type(output).__name__ for output in outputs]
            raise TypeError(f"the model must return one Detections for each of {len(pixels)} windows, got {types}")
        for output in outputs:
            if len(output) and not 0 <= output.labels.min() <= output.labels.max() < class_count:
                raise ValueError(
                    f"labels must be from 0 to {class_count - 1}, but the model returned {np.unique(output.labels)}"
                )
        return outputs

    def _merge(self, result: _SceneResult, settings: PredictSettings) -> Detections | InputError:
        if result.error:
            return result.error
        detections = undo_stretch(suppress_duplicates(Detections.concatenate(result.parts), settings), result.scene)
        return replace(detections, classes=self.metadata.classes, source=result.scene.source)

    def _get_labels(self, classes: Iterable[str | int]) -> list[int]:
        labels = {normalize_class_name(name): label for label, name in enumerate(self.classes)}
        selected = []
        for item in [classes] if isinstance(classes, str) else classes:
            label = labels.get(normalize_class_name(item)) if isinstance(item, str) else item
            if label is None or label not in range(len(self.classes)):
                raise InputError(f"the detector has no class {item!r}: {suggest_name(str(item), self.classes)}")
            selected.append(label)
        return selected
