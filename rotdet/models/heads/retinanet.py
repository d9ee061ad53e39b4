"""RetinaNet's head with rotated boxes: the baseline of the S2A-Net paper."""

from torch import Tensor

from rotdet.config.model import RetinaNetSettings
from rotdet.models.anchors import AnchorGenerator
from rotdet.models.heads.dense import CLASS_PRIOR_LOGIT, DenseHead, DenseOutput, Tower


class RetinaNetHead(DenseHead):
    """A classification tower and a regression tower over several anchors at each cell."""

    def __init__(self, num_classes: int, settings: RetinaNetSettings) -> None:
        super().__init__(num_classes, settings)
        octaves = settings.anchor_octaves
        scales = [settings.anchor_scale * 2 ** (step / octaves) for step in range(octaves)]
        self.anchor_generator = AnchorGenerator(settings.strides, scales, settings.anchor_ratios, settings.anchor_angle)
        anchors_per_cell = self.anchor_generator.anchors_per_cell
        self.classify = Tower(settings, settings.channels, num_classes, anchors_per_cell, CLASS_PRIOR_LOGIT)
        self.regress = Tower(settings, settings.channels, 5, anchors_per_cell)

    def predict_levels(self, feature_maps: list[Tensor]) -> DenseOutput:
        """See ``DenseHead.predict_levels``."""
        logits, deltas = [self.classify(x) for x in feature_maps], [self.regress(x) for x in feature_maps]
        return DenseOutput(self.anchor_generator(feature_maps), logits, deltas)

    def get_output_classes(self) -> dict[str, list[int]]:
        """See ``Head.get_output_classes``."""
        return {"classify.output": [*range(self.num_classes)] * self.anchor_generator.anchors_per_cell}
