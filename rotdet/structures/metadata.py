"""The settings that prediction needs besides the network. Weight files and exports store them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from rotdet.config.data import WindowSettings
from rotdet.config.imagery import Imagery
from rotdet.config.prediction import PredictSettings
from rotdet.utils.errors import SettingError, require, suggest_name
from rotdet.utils.logging import log_message

DEFAULT_DISPLAY_THRESHOLD = 0.3
ONNX_METADATA_KEY, ONNX_VERSION = "rotdet", 1


@dataclass(frozen=True)
class ModelMetadata:
    """Classes, windows, imagery, NMS and thresholds.

    Its options are the fields of ``WindowSettings``, ``Imagery`` and ``PredictSettings``, and ``thresholds``.
    """

    classes: tuple[str, ...]
    windows: WindowSettings = field(default_factory=WindowSettings)
    imagery: Imagery = field(default_factory=Imagery)
    predict: PredictSettings = field(default_factory=PredictSettings)
    thresholds: tuple[float | None, ...] | None = None  # by class, the score with the best validation F1

    def __post_init__(self) -> None:
        is_complete = self.thresholds is None or len(self.thresholds) == len(self.classes)
        require(is_complete, "thresholds", f"must have one value for each of the {len(self.classes)} classes")

    @classmethod
    def from_options(cls, classes: Sequence[str], **options: Any) -> Self:
        """Create metadata. Without a gap, the default one is scaled with the size."""
        if "size" in options:
            options.setdefault("gap", options["size"] * WindowSettings.gap // WindowSettings.size)
        return cls(tuple(classes)).with_options(**options)

    def get_options(self) -> dict[str, Any]:
        """Return every option, as JSON can store it."""
        return asdict(self.windows) | asdict(self.imagery) | asdict(self.predict) | {"thresholds": self.thresholds}

    def with_options(self, **options: Any) -> Self:
        """Return a copy with these options. A smaller size keeps the gap, up to half of that size."""
        values = self.get_options()
        for name in options.keys() - values.keys():
            raise SettingError(name, f"is not a prediction option: {suggest_name(name, values)}")
        size = options.get("size", self.windows.size)
        if "gap" not in options and size < self.windows.size and self.windows.gap > size // 2:
            log_message(
                f"the gap is {size // 2}, as the trained gap of {self.windows.gap} is over half the size {size}"
            )
            values["gap"] = size // 2
        values |= options
        values["scales"] = tuple(values["scales"])
        windows, imagery, predict = (
            {item.name: values[item.name] for item in fields(section)}
            for section in (WindowSettings, Imagery, PredictSettings)
        )
        return replace(
            self,
            windows=WindowSettings(**windows),
            imagery=Imagery.from_dict(imagery),
            predict=PredictSettings(**predict),
            thresholds=None if values["thresholds"] is None else tuple(values["thresholds"]),
        )

    @property
    def display_thresholds(self) -> tuple[float, ...]:
        """The score, by class, from which maps and drawn images show a detection."""
        thresholds = self.thresholds or [None] * len(self.classes)
        return tuple(DEFAULT_DISPLAY_THRESHOLD if value is None else float(value) for value in thresholds)
