"""Records the settings and inputs with which each stage wrote its output, so that a later stage can check them.

DVC does this for `dvc repro`. These stamps cover stages that are called one by one, and ``rotdet.train``.
"""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from rotdet.api.workspace import Workspace
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError
from rotdet.utils.fingerprint import fingerprint_value, hash_file
from rotdet.utils.yaml_files import flatten_mapping


class _Stage(NamedTuple):
    output: str  # a glob
    keys: tuple[str, ...]  # a later stage must have the same values
    optional_keys: tuple[str, ...] = ()  # it must have them only if they are set on its command line
    input_stage: str | None = None


_STAGES = {
    "download": _Stage("data/raw/source.json", ("data.source", "data.generated")),
    "convert": _Stage("data/labels.npz", ("data",)),
    "tile": _Stage("data/tiles/index.npz", ("tile", "splits.train"), (), "convert"),
    "train": _Stage("results/model.safetensors", (), ("model", "train", "augment", "splits.validate")),
    "predict": _Stage("results/detections/Task1_*.txt", ("splits.score",), ("predict", "splits.predict"), "train"),
    "evaluate": _Stage("results/metrics.json", ("splits.score",), ("evaluate",), "predict"),
}


def record_stamp(workspace: Workspace, stage: str, extra: object = None) -> None:
    """Record that the stage has written its output. extra describes further inputs, for ``is_current``."""
    stamps = _read_stamps(workspace) | {stage: _create_stamp(workspace, stage) | {"extra": extra}}
    write_atomically(workspace.data / ".stamps.json", json.dumps(stamps))


def is_current(workspace: Workspace, stage: str, extra: object = None) -> bool:
    """Return True if running the stage again would write the same output."""
    return _read_stamps(workspace).get(stage) == _create_stamp(workspace, stage) | {"extra": extra}


def check_earlier_stages(workspace: Workspace, last_stage: str) -> None:
    """Raise if a stage up to last_stage ran with other settings than the workspace's, or on an older input."""
    if "DVC_STAGE" in os.environ:
        return
    stamps, names = _read_stamps(workspace), list(_STAGES)
    for name in names[: names.index(last_stage) + 1]:
        stage, recorded, current = _STAGES[name], stamps.get(name), _create_stamp(workspace, name)
        if recorded is None or recorded["output"] != current["output"]:  # restored by DVC, or of an earlier release
            continue
        for key in sorted(current["settings"].keys() | recorded["settings"].keys()):
            before, now = recorded["settings"].get(key), current["settings"].get(key)
            if before != now and (_is_under(key, stage.keys) or _is_under(key, workspace.overridden_keys)):
                raise InputError(
                    f"{key} is {now}, but `rotdet {name}` ran with {before}; give every stage the same settings, "
                    "or change params.yaml and run `dvc repro`"
                )
        if recorded["input"] != current["input"]:
            raise InputError(
                f"`rotdet {stage.input_stage}` has run since `rotdet {name}`; run that again, or `dvc repro`"
            )


def _create_stamp(workspace: Workspace, name: str) -> dict[str, Any]:
    stage = _STAGES[name]
    settings = dict(flatten_mapping(json.loads(json.dumps(asdict(workspace.params)))))
    return {
        "settings": {key: value for key, value in settings.items() if _is_under(key, stage.keys + stage.optional_keys)},
        "input": stage.input_stage and _fingerprint_output(workspace, stage.input_stage),
        "output": _fingerprint_output(workspace, name),
    }


def _fingerprint_output(workspace: Workspace, name: str) -> str:
    return fingerprint_value({path.name: hash_file(path) for path in workspace.root.glob(_STAGES[name].output)})


def _read_stamps(workspace: Workspace) -> dict[str, Mapping[str, Any]]:
    path = workspace.data / ".stamps.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


def _is_under(key: str, sections: Any) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
