"""S2A-Net's head (Han et al., 2021): refine one square anchor per cell, align the features to it, then detect."""

import torch
from torch import Tensor, nn

from rotdet.config.model import S2ANetSettings
from rotdet.models.anchors import AnchorGenerator, mask_anchors_on_image
from rotdet.models.batches import Targets
from rotdet.models.heads.dense import (
    CLASS_PRIOR_LOGIT,
    DenseHead,
    DenseOutput,
    Tower,
    create_conv3x3,
    init_hidden_weight,
)
from rotdet.nn import AlignConv, DeformConv, ORConv2d, ORPooling

_ROTATIONS = 8


class S2ANetHead(DenseHead):
    """The feature alignment module (FAM), followed by the oriented detection module (ODM)."""

    def __init__(self, num_classes: int, settings: S2ANetSettings) -> None:
        super().__init__(num_classes, settings)
        self.settings, channels = settings, settings.channels
        self.anchor_generator = AnchorGenerator(settings.strides, [settings.anchor_scale], angle=settings.anchor_angle)

        self.fam_classify = Tower(settings, channels, num_classes, bias=CLASS_PRIOR_LOGIT)
        self.fam_regress = Tower(settings, channels, 5)
        layer_count = len(settings.strides) if settings.align_per_level else 1
        self.align = nn.ModuleList(_create_alignment(settings) for _ in range(layer_count))

        # Boxes come from the oriented responses, and classes from their maximum over orientations.
        self.orient = (
            _create_rotating_filters(settings) if settings.arf else create_conv3x3(channels, channels, settings)
        )
        self.pool = ORPooling(_ROTATIONS) if settings.arf else nn.Identity()
        pooled_channels = channels // _ROTATIONS if settings.arf else channels
        self.odm_classify = Tower(settings, pooled_channels, num_classes, bias=CLASS_PRIOR_LOGIT)
        self.odm_regress = Tower(settings, channels, 5)

    def predict_stages(self, feature_maps: list[Tensor]) -> tuple[DenseOutput, DenseOutput]:
        """Return the FAM's and the ODM's output. The FAM's logits are left empty, since only a loss needs them."""
        fam, odm = DenseOutput(self.anchor_generator(feature_maps), [], []), DenseOutput([], [], [])
        for level, (x, anchors) in enumerate(zip(feature_maps, fam.anchors, strict=True)):
            fam.deltas.append(self.fam_regress(x))
            refined = self.coder.decode(anchors, fam.deltas[-1].detach()) if self.settings.arn else anchors
            align, stride = self.align[level % len(self.align)], self.settings.strides[level]
            aligned = align(x, refined.unflatten(1, x.shape[2:]), stride) if self.settings.acl == "align" else align(x)
            oriented = self.orient(aligned)
            odm.anchors.append(refined)
            odm.logits.append(self.odm_classify(self.pool(oriented)))
            odm.deltas.append(self.odm_regress(oriented))
        return fam, odm

    def predict_levels(self, feature_maps: list[Tensor]) -> DenseOutput:
        """See ``DenseHead.predict_levels``."""
        return self.predict_stages(feature_maps)[1]

    def compute_losses(self, feature_maps: list[Tensor], image_sizes: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return the classification and box losses of both stages."""
        fam, odm = self.predict_stages(feature_maps)
        fam.logits.extend([self.fam_classify(x) for x in feature_maps])
        anchor_mask = mask_anchors_on_image(torch.cat(fam.anchors, dim=1), image_sizes)
        fam_cls, fam_reg = self.compute_stage_losses(fam, anchor_mask, targets)
        odm_cls, odm_reg = self.compute_stage_losses(odm, anchor_mask, targets)
        return {"fam_cls": fam_cls, "fam_reg": fam_reg, "odm_cls": odm_cls, "odm_reg": odm_reg}

    def get_output_classes(self) -> dict[str, list[int]]:
        """See ``Head.get_output_classes``."""
        return {name: [*range(self.num_classes)] for name in ("fam_classify.output", "odm_classify.output")}


def _create_alignment(settings: S2ANetSettings) -> nn.Module:
    channels = settings.channels
    if settings.acl == "conv":
        return create_conv3x3(channels, channels, settings)
    layer = AlignConv(channels, channels) if settings.acl == "align" else DeformConv(channels, channels)
    init_hidden_weight(layer.weight, settings)
    return layer


def _create_rotating_filters(settings: S2ANetSettings) -> ORConv2d:
    channels = settings.channels
    layer = ORConv2d(channels, channels // _ROTATIONS, padding=1, bias_per_rotation=settings.bias_per_rotation)
    init_hidden_weight(layer.weight, settings)
    return layer
