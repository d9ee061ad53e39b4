"""Random sampling of the anchors or proposals that a two-stage detector trains on."""

import torch
from torch import Tensor

from rotdet.ops import BACKGROUND


def sample_anchors(classes: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Sample positives up to positive_fraction of count, and background for the rest, from classes (B, N).

    Returns the indices (B, K), and a mask (B, K) that is False where an image has too few anchors.
    """
    noise, anchor_count = torch.rand(classes.shape, device=classes.device), classes.shape[1]
    priority = torch.where(classes == BACKGROUND, noise, -1)
    values, positives = torch.where(classes >= 0, noise, -1).topk(min(int(count * positive_fraction), anchor_count))
    priority = priority.scatter(1, positives, torch.where(values >= 0, 2, priority.gather(1, positives)))
    values, indices = priority.topk(min(count, anchor_count))
    return indices, values >= 0
