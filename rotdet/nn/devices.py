"""Device selection and mixed precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from rotdet.utils.errors import InputError


def select_device(name: str | torch.device | None) -> torch.device:
    """Return the named device, or for None and "auto" a GPU if there is one. Raise if it does not exist."""
    if name in (None, "auto"):
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    count = torch.cuda.device_count()
    available = ["cpu", *["cuda"] * bool(count), *(f"cuda:{index}" for index in range(count))]
    available += ["mps", "mps:0"] * torch.backends.mps.is_available()
    if str(name) not in available:
        raise InputError(f"the device {name} does not exist here; the choices are auto, {', '.join(available)}")
    return torch.device(str(name))


def create_autocast_context(device: torch.device, enabled: bool) -> AbstractContextManager[Any]:
    """Return bfloat16 autocast if enabled on a GPU that supports it. Geometry and losses stay float32."""
    if enabled and device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.autocast("cuda", torch.bfloat16)
    return nullcontext()
