"""The ``model`` section of the settings. Defaults are the papers'. Nothing here imports torch."""

import re
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Any, ClassVar, Literal, Self, get_args, get_origin, get_type_hints

from rotdet.utils.errors import require, require_fraction, require_not_negative, require_positive, suggest_name

RE_RESNETS = {f"re_resnet{depth}": depth for depth in (18, 34, 50, 101)}
_BOX_LOSSES = ("smooth_l1", "l1", "iou", "gaussian")
_PLUGIN_FORM = "a plug-in, my_file:callable"
# Their meaning differs between one-stage and two-stage detectors.
_HEAD_KEYS = {f"{part}{suffix}" for part in ("head", "assigner", "class_loss", "box_loss") for suffix in ("", "_args")}


def is_plugin(name: object) -> bool:
    """Return True if name has the form my_file:callable."""
    return isinstance(name, str) and re.fullmatch(r"\w+:\w+", name) is not None


@dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """The settings of every built-in detector. A part that is None takes the detector's default."""

    CLASS_LOSSES: ClassVar[tuple[str, ...]] = ("focal", "quality")
    IS_TWO_STAGE: ClassVar[bool] = False

    name: str
    backbone: str = "resnet50"  # a timm name, one of RE_RESNETS, or a plug-in
    backbone_args: dict[str, Any] = field(default_factory=dict)  # timm's, or a ReResNet's width, orientations, blocks
    pretrained: bool = False
    freeze_stem: bool | None = None  # train no layer up to stride 4; by default, if the backbone is pretrained
    freeze_norm: bool | None = None  # batch norm keeps its running statistics in training; the same default
    neck: str | None = None
    neck_args: dict[str, Any] = field(default_factory=dict)
    channels: int = 256
    strides: tuple[int, ...] = (8, 16, 32, 64, 128)
    reference: bool = False  # ReFPN and RiRoIAlign as in MMRotate, which is not exactly equivariant
    head: str | None = None
    head_args: dict[str, Any] = field(default_factory=dict)
    assigner: str | None = None
    assigner_args: dict[str, Any] = field(default_factory=dict)
    class_loss: str = "focal"  # one of CLASS_LOSSES, or a plug-in
    class_loss_args: dict[str, Any] = field(default_factory=dict)
    box_loss: str = "smooth_l1"  # or l1, iou, gaussian, or a plug-in
    box_loss_args: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_positive(self, "channels")
        for key, hint in get_type_hints(type(self)).items():
            if get_origin(hint) is Literal:
                require(getattr(self, key) in get_args(hint), key, f"must be one of {', '.join(get_args(hint))}")
        parts = {"neck": (), "head": (), "assigner": (), "class_loss": self.CLASS_LOSSES, "box_loss": _BOX_LOSSES}
        for key, names in parts.items():
            value, choices = getattr(self, key), ", ".join(names) or "null"
            require(is_plugin(value) or value in (names or (None,)), key, f"must be {choices}, or {_PLUGIN_FORM}")
        is_doubling = all(coarse == 2 * fine for fine, coarse in pairwise(self.strides))
        require(
            self.strides and self.strides[0] in (4, 8, 16, 32) and is_doubling,
            "strides",
            "must double from 4, 8, 16 or 32",
        )
        # timm would fetch a prefixed name from a hub, which a weight file must not be able to trigger.
        require(
            is_plugin(self.backbone) or ":" not in self.backbone,
            "backbone",
            f"must be a model's name with no hub prefix, or {_PLUGIN_FORM}",
        )
        loaders = [key for key in self.backbone_args if key.startswith(("pretrained", "checkpoint", "cache"))]
        require(not loaders, "backbone_args", f"cannot hold {', '.join(loaders)}")
        if self.equivariant:
            self._check_re_resnet()

    def _check_re_resnet(self) -> None:
        known_keys, width = {"width", "orientations", "blocks"}, self.backbone_args.get("width", 64)
        require(
            known_keys.issuperset(self.backbone_args),
            "backbone_args",
            "of a ReResNet are width, orientations and blocks",
        )
        require(self.orientations in (4, 8), "backbone_args.orientations", "must be 4 or 8")
        for key, count in (("backbone_args.width", width), ("channels", self.channels)):
            require(
                isinstance(count, int) and count > 0 and count % self.orientations == 0,
                key,
                f"must be a multiple of {self.orientations}",
            )
        stage_count = len(self.backbone_args.get("blocks", range(4)))
        max_stride = min(32, self.strides[-1])
        require(
            2 << stage_count >= max_stride,
            "backbone_args.blocks",
            f"lists too few stages to reach the stride {max_stride}",
        )
        is_published = (self.backbone, width, self.orientations) == ("re_resnet50", 64, 8)
        require(
            is_published or not self.pretrained,
            "pretrained",
            "needs re_resnet50 at its full width; or use train.start_from",
        )

    def disable_download(self) -> Self:
        """Return settings that build the same architecture without fetching pretrained weights."""
        return replace(self, pretrained=False)

    def resolve_freezing(self, is_pretrained: bool) -> Self:
        """Return settings whose freeze_stem and freeze_norm are not None. Random weights are not frozen by default."""
        stem, norm = (is_pretrained if value is None else value for value in (self.freeze_stem, self.freeze_norm))
        return replace(self, freeze_stem=stem, freeze_norm=norm)

    @property
    def equivariant(self) -> bool:
        """Whether the backbone is a ReResNet."""
        return self.backbone in RE_RESNETS

    @property
    def exactly_equivariant(self) -> bool:
        """Whether padding and upsampling preserve the backbone's equivariance too."""
        return self.equivariant and not self.reference

    @property
    def orientations(self) -> int:
        """The number of channels in a field of a ReResNet."""
        return self.backbone_args.get("orientations", 8)


