"""A run's identity: a fingerprint of its settings and data, followed by the version of the training algorithm."""

import re
from dataclasses import asdict
from typing import Any

from rotdet.api.prepared import list_objects, load_splits
from rotdet.api.workspace import Workspace
from rotdet.config.params import Params
from rotdet.training.checkpoints import list_checkpoints
from rotdet.training.loop import ALGORITHM_VERSION
from rotdet.utils.fingerprint import fingerprint_value, hash_file
from rotdet.utils.logging import log_message

# A setting that was added later is omitted while it has its default, so that earlier runs keep their identity.
_ADDED_MODEL_DEFAULTS: dict[str, object] = {"nearest_anchors": 0, "class_loss": "focal"}
_ADDED_MODEL_DEFAULTS |= dict.fromkeys(("neck", "head", "assigner"))
_ADDED_MODEL_DEFAULTS |= {key: {} for key in ("neck_args", "head_args", "assigner_args", "class_loss_args", "base")}
_ADDED_REDET_DEFAULTS = {"class_loss": "cross_entropy", "box_loss": "smooth_l1", "box_loss_args": {}}
# Release 0.1.0 ended an identity in a digest of its source code. It had version 1 of the algorithm.
_SOURCE_DIGEST_IDENTITY = re.compile(r"[0-9a-f]{12}-[0-9a-f]{6}")


def find_identity(workspace: Workspace, data_hash: str, validation_fingerprint: str) -> str:
    """Return the name of the stored run that these settings and data continue, or of a new one."""
    settings, store = _get_result_settings(workspace.params), workspace.run_store
    files = [hash_file(path) for path in (workspace.start_from, *workspace.get_plugin_files()) if path]
    prefix = fingerprint_value([settings, data_hash, validation_fingerprint, files])[:12]
    identity, names = f"{prefix}-v{ALGORITHM_VERSION}", store.list_names()
    prefixes = [prefix]
    if any(map(_SOURCE_DIGEST_IDENTITY.fullmatch, names)):
        prefixes.append(_compute_release_1_prefix(workspace, settings, data_hash, files))
    progress = {
        name: (store.exists(f"{name}/history.json"), list_checkpoints(store / name / "checkpoints")[-1:])
        for name in names
        if name.startswith(tuple(prefixes))
    }
    started = sorted((name for name in progress if any(progress[name])), key=lambda name: progress[name], reverse=True)
    if identity in started:
        return identity
    for name in started:
        is_finished = progress[name][0]
        is_same_algorithm = ALGORITHM_VERSION == 1 and _SOURCE_DIGEST_IDENTITY.fullmatch(name)
        if is_same_algorithm or (workspace.params.run.resume_across_code and not is_finished):
            return name
        if not is_finished:
            log_message(f"another training algorithm began {name}; to resume that run, set run.resume_across_code")
    return identity


def _get_result_settings(params: Params) -> dict[str, Any]:
    """Return the settings that affect the weights. The data and tile sections do so through the data hash."""
    settings = {name: asdict(getattr(params, name)) for name in ("model", "train", "augment")}
    defaults = _ADDED_MODEL_DEFAULTS | (_ADDED_REDET_DEFAULTS if params.model.name == "redet" else {})
    settings["model"] = dict(item for item in settings["model"].items() if item not in defaults.items())
    del settings["train"]["most_bad_steps"], settings["train"]["start_from"]
    if params.train.keep == "last":  # the last validation sets the thresholds, and the others change nothing
        settings["train"]["validations"] = bool(params.train.validations)
    return settings


def _compute_release_1_prefix(workspace: Workspace, settings: dict[str, Any], data_hash: str, files: list[str]) -> str:
    """That release identified validation images by their file sizes, and froze the backbone by default."""
    dataset = load_splits(workspace, workspace.params.splits.validate)
    file_sizes = [(workspace.source / scene.image).stat().st_size for scene in dataset.scenes]
    validation = fingerprint_value([list_objects(dataset), file_sizes, dataset.count_difficult])
    model = {
        key: True if key.startswith("freeze_") and value is None else value for key, value in settings["model"].items()
    }
    return fingerprint_value([settings | {"model": model}, data_hash, validation, files])[:12]
