"""Creates a backbone: one of timm's, a ReResNet, or a plug-in."""

from collections.abc import Sequence
from typing import Any

import timm
import torch
from torch import nn

from rotdet.config.model import RE_RESNETS, CommonSettings, is_plugin
from rotdet.models.backbones.re_resnet import ReResNet
from rotdet.models.plugins import load_plugin
from rotdet.utils.errors import InputError, SettingError, suggest_name


def create_backbone(settings: CommonSettings) -> tuple[nn.Module, list[int]]:
    """Return a backbone for the settings' strides up to 32, and the channel count of each of its feature maps."""
    strides = [stride for stride in settings.strides if stride <= 32]
    if is_plugin(settings.backbone):
        return _create_plugin_backbone(settings, strides)
    backbone, channels, first_stage = (_create_re_resnet if settings.equivariant else _create_timm_backbone)(
        settings, strides
    )
    if settings.freeze_stem:
        _freeze_through(backbone, first_stage)
    return backbone, channels


def _create_plugin_backbone(settings: CommonSettings, strides: list[int]) -> tuple[nn.Module, list[int]]:
    backbone = load_plugin(settings.backbone)(strides, **settings.backbone_args)
    with torch.no_grad():
        feature_maps = backbone.eval()(torch.zeros(1, 3, 128, 128))
    if [128 // x.shape[3] for x in feature_maps] != strides:
        raise SettingError(
            "model.backbone",
            f"must return feature maps at the strides {strides}, but for an input of (1, 3, 128, 128) it returned "
            f"{[tuple(x.shape) for x in feature_maps]}",
        )
    return backbone.train(), [x.shape[1] for x in feature_maps]


def _create_re_resnet(settings: CommonSettings, strides: Sequence[int]) -> tuple[nn.Module, list[int], str]:
    backbone = ReResNet(RE_RESNETS[settings.backbone], strides=strides, **settings.backbone_args)
    return backbone, [backbone.channels_by_stride[stride] for stride in strides], "layer1"


def _create_timm_backbone(settings: CommonSettings, strides: Sequence[int]) -> tuple[nn.Module, list[int], str]:
    if not timm.is_model(settings.backbone):
        known_names = [*RE_RESNETS, *timm.list_models()]
        raise SettingError(
            "model.backbone", f"is neither a timm model nor a ReResNet: {suggest_name(settings.backbone, known_names)}"
        )
    # Counted back from stride 32, because backbones differ in how many early feature maps they offer.
    indices = [stride.bit_length() - 7 for stride in strides]
    try:
        backbone: Any = timm.create_model(
            settings.backbone, settings.pretrained, features_only=True, out_indices=indices, **settings.backbone_args
        )
    except (OSError, RuntimeError, TypeError) as error:
        raise InputError(f"timm could not create the backbone {settings.backbone}: {error}") from error
    if backbone.feature_info.reduction() != list(strides):
        raise SettingError("model.backbone", f"has no feature maps at strides {list(strides)}")
    first_stage = [stage["module"] for stage in backbone.feature_info.info if stage["reduction"] <= 4][-1]
    return backbone.to(memory_format=torch.channels_last), backbone.feature_info.channels(), first_stage


def _freeze_through(backbone: nn.Module, last_module: str) -> None:
    # timm's feature extractors flatten some names, "stages.0" to "stages_0".
    names = [name.replace(".", "_") + "_" for name, _ in backbone.named_modules()]
    end = max(index for index, name in enumerate(names) if name.startswith(last_module.replace(".", "_") + "_"))
    for module in list(backbone.modules())[: end + 1]:
        for parameter in module.parameters(recurse=False):
            parameter.requires_grad_(False)
