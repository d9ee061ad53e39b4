"""Reads windows of image files of any size, bit depth and band count as 8-bit RGB."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, MaskFlags
from rasterio.env import set_gdal_config
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.windows import Window

from rotdet.config.imagery import Imagery
from rotdet.data.raster.gdal_paths import provide_gdal_path
from rotdet.data.raster.georeference import Georeference
from rotdet.data.raster.orientation import Orientation
from rotdet.data.raster.values import Ranges, has_different_units, is_transparency, scale_to_uint8
from rotdet.utils.errors import InputError

PixelWindow = tuple[int, int, int, int]  # left, top, width, height

MAX_SIZE, MAX_PIXEL_COUNT = 1 << 18, 1 << 35
# GDAL selects a driver by content, and some other drivers follow references to files or hosts.
_DRIVERS = ["PNG", "JPEG", "GTiff", "BMP", "WEBP", "JP2OpenJPEG"]
_WHOLE_BYTES = 192 << 20  # up to this size, decoding the whole file at once is fastest
_CACHED_ROWS = 2560
_SAMPLE_WINDOW_SIZE, _SAMPLE_GRID_SIZE = 256, 4
_SQUARE_PIXEL_TOLERANCE = 1.02  # Web Mercator's pixels deviate by up to 0.7%
_cache_bytes = 0
warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


def _reserve_cache(size: int) -> None:
    """Grow GDAL's block cache to size bytes. Its default is a fraction of the machine's memory."""
    global _cache_bytes
    if size > _cache_bytes and "GDAL_CACHEMAX" not in os.environ:
        _cache_bytes = size
        set_gdal_config("GDAL_CACHEMAX", size)


def _read_tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
        return file.read()


class Raster:
    """An open image file, which threads may share. Sizes and windows refer to the image after EXIF orientation."""

    def __init__(self, path: Path, imagery: Imagery | None = None) -> None:
        self.path, self.imagery = path, imagery or Imagery()
        path.stat()  # raises FileNotFoundError, whose message is clearer than GDAL's
        self._lock, self._resources = threading.RLock(), ExitStack()
        gdal_path = self._resources.enter_context(provide_gdal_path(path))
        try:
            # Listing a directory of thousands of images to find sidecars costs more than reading one image.
            with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
                self.file = rasterio.io.DatasetReader(gdal_path, driver=_DRIVERS)
        except RasterioError as error:
            raise InputError(f"{path} is not an image that can be read") from error
        self._resources.callback(self.file.close)
        self.dtype, self.orientation = self.file.dtypes[0], self._read_orientation()
        self.width, self.height = self.orientation.transform_size((self.file.width, self.file.height))
        self._validate_header()
        row_bytes = self.file.width * self.file.count * np.dtype(self.dtype).itemsize
        self.fits_in_memory = row_bytes * self.file.height <= _WHOLE_BYTES
        # A striped file is decoded only once if the cache can store a full row of windows.
        is_striped = not self.fits_in_memory and self.file.block_shapes[0][1] >= self.file.width
        _reserve_cache(max(_WHOLE_BYTES, row_bytes * min(_CACHED_ROWS, self.file.height) * is_striped))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._resources.close()

    def _read_orientation(self) -> Orientation:
        if self.file.driver != "JPEG" or not self.file.transform.is_identity:  # a world file maps the stored pixels
            return Orientation()
        return Orientation.from_exif(self.file.get_tag_item("EXIF_Orientation") or "")

    def _validate_header(self) -> None:
        if max(self.width, self.height) > MAX_SIZE or self.width * self.height > MAX_PIXEL_COUNT:
            raise InputError(
                f"{self.path} is {self.width:,} x {self.height:,}; the limits are {MAX_SIZE:,} pixels per side and "
                f"{MAX_PIXEL_COUNT:,} in total, so split it into smaller files"
            )
        if "complex" in self.dtype:
            raise InputError(f"{self.path} has {self.dtype} samples; convert them to amplitudes first")
        if self.file.driver == "PNG" and b"IEND" not in _read_tail(self.path):  # GDAL's fast decoder does not check
            raise InputError(f"{self.path} is damaged or truncated")

    @contextmanager
    def _lock_file(self) -> Iterator[None]:
        """Serialize access to the GDAL dataset, which is not thread-safe, and convert its errors."""
        try:
            with self._lock:
                yield
        except RasterioError as error:
            raise InputError(f"{self.path} is damaged or truncated") from error

    @cached_property
    def georeference(self) -> Georeference | None:
        """None unless the file has both a CRS and a geotransform."""
        with self._lock_file():
            crs, transform = self.file.crs, self.file.transform
        if not crs or not (crs.is_geographic or crs.is_projected) or transform.is_identity:
            return None
        return Georeference(crs, np.reshape(tuple(transform), (3, 3)))

    def require_georeference(self) -> Georeference:
        """Return the georeference, or raise InputError if there is none."""
        if self.georeference is None:
            raise InputError(f"{self.path} has no coordinate system and geotransform, so it cannot be located on a map")
        return self.georeference

    @cached_property
    def _pixel_size(self) -> np.ndarray:
        try:
            return self.georeference.measure_pixel_size(self.width, self.height) if self.georeference else np.zeros(2)
        except ValueError as error:
            raise InputError(f"{self.path}: {error}") from error

    @property
    def metres_per_pixel(self) -> float:
        """The geometric mean of the center pixel's width and height on the ground, or 0 without a georeference."""
        return float(np.sqrt(self._pixel_size.prod()))

    @property
    def pixel_aspect(self) -> float:
        """The center pixel's ground width divided by its ground height. Exactly 1 if within 2% of that, or unknown."""
        aspect = float(self._pixel_size[0] / self._pixel_size[1]) if self._pixel_size.all() else 1.0
        return 1.0 if 1 / _SQUARE_PIXEL_TOLERANCE < aspect < _SQUARE_PIXEL_TOLERANCE else aspect

    @cached_property
    def _band_roles(self) -> tuple[ColorInterp, ...]:
        with self._lock_file():
            return self.file.colorinterp

    @cached_property
    def bands(self) -> list[int]:
        """One or three 1-based indices: imagery.bands, or else the bands tagged as RGB, or else the first bands."""
        roles = self._band_roles
        if requested := list(self.imagery.bands or ()):
            if max(requested) > len(roles):
                raise InputError(f"{self.path} has {len(roles)} bands, and bands {requested} are requested")
            return requested
        colors = (ColorInterp.red, ColorInterp.green, ColorInterp.blue)
        if all(color in roles for color in colors):
            return [roles.index(color) + 1 for color in colors]
        data_bands = [index for index, role in enumerate(roles, 1) if role != ColorInterp.alpha] or [1]
        return data_bands if len(data_bands) == 1 else (data_bands * 2)[:3]

    @property
    def is_deep(self) -> bool:
        """True if the samples need scaling to 8 bits."""
        return self.dtype != "uint8" and self._palette is None

    @cached_property
    def _palette(self) -> np.ndarray | None:
        """The color table (values, 3) of an indexed image, or of a grayscale image of fewer than 8 bits."""
        with self._lock_file():
            if self._band_roles[self.bands[0] - 1] == ColorInterp.palette:
                colors = np.array(list(self.file.colormap(self.bands[0]).values()), np.uint8)
                return colors[:, :3] * (colors[:, 3:] > 0)
            bits = int(self.file.tags(1, "IMAGE_STRUCTURE").get("NBITS", 8))
        return np.linspace([0] * 3, 255, 1 << bits).astype(np.uint8) if bits < 8 and len(self.bands) == 1 else None

    @property
    def can_have_nodata(self) -> bool:
        """True if the file declares a nodata value, an alpha band or a mask, or if its samples can be NaN."""
        with self._lock_file():
            is_masked = MaskFlags.all_valid not in self.file.mask_flag_enums[self.bands[0] - 1]
        return is_masked or ColorInterp.alpha in self._band_roles or np.dtype(self.dtype).kind == "f"

    def list_sample_windows(self, extra_centers: np.ndarray | None = None) -> list[PixelWindow]:
        """Return a sparse grid of small windows, and windows around extra_centers (N, 2), in row-major order."""
        size = np.array([self.width, self.height])
        window_size = np.minimum(size, _SAMPLE_WINDOW_SIZE)
        steps = (np.arange(_SAMPLE_GRID_SIZE) + 0.5) / _SAMPLE_GRID_SIZE
        centers = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2) * size
        centers = centers if extra_centers is None else np.concatenate([centers, extra_centers])
        origins = np.clip(centers - window_size / 2, 0, size - window_size).astype(int)
        width, height = window_size.tolist()
        return [(left, top, width, height) for top, left in np.unique(origins[:, ::-1], axis=0).tolist()]

    def _list_probe_windows(self) -> list[PixelWindow]:
        """Return the windows on which scene-wide decisions are based, so that these do not depend on read order."""
        return [(0, 0, self.width, self.height)] if self.fits_in_memory else self.list_sample_windows()

    @cached_property
    def _has_transparency(self) -> bool:
        bands = [self._band_roles.index(ColorInterp.alpha) + 1, *self.bands]
        parts = [self.file.read(bands, window=Window(*window)) for window in self._list_probe_windows()]
        samples = np.concatenate([part.reshape(len(bands), -1) for part in parts], axis=1)
        return is_transparency(samples[0], samples[1:].T)

    def _read_mask(self, window: Window, shape: tuple[int, int]) -> np.ndarray | None:
        """Return the pixels that the alpha band or the mask band excludes, or None."""
        if ColorInterp.alpha in self._band_roles:
            alpha_band = self._band_roles.index(ColorInterp.alpha) + 1
            if alpha_band not in self.bands:
                is_zero = self.file.read(alpha_band, window=window, out_shape=shape) == 0
                if is_zero.any() and self._has_transparency:
                    return is_zero
        if self.file.mask_flag_enums[self.bands[0] - 1] == [MaskFlags.per_dataset]:
            return self.file.read_masks(self.bands[0], window=window, out_shape=shape) == 0
        return None

    def read_samples(
        self, window: PixelWindow, shape: tuple[int, int] | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return a window's unscaled values (H, W, bands), and its nodata mask (H, W) or None."""
        left, top, width, height = window
        if not (0 <= left < left + width <= self.width and 0 <= top < top + height <= self.height):
            raise ValueError(f"window {window} is not inside {self.path}, which is {self.width} x {self.height}")
        stored_window = Window(*self.orientation.get_stored_window(window, (self.width, self.height)))
        shape = self.orientation.transform_size(shape or (height, width))
        values = np.empty((*shape, len(self.bands)), self.dtype)
        planes = values.transpose(2, 0, 1)
        with self._lock_file():
            self.file.read(self.bands, planes, stored_window)
            mask, nodata = self._read_mask(stored_window, shape), self.file.nodata
        masks = [] if mask is None else [mask]
        if nodata is not None:
            masks.append(np.logical_and.reduce([plane == nodata for plane in planes]))
        if values.dtype.kind == "f":
            masks += [~np.isfinite(plane) for plane in planes]
        transform = self.orientation.transform_pixels
        return transform(values), transform(np.logical_or.reduce(masks)) if masks else None

    def read_valid_values(self, windows: list[PixelWindow]) -> np.ndarray:
        """Return the unscaled values (N, bands) in windows, without nodata pixels."""
        return np.concatenate([_select_valid(*self.read_samples(window)) for window in windows])

    def read(self, window: PixelWindow | None = None, shape: tuple[int, int] | None = None) -> np.ndarray:
        """Return a window, or the whole image, as RGB uint8 (H, W, 3), subsampled to shape if that is given.

        Nodata, NaN and transparent pixels are black. Raises InputError if imagery.ranges does not suit the samples.
        """
        values, is_nodata = self.read_samples(window or (0, 0, self.width, self.height), shape)
        if self._palette is not None:
            values = self._palette.take(values[..., 0], axis=0, mode="clip")
        elif self.is_deep:
            values = scale_to_uint8(values, self._require_ranges(values, is_nodata))
        pixels = values if values.shape[2] == 3 else np.stack([values[..., 0]] * 3, axis=-1)
        if is_nodata is not None and is_nodata.any():
            pixels[is_nodata] = 0
        return pixels

    def _require_ranges(self, values: np.ndarray, is_nodata: np.ndarray | None) -> Ranges:
        """Return imagery.ranges, after checking them against a window's values."""
        advice = "give this file's values for 0 and 255 with --range LOW HIGH, or convert the file"
        if (ranges := self.imagery.ranges) is None:
            raise InputError(f"{self.path} has {self.dtype} samples, but the model takes only 8-bit images; {advice}")
        step = max(1, min(values.shape[:2]) // 64)
        sample = _select_valid(values[::step, ::step], None if is_nodata is None else is_nodata[::step, ::step])
        if has_different_units(sample, ranges) and self._scene_has_different_units:
            raise InputError(
                f"{self.path} has {self.dtype} samples from {sample.min():.6g} to {sample.max():.6g}, but the model's "
                f"range is {np.min(ranges):.6g} to {np.max(ranges):.6g}; {advice}"
            )
        return ranges

    @cached_property
    def _scene_has_different_units(self) -> bool:
        values = self.read_valid_values(self._list_probe_windows())
        return not values.any() or has_different_units(values, self.imagery.ranges or ())

    def read_overview(self, max_size: int) -> tuple[np.ndarray, float]:
        """Return the whole image, reduced so that no side exceeds max_size, and the scale factor."""
        import cv2

        scale = min(1, max_size / max(self.width, self.height))
        size = max(1, round(self.width * scale)), max(1, round(self.height * scale))
        pixels = self.read(None, None if self.fits_in_memory else size[::-1])
        return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA), scale


def _select_valid(values: np.ndarray, is_nodata: np.ndarray | None) -> np.ndarray:
    return values.reshape(-1, values.shape[2]) if is_nodata is None else values[~is_nodata]
