"""Random augmentation of a tile. All geometry is one affine matrix, so that pixels and boxes cannot disagree."""

import random
import warnings
from typing import Any

import numpy as np

from rotdet.config.training import AugmentSettings
from rotdet.utils.environment import override_environment
from rotdet.utils.errors import SettingError, suggest_name


def sample_warp(settings: AugmentSettings, size: int, quarter_rotations: bool, rng: np.random.Generator) -> np.ndarray:
    """Return a random affine matrix (3, 3): flips, a rotation, a zoom and a shift about the center of a tile."""
    signs = rng.choice([-1.0, 1.0], 2) if settings.flips else np.ones(2)
    angle = 0.0
    if rng.random() < settings.rotation:
        angle = rng.integers(4) * np.pi / 2 if quarter_rotations else rng.uniform(-np.pi, np.pi)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]).round(15)
    linear = settings.zoom ** rng.uniform(-1, 1) * rotation * signs
    center = np.full(2, size / 2)
    warp = np.eye(3)
    warp[:2, :2] = linear
    warp[:2, 2] = center - linear @ center + np.rint(rng.uniform(-1, 1, 2) * settings.shift * size)
    return warp


class PhotometricAugmentation:
    """albumentations' transforms of pixel values."""

    def __init__(self, transforms: dict[str, dict[str, Any]]) -> None:
        with override_environment(NO_ALBUMENTATIONS_UPDATE="1"):  # or the import asks the internet for a newer version
            import albumentations

        transform_classes = {
            name: transform_class
            for name, transform_class in vars(albumentations).items()
            if isinstance(transform_class, type)
            and issubclass(transform_class, albumentations.ImageOnlyTransform)
            and name != "Normalize"
        }
        steps = []
        for name, arguments in transforms.items():
            key = f"augment.photometric.{name}"
            if name not in transform_classes:
                raise SettingError(
                    key, f"is not a transform of pixel values alone: {suggest_name(name, transform_classes)}"
                )
            try:
                # It only warns of an unknown argument.
                with warnings.catch_warnings(action="error", category=UserWarning):
                    steps.append(transform_classes[name](**arguments))
            except (ValueError, TypeError, UserWarning) as error:
                raise SettingError(key, f"has bad arguments: {error}") from error
        self.pipeline = albumentations.Compose(steps)

    def __call__(self, pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the transformed pixels (H, W, 3), with rng as the only source of randomness."""
        # Its own seeding gives every transform the same draws, and every loader process the same sequence.
        self.pipeline.set_random_state(rng, random.Random(int(rng.integers(1 << 62))))
        return self.pipeline(image=pixels)["image"]
