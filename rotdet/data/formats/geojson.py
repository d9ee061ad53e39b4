"""Writes objects as GeoJSON (RFC 7946), in longitude and latitude."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rotdet.data.raster.reader import Raster
from rotdet.structures.dataset import Dataset
from rotdet.structures.names import repair_encoding
from rotdet.utils.atomic import atomic_file
from rotdet.utils.errors import InputError
from rotdet.utils.files import has_suffix


def create_features(
    image: Path, quads: np.ndarray, columns: dict[str, Sequence[Any]], scene_name: str | None = None
) -> Iterator[dict[str, Any]]:
    """Yield a feature for each of quads (N, 8), which are in the image's pixels.

    Its properties are scene (by default the image's stem), the columns, length_m and width_m.
    """
    with Raster(image) as raster:
        georeference = raster.require_georeference()
    rings = georeference.to_degrees(quads.reshape(-1, 2)).reshape(-1, 4, 2)
    edge_lengths = georeference.measure_distances(quads.reshape(-1, 2), np.roll(quads, 2, axis=1).reshape(-1, 2))
    sizes = np.sort(edge_lengths.reshape(-1, 2, 2).mean(axis=1)).round(3).tolist()
    rings[..., 0] = np.unwrap(rings[..., 0], period=360)  # keeps an object on the antimeridian in one piece
    first_diagonal, second_diagonal = rings[:, 2] - rings[:, 0], rings[:, 3] - rings[:, 1]
    clockwise = first_diagonal[:, 0] * second_diagonal[:, 1] < first_diagonal[:, 1] * second_diagonal[:, 0]
    closed = np.where(clockwise[:, None, None], rings[:, [0, 3, 2, 1, 0]], rings[:, [0, 1, 2, 3, 0]])
    for row, (ring, (width, length)) in enumerate(zip(closed.round(11).tolist(), sizes, strict=True)):
        properties = {key: values[row] for key, values in columns.items()}
        yield {
            "type": "Feature",
            "properties": {
                "scene": repair_encoding(scene_name or image.stem),
                **properties,
                "length_m": length,
                "width_m": width,
            },
            "geometry": {"type": "Polygon", "coordinates": [ring]},
        }


def write_features(path: Path, items: Iterable[dict[str, Any]], labelled_scenes: Sequence[str] = ()) -> None:
    """Write a FeatureCollection. labelled_scenes lets a reader distinguish background from unlabelled rasters."""
    with atomic_file(path) as file:
        member = f'"labelled_scenes": {json.dumps(list(labelled_scenes))}, ' if labelled_scenes else ""
        file.write(f'{{"type": "FeatureCollection", {member}"features": ['.encode())
        for index, item in enumerate(items):
            file.write(f"{',' * bool(index)}\n{json.dumps(item)}".encode())
        file.write(b"\n]}\n")


def write_geojson(dataset: Dataset, image_directory: Path, destination: Path) -> None:
    """Write one layer for all scenes, to destination if it ends in .geojson, or else to labels.geojson in it."""
    scenes = [scene for scene in dataset.scenes if scene.labelled]

    def generate_features() -> Iterator[dict[str, Any]]:
        for scene in scenes:
            if not scene.image:
                raise InputError(f"GeoJSON needs the georeferenced image of {scene.name}, which was not found")
            columns: dict[str, Sequence[Any]] = {"class": [dataset.classes[label] for label in scene.labels]}
            yield from create_features(
                image_directory / scene.image,
                scene.quads,
                columns | {"difficult": scene.difficult.tolist()},
                scene.name,
            )

    write_features(
        destination if has_suffix(destination, ".geojson") else destination / "labels.geojson",
        generate_features(),
        [scene.name for scene in scenes],
    )
