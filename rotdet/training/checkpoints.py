"""Checkpoints. The data order and all random draws follow from the step, so no other random state is stored."""

from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor

from rotdet.models.base import DetectionModel
from rotdet.models.weights import migrate_state_dict, read_tensors, serialize_tensors
from rotdet.utils.errors import InputError, NewerFormatError
from rotdet.utils.logging import log_message
from rotdet.utils.storage import StorageDirectory, StorageError
from rotdet.utils.tensor_files import CHECKPOINT_FORMAT

FORMAT_VERSION = 2
_KEPT_COUNT = 2
_VERSION_1_FIELDS = {"bad_in_a_row": "consecutive_skipped", "unreported": "pending_metrics", "kept": "validation"}
Row = dict[str, float]


@dataclass
class Progress:
    """The state of the training loop, apart from its tensors."""

    step: int = 0  # the number of completed steps
    skipped: int = 0
    consecutive_skipped: int = 0
    history: list[Row] = field(default_factory=list)  # the rows of metrics so far
    pending_metrics: list[Row] = field(default_factory=list)  # of each step since the last row
    validation: dict[str, Any] = field(default_factory=dict)  # of the weights that the run will end with


@dataclass
class Checkpoint:
    """Tensors are named "model/NAME", "best/NAME" and "optimizer/PARAMETER/STATE"."""

    tensors: dict[str, Tensor]
    progress: Progress

    def get_section(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors under "PREFIX/", without it."""
        return {
            name.partition("/")[2]: tensor for name, tensor in self.tensors.items() if name.startswith(f"{prefix}/")
        }


def list_checkpoints(directory: StorageDirectory) -> list[str]:
    """Return the file names, oldest first."""
    return [name for name in directory.list_names() if name.startswith("step-")]


def save_checkpoint(directory: StorageDirectory, checkpoint: Checkpoint) -> None:
    """Write the checkpoint, and delete all earlier ones but the newest."""
    name = f"step-{checkpoint.progress.step:09d}.safetensors"
    header = {"version": FORMAT_VERSION, "progress": asdict(checkpoint.progress)}
    directory.write(name, serialize_tensors(checkpoint.tensors, CHECKPOINT_FORMAT, header))
    for old_name in [other for other in list_checkpoints(directory) if other <= name][:-_KEPT_COUNT]:
        directory.remove(old_name)


def load_checkpoint(directory: StorageDirectory, model: DetectionModel) -> Checkpoint | None:
    """Return the model's newest checkpoint that is not damaged, or None."""
    for name in reversed(list_checkpoints(directory)):
        try:
            with directory.as_file(name) as path:
                tensors, header = read_tensors(path, CHECKPOINT_FORMAT, FORMAT_VERSION)
        except (NewerFormatError, StorageError):
            raise
        except InputError as error:
            log_message(f"skipping a checkpoint: {error}")
            continue
        progress = Progress(**{_VERSION_1_FIELDS.get(key, key): value for key, value in header["progress"].items()})
        checkpoint = Checkpoint(tensors, progress)
        return _migrate_version_1(checkpoint, model) if header["version"] == 1 else checkpoint
    return None


def _migrate_version_1(checkpoint: Checkpoint, model: DetectionModel) -> Checkpoint:
    """Version 1 stored the optimizer's state by the index of each trainable parameter."""
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    tensors = {
        f"{prefix}/{name}": tensor
        for prefix in ("model", "best")
        for name, tensor in migrate_state_dict(checkpoint.get_section(prefix), model).items()
    }
    for key, tensor in checkpoint.get_section("optimizer").items():
        index, state_name = key.split("/")
        tensors[f"optimizer/{names[int(index)]}/{state_name}"] = tensor
    return Checkpoint(tensors, checkpoint.progress)
