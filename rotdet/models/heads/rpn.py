"""The region proposal network. Its horizontal boxes are ordinary boxes with the angle 0."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rotdet.config.model import ReDetSettings
from rotdet.models.anchors import AnchorGenerator
from rotdet.models.assigners.matching import Matcher, Predictions, assign_by_iou
from rotdet.models.assigners.sampling import sample_anchors
from rotdet.models.batches import Targets, gather_rows
from rotdet.models.coder import MAX_LOG_SCALE
from rotdet.models.heads.dense import DenseOutput
from rotdet.ops import nms_horizontal_mask

_SAMPLE_COUNT, _POSITIVE_FRACTION, _SMOOTH_L1_BETA, _NMS_IOU = 256, 0.5, 1 / 9, 0.7


class Proposals(NamedTuple):
    """A fixed number of boxes for each image."""

    boxes: Tensor  # (B, R, 5)
    mask: Tensor  # (B, R); False for padding

    def replace_padding(self) -> Tensor:
        """Return the boxes with a small square for padding, which is cheap to pool and has finite deltas."""
        square = F.pad(torch.ones_like(self.boxes[..., :4]), (0, 1))
        return torch.where(self.mask[..., None], self.boxes, square)


def get_enclosing_boxes(boxes: Tensor) -> Tensor:
    """Return the horizontal boxes (..., 5) around rotated boxes."""
    sizes, angles = boxes[..., 2:4], boxes[..., 4:]
    sizes = sizes * angles.cos().abs() + sizes.flip(-1) * angles.sin().abs()
    return torch.cat([boxes[..., :2], sizes, torch.zeros_like(angles)], dim=-1)


class RegionProposalNetwork(nn.Module):
    """Scores three horizontal anchors at each cell, and refines them."""

    def __init__(self, settings: ReDetSettings) -> None:
        super().__init__()
        self.proposal_count = settings.proposals
        self.anchor_generator = AnchorGenerator(settings.strides, [settings.anchor_scale], (0.5, 1.0, 2.0))
        self.matcher = Matcher.from_settings(settings, partial(assign_by_iou, positive=0.7, negative=0.3, rescue=0.3))
        self.conv = nn.Conv2d(settings.channels, settings.channels, 3, padding=1)
        self.objectness = nn.Conv2d(settings.channels, self.anchor_generator.anchors_per_cell, 1)
        self.regress = nn.Conv2d(settings.channels, 4 * self.anchor_generator.anchors_per_cell, 1)
        for layer in (self.conv, self.objectness, self.regress):
            nn.init.normal_(layer.weight, std=0.01)
            layer.bias = nn.Parameter(torch.zeros(layer.out_channels))

    def forward(self, feature_maps: list[Tensor]) -> DenseOutput:
        """Return, by level, anchors (B, N, 5), logits (B, N) and deltas (B, N, 4)."""
        logits, deltas = [], []
        for x in feature_maps:
            hidden = self.conv(x).relu_()
            logits.append(self.objectness(hidden).permute(0, 2, 3, 1).flatten(1).float())
            deltas.append(self.regress(hidden).permute(0, 2, 3, 1).reshape(x.shape[0], -1, 4).float())
        return DenseOutput(self.anchor_generator(feature_maps), logits, deltas)

    def select_proposals(self, output: DenseOutput, image_sizes: Tensor) -> Proposals:
        """Run NMS on the best boxes of each level, and return the best of each image by descending score."""
        level_count = min(self.proposal_count, max(logits.shape[1] for logits in output.logits))
        level_boxes, level_logits = [], []
        for anchors, logits, deltas in zip(*output, strict=True):
            logits, rows = logits.detach().topk(min(level_count, logits.shape[1]))
            boxes = _decode_boxes(gather_rows(anchors, rows), gather_rows(deltas.detach(), rows), image_sizes)
            level_boxes.append(F.pad(boxes, (0, 0, 0, level_count - rows.shape[1])))
            level_logits.append(F.pad(logits, (0, level_count - rows.shape[1])))
        boxes, logits = torch.cat(level_boxes, dim=1), torch.cat(level_logits, dim=1)
        keep = nms_horizontal_mask(boxes[..., :4].reshape(-1, level_count, 4), _NMS_IOU).view_as(logits)
        keep = keep & (boxes[..., 2] > 0) & (boxes[..., 3] > 0)
        count = min(self.proposal_count, sum(logits.shape[1] for logits in output.logits))
        rows = torch.where(keep, logits, -torch.inf).topk(count).indices
        return Proposals(gather_rows(boxes, rows), keep.gather(1, rows))

    def compute_losses(self, output: DenseOutput, image_sizes: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return the objectness and box losses on a sample of the anchors that lie wholly inside their image."""
        anchors, logits, deltas = (torch.cat(levels, dim=1) for levels in output)
        centers, half_sizes = anchors[:1, :, :2], anchors[:1, :, 2:4] / 2
        is_inside = ((centers - half_sizes >= 0) & (centers + half_sizes < image_sizes.flip(1)[:, None])).all(dim=2)
        targets = targets._replace(boxes=get_enclosing_boxes(targets.boxes))

        def predict() -> Predictions:
            return Predictions(
                logits.detach().sigmoid()[..., None], _decode_boxes(anchors, deltas.detach(), image_sizes)
            )

        matches = self.matcher(anchors, targets, is_inside, predict)
        rows, is_sampled = sample_anchors(matches.classes, _SAMPLE_COUNT, _POSITIVE_FRACTION)
        anchors, matches = gather_rows(anchors, rows), matches.select(rows)
        boxes, is_positive = matches.gather_boxes(targets.boxes, anchors), is_sampled & (matches.classes >= 0)
        offsets, log_scales = (
            (boxes[..., :2] - anchors[..., :2]) / anchors[..., 2:4],
            (boxes[..., 2:4] / anchors[..., 2:4]).log(),
        )
        box_losses = F.smooth_l1_loss(
            gather_rows(deltas, rows), torch.cat([offsets, log_scales], dim=2), reduction="none", beta=_SMOOTH_L1_BETA
        )
        class_losses = F.binary_cross_entropy_with_logits(logits.gather(1, rows), is_positive.float(), reduction="none")
        count = (is_positive.sum(dim=1).clamp(min=1) + (is_sampled & ~is_positive).sum(dim=1).clamp(min=1)).sum()
        return {
            "rpn_cls": (class_losses * is_sampled).sum() / count,
            "rpn_reg": (box_losses.sum(dim=2) * is_positive).sum() / count,
        }


def _decode_boxes(anchors: Tensor, deltas: Tensor, image_sizes: Tensor) -> Tensor:
    """Return horizontal boxes (B, N, 5), clipped to their images."""
    centers = anchors[..., :2] + deltas[..., :2] * anchors[..., 2:4]
    half_sizes = anchors[..., 2:4] * deltas[..., 2:].clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp() / 2
    limits = image_sizes.flip(1)[:, None]
    low, high = (
        (centers - half_sizes).clamp(min=0).minimum(limits),
        (centers + half_sizes).clamp(min=0).minimum(limits),
    )
    return F.pad(torch.cat([(low + high) / 2, high - low], dim=2), (0, 1))
