"""Applies the configured losses to a whole batch, with masks."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from rotdet.config.model import CommonSettings, is_plugin
from rotdet.models.coder import Coder
from rotdet.models.losses.boxes import gaussian_loss, rotated_iou_loss
from rotdet.models.losses.classification import cross_entropy_loss, focal_loss, quality_focal_loss
from rotdet.models.plugins import bind_plugin, check_output_shape, has_parameter
from rotdet.ops import IGNORED, box_iou_rotated

Loss = Callable[..., Tensor]
_CLASS_LOSSES: dict[str, Loss] = {
    "focal": focal_loss,
    "quality": quality_focal_loss,
    "cross_entropy": cross_entropy_loss,
}
_DECODED_BOX_LOSSES: dict[str, Loss] = {"iou": rotated_iou_loss, "gaussian": gaussian_loss}  # the others take deltas


class Criterion:
    """The classification loss and the box loss that the settings name.

    A classification loss that has a parameter named ``ious`` also receives the IoU (B, N) of each predicted box with
    its target. With ``has_background``, the last column of the logits is the background class.
    """

    def __init__(self, settings: CommonSettings, smooth_l1_beta: float, has_background: bool = False) -> None:
        self.class_loss_name, self.box_loss_name = settings.class_loss, settings.box_loss
        self.has_background = has_background
        self.beta = smooth_l1_beta if settings.box_loss == "smooth_l1" else 0.0
        self.class_loss = _CLASS_LOSSES.get(settings.class_loss) or bind_plugin(
            settings.class_loss, settings.class_loss_args
        )
        self.needs_ious = has_parameter(self.class_loss, "ious")
        self.box_loss = _DECODED_BOX_LOSSES.get(settings.box_loss)
        if is_plugin(settings.box_loss):
            self.box_loss = bind_plugin(settings.box_loss, settings.box_loss_args)

    def __call__(
        self, coder: Coder, anchors: Tensor, logits: Tensor, deltas: Tensor, classes: Tensor, boxes: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the summed classification and box losses, given each anchor's class (B, N) and box (B, N, 5)."""
        is_positive, column_count = classes >= 0, logits.shape[2]
        columns = torch.where(is_positive, classes, column_count - 1) if self.has_background else classes
        one_hot = (columns[..., None] == torch.arange(column_count, device=classes.device)).float()
        optional = {}
        if self.needs_ious:
            predicted = coder.decode(anchors, deltas.detach()).flatten(0, 1)
            optional["ious"] = box_iou_rotated(predicted, boxes.flatten(0, 1), aligned=True).view_as(classes)
        class_losses = self.class_loss(logits, one_hot, **optional)
        check_output_shape(f"model.class_loss {self.class_loss_name}", class_losses, logits.shape)
        class_loss = (class_losses.sum(dim=2) * (classes != IGNORED)).sum()
        return class_loss, self._sum_box_losses(coder, anchors, deltas, boxes, is_positive)

    def _sum_box_losses(self, coder: Coder, anchors: Tensor, deltas: Tensor, boxes: Tensor, mask: Tensor) -> Tensor:
        if self.box_loss is None:
            losses = F.smooth_l1_loss(deltas, coder.encode(anchors, boxes), reduction="none", beta=self.beta)
            return (losses.sum(dim=2) * mask).sum()
        anchors, deltas, boxes, mask = (tensor.flatten(0, 1) for tensor in (anchors, deltas, boxes, mask))
        if mask.is_cpu and not torch.compiler.is_compiling():  # gathering costs no synchronization here
            rows = mask.nonzero()[:, 0]
            anchors, deltas, boxes, mask = anchors[rows], deltas[rows], boxes[rows], mask[rows]
        # A negative is compared with itself, where a loss may have no finite gradient; this keeps it out.
        predicted = torch.where(mask[:, None], coder.decode(anchors, deltas), boxes)
        losses = self.box_loss(predicted, boxes)
        check_output_shape(f"model.box_loss {self.box_loss_name}", losses, mask.shape)
        return torch.where(mask, losses, 0).sum()
