"""Lossless block codec, which allows reading a window without decoding the whole scene.

A block is a zstd frame of uint8 (rows, 3, columns). Its planes are red - green, green and blue - green, and
each row stores its difference from the row above. Aerial scenes compress better than as PNG.
"""

from collections.abc import Callable

import cv2
import numpy as np
import zstandard

BLOCK_SIZE = 128
# Pixel differences rarely repeat, so zstd's match search is set to its minimum.
_ENTROPY_ONLY = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)


def count_blocks(length: int) -> int:
    """Return the number of blocks that cover length pixels."""
    return -(-length // BLOCK_SIZE)


def encode_blocks(pixels: np.ndarray) -> list[bytes]:
    """Encode (H, W, 3) uint8 pixels as compressed blocks in row-major order."""
    compressor = zstandard.ZstdCompressor(compression_params=_ENTROPY_ONLY)
    blocks = []
    for top in range(0, len(pixels), BLOCK_SIZE):
        strip = pixels[top : top + BLOCK_SIZE]
        differences = strip.copy()
        differences[1:] -= strip[:-1]
        red, green, blue = cv2.split(differences)
        planes = np.stack([red - green, green, blue - green], axis=1)
        blocks += [
            compressor.compress(planes[..., left : left + BLOCK_SIZE].tobytes())
            for left in range(0, strip.shape[1], BLOCK_SIZE)
        ]
    return blocks


def decode_blocks(read_row: Callable[[int], list[bytes]], rows: range, columns: range, height: int) -> np.ndarray:
    """Decode a range of blocks to RGB, padded to whole blocks. read_row returns the zstd frames of one block row."""
    decompressor = zstandard.ZstdDecompressor()
    planes = np.zeros((len(rows), BLOCK_SIZE, 3, len(columns) * BLOCK_SIZE), np.uint8)
    for strip, row in zip(planes, rows, strict=True):
        row_count = min(BLOCK_SIZE, height - row * BLOCK_SIZE)
        for column, frame in enumerate(read_row(row)):
            block = np.frombuffer(decompressor.decompress(frame), np.uint8).reshape(row_count, 3, -1)
            strip[:row_count, :, column * BLOCK_SIZE : column * BLOCK_SIZE + block.shape[2]] = block
    for row_index in range(1, BLOCK_SIZE):  # several times faster than np.cumsum on uint8
        planes[:, row_index] += planes[:, row_index - 1]
    red, green, blue = planes.reshape(-1, *planes.shape[2:]).swapaxes(0, 1)
    return cv2.merge([red + green, green, blue + green])
