"""The ``data``, ``splits`` and ``tile`` sections of the settings."""

from dataclasses import dataclass, field
from typing import Literal

from rotdet.config.imagery import Imagery
from rotdet.utils.errors import require, require_fraction, require_not_negative, require_positive

LabelFormat = Literal[
    "auto", "dota", "hrsc2016", "dior-r", "fair1m", "ssdd", "rolabelimg", "yolo-obb", "coco", "labelme",
    "x-anylabeling", "geojson", "shapefile", "geopackage", "cvat", "label-studio",
]  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class GeneratedSettings:
    """The scene counts, image size and seed of the synthetic data set."""

    train_scenes: int = 240
    val_scenes: int = 24
    test_scenes: int = 4
    side: int = 576  # pixels
    seed: int = 0

    def __post_init__(self) -> None:
        require_not_negative(self, "train_scenes", "val_scenes", "test_scenes", "seed")
        require(128 <= self.side <= 8192, "side", "must be from 128 to 8192")


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """The data source, and how its labels and images are read."""

    source: str = "generated"  # or dota-v1.0, dota-v1.5, dota-v2.0, or a directory
    generated: GeneratedSettings = field(default_factory=GeneratedSettings)
    format: LabelFormat = "auto"
    classes: tuple[str, ...] | None = None  # by default, those of the data
    class_field: str | None = None  # of a vector layer; "none" assigns one class to all features
    rename: dict[str, str] = field(default_factory=dict)  # merges classes too; "*" matches all other classes
    imagery: Imagery = field(default_factory=Imagery)  # unset fields are estimated from the training scenes
    val_fraction: float = 0.2  # of the training scenes, where there is no val split
    difficult: Literal["auto", "ignore", "count"] = "auto"  # in scores; auto counts them only in DOTA v1.5

    def __post_init__(self) -> None:
        require(self.source, "source", "must name a data set or a directory")
        require(0 <= self.val_fraction < 1, "val_fraction", "must be at least 0 and below 1")
        names = [name.casefold() for name in self.classes or ()]
        require(len(set(names)) == len(names), "classes", "lists a class twice")


@dataclass(frozen=True, kw_only=True)
class SplitSettings:
    """The splits used for training, validation, scoring and prediction."""

    train: tuple[str, ...] = ("train",)
    validate: tuple[str, ...] = ("val",)  # during training; selects the best checkpoint and the score thresholds
    score: tuple[str, ...] | None = None  # by default test, if it has labels and is otherwise unused, or else val
    predict: tuple[str, ...] = ()  # each produces a zip for the DOTA server

    def __post_init__(self) -> None:
        require(self.train, "train", "must name a split")

    @property
    def used(self) -> list[str]:
        """The names of all referenced splits, without duplicates."""
        score = ("val",) if self.score is None else self.score
        return list(dict.fromkeys(self.train + self.validate + score + self.predict))


@dataclass(frozen=True, kw_only=True)
class WindowSettings:
    """The size, overlap and scales of sliding windows."""

    size: int = 1024  # pixels, after scaling
    gap: int = 200  # the overlap of adjacent windows
    scales: tuple[float, ...] = (1.0,)

    def __post_init__(self) -> None:
        require(32 <= self.size <= 16384, "size", "must be from 32 to 16384")
        require(0 <= self.gap < self.size, "gap", f"must be at least 0 and below the size, {self.size}")
        require(self.scales and all(1 / 16 <= scale <= 8 for scale in self.scales), "scales", "must be from 1/16 to 8")


@dataclass(frozen=True, kw_only=True)
class TileSettings(WindowSettings):
    """Window settings for training, and the rules that select tiles and objects."""

    min_visible: float = 0.7  # an object with this fraction inside a tile is a target, unclipped
    truncated: Literal["background", "ignore"] = "background"  # the treatment of less visible objects
    background: float = 0.0  # the fraction of empty tiles to keep
    predict_size: int | None = None  # the window size in prediction, if larger than in training

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "min_visible")
        require_fraction(self, "min_visible", "background")
        require(
            self.size <= (self.predict_size or self.size) <= 16384, "predict_size", "must be from the size to 16384"
        )

    @property
    def for_prediction(self) -> WindowSettings:
        """The window settings to predict with."""
        return WindowSettings(size=self.predict_size or self.size, gap=self.gap, scales=self.scales)
