"""The benchmarks' shared inputs, timers and table formatting."""

import math
import re
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np

THREADS = 2


def measure_median_seconds(call, budget_seconds=1.5, synchronize=lambda: None):
    """Return the median time after a warm-up, and the result. If only two calls fit the budget, use the faster one."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < budget_seconds and len(times) < 200):
        start = time.perf_counter()
        result = call()
        synchronize()
        times.append(time.perf_counter() - start)
    return (statistics.median(times[1:]) if len(times) > 2 else min(times)), result


def time_calls(calls):
    """Return {name: (median seconds, result as an array)} for a mapping of functions."""
    timed = {name: measure_median_seconds(call) for name, call in calls.items()}
    return {name: (seconds, np.asarray(result)) for name, (seconds, result) in timed.items()}


def time_passes(calls, parameters):
    """Return {"forward" or "backward": {name: (seconds, arrays)}}. Gradients are with respect to parameters."""
    import torch

    for parameter in parameters:
        parameter.requires_grad_()
    results = {"forward": {}, "backward": {}}
    for name, call in calls.items():
        seconds, output = measure_median_seconds(torch.no_grad()(call))
        results["forward"][name] = seconds, [output.numpy()]
        upstream = np.random.default_rng(0).standard_normal(output.shape, np.float32)
        gradient = torch.empty_like(output).copy_(torch.from_numpy(upstream))
        seconds, gradients = measure_median_seconds(
            partial(torch.autograd.grad, call(), parameters, gradient, retain_graph=True)
        )
        results["backward"][name] = seconds, [value.numpy() for value in gradients]
    return results


def print_speedup(work, seconds, peer_seconds):
    """Print a row with the ratio to the fastest of peer_seconds, a mapping by name."""
    names = sorted(peer_seconds, key=peer_seconds.get)
    peer_times = ", ".join(f"{name} {format_duration(peer_seconds[name])}" for name in names)
    print_row(work, format_duration(seconds), f"**{peer_seconds[names[0]] / seconds:.1f}x**", peer_times)


def time_model_call(call):
    """Return the fastest time, the process's peak memory in GB, and the first result.

    call runs for six seconds and at least twice, or once if that takes over half a minute.
    """
    times, results = [], []
    while sum(times) < 6 or (len(times) < 2 and times[0] < 30):
        start = time.perf_counter()
        results.append(call())
        times.append(time.perf_counter() - start)
    return min(times), read_peak_memory_gb(), results[0]


def read_peak_memory_gb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def format_duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1e3 * seconds:.3g} ms"


def generate_boxes(count, extent=1024, size_range=(10, 100), seed=0):
    """Return boxes with aspect ratios up to 5 and any angle, uniformly distributed over a square of size extent."""
    rng = np.random.default_rng(seed)
    length = np.exp(rng.uniform(*np.log(size_range), count))
    columns = (
        *rng.uniform(0, extent, (2, count)),
        length,
        length / rng.uniform(1, 5, count),
        rng.uniform(-1.57, 1.57, count),
    )
    return np.stack(columns, axis=1).astype(np.float32)


def generate_detections(count, seed=0):
    """Return boxes and distinct scores like a detector's: ten boxes near each of 200 objects per 1024 x 1024."""
    rng = np.random.default_rng(seed)
    boxes = np.repeat(generate_boxes(count // 10, 1024 * math.sqrt(count / 2000), (20, 100), seed), 10, axis=0)
    boxes += rng.normal(0, 0.08, boxes.shape) * np.column_stack([boxes[:, [3, 3, 2, 3]], np.ones(count)])
    return rng.permutation(boxes), (rng.permutation(count) + 1).astype(np.float32) / count


def create_anchors(size=1024):
    """Return S2A-Net's anchors, of which there are 21,824 for a size of 1024."""
    cells = [
        (x, y, 4 * s, 4 * s, 0) for s in (8, 16, 32, 64, 128) for y in range(0, size, s) for x in range(0, size, s)
    ]
    return np.array(cells, np.float32)


def generate_refined_anchors(size, stride):
    """Return boxes (1, size, size, 5) of about an anchor's size, near their cells."""
    boxes = generate_boxes(size * size, stride, (2 * stride, 8 * stride))
    boxes[:, :2] += create_anchors(size * 8)[: size * size, :2] * stride / 8
    return boxes.reshape(1, size, size, 5)


def generate_rois(count=512):
    """Return RoIs (count, 6) on one 1024 x 1024 image, with sizes that are pooled at stride 4."""
    return np.insert(generate_boxes(count, size_range=(16, 160)), 0, 0, axis=1)


def compute_deformable_offsets(boxes, stride):
    """Return the offsets (B, 18, H, W) with which a deformable convolution equals AlignConv on boxes (B, H, W, 5)."""
    import torch

    x, y, w, h, angle = boxes[..., None].unbind(-2)
    row, column = torch.cartesian_prod(*[torch.arange(-1.0, 2, device=boxes.device)] * 2).T
    u, v = column * w / 3, row * h / 3
    rows, columns = (torch.arange(size, device=boxes.device) for size in boxes.shape[1:3])
    dx = (x + u * angle.cos() - v * angle.sin()) / stride - columns[:, None] - column
    dy = (y + u * angle.sin() + v * angle.cos()) / stride - rows[:, None, None] - row
    return torch.stack([dy, dx], dim=-1).flatten(-2).permute(0, 3, 1, 2).contiguous()
