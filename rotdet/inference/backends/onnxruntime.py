"""The back end for an exported model. It does not need torch."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from rotdet.config.prediction import PredictSettings
from rotdet.data.raster.images import FILL
from rotdet.inference.backends import Backend
from rotdet.structures.detections import Detections
from rotdet.structures.metadata import ONNX_METADATA_KEY, ONNX_VERSION, ModelMetadata
from rotdet.utils.errors import InputError, check_version
from rotdet.utils.parallel import get_cpu_count


class OnnxRuntimeBackend(Backend):
    """Runs the graph on the CPU, one window at a time, padded to the graph's fixed size."""

    batch_size = 1

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self.session, self.size = session, session.get_inputs()[0].shape[2]

    def predict(self, windows: np.ndarray, settings: PredictSettings) -> list[Detections]:
        """See ``Backend.predict``."""
        height, width = windows.shape[1:3]
        if max(height, width) > self.size:
            raise InputError(f"the model was exported for the size {self.size}, and cannot take {max(height, width)}")
        results = []
        for window in windows:
            image = np.empty((1, 3, self.size, self.size), np.float32)
            if min(height, width) < self.size:
                image[0] = np.reshape(FILL, (3, 1, 1))
            image[0, :, :height, :width] = window.transpose(2, 0, 1)
            image /= 255
            boxes, scores, labels = self.session.run(None, {"image": image})
            boxes[:, :2] = np.minimum(boxes[:, :2], (width - 1, height - 1))
            results.append(Detections(boxes, scores, labels))
        return results


def load_backend(path: Path, device: object, plugins: Sequence[str | Path]) -> tuple[Backend, ModelMetadata]:
    """Load a file that `rotdet export` wrote."""
    if device not in (None, "auto", "cpu") or plugins:
        raise InputError(f"{path} is an exported model, which runs on the CPU and takes no device or plug-ins")
    options, content = onnxruntime.SessionOptions(), path.read_bytes()
    options.intra_op_num_threads = get_cpu_count()
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        header = json.loads(session.get_modelmeta().custom_metadata_map[ONNX_METADATA_KEY])
    except Exception as error:  # ONNX Runtime's errors have no common base class
        raise InputError(f"{path} is not a model that `rotdet export` wrote ({error})") from error
    check_version(path, header.pop("version"), ONNX_VERSION)
    backend = OnnxRuntimeBackend(session)
    return backend, ModelMetadata.from_options(**header | {"size": backend.size})
