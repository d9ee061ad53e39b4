"""The detectors, and the types that plug-ins use."""

from rotdet.models.anchors import AnchorGenerator
from rotdet.models.assigners.matching import Predictions
from rotdet.models.base import DetectionModel, PostProcessor
from rotdet.models.batches import Candidates, Targets, pad_targets
from rotdet.models.detectors.builders import build, redet, retinanet, s2anet
from rotdet.models.heads.base import Head
from rotdet.models.heads.dense import DenseHead, DenseOutput

__all__ = [
    "AnchorGenerator",
    "Candidates",
    "DenseHead",
    "DenseOutput",
    "DetectionModel",
    "Head",
    "PostProcessor",
    "Predictions",
    "Targets",
    "build",
    "pad_targets",
    "redet",
    "retinanet",
    "s2anet",
]
