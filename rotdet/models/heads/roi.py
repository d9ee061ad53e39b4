"""One stage of a two-stage detector: RoI pooling and two fully connected layers."""

import torch
from torch import Tensor, nn

from rotdet.config.model import ReDetSettings
from rotdet.ops import multilevel_roi_align
from rotdet.ops.onednn import linear

POOLED_SIZE = 7
_FINEST_ROI_SIZE = 56  # a RoI of up to twice this size is pooled at stride 4


class RoIStage(nn.Module):
    """Pools each RoI from the level that suits its size, and predicts its class (background last) and deltas."""

    def __init__(self, num_classes: int, settings: ReDetSettings, rotated: bool) -> None:
        super().__init__()
        self.strides = [stride for stride in settings.strides if stride <= 32]
        self.orientations = settings.orientations if rotated and settings.riroi and settings.equivariant else 1
        self.sampling_ratio, self.reference = 2 if rotated else 0, settings.reference
        width = settings.head_width
        self.hidden = nn.ModuleList([nn.Linear(POOLED_SIZE**2 * settings.channels, width), nn.Linear(width, width)])
        self.classify = nn.Linear(width, num_classes + 1)
        self.regress = nn.Linear(width, 5 * num_classes if rotated else 5)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.xavier_normal_(layer.weight)
                nn.init.zeros_(layer.bias)
        nn.init.normal_(self.classify.weight, std=0.01)
        nn.init.normal_(self.regress.weight, std=0.001)

    def map_roi_levels(self, boxes: Tensor) -> Tensor:
        """Return the pyramid level (...) from which each box (..., 5) is pooled."""
        octaves = ((boxes[..., 2] * boxes[..., 3]).sqrt() / _FINEST_ROI_SIZE * 4 / self.strides[0] + 1e-6).log2()
        return octaves.nan_to_num().floor().clamp(0, len(self.strides) - 1).long()

    def pool(self, feature_maps: list[Tensor], boxes: Tensor) -> Tensor:
        """Return the features (B * R, POOLED_SIZE, POOLED_SIZE, C) of boxes (B, R, 5)."""
        image_indices = torch.arange(boxes.shape[0], device=boxes.device, dtype=boxes.dtype).view(-1, 1, 1)
        # Cell i is centered on pixel i * stride, half a pixel from that pixel's edge. The reference instead shifts by
        # half a cell in RoIAlign and not at all in RiRoIAlign.
        centers = boxes[..., :2] if self.reference else boxes[..., :2] - 0.5
        rois = torch.cat([image_indices.expand(-1, boxes.shape[1], 1), centers, boxes[..., 2:]], dim=2)
        pooled = multilevel_roi_align(
            feature_maps[: len(self.strides)],
            rois.flatten(0, 1),
            self.map_roi_levels(boxes).flatten(),
            [1 / stride for stride in self.strides],
            POOLED_SIZE,
            self.sampling_ratio,
            aligned=self.reference and self.orientations == 1,
            orientations=self.orientations,
            reference=self.reference,
        )
        return pooled.permute(0, 2, 3, 1)

    def forward(self, feature_maps: list[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits (B, R, classes + 1) and deltas (B, R, classes or 1, 5) for boxes (B, R, 5)."""
        x = self.pool(feature_maps, boxes).flatten(1)
        for layer in self.hidden:
            x = linear(x, *layer.parameters()).relu_()
        x = x.unflatten(0, boxes.shape[:2])
        return self.classify(x).float(), self.regress(x).float().unflatten(2, (-1, 5))
