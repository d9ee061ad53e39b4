"""The back end for a DetectionModel."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from rotdet.config.prediction import PredictSettings
from rotdet.inference.backends import Backend
from rotdet.models.base import DetectionModel
from rotdet.models.weights import Weights
from rotdet.nn.devices import create_autocast_context, select_device
from rotdet.nn.folding import optimize_for_inference
from rotdet.structures.detections import Detections
from rotdet.structures.metadata import ModelMetadata
from rotdet.utils.memory import release_freed_memory


class TorchBackend(Backend):
    """Runs an optimized copy of the model as it is now, on the same device."""

    def __init__(self, model: DetectionModel) -> None:
        self.model, self.device = optimize_for_inference(model), model.mean.device
        if self.device.type == "cpu":  # a batch is no faster there, and would make a result depend on its neighbors
            self.batch_size = 1

    @torch.no_grad()
    def predict(self, windows: np.ndarray, settings: PredictSettings) -> list[Detections]:
        """See ``Backend.predict``."""
        images = torch.from_numpy(windows).to(self.device).permute(0, 3, 1, 2) / 255
        with create_autocast_context(self.device, settings.mixed_precision):
            candidates = self.model.predict_candidates(images, settings.most_per_window)
        return list(map(Detections, *(column.cpu().numpy() for column in candidates)))


def load_backend(
    path: Path, device: str | torch.device | None, plugins: Sequence[str | Path]
) -> tuple[Backend, ModelMetadata]:
    """Load a weight file onto the device, by default a GPU if there is one."""
    device, weights = select_device(device), Weights.load(path, plugins)
    backend, metadata = TorchBackend(weights.model.to(device)), weights.metadata
    del weights
    release_freed_memory()
    return backend, metadata