@dataclass(frozen=True, kw_only=True)
class DenseSettings(CommonSettings):
    """The settings of the one-stage detectors."""

    anchor_scale: float = 4.0  # an anchor's size, in strides
    anchor_angle: float = 0.0  # MMRotate 1.x has pi / 2
    # le90 also swaps sides, which bounds the angle delta by 45 degrees; continuous has no angle that wraps
    angles: Literal["le135", "le90", "continuous"] = "le135"
    tower_depth: int = 2
    head_init: Literal["paper", "he"] = "paper"  # he suits short schedules and narrow heads
    positive_iou: float = 0.5
    negative_iou: float = 0.4
    nearest_anchors: int = 0  # if above 0, each object gets this many anchors, and the two IoUs do not apply

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "anchor_scale")
        require_not_negative(self, "tower_depth", "nearest_anchors")
        require_fraction(self, "positive_iou", "negative_iou")
        require(self.negative_iou <= self.positive_iou, "negative_iou", "must not be above positive_iou")


@dataclass(frozen=True, kw_only=True)
class S2ANetSettings(DenseSettings):
    """The settings of S2A-Net."""

    name: Literal["s2anet"] = "s2anet"
    arn: bool = True  # the second stage starts from refined anchors
    acl: Literal["align", "deform", "conv"] = "align"
    arf: bool = True  # rotating filters and orientation pooling
    align_per_level: bool = False  # MMRotate 0.x has an AlignConv for each level
    bias_per_rotation: bool = False  # as in published weights

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.arf or self.channels % 8 == 0, "channels", "must be a multiple of 8 for rotating filters")


@dataclass(frozen=True, kw_only=True)
class RetinaNetSettings(DenseSettings):
    """The settings of RetinaNet."""

    name: Literal["retinanet"] = "retinanet"
    tower_depth: int = 4
    box_loss: str = "l1"
    anchor_ratios: tuple[float, ...] = (1.0, 0.5, 2.0)  # h / w
    anchor_octaves: int = 3  # the number of anchor sizes per pyramid level

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "anchor_octaves")
        require(self.anchor_ratios and min(self.anchor_ratios) > 0, "anchor_ratios", "must list numbers above 0")


