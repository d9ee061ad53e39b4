"""Prepares a workspace's data: download, convert and tile."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from rotdet.api.prepared import fingerprint_splits, load_splits, select_scored_splits
from rotdet.api.stamps import check_earlier_stages, is_current, record_stamp
from rotdet.api.workspace import Workspace
from rotdet.config.model import PluginSettings, is_plugin
from rotdet.data.sources.provider import KNOWN_SOURCES, provide_source
from rotdet.data.splits import hold_out_validation
from rotdet.structures.dataset import Dataset
from rotdet.structures.names import DOTA_CLASSES, normalize_scene_name
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError, SettingError
from rotdet.utils.fingerprint import fingerprint_value
from rotdet.utils.logging import log_message


def prepare_data(workspace: Workspace) -> None:
    """Bring the labels and tiles up to date without DVC. Only unchanged downloads and tiles are reused."""
    params = workspace.params
    if params.data.source not in KNOWN_SOURCES or not is_current(workspace, "download", params.splits.used):
        download(workspace)
    for note in convert(workspace)[1]:
        log_message(note)
    images_fingerprint = fingerprint_splits(workspace, params.splits.train)
    if not is_current(workspace, "tile", images_fingerprint):
        tile(workspace)
        record_stamp(workspace, "tile", images_fingerprint)


def download(workspace: Workspace) -> None:
    """Link data/source to the scenes, after downloading or generating them, and fetch a pretrained backbone."""
    params = workspace.params
    with workspace.lock_data(for_writing=True):
        directory = provide_source(params.data, params.splits.used, workspace.root, workspace.overwrite)
        record_stamp(workspace, "download", params.splits.used)
        _link_initial_weights(workspace)
    log_message(f"the scenes are in {directory}")
    prepare_initial_weights(workspace)


def _link_initial_weights(workspace: Workspace) -> None:
    """dvc.yaml cannot depend on an optional path, so it depends on a directory with a link to that file."""
    link = workspace.data / "links" / "start_from"
    link.parent.mkdir(exist_ok=True)
    link.with_name(".keep").touch()  # DVC warns of an empty directory
    link.unlink(missing_ok=True)
    if workspace.start_from and workspace.start_from.exists():
        link.symlink_to(workspace.start_from)


def prepare_initial_weights(workspace: Workspace, for_transfer: bool = False) -> Path | None:
    """Return the file that training starts from: the user's, or a pretrained backbone, which is fetched once.

    With for_transfer, the user's file is copied into the workspace.
    """
    model = workspace.params.model
    if path := workspace.start_from:
        if for_transfer and path != workspace.start_copy:
            write_atomically(workspace.start_copy, path.read_bytes())
        return workspace.start_copy if for_transfer else path
    if isinstance(model, PluginSettings) or not model.pretrained or is_plugin(model.backbone):
        return None
    name = fingerprint_value(
        [model.backbone, model.backbone_args, [stride for stride in model.strides if stride <= 32]]
    )
    path = workspace.data / "backbones" / f"{name[:16]}.safetensors"
    if not path.exists():
        from rotdet.models.detectors.builders import create_pretrained_backbone
        from rotdet.models.weights import save_backbone

        save_backbone(path, create_pretrained_backbone(model)[0].state_dict())
        log_message(f"the backbone {model.backbone} is in {path.relative_to(workspace.root)}")
    return path


def convert(workspace: Workspace) -> tuple[Dataset, list[str]]:
    """Read and check the labels, write data/labels.npz, and return the data set with the reader's notes."""
    from rotdet.data.raster.calibration import calibrate_imagery
    from rotdet.data.reader import DatasetReader

    check_earlier_stages(workspace, "download")
    settings, splits = workspace.params.data, workspace.params.splits
    classes = settings.classes or (None if settings.rename else DOTA_CLASSES.get(settings.source))
    reader = DatasetReader(
        classes,
        need_images=True,
        source_format=settings.format,
        class_field=settings.class_field,
        rename=settings.rename,
    )
    with workspace.lock_data(for_writing=True):
        dataset = reader.read(workspace.require_stage_output("download", workspace.source).resolve())
        if settings.difficult != "auto":
            dataset.count_difficult = settings.difficult == "count"
        elif settings.source in DOTA_CLASSES:
            dataset.count_difficult = settings.source == "dota-v1.5"
        hold_out_validation(dataset, settings.val_fraction if "val" in splits.used else 0)
        for key, names in (asdict(splits) | {"score": select_scored_splits(splits, dataset)}).items():
            _check_splits(dataset, key, names)
        dataset.imagery = calibrate_imagery(settings.imagery, dataset.select_splits(splits.train), workspace.source)
        dataset.save(workspace.labels)
        record_stamp(workspace, "convert")
    return dataset, reader.notes


def _check_splits(dataset: Dataset, key: str, names: Sequence[str]) -> None:
    try:
        scenes = dataset.select_splits(names)
    except InputError as error:
        raise SettingError(f"splits.{key}", f"is invalid: {error}") from error
    unlabelled = sorted({scene.split for scene in scenes if not scene.labelled})
    if unlabelled and key != "predict":
        raise SettingError(f"splits.{key}", f"is invalid: {unlabelled[0]} has no labels")
    if key in ("validate", "score") and len({normalize_scene_name(scene.name) for scene in scenes}) < len(scenes):
        raise SettingError(f"splits.{key}", "lists splits whose scenes share names; score one at a time")


def tile(workspace: Workspace) -> None:
    """Write the training scenes to data/tiles."""
    from rotdet.data.tiles.writer import write_tiles

    check_earlier_stages(workspace, "convert")
    with workspace.lock_data(for_writing=True):
        dataset = load_splits(workspace, workspace.params.splits.train)
        write_tiles(dataset, workspace.source, workspace.tiles, workspace.params.tile, workspace.overwrite)
        record_stamp(workspace, "tile")
