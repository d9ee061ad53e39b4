"""A training step on a GPU does not synchronize, and matches the CPU's losses, also when compiled."""

import pytest
import torch
from helpers import TINY_SETTINGS, GeneratedSamples, assert_close, create_tiny_model, needs_gpu

from rotdet.config.training import TrainSettings
from rotdet.training.batches import MicroBatch, collate_samples
from rotdet.training.step import TrainingStep

pytestmark = needs_gpu
MODELS = [
    *((name, {}) for name in TINY_SETTINGS),
    ("s2anet", {"box_loss": "iou"}),
    ("s2anet", {"angles": "continuous", "nearest_anchors": 6, "class_loss": "quality", "box_loss": "gaussian"}),
]


def create_batch():
    samples = GeneratedSamples(2)
    pixels, targets = collate_samples([samples.load_sample(index, [0]) for index in range(2)])
    return MicroBatch(pixels.pin_memory(), type(targets)(*(tensor.pin_memory() for tensor in targets)))


def create_step(name, settings, device, compiled=False, mixed_precision=False):
    train_settings = TrainSettings(batch_size=2, micro_batch=2, mixed_precision=mixed_precision)
    return TrainingStep(create_tiny_model(name, **settings).to(device), train_settings, compiled)


@pytest.mark.parametrize(("name", "settings"), MODELS, ids=str)
def test_step_does_not_synchronize(name, settings):
    step, batch = create_step(name, settings, "cuda", mixed_precision=True), create_batch()
    step.run(0, 1e-3, [(0, batch)])
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = step.run(1, 1e-3, [(0, batch)])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert metrics["loss"].isfinite() and not metrics["skipped"]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("name", "settings"), MODELS, ids=str)
def test_step_matches_cpu_loss_and_gradient_norm(name, settings, compiled):
    torch.compiler.reset()
    steps = create_step(name, settings, "cuda", compiled), create_step(name, settings, "cpu")
    actual, expected = (step.run(0, 1e-3, [(0, create_batch())]) for step in steps)
    for key in ("loss", "grad_norm"):
        assert_close(actual[key], expected[key], rtol=0.3 if name == "redet" else 0.02)  # ReDet's random samples differ
