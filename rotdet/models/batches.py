"""The static-shape tensors that go into and come out of a model."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MIN_PADDED_COUNT, _PADDING_GROWTH = 16, 4  # five sizes, and so five compilations, cover 4,096 objects


class Targets(NamedTuple):
    """The objects of a batch, padded to one count M. A padded box is all zeros, so it overlaps nothing."""

    boxes: Tensor  # (B, M, 5) float32
    labels: Tensor  # (B, M) int64; -1 marks a region to ignore, and padding
    mask: Tensor  # (B, M) bool; False for padding


class Candidates(NamedTuple):
    """A fixed number K of decoded boxes for each image, before the score threshold and NMS, in any order."""

    boxes: Tensor  # (B, K, 5)
    scores: Tensor  # (B, K), from 0 to 1
    labels: Tensor  # (B, K) int64


def pad_targets(targets: Sequence[Mapping[str, Tensor]]) -> Targets:
    """Stack torchvision-style targets, [{"boxes": (N, 5), "labels": (N,)}], with M rounded up to 16 * 4^k."""
    count = _MIN_PADDED_COUNT
    while count < max(len(target["labels"]) for target in targets):
        count *= _PADDING_GROWTH
    boxes = targets[0]["boxes"].new_zeros((len(targets), count, 5), dtype=torch.float32)
    labels = boxes.new_full(boxes.shape[:2], -1, dtype=torch.int64)
    mask = torch.zeros_like(labels, dtype=torch.bool)
    for index, target in enumerate(targets):
        object_count = len(target["labels"])
        if target["boxes"].shape != (object_count, 5) and (object_count or target["boxes"].numel()):
            raise ValueError(f"targets[{index}] has {object_count} labels, but boxes {tuple(target['boxes'].shape)}")
        boxes[index, :object_count] = target["boxes"].reshape(-1, 5)
        labels[index, :object_count] = target["labels"]
        mask[index, :object_count] = True
    return Targets(boxes, labels, mask)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select rows in each image: values (B, N, D) and indices (B, K) give (B, K, D)."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))
