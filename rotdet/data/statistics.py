"""Data set statistics, and suggested tile and anchor settings."""

import math
from collections.abc import Sequence

import numpy as np

from rotdet.config.data import TileSettings
from rotdet.geometry import quads_to_boxes
from rotdet.structures.dataset import Dataset

_WARNING_FRACTION = 0.02


class DatasetStats:
    """Object statistics. Sizes are in model input pixels, which differ from file pixels in a resampled scene."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset, scenes = dataset, dataset.scenes
        get_zoom = dataset.imagery.get_axis_zoom
        scaled_quads = [
            scene.quads * np.tile(get_zoom(scene.image, scene.metres_per_pixel, scene.pixel_aspect), 4)
            for scene in scenes
        ]
        boxes, labels = quads_to_boxes(np.concatenate(scaled_quads)), np.concatenate([scene.labels for scene in scenes])
        self.boxes, self.labels = boxes[boxes[:, 3] > 0], labels[boxes[:, 3] > 0]

    def sizes(self) -> list[list[object]]:
        """Return a table of box length and width quantiles, and the axis-aligned fraction, by class."""
        table: list[list[object]] = [["class", "length: 5%, median, 95%", "width: 5%, median, 95%", "axis-aligned"]]
        for label, name in enumerate(self.dataset.classes):
            if len(boxes := self.boxes[self.labels == label]):
                aligned_fraction = _is_axis_aligned(boxes).mean()
                table.append(
                    [
                        name,
                        _format_quantiles(boxes[:, 2], ".0f"),
                        _format_quantiles(boxes[:, 3], ".0f"),
                        f"{aligned_fraction:.0%}",
                    ]
                )
        return table

    def imagery(self) -> list[str]:
        """Return sentences that describe scene sizes, ground resolution and value ranges."""
        scenes, imagery = self.dataset.scenes, self.dataset.imagery
        scene_sizes = [max(scene.width, scene.height) for scene in scenes]
        lines = [f"Longer side of a scene (5%, median, 95%): {_format_quantiles(scene_sizes, '.0f')}."]
        resolutions = [gsd for scene in scenes if (gsd := scene.metres_per_pixel or scene.stated_gsd) > 0]
        lines.append(
            f"Metres per pixel (5%, median, 95%): {_format_quantiles(resolutions, '.3g')}, "
            f"in {len(resolutions)} of {len(scenes)} scenes."
            if resolutions
            else "No scene gives its metres per pixel."
        )
        if imagery.metres_per_pixel:
            lines.append(f"Georeferenced scenes are resampled to {imagery.metres_per_pixel:g} metres per pixel.")
        if imagery.ranges:
            lines.append(f"Values mapped to 0 and 255: {'; '.join(f'{a:g} and {b:g}' for a, b in imagery.ranges)}.")
        return lines

    def advice(self, tile: TileSettings, finest_stride: int | None, anchor_scale: float) -> list[str]:
        """Return a suggestion for each tile or anchor setting that does not match the object sizes."""
        if not len(self.boxes):
            return []
        lines, lengths = [], self.boxes[:, 2] * min(tile.scales)
        if _is_axis_aligned(self.boxes).all():
            lines.append("Every object is axis-aligned: check that these are the oriented labels.")
        if np.mean(lengths > tile.gap) > _WARNING_FRACTION:
            gap = 32 * math.ceil(np.quantile(lengths, 1 - _WARNING_FRACTION, method="higher") / 32)
            size = f" and tile.size: {2 * gap}" * (2 * gap > tile.size)
            lines.append(
                f"{np.mean(lengths > tile.gap):.0%} of the objects are longer than the gap, {tile.gap}, so a window's "
                f"edge can truncate them. tile.gap: {gap}{size} would suit them."
            )
        # An object smaller than half the anchor size has an IoU below 0.25 with the anchor.
        box_sizes = np.sqrt(self.boxes[:, 2] * self.boxes[:, 3]) * max(tile.scales)
        if (
            finest_stride
            and (small_fraction := np.mean(box_sizes < finest_stride * anchor_scale / 2)) > 5 * _WARNING_FRACTION
        ):
            scale = max(1, int(round(2 * np.quantile(box_sizes, 5 * _WARNING_FRACTION)) / finest_stride))
            lines.append(
                f"{small_fraction:.0%} of the objects are under half the size of the smallest anchor, "
                f"{finest_stride * anchor_scale:g} pixels. model.anchor_scale: {scale} would suit them, "
                "as would a finer first stride or a larger tile scale."
            )
        return lines


def _is_axis_aligned(boxes: np.ndarray) -> np.ndarray:
    return np.abs(np.sin(2 * boxes[:, 4])) < 0.01


def _format_quantiles(values: Sequence[float] | np.ndarray, format_spec: str) -> str:
    return ", ".join(format(value, format_spec) for value in np.quantile(values, (0.05, 0.5, 0.95)))
