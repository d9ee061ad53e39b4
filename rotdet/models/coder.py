"""Box coders: boxes as deltas from their anchors, in the le135, le90 or continuous convention."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_LOG_SCALE = math.log(1000 / 16)


def _encode_centers(anchors: Tensor, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return the offsets of points along and across their anchors, in units of the anchors' w and h."""
    ax, ay, aw, ah, angle = anchors.unbind(-1)
    cos, sin = angle.cos(), angle.sin()
    return ((x - ax) * cos + (y - ay) * sin) / aw, ((y - ay) * cos - (x - ax) * sin) / ah


def _decode_centers(anchors: Tensor, dx: Tensor, dy: Tensor, image_sizes: Tensor | None) -> tuple[Tensor, Tensor]:
    """The inverse of ``_encode_centers``."""
    ax, ay, aw, ah, angle = anchors.unbind(-1)
    cos, sin = angle.cos(), angle.sin()
    x, y = ax + dx * aw * cos - dy * ah * sin, ay + dx * aw * sin + dy * ah * cos
    if image_sizes is None:
        return x, y
    max_y, max_x = (image_sizes[:, None] - 1).unbind(-1)
    return x.clamp(min=0).minimum(max_x), y.clamp(min=0).minimum(max_y)


def _scale_size(size: Tensor, log_scale: Tensor) -> Tensor:
    return size * log_scale.clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp()


@dataclass(frozen=True)
class BoxCoder:
    """Encodes the center, the log sizes and an angle that wraps at the ends of a range."""

    min_angle: float  # angles lie in [min_angle, min_angle + pi)
    angle_unit: float
    swap_sides: bool  # describe a box by whichever side is nearer in angle to the anchor's w
    stds: tuple[float, float, float, float, float] = (1.0, 1.0, 1.0, 1.0, 1.0)

    def wrap(self, angles: Tensor) -> Tensor:
        """Return the equivalent angles in this coder's range."""
        return (angles - self.min_angle) % math.pi + self.min_angle

    def regularize(self, boxes: Tensor) -> Tensor:
        """Return the same boxes (..., 5), with the long side as w and the angle in range."""
        x, y, w, h, angle = boxes.unbind(-1)
        angle = self.wrap(torch.where(w > h, angle, angle + math.pi / 2))
        return torch.stack([x, y, torch.maximum(w, h), torch.minimum(w, h), angle], dim=-1)

    def encode(self, anchors: Tensor, boxes: Tensor) -> Tensor:
        """Return the deltas (..., 5) from anchors (..., 5) to boxes (..., 5)."""
        _, _, aw, ah, anchor_angle = anchors.unbind(-1)
        x, y, w, h, angle = self.regularize(boxes).unbind(-1)
        angle_delta = self.wrap(angle - anchor_angle)
        if self.swap_sides:
            swapped_delta = self.wrap(angle_delta + math.pi / 2)
            keep_order = angle_delta.abs() < swapped_delta.abs()
            w, h, angle_delta = (
                torch.where(keep_order, w, h),
                torch.where(keep_order, h, w),
                torch.where(keep_order, angle_delta, swapped_delta),
            )
        deltas = *_encode_centers(anchors, x, y), (w / aw).log(), (h / ah).log(), angle_delta / self.angle_unit
        return torch.stack([delta / std for delta, std in zip(deltas, self.stds, strict=True)], dim=-1)

    def decode(self, anchors: Tensor, deltas: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        """Invert ``encode``. With image_sizes (B, 2), the centers of boxes (B, N, 5) are clamped to their images."""
        _, _, aw, ah, anchor_angle = anchors.unbind(-1)
        dx, dy, dw, dh, angle_delta = (delta * std for delta, std in zip(deltas.unbind(-1), self.stds, strict=True))
        angle = self.wrap(anchor_angle + angle_delta * self.angle_unit)
        boxes = torch.stack(
            [*_decode_centers(anchors, dx, dy, image_sizes), _scale_size(aw, dw), _scale_size(ah, dh), angle], dim=-1
        )
        return self.regularize(boxes) if self.swap_sides else boxes


class ContinuousCoder:
    """A box coder whose deltas are continuous in the angle.

    The deltas are the center, the log of the mean size, and a vector of length log(w / h) / 2 at twice the angle.
    A square's vector is zero, so its angle is lost.
    """

    def encode(self, anchors: Tensor, boxes: Tensor) -> Tensor:
        """See ``BoxCoder.encode``."""
        _, _, aw, ah, anchor_angle = anchors.unbind(-1)
        x, y, w, h, angle = boxes.unbind(-1)
        log_aspect, double_angle = (w / h).log() / 2, 2 * (angle - anchor_angle)
        along, across = log_aspect * double_angle.cos() - (aw / ah).log() / 2, log_aspect * double_angle.sin()
        return torch.stack([*_encode_centers(anchors, x, y), (w * h / (aw * ah)).log() / 2, along, across], dim=-1)

    def decode(self, anchors: Tensor, deltas: Tensor, image_sizes: Tensor | None = None) -> Tensor:
        """See ``BoxCoder.decode``."""
        _, _, aw, ah, anchor_angle = anchors.unbind(-1)
        dx, dy, log_scale, along, across = deltas.unbind(-1)
        along, size = along + (aw / ah).log() / 2, (aw * ah).sqrt()
        log_aspect = (along**2 + across**2 + 1e-12).sqrt()  # a square must have a finite gradient
        sizes = _scale_size(size, log_scale + log_aspect), _scale_size(size, log_scale - log_aspect)
        angle = LE90.wrap(anchor_angle + torch.atan2(across, along) / 2)
        return torch.stack([*_decode_centers(anchors, dx, dy, image_sizes), *sizes, angle], dim=-1)


Coder = BoxCoder | ContinuousCoder
LE135 = BoxCoder(-math.pi / 4, angle_unit=math.pi, swap_sides=False)
LE90 = BoxCoder(-math.pi / 2, angle_unit=1.0, swap_sides=True)
CODERS: dict[str, Coder] = {"le135": LE135, "le90": LE90, "continuous": ContinuousCoder()}
