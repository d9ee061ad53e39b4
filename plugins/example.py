"""One plug-in of each type. docs/plugins.md describes their interfaces, and how the settings name them."""

import torch
from torch import nn
from torch.nn import functional as F

from rotdet import models, ops


def linear_iou_loss(boxes, targets, weight=1.0):
    """A box loss: predicted boxes (N, 5) and their targets (N, 5) -> (N,)."""
    return weight * (1 - ops.box_iou_rotated(boxes, targets, aligned=True))


def varifocal_loss(logits, targets, ious, alpha=0.75):
    """A classification loss: logits and one-hot targets (B, N, classes), and optionally ious (B, N) -> like logits."""
    targets = targets * ious[..., None]
    weights = torch.where(targets > 0, targets, alpha * logits.detach().sigmoid() ** 2)
    return weights * F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def assign_by_center(anchors, targets, radius=0.25):
    """An assigner: anchors (B, N, 5) and padded Targets -> (B, N), a row of the targets or ops.BACKGROUND."""
    anchor_sizes = (anchors[..., 2] * anchors[..., 3]).sqrt()[:, :, None]
    size_ratios = (targets.boxes[..., 2] * targets.boxes[..., 3]).sqrt()[:, None] / anchor_sizes
    distances = (anchors[:, :, None, :2] - targets.boxes[:, None, :, :2]).norm(dim=3) / anchor_sizes
    is_allowed = targets.mask[:, None] & (distances < radius) & (size_ratios > 0.25) & (size_ratios < 2)
    return torch.where(is_allowed.any(dim=2), torch.where(is_allowed, distances, 1e9).argmin(dim=2), ops.BACKGROUND)


class PlainBackbone(nn.Module):
    """A backbone: images (B, 3, H, W) -> a list of the feature maps at ``strides``."""

    def __init__(self, strides, width=32):
        super().__init__()
        self.strides = strides
        self.stages = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width if depth else 3, width, 3, 2, 1), nn.BatchNorm2d(width), nn.ReLU())
            for depth in range(max(strides).bit_length() - 1)
        )

    def forward(self, x):
        feature_maps = {}
        for depth, stage in enumerate(self.stages):
            feature_maps[2 << depth] = x = stage(x)
        return [feature_maps[stride] for stride in self.strides]


class LateralNeck(nn.Module):
    """A neck: the backbone's feature maps, up to stride 32 -> one with ``channels`` for each of ``strides``."""

    def __init__(self, in_channels, channels, strides, kernel_size=3):
        super().__init__()
        self.level_count = len(strides)
        self.laterals = nn.ModuleList(nn.Conv2d(count, channels, kernel_size, padding="same") for count in in_channels)

    def forward(self, feature_maps):
        pyramid = [lateral(x) for lateral, x in zip(self.laterals, feature_maps, strict=True)]
        while len(pyramid) < self.level_count:
            pyramid.append(F.max_pool2d(pyramid[-1], 3, 2, 1))
        return pyramid


class SharedHead(models.DenseHead):
    """A one-stage head. DenseHead adds the configured coder, assigner and losses."""

    def __init__(self, num_classes, settings):
        super().__init__(num_classes, settings)
        self.anchor_generator = models.AnchorGenerator(settings.strides, [settings.anchor_scale])
        self.output = nn.Conv2d(settings.channels, num_classes + 5, 3, padding=1)

    def predict_levels(self, feature_maps):
        outputs = [self.output(x).flatten(2).mT.float() for x in feature_maps]
        logits, deltas = [x[..., 5:] - 4 for x in outputs], [x[..., :5] for x in outputs]
        return models.DenseOutput(self.anchor_generator(feature_maps), logits, deltas)


def s2anet_with_dropout(num_classes, rate=0.1, **settings):
    """A model: any ``DetectionModel``, such as a built-in one with a layer replaced."""
    model = models.s2anet(num_classes, **settings)
    model.head.pool = nn.Sequential(model.head.pool, nn.Dropout2d(rate))
    return model
