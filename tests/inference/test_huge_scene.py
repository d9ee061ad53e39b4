import json
import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import rasterio
from helpers import ROOT
from shape_scenes import UTM

from rotdet.data.tiles.store import TileStore

SIZE, LEFT, TOP = 25_000, 24_900, 24_950
TILE_AND_PREDICT = """
import re, sys
from shape_scenes import detect_shapes
from rotdet import Detector, cli
cli.app(["tile", ".", ".tiles"], standalone_mode=False)
centers = Detector(detect_shapes, ["ship"])(sys.argv[1]).boxes[:, :2].ravel().tolist()
print([*centers, int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1])])
"""


def write_png(path):
    def create_chunk(chunk_type, data):
        return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))

    black, compressor = bytes(1 + 3 * SIZE), zlib.compressobj(1)
    marked = black[: 1 + 3 * LEFT] + b"\xff" * 120 + black[121 + 3 * LEFT :]
    rows = (
        b"".join(compressor.compress(marked if TOP <= y < TOP + 20 else black) for y in range(SIZE))
        + compressor.flush()
    )
    header = create_chunk(b"IHDR", struct.pack(">IIBBBBB", SIZE, SIZE, 8, 2, 0, 0, 0))
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + header + create_chunk(b"IDAT", rows) + create_chunk(b"IEND", b""))


def write_tif(path):
    with rasterio.open(path, "w", None, SIZE, SIZE, 3, *UTM, "uint8", tiled=True, sparse_ok=True) as file:
        file.write(np.full((3, 20, 40), 255, np.uint8), window=((TOP, TOP + 20), (LEFT, LEFT + 40)))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize(("name", "write"), [("a.png", write_png), ("a.tif", write_tif)])
def test_far_corner_coordinates_are_exact_and_peak_memory_is_below_scene_size(name, write, tmp_path):
    write(tmp_path / name)
    (tmp_path / "a.txt").write_text(f"{LEFT} {TOP} {LEFT + 40} {TOP} {LEFT + 40} {TOP + 20} {LEFT} {TOP + 20} ship 0")
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    output = subprocess.check_output([sys.executable, "-c", TILE_AND_PREDICT, name], cwd=tmp_path, env=environment)
    *center, peak_kilobytes = json.loads(output.splitlines()[-1])
    assert center == [LEFT + 20, TOP + 10] and peak_kilobytes * 1024 < 3 * SIZE * SIZE
    tile = TileStore(tmp_path / ".tiles").read_tile(0)
    left, top = tile.quads[0, :2].astype(int)
    assert tile.pixels[top : top + 20, left : left + 40].all() and np.count_nonzero(tile.pixels) == 3 * 800
