"""Classification losses. Each takes logits and one-hot targets (B, N, classes), and returns a loss of that shape."""

from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import sigmoid_focal_loss


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the focal loss (Lin et al., 2017) with alpha 0.25 and gamma 2."""
    return sigmoid_focal_loss(logits, targets, alpha=0.25, gamma=2.0)


def quality_focal_loss(logits: Tensor, targets: Tensor, ious: Tensor) -> Tensor:
    """Return the quality focal loss (Li et al., 2020), whose target is the IoU (B, N) of the predicted box."""
    targets = targets * ious[..., None]
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * (logits.sigmoid() - targets) ** 2


def cross_entropy_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the terms of the softmax cross entropy. The last class is the background."""
    return -targets * logits.log_softmax(dim=-1)
