"""The training loop converges in a process group and resumes: with bfloat16 and NCCL on a GPU, or on the CPU."""

import numpy as np
import pytest
import torch
from helpers import TINY_SETTINGS, GeneratedSamples, create_tiny_model
from torch import distributed as dist

from rotdet import Detector, geometry
from rotdet.config.training import TrainSettings
from rotdet.training.loop import TrainingLoop
from rotdet.utils.storage import StorageDirectory

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Interrupted(Exception):
    pass


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("name", TINY_SETTINGS)
def test_model_overfits_four_tiles_across_a_resume(name, process_group, tmp_path):
    samples, reported, directory = GeneratedSamples(4), [], StorageDirectory(str(tmp_path))
    settings = TrainSettings(
        steps=400, batch_size=2, optimizer="adamw", lr=3e-3, warmup_steps=20, schedule="cosine", validations=4
    )

    def interrupt(row):
        if row["step"] == 120:
            raise Interrupted

    with pytest.raises(Interrupted):
        TrainingLoop(create_tiny_model(name).to(DEVICE), samples, settings, directory, report=interrupt).run()
    model = create_tiny_model(name, seed=1).to(DEVICE)
    progress = TrainingLoop(model, samples, settings, directory, report=reported.append).run()
    assert reported[0]["step"] == 110 and progress.skipped == 0

    detector, matched = Detector(model, score=0.3), []
    for pixels, scene in samples.scenes:
        detections = detector(pixels)
        hits = (geometry.iou(scene.quads, detections.quads) > 0.5) & (scene.labels[:, None] == detections.labels)
        matched += [*hits.any(axis=1), *hits.any(axis=0)]
    assert len(matched) >= 8 and np.mean(matched) >= 0.8
