"""Losses for rotated boxes."""

from torch import Tensor

from rotdet.ops import box_iou_rotated


def rotated_iou_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return -log IoU (N,) of boxes (N, 5) with their targets. Pairs that do not overlap give no gradient."""
    return -box_iou_rotated(boxes, targets, aligned=True).clamp(min=1e-6).log()


def compute_gaussian_distance(a: Tensor, b: Tensor) -> Tensor:
    """Return the Bhattacharyya distance between boxes (..., 5), each as a Gaussian. The shapes broadcast."""
    (axx, axy, ayy), (bxx, bxy, byy) = _compute_covariance(a), _compute_covariance(b)
    xx, xy, yy, dx, dy = axx + bxx, axy + bxy, ayy + byy, a[..., 0] - b[..., 0], a[..., 1] - b[..., 1]
    determinant = (xx * yy - xy * xy).clamp(min=1e-9)
    mahalanobis = (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / determinant
    areas = (a[..., 2] * a[..., 3] / 6) * (b[..., 2] * b[..., 3] / 6)
    return mahalanobis / 4 + (determinant / areas).log() / 2


def gaussian_loss(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return 1 - ProbIoU (Llerena et al., 2021), from 0 to 1, of boxes (N, 5) with their targets."""
    return (-(-compute_gaussian_distance(boxes, targets).clamp(min=1e-6)).expm1()).sqrt()


def _compute_covariance(boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the covariances xx, xy and yy of a uniform distribution over each box."""
    along, across, double_angle = boxes[..., 2] ** 2 / 24, boxes[..., 3] ** 2 / 24, 2 * boxes[..., 4]
    anisotropy = (along - across) * double_angle.cos()
    return along + across + anisotropy, (along - across) * double_angle.sin(), along + across - anisotropy
