"""Measures a detector's parameters, FLOPs and latency."""

import statistics
import time
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from rotdet.inference.detector import Detector
from rotdet.models.weights import Weights


def _count_convolution_flops(weight_shape: torch.Size, out_shape: torch.Size) -> int:
    return 2 * out_shape.numel() * weight_shape[1:].numel()


def measure_costs(weights: Weights, pixels: np.ndarray, device: str, timed: bool) -> dict[str, Any]:
    """Return the parameter count, the FLOPs (two for a multiply-add) and the median latency of one window."""
    detector = Detector(weights.model.to(device), size=max(pixels.shape))
    formulas = {
        torch.ops.rotdet.align_conv: lambda x, anchors, weight, *_, out_shape: _count_convolution_flops(
            weight, out_shape
        ),
        torch.ops.torchvision.deform_conv2d: lambda x, weight, *_, out_shape: _count_convolution_flops(
            weight, out_shape
        ),
    }
    # The arithmetic of plain convolutions, as papers count it.
    with (
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
        FlopCounterMode(display=False, custom_mapping=formulas) as counter,
    ):
        detector(pixels)
    times: list[float] = []
    while timed and (len(times) < 5 or sum(times) < 0.3):
        start = time.perf_counter()
        detector(pixels)
        times.append(time.perf_counter() - start)
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    return {
        "parameters": sum(parameter.numel() for parameter in weights.model.parameters()),
        "gflops": counter.get_total_flops() / 1e9,
        "latency_ms": 1e3 * statistics.median(times) if timed else None,
        "method": f"one {pixels.shape[1]} x {pixels.shape[0]} tile on {hardware}",
    }
