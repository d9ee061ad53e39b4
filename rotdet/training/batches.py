"""The samples of each step. They follow from the seed and the step alone, whatever the number of workers."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from rotdet.config.training import TrainSettings
from rotdet.models.batches import Targets, pad_targets


class Sample(NamedTuple):
    """One tile with its objects."""

    pixels: Tensor  # (H, W, 3) uint8
    boxes: Tensor  # (N, 5)
    labels: Tensor  # (N,); -1 marks a region to ignore


class Samples(Protocol):
    """A data set of tiles of one size."""

    def __len__(self) -> int: ...

    def get_name(self, index: int) -> str:
        """Return the sample's name, for messages."""

    def load_sample(self, index: int, seed: Sequence[int]) -> Sample:
        """Return the sample with the augmentation that the seed determines."""


class MicroBatch(NamedTuple):
    """Stacked tiles with padded targets."""

    pixels: Tensor  # (B, H, W, 3) uint8
    targets: Targets


def collate_samples(samples: Sequence[Sample]) -> MicroBatch:
    """Stack samples of one size."""
    targets = pad_targets([{"boxes": sample.boxes, "labels": sample.labels} for sample in samples])
    return MicroBatch(torch.stack([sample.pixels for sample in samples]), targets)


def count_steps(sample_count: int, settings: TrainSettings) -> int:
    """Return the length of a run."""
    return settings.steps or settings.epochs * math.ceil(sample_count / settings.batch_size)


class MicroBatches(Dataset[MicroBatch]):
    """Indexed by the step and the index of the micro-batch. An epoch's last step is filled from its first."""

    def __init__(self, samples: Samples, settings: TrainSettings) -> None:
        self.samples, self.settings = samples, settings
        self.steps_per_epoch = math.ceil(len(samples) / settings.batch_size)
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def get_indices(self, step: int) -> list[int]:
        """Return the indices of the samples in a step."""
        epoch, offset = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._order = np.random.default_rng([self.settings.seed, 0, epoch]).permutation(len(self.samples))
        size = self.settings.batch_size
        return self._order.take(range(offset * size, (offset + 1) * size), mode="wrap").tolist()

    def __getitem__(self, key: tuple[int, int]) -> MicroBatch:
        step, index = key
        indices, size, seed = self.get_indices(step), self.settings.micro_batch, self.settings.seed
        slots = range(index * size, (index + 1) * size)
        return collate_samples([self.samples.load_sample(indices[slot], (seed, 1, step, slot)) for slot in slots])
