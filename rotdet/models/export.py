"""Writes a model's ``predict_candidates`` as ONNX, in standard operators only."""

import json
import logging
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from onnxscript import opset18
from torch import Tensor, nn

from rotdet.models.base import DetectionModel
from rotdet.nn import DeformConv
from rotdet.nn.folding import optimize_for_inference
from rotdet.ops.portable import get_decompositions
from rotdet.structures.metadata import ONNX_METADATA_KEY, ONNX_VERSION, ModelMetadata
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError


class _SingleImageModel(nn.Module):
    """Maps an image (1, 3, H, W) in 0..1 to boxes (K, 5), scores (K,) and labels (K,)."""

    def __init__(self, model: DetectionModel, max_count: int) -> None:
        super().__init__()
        self.model, self.max_count = model, max_count

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        return tuple(column[0] for column in self.model.predict_candidates(image, self.max_count))


def _translate_nms(boxes: Any, threshold: float) -> Any:
    """Express ``ops.nms_horizontal_mask`` with ONNX's NonMaxSuppression."""
    op: Any = opset18
    group_count, box_count = boxes.shape[:2]
    ranks = op.Constant(value_floats=[float(rank) for rank in range(box_count, 0, -1)])
    scores = op.Expand(ranks, op.Constant(value_ints=[group_count, 1, box_count]))
    limits = op.Constant(value_ints=[box_count]), op.Constant(value_floats=[threshold])
    kept = op.Gather(
        op.NonMaxSuppression(boxes, scores, *limits, center_point_box=1), op.Constant(value_ints=[0, 2]), axis=1
    )
    zeros = op.ConstantOfShape(op.Constant(value_ints=[group_count, box_count]))
    ones = op.Expand(op.Constant(value_float=1.0), op.Shape(kept, end=1))
    return op.Greater(op.ScatterND(zeros, kept, ones), zeros)


def export_onnx(model: DetectionModel, metadata: ModelMetadata, destination: Path) -> None:
    """Export for square images of the metadata's window size. The ONNX metadata key "rotdet" holds it as JSON."""
    if any(isinstance(layer, DeformConv) for layer in model.modules()):
        raise InputError("a model with acl: deform cannot be exported")
    network = _SingleImageModel(optimize_for_inference(model).cpu(), metadata.predict.most_per_window).eval()
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.export.export(network, (torch.zeros(1, 3, metadata.windows.size, metadata.windows.size),))
        program = torch.onnx.export(
            traced.run_decompositions(get_decompositions()),
            input_names=["image"],
            output_names=["boxes", "scores", "labels"],
            opset_version=18,
            custom_translation_table={torch.ops.rotdet.nms_horizontal_mask.default: _translate_nms},
            verbose=False,
        )
    assert program is not None
    options = replace(metadata, thresholds=metadata.display_thresholds).get_options()
    header = {"version": ONNX_VERSION, "classes": metadata.classes, **options}
    program.model.metadata_props[ONNX_METADATA_KEY] = json.dumps(header)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    write_atomically(destination, program.model_proto.SerializeToString())
