"""Weight files: safetensors whose header holds the model's settings and its ModelMetadata."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from rotdet.config.model import get_settings_class
from rotdet.models.base import DetectionModel
from rotdet.models.detectors.builders import build
from rotdet.models.plugins import allow_plugins
from rotdet.structures.metadata import ModelMetadata
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError, SettingError
from rotdet.utils.tensor_files import BACKBONE_FORMAT, WEIGHTS_FORMAT, read_header

FORMAT_VERSION, BACKBONE_VERSION = 2, 1


def serialize_tensors(tensors: Mapping[str, Tensor], format_name: str, header: dict[str, Any]) -> bytes:
    """Return a safetensors file with header as JSON."""
    dense = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    # One metadata key, because safetensors orders several at random and the file's hash would vary.
    return safetensors.torch.save(dense, {format_name: json.dumps(header)})


def read_tensors(path: Path, format_name: str, newest_version: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the header of a file that serialize_tensors wrote."""
    header = read_header(path, format_name, newest_version)
    return safetensors.torch.load_file(path), header


def migrate_state_dict(tensors: Mapping[str, Tensor], model: DetectionModel) -> dict[str, Tensor]:
    """Rename the tensors of format version 1, in which the head's layers had no prefix."""
    names = model.state_dict().keys()
    return {name if name in names else f"head.{name}": tensor for name, tensor in tensors.items()}


def read_classes(path: Path) -> list[str]:
    """Return the class names in a weight file, without loading the model."""
    return read_header(path, WEIGHTS_FORMAT, FORMAT_VERSION)["classes"]


def replace_metadata(path: Path, metadata: ModelMetadata) -> bytes:
    """Return the content of the weight file at path, with other prediction options."""
    tensors, header = read_tensors(path, WEIGHTS_FORMAT, FORMAT_VERSION)
    return serialize_tensors(tensors, WEIGHTS_FORMAT, header | {"prediction": metadata.get_options()})


def save_backbone(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write a file with a backbone alone, which train.start_from accepts."""
    write_atomically(path, serialize_tensors(tensors, BACKBONE_FORMAT, {"version": BACKBONE_VERSION}))


def read_backbone(path: Path) -> dict[str, Tensor]:
    """Return the tensors that save_backbone wrote."""
    return read_tensors(path, BACKBONE_FORMAT, BACKBONE_VERSION)[0]


@dataclass
class Weights:
    """A model with all that is needed to predict with it."""

    model: DetectionModel
    metadata: ModelMetadata

    def save(self, path: Path) -> None:
        """Write the weight file atomically."""
        write_atomically(path, self.serialize())

    def serialize(self) -> bytes:
        """Return the content of the weight file."""
        header = {
            "version": FORMAT_VERSION,
            "model": asdict(self.model.built_from),
            "is_pretrained": self.model.is_pretrained,
            "classes": self.metadata.classes,
            "prediction": self.metadata.get_options(),
        }
        return serialize_tensors(self.model.state_dict(), WEIGHTS_FORMAT, header)

    @classmethod
    def load(cls, path: Path, plugins: Iterable[str | Path] = ()) -> "Weights":
        """Read a weight file. Nothing is downloaded, and the only code that can run is the files in plugins."""
        tensors, header = read_tensors(path, WEIGHTS_FORMAT, FORMAT_VERSION)
        try:
            settings = get_settings_class(header["model"]["name"])(**header["model"])
            with allow_plugins(plugins):
                model = build(len(header["classes"]), settings, False, header.get("is_pretrained", True))
            model.load_state_dict(migrate_state_dict(tensors, model) if header["version"] == 1 else tensors)
            metadata = ModelMetadata.from_options(header["classes"], **header["prediction"])
        except (KeyError, TypeError, RuntimeError, SettingError) as error:
            raise InputError(f"{path} does not hold the model that it describes: {error}") from error
        return cls(model.eval(), metadata)
