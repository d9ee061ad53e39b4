"""Reads the tensors and plain data of a ``torch.save`` file without running anything that it names."""

import io
import pickle
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from rotdet.utils.errors import InputError

MAX_BYTES = 4 << 30


class _Placeholder:
    """Replaces any class or function that the pickle names, and whatever that would have returned."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "_Placeholder":
        return self

    __setstate__ = __setitem__ = append = extend = add = __init__


def _rebuild_tensor(
    storage: Any, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: object
) -> torch.Tensor:
    return torch.empty(0, dtype=storage.dtype).set_(storage.untyped(), offset, size, stride)


_ALLOWED = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch._utils", "_rebuild_tensor_v2"): _rebuild_tensor,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A new class each time, because a pickle may set attributes on it.
        return _ALLOWED.get((module, name)) or type("Placeholder", (_Placeholder,), {})


def load_pickled_checkpoint(path: Path) -> Any:
    """Return the file's tensors and plain data.

    torch's ``weights_only`` refuses real checkpoints, whose training state holds other libraries' objects.
    """
    size = path.stat().st_size
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
            if any("constants.pkl" in name.lower() for name in archive.namelist()):
                raise InputError(f"{path} is a TorchScript program, which would run code; a checkpoint is expected")
    if size > MAX_BYTES:
        raise InputError(f"{path} holds {size / 2**30:.1f} GiB; the limit for a checkpoint is {MAX_BYTES >> 30} GiB")
    restricted = SimpleNamespace(
        __name__="restricted", Unpickler=_Unpickler, load=lambda file, **options: _Unpickler(file, **options).load()
    )
    try:
        # From memory, so that torch does not try its oldest format, which unpacks a tar file.
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of torch's own storage class
            return torch.load(io.BytesIO(path.read_bytes()), "cpu", restricted, weights_only=False)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path} is not a valid PyTorch checkpoint ({error})") from error
