"""The ImageNet weights of ReResNet-50 that ReDet's authors published."""

from pathlib import Path

import torch
from torch import Tensor

from rotdet.data.sources.download import RemoteFile, fetch_file, get_drive_url
from rotdet.models.checkpoint_import.checkpoint import Checkpoint

_FILE = RemoteFile(
    "re_resnet50_c8_batch256-25b16846.pth", get_drive_url("1FshfREfLZaNl5FcaKrH0lxFyZt50Uyu2"), "25b16846"
)


def fetch_re_resnet50() -> dict[str, Tensor]:
    """Return the state dict, after downloading the file into torch's cache unless it is there."""
    return Checkpoint(fetch_file(_FILE, Path(torch.hub.get_dir()) / "checkpoints")).load_backbone_tensors()
