"""The interface of a head."""

from torch import Tensor, nn

from rotdet.models.batches import Candidates, Targets


class Head(nn.Module):
    """Turns a feature pyramid into losses or candidates, with static shapes.

    feature_maps has a tensor (B, channels, H, W) for each stride, and image_sizes (B, 2) each height and width.
    """

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.num_classes = num_classes

    def compute_losses(self, feature_maps: list[Tensor], image_sizes: Tensor, targets: Targets) -> dict[str, Tensor]:
        """Return scalar losses by name. Training minimizes their sum."""
        raise NotImplementedError

    def predict_candidates(self, feature_maps: list[Tensor], image_sizes: Tensor, max_count: int) -> Candidates:
        """Return enough candidates for max_count detections in each image."""
        raise NotImplementedError

    def get_output_classes(self) -> dict[str, list[int]]:
        """Return, for each layer whose outputs depend on the classes, the class of each output. -1 is the background.

        Fine-tuning uses this to keep the weights of the classes that it shares with the initial model.
        """
        return {}
