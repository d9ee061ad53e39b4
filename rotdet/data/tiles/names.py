"""Tile names in the DOTA devkit's convention: SCENE__SCALE__LEFT___TOP, with the origin in the scaled scene."""

import re
from typing import NamedTuple

_NUMBER = r"\d+(?:\.\d*)?"
# The scene group is greedy, because a scene name may contain double underscores.
_TILE_NAME = re.compile(rf"(.+)__({_NUMBER})(?:x({_NUMBER}))?__(\d+)___(\d+)", re.DOTALL)
_MAX_SCALE = 16  # at or above this value, the scale field is MMRotate's window size


class TileName(NamedTuple):
    """The fields of a tile name. Different scales for x and y are written as XxY."""

    scene: str
    scale_x: float
    scale_y: float
    left: int
    top: int

    @classmethod
    def parse(cls, name: str) -> "TileName | None":
        """Return the fields of name, or None if it is not a tile name."""
        if not (match := _TILE_NAME.fullmatch(name)):
            return None
        scale_x, scale_y = float(match[2]), float(match[3] or match[2])
        if scale_x >= _MAX_SCALE and not match[3]:
            scale_x = scale_y = 1.0
        return cls(match[1], scale_x, scale_y, int(match[4]), int(match[5])) if scale_x and scale_y else None

    def __str__(self) -> str:
        scale = f"{self.scale_x:.6g}" + (f"x{self.scale_y:.6g}" if self.scale_x != self.scale_y else "")
        return f"{self.scene}__{scale}__{self.left}___{self.top}"
