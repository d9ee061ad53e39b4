"""Layer fusion that makes a network faster and preserves its outputs."""

from copy import deepcopy
from functools import partial
from itertools import takewhile
from operator import is_not
from typing import Any

import torch
from torch import nn

from rotdet.nn.equivariant import GroupConv2d, InnerBatchNorm
from rotdet.nn.fused import FusedBottleneck, FusedConv
from rotdet.nn.orn import ORConv2d

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# Modules of these packages run convN, bnN and actN in sequence. A plug-in's layer names imply no order.
_NORM_FOLLOWS, _RELU_FOLLOWS = ("timm.", "rotdet."), ("timm.models.resnet", "rotdet.")
# Residual blocks that end in a ReLU, and the expected type of their act3.
_BOTTLENECKS = {
    ("timm.models.resnet", "Bottleneck"): nn.ReLU,
    ("rotdet.models.backbones.re_resnet", "Block"): nn.Identity,
}


@torch.no_grad()
def optimize_for_inference[Network: nn.Module](network: Network) -> Network:
    """Return a frozen copy with expanded filters, and with batch norms and ReLUs folded into the convolutions."""
    network = _fuse_convolutions(_copy_with_shared_parameters(network).eval())
    for layer in list(network.modules()):
        if isinstance(layer, FusedConv):
            layer.freeze()
        elif type(layer) is nn.Sequential:
            _fuse_bottlenecks(layer)
    # The fused buffers are already copies, so only the other tensors are copied.
    fused_buffers = {id(x): x for layer in network.modules() if isinstance(layer, FusedConv) for x in layer.buffers()}
    return deepcopy(network, fused_buffers).requires_grad_(False)


def optimize_for_training[Network: nn.Module](network: Network) -> Network:
    """Return a copy that shares the parameters and buffers. Batch norms in evaluation mode are folded."""
    return _fuse_convolutions(_copy_with_shared_parameters(network))


def _copy_with_shared_parameters[Network: nn.Module](network: Network) -> Network:
    shared = [*network.parameters(), *network.buffers(), *map(_get_buffer_dict, network.modules())]
    return deepcopy(network, {id(value): value for value in shared})


def _get_children(parent: nn.Module) -> dict[str, nn.Module]:
    """Return the children by name. Unlike ``named_children``, this lists a shared layer under each of its names."""
    return {name: layer for name, layer in parent.named_modules(remove_duplicate=False) if name and "." not in name}


def _get_buffer_dict(layer: nn.Module) -> object:
    """Sharing this private dict lets a plug-in rebind a buffer. Without it, only in-place updates are shared."""
    return vars(layer).get("_buffers")


def _has_forward_hooks(layer: nn.Module) -> bool:
    """torch has no public query for hooks. If its attributes change, no layer is fused, which is only slower."""
    return any(vars(layer).get(name, True) for name in ("_forward_hooks", "_forward_pre_hooks"))


def _fuse_convolutions[Network: nn.Module](network: Network) -> Network:
    for parent in list(network.modules()):
        for name, conv in list(_get_children(parent).items()):
            if not _is_fusable(conv):
                continue
            norm_name, relu_name = _get_successor_names(parent, name)
            norm, activation = _get_children(parent).get(norm_name), _get_children(parent).get(relu_name)
            is_foldable = type(norm) in (nn.BatchNorm2d, InnerBatchNorm) and _is_frozen_norm(norm)
            relu = is_foldable and type(activation) is nn.ReLU
            setattr(parent, name, FusedConv(conv, norm if is_foldable else None, relu))
            for absorbed in [norm_name] * is_foldable + [relu_name] * relu:
                setattr(parent, absorbed, nn.Identity())
    return network


def _fuse_bottlenecks(stage: nn.Sequential) -> None:
    """Fuse a stage of only bottlenecks that starts with a downsample, so that no block overwrites a shared tensor."""
    if len(stage) and all(map(_is_fusable_bottleneck, stage)) and stage[0].downsample:
        for index, block in enumerate(stage):
            last: Any = block.conv3
            body = nn.Sequential(*takewhile(partial(is_not, last), block.children()))
            stage[index] = FusedBottleneck(body, last, _get_children(block).get("downsample"))


def _is_fusable_bottleneck(block: nn.Module) -> bool:
    expected = FusedConv, nn.Identity, _BOTTLENECKS.get((type(block).__module__, type(block).__name__)), type(None)
    return tuple(type(_get_children(block).get(name)) for name in ("conv3", "bn3", "act3", "se")) == expected


def _get_successor_names(parent: nn.Module, name: str) -> tuple[str, str]:
    """Return the names of the two layers that run after the named one, or "" where the order is unknown."""
    names, module_name = [*_get_children(parent), "", ""], type(parent).__module__
    if type(parent) is nn.Sequential or module_name == "timm.models._features":
        return names[names.index(name) + 1], names[names.index(name) + 2]
    index = name.removeprefix("conv")
    # A residual block's last ReLU comes after the sum.
    has_relu = index.isdigit() and f"conv{int(index) + 1}" in names and module_name.startswith(_RELU_FOLLOWS)
    return f"bn{index}" if module_name.startswith(_NORM_FOLLOWS) else "", f"act{index}" if has_relu else ""


def _is_fusable(layer: nn.Module | None) -> bool:
    if type(layer) is nn.Conv2d:
        is_standard = layer.groups == 1 and layer.dilation == (1, 1) and layer.padding_mode == "zeros"
        return is_standard and not isinstance(layer.padding, str) and not _has_forward_hooks(layer)
    return type(layer) in (GroupConv2d, ORConv2d)


def _is_frozen_norm(norm: nn.Module | None) -> bool:
    return isinstance(norm, nn.BatchNorm2d) and norm.affine and norm.track_running_stats and not norm.training
