"""The detector: a backbone, a neck and a head, with torchvision's calling convention."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from rotdet.config.model import BuiltInSettings, ModelSettings
from rotdet.models.batches import Candidates, Targets, pad_targets
from rotdet.models.heads.base import Head
from rotdet.models.plugins import check_output_shape
from rotdet.nn.folding import BATCH_NORMS
from rotdet.ops import nms_rotated
from rotdet.utils.errors import InputError


@dataclass(frozen=True)
class PostProcessor:
    """Selects an image's detections from its candidates."""

    score: float = 0.05
    nms_iou: float = 0.1
    max_count: int = 2000  # for each image, and for each pyramid level before NMS

    def __call__(self, boxes: Tensor, scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Apply the score threshold, per-class NMS and max_count to one image's candidates."""
        rows = (scores > self.score).nonzero()[:, 0]
        rows = rows[nms_rotated(boxes[rows], scores[rows], self.nms_iou, labels[rows])[: self.max_count]]
        return {"boxes": boxes[rows], "scores": scores[rows], "labels": labels[rows]}


class DetectionModel(nn.Module):
    """A detector that is called as torchvision's are, with float RGB images (3, H, W) in 0..1.

    In training, ``model(images, targets)`` returns the losses; a target with label -1 marks a region to ignore.
    In evaluation, ``model(images)`` returns each image's detections, by descending score. Both wrap a method with
    static shapes, ``compute_losses`` or ``predict_candidates``.

    The head's layers can be read and replaced as attributes of the model: ``model.pool`` is ``model.head.pool``.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: nn.Module, neck: nn.Module, head: Head, settings: BuiltInSettings) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = backbone, neck, head
        self.num_classes, self.settings = head.num_classes, settings
        # A weight file records these two, to build the model again.
        self.built_from: ModelSettings = settings
        self.is_pretrained = settings.pretrained
        normalization = getattr(backbone, "pretrained_cfg", {})
        for name, imagenet in (("mean", (0.485, 0.456, 0.406)), ("std", (0.229, 0.224, 0.225))):
            self.register_buffer(name, torch.tensor(normalization.get(name, imagenet)).view(3, 1, 1), persistent=False)

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Normalize and pad images (B, 3, H, W) in 0..1, and return the feature map of each pyramid level."""
        height, width = (self._get_padded_size(size) for size in images.shape[2:])
        canvas = (images - self.mean) / self.std
        if (height, width) != images.shape[2:]:
            canvas = F.pad(canvas, (0, width - images.shape[3], 0, height - images.shape[2]))
        feature_maps = self.neck(self.backbone(canvas.contiguous(memory_format=torch.channels_last)))
        if self.settings.neck:
            self._check_neck_output(feature_maps, canvas)
        return list(feature_maps)

    def compute_losses(self, images: Tensor, targets: Targets, image_sizes: Tensor | None = None) -> dict[str, Tensor]:
        """Return the scalar losses by name. image_sizes (B, 2) holds each height and width, if images are padded."""
        return self.head.compute_losses(self.extract_features(images), _get_image_sizes(images, image_sizes), targets)

    def predict_candidates(
        self, images: Tensor, max_count: int = 2000, image_sizes: Tensor | None = None
    ) -> Candidates:
        """Return the best max_count candidates of each pyramid level, for images (B, 3, H, W) in 0..1."""
        feature_maps = self.extract_features(images)
        return self.head.predict_candidates(feature_maps, _get_image_sizes(images, image_sizes), max_count)

    def forward(
        self,
        images: Tensor | Sequence[Tensor],
        targets: Sequence[Mapping[str, Tensor]] | None = None,
        post_processor: PostProcessor | None = None,
    ) -> Any:
        """Return the losses in training mode, and a dict of boxes, scores and labels for each image otherwise."""
        batch, image_sizes = self._stack_images(images)
        if self.training:
            if targets is None or len(targets) != len(images):
                raise ValueError("training needs one target for each image; call eval() to detect")
            padded_targets = pad_targets(targets)
            self._check_labels(padded_targets.labels)
            return self.compute_losses(batch, padded_targets, image_sizes)
        post_processor = post_processor or PostProcessor()
        return list(map(post_processor, *self.predict_candidates(batch, post_processor.max_count, image_sizes)))

    def train(self, mode: bool = True) -> Self:
        """Set the mode. The backbone's frozen batch norms stay in evaluation mode."""
        super().train(mode)
        for layer in self.backbone.modules():
            if isinstance(layer, BATCH_NORMS):
                is_frozen = layer.weight is not None and not layer.weight.requires_grad
                layer.train(mode and not (is_frozen or self.settings.freeze_norm))
        return self

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "head" or name not in self._get_head_layers():
                raise
            return getattr(self.head, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            isinstance(value, nn.Module)
            and name not in ("backbone", "neck", "head")
            and name in self._get_head_layers()
        ):
            setattr(self.head, name, value)
        else:
            super().__setattr__(name, value)

    def _get_head_layers(self) -> dict[str, nn.Module]:
        return dict(self.head.named_children()) if hasattr(self, "head") else {}

    def _get_padded_size(self, size: int) -> int:
        if not self.settings.exactly_equivariant:
            return math.ceil(size / 32) * 32
        # A stride of 2 samples a feature map symmetrically only if its size is odd, which must hold at every level.
        max_stride = self.settings.strides[-1]
        return math.ceil((size - 1) / max_stride) * max_stride + 1

    def _stack_images(self, images: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
        """Pad to the right and below with the mean color, which normalizes to zero."""
        for image in images:
            if image.dim() != 3 or len(image) != 3 or not image.is_floating_point():
                raise ValueError(f"images must be float (3, H, W) in 0..1, got {image.dtype} {tuple(image.shape)}")
        if isinstance(images, Tensor):
            return images, None
        height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
        batch = self.mean.expand(len(images), 3, height, width).contiguous(memory_format=torch.channels_last)
        for index, image in enumerate(images):
            batch[index, :, : image.shape[1], : image.shape[2]] = image
        return batch, torch.cat([_get_image_sizes(image[None], None) for image in images])

    def _check_labels(self, labels: Tensor) -> None:
        if not labels.is_cpu:  # an index out of range raises a device-side assertion, with no synchronization
            labels.new_zeros(self.num_classes + 1).index_select(0, labels.flatten() + 1)
        elif len(invalid := labels[(labels < -1) | (labels >= self.num_classes)]):
            raise ValueError(
                f"labels must be from 0 to num_classes - 1 = {self.num_classes - 1}, or -1 for a region to ignore; "
                f"got {invalid[0]}. Unlike in torchvision, there is no background class"
            )

    def _check_neck_output(self, feature_maps: Sequence[Tensor], canvas: Tensor) -> None:
        part, strides = f"model.neck {self.settings.neck}", self.settings.strides
        if not isinstance(feature_maps, list | tuple) or len(feature_maps) != len(strides):
            raise InputError(f"{part} must return a list of {len(strides)} feature maps, for the strides {strides}")
        for x, stride in zip(feature_maps, strides, strict=True):
            rounded_up, rounded_down = (
                (canvas.shape[0], self.settings.channels, *((size + offset) // stride for size in canvas.shape[2:]))
                for offset in (stride - 1, 0)
            )
            if x.shape != rounded_down:
                check_output_shape(f"{part}, at stride {stride},", x, rounded_up)


def _get_image_sizes(images: Tensor, image_sizes: Tensor | None) -> Tensor:
    if image_sizes is not None:
        return image_sizes
    # Filled on the device: a tensor built from a list would be copied from the host.
    columns = [images.new_full(images.shape[:1], size, dtype=torch.float32) for size in images.shape[2:]]
    return torch.stack(columns, dim=1)
