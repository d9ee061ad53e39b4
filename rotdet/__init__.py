"""Oriented object detection in aerial images.

A box is ``(cx, cy, w, h, angle)`` in pixels and radians, with y down: side w runs along
``(cos angle, sin angle)``, so a positive angle rotates clockwise on screen.
"""

from typing import TYPE_CHECKING

from rotdet.utils.lazy import create_lazy_getattr

if TYPE_CHECKING:
    from rotdet import geometry, models, nn, ops
    from rotdet.api.evaluation import evaluate
    from rotdet.api.training import TrainingResult, train
    from rotdet.inference.detector import Detector
    from rotdet.structures.detections import Detections
    from rotdet.structures.metadata import ModelMetadata
    from rotdet.utils.errors import InputError

__version__ = "0.2.0"
__all__ = [
    "Detections",
    "Detector",
    "InputError",
    "ModelMetadata",
    "TrainingResult",
    "evaluate",
    "geometry",
    "models",
    "nn",
    "ops",
    "train",
]
__getattr__ = create_lazy_getattr(
    __name__,
    {
        "Detections": "structures.detections",
        "Detector": "inference.detector",
        "InputError": "utils.errors",
        "ModelMetadata": "structures.metadata",
        "TrainingResult": "api.training",
        "evaluate": "api.evaluation",
        "train": "api.training",
        **{name: name for name in ("geometry", "models", "nn", "ops")},
    },
)
