"""The ``predict`` and ``evaluate`` sections of the settings."""

from dataclasses import dataclass
from typing import Literal

from rotdet.utils.errors import require, require_fraction, require_positive


@dataclass(frozen=True, kw_only=True)
class PredictSettings:
    """Score threshold, NMS, window merging and test-time augmentation."""

    score: float = 0.05  # the minimum score of a detection
    nms_iou: float = 0.1
    most_per_window: int = 2000
    # "whole" drops a box truncated by a window's edge, if an adjacent window contains the entire object.
    merge: Literal["whole", "official"] = "whole"
    mixed_precision: bool = True  # bfloat16 features, on a GPU that supports it
    flips: bool = False  # also predict each window flipped, which takes four times as long
    turns: bool = False  # also rotated by multiples of 90 degrees; with flips, eight times as long

    def __post_init__(self) -> None:
        require_fraction(self, "score", "nms_iou")
        require_positive(self, "most_per_window")
        require(self.merge in ("whole", "official"), "merge", "must be whole or official")


Metric = Literal["voc07", "area", "coco"]


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings:
    """The AP variants to compute."""

    metric: Metric = "voc07"  # the AP that is reported as "ap" and "map"
    coco: bool = True  # also compute COCO-style AP, which takes longer
