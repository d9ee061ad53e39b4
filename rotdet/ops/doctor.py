"""Describes the installation, and checks each op on each device against analytic values."""

import math
import platform
from collections.abc import Iterator
from importlib import metadata

import torch
from torch import Tensor

from rotdet import ops
from rotdet.geometry import native
from rotdet.ops.dispatch import has_kernels

_PACKAGES = ("rotdet", "torch", "torchvision", "timm", "numpy", "ray", "mlflow", "dvc")


def run_known_cases(device: str) -> Iterator[tuple[str, Tensor, list[float]]]:
    """Yield each op's name, its actual output and the expected values."""

    def create_tensor(values: object) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=device)

    # A square, rotated by 45 degrees (the intersection is a regular octagon), and shifted by half its width.
    boxes = create_tensor([[0, 0, 2, 2, 0], [0, 0, 2, 2, math.pi / 4], [1, 0, 2, 2, 0]]).requires_grad_()
    quads = create_tensor([[0, 0, 2, 0, 2, 2, 0, 2], [0, 0, 2, 0, 0.5, 0.5, 0, 2]])
    yield "box_iou_rotated", ops.box_iou_rotated(boxes[:1], boxes), [1, math.sqrt(0.5), 1 / 3]
    overlap = ops.box_iou_rotated(create_tensor([[0, 0, 2, 4, 0]]), boxes[2:], aligned=True)
    yield "box_iou_rotated backward", torch.autograd.grad(overlap.sum(), boxes)[0][2, 0], [-0.24]
    yield "quad_iou", ops.quad_iou(quads[:1], quads), [1, 1 / 4]
    yield "nms_rotated", ops.nms_rotated(boxes, create_tensor([0.9, 0.8, 0.7]), 0.5), [0, 2]
    yield "nms_quads", ops.nms_quads(quads, create_tensor([0.5, 0.9]), 0.2), [1]
    yield "assign_max_iou", ops.assign_max_iou(boxes, boxes[:1]), [0, 0, ops.BACKGROUND]

    # Channel c holds x + 10 c; bilinear interpolation of a linear function is exact.
    ramp = (torch.arange(8.0) + 10 * torch.arange(8.0).view(1, 8, 1, 1)).repeat(1, 1, 8, 1).to(device).requires_grad_()
    roi, anchors = create_tensor([[0, 4, 4, 2, 2, math.pi / 2]]), create_tensor([3.5, 4, 3, 3, 1]).repeat(1, 8, 8, 1)
    outputs = {
        "align_conv": (
            ops.align_conv(ramp, anchors, ramp.new_ones(1, 8, 3, 3), 1)[0, 0, 0, :1],
            [9 * (8 * 3.5 + 280)],
            72,
        ),
        "roi_align_rotated": (ops.roi_align_rotated(ramp, roi, 1, 1), [3.5 + 10 * c for c in range(8)], 8),
        "riroi_align": (ops.riroi_align(ramp, roi, 1, 1), [3.5 + 10 * ((c - 2) % 8) for c in range(8)], 8),
    }
    for name, (output, expected, total_weight) in outputs.items():
        yield name, output, expected
        yield f"{name} backward", torch.autograd.grad(output.sum(), ramp)[0].sum(), [total_weight]


def check_installation() -> bool:
    """Print the versions, devices and results, and return True if every op is correct."""
    print(f"Python {platform.python_version()} on {platform.platform()}")
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    print(", ".join(f"{name} {installed.get(name, 'not installed')}" for name in _PACKAGES))
    cuda = native.load_cuda_kernels()
    print(f"CPU kernels: {native.load_cpu_kernels().path}")
    print(f"CUDA kernels: {cuda.path if cuda else 'not built (nvcc was not found)'}")
    devices = {"cpu": f"{torch.get_num_threads()} threads"}
    devices |= {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    devices |= {"mps": "Apple GPU"} if torch.backends.mps.is_available() else {}
    all_correct = True
    for device, description in devices.items():
        print(f"{device} ({description}){'' if has_kernels(torch.device(device)) else ', by way of the CPU'}")
        try:
            for name, actual, expected in run_known_cases(device):
                values = actual.detach().flatten().tolist()
                is_correct = len(values) == len(expected) and all(
                    math.isclose(value, expected_value, rel_tol=1e-3, abs_tol=1e-4)
                    for value, expected_value in zip(values, expected, strict=True)
                )
                print(f"  {name}: ok" if is_correct else f"  {name}: WRONG, {values} instead of {expected}")
                all_correct &= is_correct
        except RuntimeError as error:
            print(f"  FAILED: {error}")
            all_correct = False
    return all_correct
