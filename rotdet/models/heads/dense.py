"""The base of one-stage heads, which predict a class and a box for every anchor."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rotdet.config.model import DenseSettings
from rotdet.models.anchors import mask_anchors_on_image
from rotdet.models.assigners.matching import Matcher, Predictions, assign_by_iou
from rotdet.models.assigners.nearest import assign_nearest
from rotdet.models.batches import Candidates, Targets, gather_rows
from rotdet.models.coder import CODERS
from rotdet.models.heads.base import Head
from rotdet.models.losses.criterion import Criterion

CLASS_PRIOR_LOGIT = -math.log(99)
_SMOOTH_L1_BETA = 0.11


def init_hidden_weight(weight: Tensor, settings: DenseSettings) -> None:
    """Initialize a hidden layer's weight according to model.head_init."""
    nn.init.normal_(weight, std=0.01 if settings.head_init == "paper" else math.sqrt(2 / weight[0].numel()))


def create_conv3x3(in_channels: int, out_channels: int, settings: DenseSettings, bias: float = 0.0) -> nn.Conv2d:
    """Return an initialized, channels-last 3 x 3 convolution."""
    layer = nn.Conv2d(in_channels, out_channels, 3, padding=1)
    init_hidden_weight(layer.weight, settings)
    layer.bias = nn.Parameter(torch.full((out_channels,), bias))
    return layer.to(memory_format=torch.channels_last)


class Tower(nn.Module):
    """3 x 3 convolutions with ReLUs, and an output layer with value_count values for each anchor."""

    def __init__(
        self, settings: DenseSettings, in_channels: int, value_count: int, anchors_per_cell: int = 1, bias: float = 0.0
    ) -> None:
        super().__init__()
        widths = [in_channels] + [settings.channels] * settings.tower_depth
        self.value_count = value_count
        self.hidden = nn.ModuleList(create_conv3x3(width, settings.channels, settings) for width in widths[:-1])
        self.output = create_conv3x3(widths[-1], anchors_per_cell * value_count, settings, bias)
        nn.init.normal_(self.output.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        """Map (B, C, H, W) to float32 (B, H * W * anchors_per_cell, value_count)."""
        for layer in self.hidden:
            x = layer(x).relu_()
        return self.output(x).permute(0, 2, 3, 1).reshape(x.shape[0], -1, self.value_count).float()


class DenseOutput(NamedTuple):
    """One stage's output. Each field has a tensor for each pyramid level."""

    anchors: list[Tensor]  # (B, N, 5)
    logits: list[Tensor]  # (B, N, classes)
    deltas: list[Tensor]  # (B, N, 5)


class DenseHead(Head):
    """A subclass implements ``predict_levels``, and gets the configured coder, assigner and losses."""

    def __init__(self, num_classes: int, settings: DenseSettings) -> None:
        super().__init__(num_classes)
        self.coder, self.criterion = CODERS[settings.angles], Criterion(settings, _SMOOTH_L1_BETA)
        assigner = partial(assign_by_iou, positive=settings.positive_iou, negative=settings.negative_iou, rescue=0.0)
        if settings.nearest_anchors:
            assigner = partial(assign_nearest, count=settings.nearest_anchors)
        self.matcher = Matcher.from_settings(settings, assigner)

    def predict_levels(self, feature_maps: list[Tensor]) -> DenseOutput:
        """Return the last stage's anchors, logits and deltas."""
        raise NotImplementedError

    def compute_losses(self, feature_maps: list[Tensor], image_sizes: Tensor, targets: Targets) -> dict[str, Tensor]:
        """See ``Head.compute_losses``."""
        output = self.predict_levels(feature_maps)
        anchor_mask = mask_anchors_on_image(torch.cat(output.anchors, dim=1), image_sizes)
        class_loss, box_loss = self.compute_stage_losses(output, anchor_mask, targets)
        return {"cls": class_loss, "reg": box_loss}

    def compute_stage_losses(self, output: DenseOutput, anchor_mask: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Return the classification and box losses, divided by the sum over images of max(positives, 1)."""
        anchors, logits, deltas = (torch.cat(levels, dim=1) for levels in output)

        def predict() -> Predictions:
            return Predictions(logits.detach().sigmoid(), self.coder.decode(anchors, deltas.detach()))

        matches = self.matcher(anchors, targets, anchor_mask, predict)
        boxes = matches.gather_boxes(targets.boxes, anchors)
        class_loss, box_loss = self.criterion(self.coder, anchors, logits, deltas, matches.classes, boxes)
        positive_count = (matches.classes >= 0).sum(dim=1).clamp(min=1).sum()
        return class_loss / positive_count, box_loss / positive_count

    def predict_candidates(self, feature_maps: list[Tensor], image_sizes: Tensor, max_count: int) -> Candidates:
        """Return the best max_count pairs of an anchor and a class at each level."""
        levels = []
        for anchors, logits, deltas in zip(*self.predict_levels(feature_maps), strict=True):
            logits = logits.flatten(1)
            if logits.shape[1] > max_count:
                logits, pairs = logits.topk(max_count, sorted=False)
            else:
                pairs = torch.arange(logits.shape[1], device=logits.device).expand_as(logits)
            rows = pairs // self.num_classes
            levels.append((gather_rows(anchors, rows), gather_rows(deltas, rows), logits, pairs))
        anchors, deltas, logits, pairs = (torch.cat(column, dim=1) for column in zip(*levels, strict=True))
        return Candidates(self.coder.decode(anchors, deltas, image_sizes), logits.sigmoid(), pairs % self.num_classes)
