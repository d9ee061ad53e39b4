"""The ``train`` and ``augment`` sections of the settings. Defaults are the S2A-Net paper's."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rotdet.utils.errors import require, require_fraction, require_not_negative, require_positive


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    """The length, batch size, optimizer and schedule of training."""

    start_from: str | None = None  # a weight file to fine-tune
    epochs: int = 12
    steps: int | None = None  # if set, overrides epochs
    batch_size: int = 8
    micro_batch: int = 2  # the number of tiles that share a loss normalizer and batch statistics
    optimizer: Literal["sgd", "adamw"] = "sgd"
    lr: float = 0.01
    momentum: float = 0.9  # AdamW's first beta too
    weight_decay: float = 1e-4
    warmup_steps: int = 500
    warmup_from: float = 1 / 3  # the initial fraction of lr
    schedule: Literal["step", "cosine", "constant"] = "step"
    decay_at: tuple[float, ...] = (8 / 12, 11 / 12)  # fractions of the run at which "step" divides lr by 10
    clip_norm: float = 35.0
    mixed_precision: bool = True  # bfloat16, on a GPU that supports it
    seed: int = 0
    validations: int = 4  # evenly spaced; the last is at the final step
    keep: Literal["last", "best"] = "last"  # the weights at the end, or those of the best validation
    most_bad_steps: int = 10  # the number of consecutive non-finite steps that stops the run

    def __post_init__(self) -> None:
        require_positive(self, "epochs", "batch_size", "micro_batch", "lr", "clip_norm", "most_bad_steps")
        require_not_negative(self, "weight_decay", "warmup_steps", "seed", "validations")
        require_fraction(self, "warmup_from")
        require(0 <= self.momentum < 1, "momentum", "must be at least 0 and below 1")
        require(self.steps is None or self.steps > 0, "steps", "must be above 0")
        require(
            self.batch_size % self.micro_batch == 0,
            "batch_size",
            f"must be a multiple of micro_batch, {self.micro_batch}",
        )
        require(
            all(0 < fraction <= 1 for fraction in self.decay_at),
            "decay_at",
            "must list fractions of the run, from 0 to 1",
        )

    @property
    def micro_batch_count(self) -> int:
        """The number of micro-batches in a step."""
        return self.batch_size // self.micro_batch

    def check_workers(self, workers: int) -> None:
        """Raise unless workers divides the number of micro-batches."""
        description = f"{self.micro_batch_count} micro-batches (train.batch_size / train.micro_batch)"
        require(
            self.micro_batch_count % workers == 0,
            "run.workers",
            f"is {workers}, which does not divide the {description}",
        )


@dataclass(frozen=True, kw_only=True)
class AugmentSettings:
    """Random geometric and photometric augmentation of training tiles."""

    flips: bool = True  # horizontal and vertical, each with probability 0.5
    rotation: float = 0.0  # the probability of a rotation by a uniformly random angle
    upright_classes: tuple[str, ...] = ()  # a tile with one of these is rotated only by multiples of 90 degrees
    shift: float = 0.0  # the maximum translation of a tile within its scene, as a fraction of its size
    zoom: float = 1.0  # the scale factor is between 1 / zoom and zoom
    # albumentations' transforms of pixel values, each with its arguments: {RandomBrightnessContrast: {p: 0.5}}
    photometric: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_fraction(self, "rotation", "shift")
        require(1 <= self.zoom <= 4, "zoom", "must be from 1 to 4")
