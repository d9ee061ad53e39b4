"""A short training run. It is a separate module so that worker processes can import it."""

import os
import sys

import torch
from helpers import GeneratedSamples, create_tiny_model
from torch import distributed as dist

from rotdet.config.training import TrainSettings
from rotdet.training.loop import TrainingLoop
from rotdet.utils.storage import StorageDirectory

SHORT_SETTINGS = TrainSettings(steps=6, batch_size=2, micro_batch=1, warmup_steps=2, validations=3)


class PartlyEmptySamples(GeneratedSamples):
    def load_sample(self, index, seed):
        sample = super().load_sample(index, seed)
        return sample._replace(boxes=sample.boxes[:0], labels=sample.labels[:0]) if index % 2 else sample


def train_briefly(directory, name="s2anet", settings=SHORT_SETTINGS, **options):
    model = create_tiny_model(name)
    TrainingLoop(model, PartlyEmptySamples(4, 128), settings, StorageDirectory(str(directory)), **options).run()
    return model.state_dict()


def run_one_of_two_workers(rank, directory, name):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{directory}/group", world_size=2, rank=rank)
    torch.save(train_briefly(directory / "two", name), directory / f"{rank}.pt")
