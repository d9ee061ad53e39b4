"""Assignment by the distance between boxes as Gaussians."""

import torch
from torch import Tensor

from rotdet.models.batches import Targets
from rotdet.models.losses.boxes import compute_gaussian_distance
from rotdet.ops import BACKGROUND

_CHUNK_SIZE = 64  # targets in one distance matrix, which bounds its memory
_MAX_DISTANCE = 5.0  # two Gaussians this far apart overlap by under 1%, so a label outside the image gets no anchor


def assign_nearest(anchors: Tensor, targets: Targets, count: int) -> Tensor:
    """Assign to each target its count nearest anchors, however small or thin it is.

    An anchor that two targets select goes to the one that ranks it higher, so each keeps its nearest anchor.
    """
    boxes = targets.boxes
    if boxes.is_cpu and not torch.compiler.is_compiling():  # skipping the padding costs no synchronization here
        boxes = boxes[:, : max(int(targets.mask.sum(dim=1).max()), 1)]
    nearest = [
        compute_gaussian_distance(chunk[:, :, None], anchors[:, None]).topk(min(count, anchors.shape[1]), largest=False)
        for chunk in boxes.split(_CHUNK_SIZE, dim=1)
    ]
    # Ordered by rank and then by target, so that the lowest position wins an anchor.
    distances, selected = (torch.cat(column, dim=1).mT.flatten(1) for column in zip(*nearest, strict=True))
    unassigned = selected.shape[1]
    positions = torch.where(distances < _MAX_DISTANCE, torch.arange(unassigned, device=selected.device), unassigned)
    winners = selected.new_full(anchors.shape[:2], unassigned).scatter_reduce(1, selected, positions, "amin")
    return torch.where(winners < unassigned, winners % boxes.shape[1], BACKGROUND)
