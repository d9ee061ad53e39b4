"""Builds a Scene from a paired image and label file."""

from pathlib import Path

import numpy as np

from rotdet.data.formats.label_file import LabelFile
from rotdet.data.pairing import Pair
from rotdet.data.raster.orientation import Orientation
from rotdet.geometry import quad_areas, visible_fraction
from rotdet.structures.dataset import Scene
from rotdet.structures.names import normalize_class_name
from rotdet.utils.errors import InputError
from rotdet.utils.files import has_suffix

_EXIF_AWARE_FORMATS = ("labelme", "cvat", "label-studio", "yolo-obb")  # their tools label the displayed image


class SceneBuilder:
    """Builds scenes whose image paths are relative to root, and collects notes about their objects.

    Unless opens_images is set, an image is opened only if its labels' coordinates can depend on it.
    """

    def __init__(self, root: Path, classes: list[str], opens_images: bool) -> None:
        self.root, self.classes, self.opens_images = root, classes, opens_images
        self.notes: list[str] = []
        self._class_ids = {normalize_class_name(name): class_id for class_id, name in enumerate(classes)}

    def build(self, name: str, pair: Pair) -> Scene:
        """Return the scene of pair."""
        file, image, orientation = pair.file, pair.image, Orientation()
        scene = Scene(name, split=pair.split, labelled=file is not None)
        if image and (self.opens_images or (file and (file.is_normalized or has_suffix(image, ".jpg", ".jpeg")))):
            orientation = self._read_image_metadata(scene, image)
        if file is None:
            return scene
        if not scene.image:
            scene.width, scene.height = file.size or (0, 0)
        if file.is_normalized and file.names and not scene.width:
            raise InputError(f"{file.path}:1: YOLO-OBB needs its image's size, and no image is named {file.scene}")
        scene.quads = self._convert_to_pixels(file, (scene.width, scene.height), orientation)
        scene.labels, scene.difficult = self._get_class_ids(file), np.array(file.difficult, np.int64)
        scene.stated_gsd = file.gsd
        self._note_untrainable(scene, file)
        return scene

    def _read_image_metadata(self, scene: Scene, image: Path) -> Orientation:
        from rotdet.data.raster.reader import Raster

        with Raster(image) as raster:
            scene.image = image.relative_to(self.root).as_posix()
            scene.width, scene.height, scene.deep = raster.width, raster.height, raster.is_deep
            scene.metres_per_pixel, scene.pixel_aspect = raster.metres_per_pixel, raster.pixel_aspect
            return raster.orientation

    def _convert_to_pixels(self, file: LabelFile, size: tuple[int, int], orientation: Orientation) -> np.ndarray:
        """Return the file's quads in the coordinates of the displayed image, which has this size."""
        quads, stored_size = file.quads, orientation.transform_size(size)
        if file.size not in (None, size, stored_size) and not file.is_normalized:
            self.notes.append(
                f"{file.path}: states the image size {file.size}, but it is {size}; the coordinates are not scaled"
            )
        if len(quads) and orientation != Orientation() and self._uses_stored_pixels(file, quads, size, stored_size):
            return orientation.transform_quads(quads * (stored_size * 4) if file.is_normalized else quads, size)
        return quads * (size * 4) if file.is_normalized else quads

    def _uses_stored_pixels(
        self, file: LabelFile, quads: np.ndarray, size: tuple[int, int], stored_size: tuple[int, int]
    ) -> bool:
        """Return True if the labelling tool ignored the image's EXIF orientation."""
        if size != stored_size:
            displayed_fit, stored_fit = (visible_fraction(quads, (0, 0, *frame)) for frame in (size, stored_size))
            if abs(difference := (stored_fit - displayed_fit).sum()) > 0.1:
                return bool(difference > 0)
            if file.size in (size, stored_size):
                return file.size == stored_size
        if file.format_name not in _EXIF_AWARE_FORMATS:
            self.notes.append(
                f"{file.path}: {file.scene} has an EXIF orientation, and its labels are assumed to be on the "
                "displayed image"
            )
        return False

    def _get_class_ids(self, file: LabelFile) -> np.ndarray:
        class_ids = {name: self._class_ids.get(normalize_class_name(name)) for name in dict.fromkeys(file.names)}
        for name, class_id in class_ids.items():
            if class_id is None:
                raise InputError(
                    f"{file.path}:{file.locations[file.names.index(name)]}: unknown class {name!r}; "
                    f"the classes are {', '.join(self.classes)}"
                )
        return np.array([class_ids[name] for name in file.names], np.int64)

    def _note_untrainable(self, scene: Scene, file: LabelFile) -> None:
        """Note the objects that training skips. They stay in the labels, because the official score counts them."""
        is_degenerate = quad_areas(scene.quads) == 0
        reasons = {"has no area": is_degenerate}
        if scene.image:
            is_outside = visible_fraction(scene.quads, (0, 0, scene.width, scene.height)) == 0
            reasons["is outside the image"] = ~is_degenerate & is_outside
        for reason, is_affected in reasons.items():
            for row in np.flatnonzero(is_affected):
                self.notes.append(
                    f"{file.path}:{file.locations[row]}: dropped from training, because this {file.names[row]} {reason}"
                )
