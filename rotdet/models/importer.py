"""Converts MMRotate's checkpoints to weight files."""

from pathlib import Path

from rotdet.models.checkpoint_import.checkpoint import Checkpoint
from rotdet.models.detectors.builders import build
from rotdet.models.weights import Weights, save_backbone


def convert_checkpoint(checkpoint: Checkpoint) -> Weights:
    """Return the detector that the checkpoint holds."""
    class_count, settings = checkpoint.infer_model_settings()
    model = build(class_count, settings, is_pretrained=True)
    checkpoint.keys.load_into(model, checkpoint.path)
    return Weights(model.eval(), checkpoint.get_metadata(class_count))


def import_weights(source: Path, destination: Path) -> str:
    """Write a checkpoint's detector or backbone to destination, and return a description of it."""
    checkpoint = Checkpoint(source)
    if not checkpoint.is_detector:
        save_backbone(destination, checkpoint.load_backbone_tensors())
        return f"a {checkpoint.infer_backbone_settings()['backbone']} backbone; name the file in train.start_from"
    weights = convert_checkpoint(checkpoint)
    weights.save(destination)
    settings, metadata = weights.model.settings, weights.metadata
    class_names = ", ".join(metadata.classes)
    return f"{settings.name} on {settings.backbone}, tile size {metadata.windows.size}, classes {class_names}"
