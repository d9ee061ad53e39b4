"""The data.imagery settings, which convert image files to the model's 8-bit RGB input."""

from dataclasses import dataclass
from typing import Any

from rotdet.utils.errors import InputError, require

_RESOLUTION_TOLERANCE, _MAX_ZOOM = 1.05, 16


@dataclass(frozen=True, kw_only=True)
class Imagery:
    """Band selection, value scaling and ground resolution. Stored with a data set's tiles and weights."""

    bands: tuple[int, ...] | None = None  # one or three 1-based indices
    ranges: tuple[tuple[float, float], ...] | None = None  # values mapped to 0 and 255, for all bands or per band
    metres_per_pixel: float | None = None  # georeferenced scenes are resampled to this; 0 disables resampling

    def __post_init__(self) -> None:
        bands, ranges = self.bands, self.ranges
        require(bands is None or (len(bands) in (1, 3) and min(bands) > 0), "bands", "must be 1 or 3 indices from 1")
        is_increasing = ranges is None or (len(ranges) in (1, 3) and all(low < high for low, high in ranges))
        require(is_increasing, "ranges", "must be [[low, high]] or three such pairs, with low < high")
        require(0 <= (self.metres_per_pixel or 0) < float("inf"), "metres_per_pixel", "must be 0 or more")

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Imagery":
        """Create settings from parsed JSON, in which tuples are lists."""
        bands, ranges = stored.get("bands"), stored.get("ranges")
        ranges = ranges and tuple(map(tuple, ranges))
        return cls(bands=bands and tuple(bands), ranges=ranges, metres_per_pixel=stored.get("metres_per_pixel"))

    def get_zoom(self, scene: object, metres_per_pixel: float) -> float:
        """Return the scale factor from metres_per_pixel to the model's resolution. scene is used in error messages."""
        zoom = metres_per_pixel / self.metres_per_pixel if metres_per_pixel and self.metres_per_pixel else 1.0
        if not 1 / _MAX_ZOOM <= zoom <= _MAX_ZOOM:
            raise InputError(
                f"{scene} has {metres_per_pixel:.3g} metres per pixel against the model's {self.metres_per_pixel:.3g}, "
                f"over {_MAX_ZOOM} times apart; to disable resampling, set metres_per_pixel to 0"
            )
        return 1.0 if 1 / _RESOLUTION_TOLERANCE < zoom < _RESOLUTION_TOLERANCE else zoom

    def get_axis_zoom(self, scene: object, metres_per_pixel: float, pixel_aspect: float) -> tuple[float, float]:
        """Return the x and y factors that apply get_zoom and make pixels square on the ground."""
        zoom = self.get_zoom(scene, metres_per_pixel)
        stretch = 1.0 if self.metres_per_pixel == 0 else pixel_aspect**0.5
        return zoom * stretch, zoom / stretch
