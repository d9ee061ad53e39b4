"""Reads and writes ``params.yaml``."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rotdet.config.data import DataSettings, SplitSettings, TileSettings
from rotdet.config.model import (
    BUILT_IN_KEYS,
    ModelSettings,
    S2ANetSettings,
    get_settings_class,
    get_transferable_keys,
    is_plugin,
)
from rotdet.config.prediction import EvaluateSettings, PredictSettings
from rotdet.config.run import RunSettings
from rotdet.config.training import AugmentSettings, TrainSettings
from rotdet.utils.errors import InputError, SettingError, require
from rotdet.utils.validation import validate_settings
from rotdet.utils.yaml_files import find_key_line, format_yaml, parse_yaml, read_mapping


@dataclass(frozen=True, kw_only=True)
class Params:
    """All settings, by section."""

    data: DataSettings = field(default_factory=DataSettings)
    splits: SplitSettings = field(default_factory=SplitSettings)
    tile: TileSettings = field(default_factory=TileSettings)
    model: ModelSettings = field(default_factory=S2ANetSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    augment: AugmentSettings = field(default_factory=AugmentSettings)
    predict: PredictSettings = field(default_factory=PredictSettings)
    evaluate: EvaluateSettings = field(default_factory=EvaluateSettings)
    run: RunSettings = field(default_factory=RunSettings)


def parse_overrides(assignments: Sequence[str]) -> dict[str, Any]:
    """Parse command-line assignments: ``train.lr=1e-3`` becomes {"train.lr": 0.001}."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as train.lr=0.01; got {assignment!r}")
        # A path may hold characters that mean something in YAML.
        overrides[key.strip()] = text if key.strip() == "data.source" else parse_yaml(text, f"--set {key}")
    return overrides


def load_params(path: Path, overrides: Mapping[str, Any] | None = None, origin: str = "--set") -> Params:
    """Read a settings file. A missing key has its default, and an error names the file and line, or the override."""
    tree, overrides = read_mapping(path), overrides or {}
    with locate_setting_errors(path, overrides, origin):
        return parse_params(tree, overrides)


@contextmanager
def locate_setting_errors(path: Path, overrides: Mapping[str, Any], origin: str = "--set") -> Iterator[None]:
    """Prefix each SettingError in the block with its file and line, or with origin if its key is overridden."""
    try:
        yield
    except SettingError as error:
        overridden = any(f"{error.key}.".startswith(f"{key}.") or key.startswith(f"{error.key}.") for key in overrides)
        location = origin if overridden else f"{path}:{find_key_line(path, error.key)}"
        raise InputError(f"{location}: {error}") from error


def _apply_overrides(tree: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    tree = deepcopy({key: {} if section is None else section for key, section in tree.items()})
    if isinstance(model := tree.get("model"), dict) and "model.name" in overrides:
        keys = get_transferable_keys(model.get("name", S2ANetSettings.name), overrides["model.name"])
        tree["model"] = {key: value for key, value in model.items() if key in keys}
    for dotted_key, value in overrides.items():
        *sections, key = dotted_key.split(".")
        node = tree
        for section in sections:
            node = node.setdefault(section, {})
            if not isinstance(node, dict):
                raise SettingError(dotted_key, f"is not a setting: {section} is not a section")
        node[key] = deepcopy(value)
    return tree


def parse_params(tree: dict[str, Any], overrides: Mapping[str, Any]) -> Params:
    """Validate a tree of plain values, after applying overrides by dotted key."""
    tree = _apply_overrides(tree, overrides)
    model = tree.pop("model", {})
    require(isinstance(model, dict), "model", "must be a section, with the detector in model.name")
    name = model.get("name", S2ANetSettings.name)
    if is_plugin(name) and (base := {key: model.pop(key) for key in list(model) if key in BUILT_IN_KEYS}):
        model["base"] = (model.get("base") or {}) | base
    return replace(validate_settings(Params, tree), model=validate_settings(get_settings_class(name), model, "model"))


def format_params(params: Params) -> str:
    """Return YAML with every setting, because DVC can track and change only those that the file has."""
    return "\n".join(format_yaml({name: section}) for name, section in asdict(params).items())
