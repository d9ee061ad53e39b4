"""Scales sample values to 8 bits, and checks that values mean what the file or the settings claim."""

import numpy as np

Ranges = tuple[tuple[float, float], ...]

_MAX_UNIT_VALUE = 4  # reflectances are nominally 0 to 1, and exceed that on clouds and glints
_MIN_SCALED_HIGH = 100
_MAX_SATURATION_RATIO = 8  # clouds and snow can be about five times as bright as the calibrated maximum


def scale_to_uint8(values: np.ndarray, ranges: Ranges) -> np.ndarray:
    """Map values (H, W, bands) from ranges to 0..255. A single band or a single range is broadcast."""
    planes = []
    for band in range(max(values.shape[2], len(ranges))):
        low, high = ranges[band % len(ranges)]
        with np.errstate(invalid="ignore", over="ignore"):  # the caller overwrites non-finite pixels
            plane = (values[..., band % values.shape[2]].astype(np.float32) - low) * (255 / (high - low)) + 0.5
            planes.append(plane.clip(0, 255, out=plane).astype(np.uint8))
    return np.stack(planes, axis=-1)


def has_different_units(values: np.ndarray, ranges: Ranges) -> bool:
    """Return True if finite values differ from ranges by orders of magnitude, more than a dark or bright scene does."""
    values = values[values != 0]
    if not values.size:
        return False
    maximum = values.max()
    if values.dtype.kind == "f" and maximum <= _MAX_UNIT_VALUE and np.max(ranges) >= _MIN_SCALED_HIGH:
        return True
    inner_values = values[(values > values.min()) & (values < maximum)]  # an extreme may be undeclared nodata
    magnitudes = np.abs((inner_values if inner_values.size else values).astype(np.float64))
    return bool(np.mean(magnitudes > _MAX_SATURATION_RATIO * np.abs(ranges).max()) > 0.9)


def is_transparency(alpha: np.ndarray, colors: np.ndarray) -> bool:
    """Return True if a band (N,) that is tagged as alpha is a mask for colors (N, bands), not a measurement.

    GDAL tags the fourth band of an 8-bit GeoTIFF as alpha by default, even if it is near-infrared. In a real alpha
    band, most nonzero values are fully opaque.
    """
    nonzero = alpha[alpha != 0]
    if not nonzero.size:
        return bool((colors == colors[:1]).all())
    opaque_values = [255, 65535] if nonzero.max() > 1 else [1]
    return bool(np.isin(nonzero, opaque_values).mean() > 0.5)
