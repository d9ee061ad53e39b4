"""Runs an assigner on a batch, and looks up each anchor's class and box."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rotdet.config.model import CommonSettings
from rotdet.models.batches import Targets, gather_rows
from rotdet.models.plugins import bind_plugin, check_output_shape, has_parameter
from rotdet.ops import BACKGROUND, IGNORED, assign_max_iou


class Predictions(NamedTuple):
    """The head's current, detached output for each anchor, for assigners that depend on it."""

    scores: Tensor  # (B, N, classes), from 0 to 1
    boxes: Tensor  # (B, N, 5)


class Matches(NamedTuple):
    """The result of assignment."""

    classes: Tensor  # (B, N): a label, BACKGROUND or IGNORED
    indices: Tensor  # (B, N): the row of the targets, where classes >= 0

    def select(self, rows: Tensor) -> "Matches":
        """Return the matches of the anchors that rows (B, K) lists."""
        return Matches(self.classes.gather(1, rows), self.indices.gather(1, rows))

    def gather_boxes(self, target_boxes: Tensor, anchors: Tensor) -> Tensor:
        """Return (B, N, 5): each positive anchor's target box. Any other anchor gets itself, whose deltas are 0."""
        return torch.where(self.classes[..., None] >= 0, gather_rows(target_boxes, self.indices), anchors)


def assign_by_iou(anchors: Tensor, targets: Targets, positive: float, negative: float, rescue: float | None) -> Tensor:
    """The assigner of the papers; see ``ops.assign_max_iou``."""
    return assign_max_iou(anchors, targets.boxes, positive, negative, rescue)


class Matcher:
    """Wraps an assigner, ``(anchors (B, N, 5), targets) -> (B, N)``: a row of the targets, BACKGROUND or IGNORED.

    An assigner that has a parameter named ``predictions`` also receives the head's ``Predictions``.
    """

    def __init__(self, assigner: Callable[..., Tensor], name: str = "the assigner") -> None:
        self.assigner, self.name = assigner, name
        self.needs_predictions = has_parameter(assigner, "predictions")

    @classmethod
    def from_settings(cls, settings: CommonSettings, default: Callable[..., Tensor]) -> "Matcher":
        """Wrap the plug-in that model.assigner names, or default."""
        if settings.assigner is None:
            return cls(default)
        return cls(bind_plugin(settings.assigner, settings.assigner_args), f"model.assigner {settings.assigner}")

    def __call__(
        self, anchors: Tensor, targets: Targets, anchor_mask: Tensor, predict: Callable[[], Predictions] | None = None
    ) -> Matches:
        """Anchors outside anchor_mask (B, N) are IGNORED. The assigner sees them as boxes with no area."""
        optional = {"predictions": predict()} if self.needs_predictions and predict else {}
        assigned = self.assigner(anchors * anchor_mask[..., None], targets, **optional)
        check_output_shape(self.name, assigned, anchor_mask.shape)
        indices = assigned.clamp(min=0)
        target_classes = torch.where(
            targets.labels >= 0, targets.labels, torch.where(targets.mask, IGNORED, BACKGROUND)
        )
        classes = torch.where(assigned >= 0, target_classes.gather(1, indices), assigned)
        return Matches(torch.where(anchor_mask, classes, IGNORED), indices)
