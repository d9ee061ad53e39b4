"""Composes a detector from its settings."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import nn

from rotdet.config.model import BuiltInSettings, ModelSettings, ReDetSettings, RetinaNetSettings, S2ANetSettings
from rotdet.models.backbones.factory import create_backbone
from rotdet.models.backbones.loading import load_backbone
from rotdet.models.base import DetectionModel
from rotdet.models.heads.base import Head
from rotdet.models.heads.retinanet import RetinaNetHead
from rotdet.models.heads.roi_transformer import RoITransformerHead
from rotdet.models.heads.s2anet import S2ANetHead
from rotdet.models.necks.fpn import FeaturePyramid
from rotdet.models.plugins import bind_plugin, has_parameter, load_plugin
from rotdet.utils.errors import InputError

_HEADS: dict[str, Callable[..., Head]] = {"s2anet": S2ANetHead, "retinanet": RetinaNetHead, "redet": RoITransformerHead}
# A context variable, because it must reach a built-in detector through a plug-in that wraps it.
_is_pretrained: ContextVar[bool] = ContextVar("is_pretrained", default=False)


def s2anet(num_classes: int = 15, **settings: Any) -> DetectionModel:
    """Build S2A-Net (Han et al., 2021). Keyword arguments are the ``model`` settings."""
    return compose_detector(num_classes, S2ANetSettings(**settings))


def retinanet(num_classes: int = 15, **settings: Any) -> DetectionModel:
    """Build RetinaNet with rotated boxes. Keyword arguments are the ``model`` settings."""
    return compose_detector(num_classes, RetinaNetSettings(**settings))


def redet(num_classes: int = 15, depth: int = 50, **settings: Any) -> DetectionModel:
    """Build ReDet (Han et al., 2021). depth is short for ``backbone="re_resnet<depth>"``."""
    settings.setdefault("backbone", f"re_resnet{depth}")
    return compose_detector(num_classes, ReDetSettings(**settings))


def build(
    num_classes: int, settings: ModelSettings, download: bool = True, is_pretrained: bool = False
) -> DetectionModel:
    """Build the detector that the settings describe.

    Args:
        download: fetch the backbone's weights if the settings ask for them. False if the caller loads weights.
        is_pretrained: the weights that the caller loads are trained ones, so the stem and norms freeze by default.
    """
    is_pretrained = is_pretrained or settings.pretrained
    builder: Callable[..., DetectionModel] = compose_detector if settings.name in _HEADS else _build_plugin
    token = _is_pretrained.set(is_pretrained)
    try:
        model = builder(num_classes, settings if download else settings.disable_download())
    finally:
        _is_pretrained.reset(token)
    model.built_from, model.is_pretrained = settings, is_pretrained
    return model


def compose_detector(num_classes: int, settings: BuiltInSettings) -> DetectionModel:
    """Create the backbone, the neck and the head, each a built-in part or a plug-in."""
    settings = settings.resolve_freezing(settings.pretrained or _is_pretrained.get())
    backbone, channels = create_pretrained_backbone(settings)
    if settings.neck:
        neck = bind_plugin(settings.neck, settings.neck_args)(channels, settings.channels, list(settings.strides))
    else:
        neck = FeaturePyramid(channels, settings)
    create_head = bind_plugin(settings.head, settings.head_args) if settings.head else _HEADS[settings.name]
    head = create_head(num_classes, settings)
    if not isinstance(head, Head):
        raise InputError(f"model.head {settings.head} must return a rotdet.models.Head, not {type(head).__name__}")
    return DetectionModel(backbone, neck, head, settings)


def create_pretrained_backbone(settings: BuiltInSettings) -> tuple[nn.Module, list[int]]:
    """Like ``create_backbone``, which fetches timm's weights only, but also fetch those of a ReResNet."""
    backbone, channels = create_backbone(settings)
    if settings.pretrained and settings.equivariant:
        from rotdet.models.checkpoint_import.imagenet import fetch_re_resnet50

        load_backbone(backbone, fetch_re_resnet50(), "the ImageNet ReResNet-50")
    return backbone, channels


def _build_plugin(num_classes: int, settings: Any) -> DetectionModel:
    create_model = load_plugin(settings.name)
    takes_any = any(item.kind == item.VAR_KEYWORD for item in inspect.signature(create_model).parameters.values())
    base = {key: value for key, value in settings.base.items() if takes_any or has_parameter(create_model, key)}
    model = create_model(num_classes, **base | settings.args)
    if not isinstance(model, DetectionModel):
        raise InputError(f"{settings.name} must return a rotdet.models.DetectionModel, not {type(model).__name__}")
    return model