@dataclass(frozen=True, kw_only=True)
class ReDetSettings(CommonSettings):
    """The settings of ReDet. The assigner serves the RPN, and the losses serve the two RoI stages."""

    CLASS_LOSSES: ClassVar[tuple[str, ...]] = ("cross_entropy",)
    IS_TWO_STAGE: ClassVar[bool] = True

    name: Literal["redet"] = "redet"
    backbone: str = "re_resnet50"  # a timm backbone gives the RoI Transformer baseline
    freeze_norm: bool | None = False
    class_loss: str = "cross_entropy"
    strides: tuple[int, ...] = (4, 8, 16, 32, 64)
    anchor_scale: float = 8.0
    riroi: bool = True  # off, or on a timm backbone, the second stage uses plain rotated RoIAlign
    proposals: int = 2000  # for each level before NMS, and for each image after it
    roi_samples: int = 512  # for each image and stage, in training
    head_width: int = 1024
    angle_stds: tuple[float, float] = (0.1, 0.05)  # of the two stages' angle deltas; MMRotate 0.x has 1 and 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "anchor_scale", "proposals", "roi_samples", "head_width")
        require(len(self.angle_stds) == 2 and min(self.angle_stds) > 0, "angle_stds", "must be two numbers above 0")


@dataclass(frozen=True, kw_only=True)
class PluginSettings:
    """The settings of a whole detector that a plug-in builds."""

    name: str  # my_file:callable, which is called with the number of classes and the arguments
    args: dict[str, Any] = field(default_factory=dict)
    base: dict[str, Any] = field(default_factory=dict)  # built-in settings; passed too, where its signature takes them

    @property
    def pretrained(self) -> bool:
        """Whether the arguments ask for pretrained weights."""
        return bool((self.base | self.args).get("pretrained"))

    def disable_download(self) -> Self:
        """Return settings whose arguments do not ask for pretrained weights."""
        return replace(
            self,
            **{
                key: vars(self)[key] | {"pretrained": False}
                for key in ("args", "base")
                if "pretrained" in vars(self)[key]
            },
        )


BuiltInSettings = S2ANetSettings | RetinaNetSettings | ReDetSettings
ModelSettings = BuiltInSettings | PluginSettings
_CLASS_BY_NAME = {settings_class.name: settings_class for settings_class in get_args(BuiltInSettings)}
BUILT_IN_KEYS = {item.name for settings_class in _CLASS_BY_NAME.values() for item in fields(settings_class)} - {"name"}


def get_settings_class(name: object) -> type[ModelSettings]:
    """Return the settings class for a value of model.name."""
    is_known = is_plugin(name) or str(name).lower() in _CLASS_BY_NAME
    require(is_known, "model.name", f"is not a detector: {suggest_name(str(name), _CLASS_BY_NAME)}")
    return _CLASS_BY_NAME.get(str(name).lower(), PluginSettings)


def get_transferable_keys(source_name: object, target_name: object) -> set[str]:
    """Return the keys whose values still apply when model.name changes from source_name to target_name."""
    if is_plugin(target_name):
        return BUILT_IN_KEYS | {"args", "base"}
    source, target = _CLASS_BY_NAME.get(str(source_name).lower()), get_settings_class(target_name)
    keys = {item.name for item in fields(target)}
    return (
        keys - _HEAD_KEYS
        if source and source.IS_TWO_STAGE != _CLASS_BY_NAME[str(target_name).lower()].IS_TWO_STAGE
        else keys
    )


def get_plugin_references(settings: ModelSettings) -> dict[str, str]:
    """Return the settings that name a plug-in, by key."""
    values = vars(settings).copy()
    for section in ("args", "base"):
        values |= {f"{section}.{key}": value for key, value in values.get(section, {}).items()}
    return {key: value for key, value in values.items() if is_plugin(value)}
