"""Loads pretrained weights into a backbone."""

import torch
from torch import nn

from rotdet.utils.errors import InputError


def load_backbone(backbone: nn.Module, tensors: dict[str, torch.Tensor], name: object) -> None:
    """Load tensors into backbone. They may include stages that it does not have."""
    expected = backbone.state_dict()
    for key, tensor in expected.items():
        if key not in tensors or tensors[key].shape != tensor.shape:
            raise InputError(f"{name} does not fit model.backbone: it has no {key} of shape {tuple(tensor.shape)}")
    backbone.load_state_dict({key: tensors[key] for key in expected})
