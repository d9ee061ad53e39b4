"""The binding to the compiled kernels. ``rotdet/csrc/api.h`` documents each call."""

import ctypes
from ctypes import c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path

from rotdet.utils.package import find_installed_file

FLOAT32, FLOAT64, FLOAT16, BFLOAT16 = range(4)


class MapShape(ctypes.Structure):
    """The shape of channels-last feature maps."""

    _fields_ = tuple((name, c_int64) for name in ("batch", "height", "width", "channels"))


class AlignTaps(ctypes.Structure):
    """The arguments of AlignConv's sampling kernel, for a range of cells."""

    _fields_ = (
        ("shape", MapShape),
        ("anchors", c_void_p),
        *((name, c_int64) for name in ("first", "count", "kernel")),
        ("stride", c_double),
    )


class RoiBins(ctypes.Structure):
    """The arguments of RoIAlign's sampling kernel, for one pyramid level."""

    _fields_ = (
        ("shape", MapShape),
        ("rois", c_void_p),
        ("levels", c_void_p),
        *(
            (name, c_int64)
            for name in ("level", "count", "rows", "columns", "sampling_ratio", "aligned", "orientations", "reference")
        ),
        ("scale", c_double),
    )


class WinogradTiles(ctypes.Structure):
    """The arguments of the Winograd transforms, for a range of tiles."""

    _fields_ = (("shape", MapShape), ("first", c_int64), ("count", c_int64))


_ARGUMENT_TYPES: dict[str, tuple[type, ...]] = {
    "iou_matrix": (c_int64, c_void_p, c_int64, c_void_p, c_int64, c_void_p, c_int64),
    "iou_aligned": (c_int64, c_void_p, c_void_p, c_int64, c_void_p, c_void_p),
    "iou_gradient": (c_void_p, c_void_p, c_int64, c_void_p),
    "nms": (c_int64, c_void_p, c_void_p, c_void_p, c_int64, c_double, c_void_p),
    "nms_sorted": (c_void_p, c_int64, c_int64, c_double, c_void_p),
    "assign": (c_int64, c_void_p, c_int64, c_void_p, c_int64, c_double, c_double, c_double, c_void_p),
    "align_sample": (ctypes.POINTER(AlignTaps), c_void_p, c_void_p, c_int64, c_int64),
    "roi_sample": (ctypes.POINTER(RoiBins), c_void_p, c_void_p, c_int64, c_int64),
    "winograd_to_tiles": (ctypes.POINTER(WinogradTiles), c_void_p, c_void_p, c_int64),
    "winograd_from_tiles": (ctypes.POINTER(WinogradTiles), c_void_p, c_void_p, c_void_p, c_int64),
    "prefer_huge_pages": (c_void_p, c_int64),
    "to_channels_last": (ctypes.POINTER(MapShape), c_void_p, c_void_p),
}


class Kernels:
    """One compiled library."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.library = ctypes.CDLL(str(path))
        self.library.rotdet_error.restype = ctypes.c_char_p
        self._functions = {
            name: self.library[f"rotdet_{name}"] for name in _ARGUMENT_TYPES if hasattr(self.library, f"rotdet_{name}")
        }
        for name, function in self._functions.items():
            function.argtypes = (*_ARGUMENT_TYPES[name], ctypes.c_ssize_t)

    def call(self, name: str, *arguments: object, context: int) -> None:
        """Run a kernel. ``context`` is the thread count on a CPU and the stream on CUDA."""
        if code := self._functions[name](*arguments, context):
            raise RuntimeError(f"rotdet's {name} kernel failed: {self.library.rotdet_error(code).decode()}")


def _find_library(name: str) -> Path | None:
    return find_installed_file(f"lib/librotdet_{name}.so")


@cache
def load_cpu_kernels() -> Kernels:
    """Return the AVX2 build if this processor supports it, and the baseline build otherwise."""
    path, avx2_path = _find_library("cpu"), _find_library("avx2")
    if path is None:
        raise ImportError("rotdet's kernels are not built: install the package with pip, or run `make install`")
    baseline = Kernels(path)
    return Kernels(avx2_path) if avx2_path and baseline.library.rotdet_has_avx2() else baseline


@cache
def load_cuda_kernels() -> Kernels | None:
    """Return the CUDA build, or None if nvcc was not found at build time."""
    path = _find_library("cuda")
    return Kernels(path) if path else None
