"""Back ends: functions from RGB uint8 windows (B, H, W, 3) to each window's candidates, before NMS.

Each runtime has a module here that is imported only when it is used.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from rotdet.config.prediction import PredictSettings
from rotdet.structures.detections import Detections
from rotdet.structures.metadata import ModelMetadata
from rotdet.utils.errors import InputError, suggest_name
from rotdet.utils.package import require_module

_SUFFIX_BY_BACKEND = {"torch": ".safetensors", "onnxruntime": ".onnx"}


class Backend:
    """Runs a function that the user supplies. Subclasses run a model file."""

    batch_size = 8

    def __init__(self, function: Callable[[np.ndarray], Sequence[Detections]]) -> None:
        self.function = function

    def predict(self, windows: np.ndarray, settings: PredictSettings) -> Sequence[Detections]:
        """Return the candidates of each window, in its pixels."""
        return self.function(windows)


def create_backend(model: Any) -> Backend:
    """Wrap a DetectionModel or a function."""
    if isinstance(model, Backend):
        return model
    if hasattr(model, "predict_candidates"):
        return import_module(f"{__name__}.torch").TorchBackend(model)
    if not callable(model):
        raise TypeError(f"expected a model or a function, got {type(model).__name__}; for a file, use Detector.load")
    return Backend(model)


def load_backend(path: Path, name: str, device: Any, plugins: Sequence[str | Path]) -> tuple[Backend, ModelMetadata]:
    """Open a weight file or an exported model with the named runtime, or with "auto" the one that its suffix needs."""
    required = "onnxruntime" if path.suffix.lower() == ".onnx" else "torch"
    if name not in ("auto", *_SUFFIX_BY_BACKEND):
        raise InputError(f"{name} is not a back end: {suggest_name(name, ['auto', *_SUFFIX_BY_BACKEND])}")
    if name not in ("auto", required):
        raise InputError(f"the back end {name} runs {_SUFFIX_BY_BACKEND[name]} files, and {path} needs {required}")
    require_module(required, f"predicting with {path.name}")
    return import_module(f"{__name__}.{required}").load_backend(path, device, plugins)
