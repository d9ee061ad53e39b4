"""Augmented tiles as training samples."""

from collections.abc import Sequence

import numpy as np
import torch

from rotdet.config.training import AugmentSettings
from rotdet.data.tiles.store import TileStore
from rotdet.geometry import quads_to_boxes
from rotdet.structures.names import normalize_class_name
from rotdet.training.augment import PhotometricAugmentation, sample_warp
from rotdet.training.batches import Sample
from rotdet.utils.errors import SettingError, suggest_name

_MIN_WIDTH = 2  # pixels


class TileSamples:
    """The tiles of a store, augmented."""

    def __init__(self, store: TileStore, settings: AugmentSettings) -> None:
        self.store, self.settings = store, settings
        self.photometric = PhotometricAugmentation(settings.photometric) if settings.photometric else None
        class_ids = {normalize_class_name(name): class_id for class_id, name in enumerate(store.classes)}
        for name in settings.upright_classes:
            if normalize_class_name(name) not in class_ids:
                raise SettingError(
                    "augment.upright_classes", f"lists the unknown class {name}: {suggest_name(name, store.classes)}"
                )
        self.axis_aligned_labels = [class_ids[normalize_class_name(name)] for name in settings.upright_classes]

    def __len__(self) -> int:
        return len(self.store)

    def get_name(self, index: int) -> str:
        """Return the tile's name, for messages."""
        return self.store.get_name(index)

    def load_sample(self, index: int, seed: Sequence[int]) -> Sample:
        """Return the tile with the augmentation that the seed determines."""
        rng, tile_settings = np.random.default_rng(seed), self.store.settings
        quarter_rotations = bool(
            self.axis_aligned_labels and np.isin(self.store.get_objects(index)[1], self.axis_aligned_labels).any()
        )
        tile = self.store.read_tile(index, sample_warp(self.settings, tile_settings.size, quarter_rotations, rng))
        pixels = self.photometric(tile.pixels, rng) if self.photometric else tile.pixels
        boxes = quads_to_boxes(tile.quads)
        is_trained = (tile.visible >= tile_settings.min_visible) & (boxes[:, 3] >= _MIN_WIDTH)
        # Regions to ignore come first, because the later of two objects wins an anchor that fits both.
        rows = np.concatenate(
            [np.flatnonzero(~is_trained & (tile_settings.truncated == "ignore")), np.flatnonzero(is_trained)]
        )
        labels = np.where(is_trained, tile.labels, -1)[rows]
        return Sample(torch.from_numpy(pixels), torch.from_numpy(boxes[rows]).float(), torch.from_numpy(labels))
