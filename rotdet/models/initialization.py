"""Builds the model that a training run starts from."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from rotdet.config.model import ModelSettings, get_transferable_keys, is_plugin
from rotdet.models.backbones.loading import load_backbone
from rotdet.models.base import DetectionModel
from rotdet.models.detectors.builders import build
from rotdet.models.plugins import allow_plugins
from rotdet.models.weights import Weights, read_backbone
from rotdet.structures.names import normalize_class_name
from rotdet.utils.errors import InputError
from rotdet.utils.logging import log_message
from rotdet.utils.tensor_files import BACKBONE_FORMAT, has_format

# These affect only training, not the meaning of the weights.
_TRAINING_KEYS = (
    "freeze_stem", "freeze_norm", "positive_iou", "negative_iou", "nearest_anchors", "assigner", "assigner_args",
    "class_loss", "class_loss_args", "box_loss", "box_loss_args", "proposals", "roi_samples",
)  # fmt: skip


def build_initial_model(
    settings: ModelSettings, classes: Sequence[str], start_from: Path | None = None
) -> DetectionModel:
    """Return a new model, or the architecture and weights in start_from, whose class outputs are matched by name.

    A file with a backbone alone initializes the backbone of a new model.
    """
    if start_from is None:
        if not is_plugin(settings.name) and not settings.pretrained:
            log_message("the backbone starts from random weights, as model.pretrained is false")
        return build(len(classes), settings)
    if has_format(start_from, BACKBONE_FORMAT):
        model = build(len(classes), settings, download=False, is_pretrained=True)
        load_backbone(model.backbone, read_backbone(start_from), start_from)
        return model
    source = Weights.load(start_from)
    stored = source.model.built_from
    shared_keys = get_transferable_keys(settings.name, stored.name) & vars(settings).keys() & vars(stored).keys()
    applied = {key: getattr(settings, key) for key in _TRAINING_KEYS if key in shared_keys}
    model = build(len(classes), replace(stored, **applied), download=False, is_pretrained=True)
    log_message(
        f"starting from the {stored.name} in {start_from}; of the model settings, only {', '.join(applied)} apply"
    )
    model.load_state_dict(source.model.state_dict() | _transfer_class_outputs(source, model, classes))
    return model


def _transfer_class_outputs(source: Weights, model: DetectionModel, classes: Sequence[str]) -> dict[str, Tensor]:
    """Return the model's class-dependent tensors, with the source's rows for the classes that both have."""
    source_ids = {normalize_class_name(name): class_id for class_id, name in enumerate(source.metadata.classes)}
    id_map = {class_id: source_ids.get(normalize_class_name(name)) for class_id, name in enumerate(classes)}
    if new_classes := [classes[class_id] for class_id, source_id in id_map.items() if source_id is None]:
        log_message(f"{len(classes) - len(new_classes)} classes keep their weights; new: {', '.join(new_classes)}")
    source_tensors, source_layers, tensors = source.model.state_dict(), source.model.head.get_output_classes(), {}
    for layer_name, row_classes in model.head.get_output_classes().items():
        source_rows: dict[int | None, list[int]] = {}
        for row, class_id in enumerate(source_layers[layer_name]):
            source_rows.setdefault(class_id, []).append(row)
        for name, tensor in model.head.get_submodule(layer_name).state_dict(prefix=f"head.{layer_name}.").items():
            remaining = {class_id: iter(rows) for class_id, rows in source_rows.items()}
            for row, class_id in enumerate(row_classes):
                if rows := remaining.get(id_map.get(class_id, class_id)):
                    tensor[row] = source_tensors[name][next(rows)]
            tensors[name] = tensor
    # A plug-in head that lists no such layers gets new ones wherever the shapes differ.
    resized = {name: x for name, x in model.state_dict().items() if x.shape != source_tensors[name].shape}
    return resized | tensors


def check_buildable(settings: ModelSettings, plugins: Iterable[Path]) -> None:
    """Raise if the backbone or a plug-in cannot be created. Nothing is downloaded."""
    try:
        with allow_plugins(plugins):
            build(1, settings, download=False)
    except (TypeError, SyntaxError, ImportError) as error:
        raise InputError(f"the model cannot be built: {error}") from error
