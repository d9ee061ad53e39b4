"""The steerable basis of filters that are equivariant to N rotations (Weiler and Cesa, 2019).

Its order and scale are e2cnn's, so that published coefficients mean the same filters here.
"""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import product

import numpy as np


@cache
def compute_steerable_basis(kernel_size: int, orientations: int, lifting: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the basis (D, N, S, k * k), where S is 1 if lifting and N otherwise, and one field's initial stds (D,)."""
    center = (kernel_size - 1) // 2
    rows, columns = np.divmod(np.arange(kernel_size**2), kernel_size)
    radius, direction = np.hypot(columns - center, center - rows), np.arctan2(center - rows, columns - center)
    frequencies = range(orientations // 2 + 1)
    elements, pairs = [], []
    for ring, n, m in product(range(center + 1), [0] if lifting else frequencies, frequencies):
        width = 0.005 if ring == 0 else 0.4 if ring == center else 0.6
        profile = np.exp(-((radius - ring) ** 2) / (2 * width**2))
        output_harmonics, input_harmonics = (
            _compute_harmonics(m, orientations),
            np.ones((1, 1)) if lifting else _compute_harmonics(n, orientations),
        )
        for harmonic, block in _generate_angular_blocks(m, n, orientations, 3 * ring, direction):
            element = (
                np.einsum("om,mnt,in->oit", output_harmonics, block, input_harmonics)
                * profile
                * ((radius > 0) | (harmonic == 0))
            )
            if (norm := np.linalg.norm(element)) > 1e-2:
                elements.append(element * math.sqrt(output_harmonics.shape[1]) / norm)
                pairs.append((n, m))
    pair_counts = Counter(pairs)
    input_counts = Counter(m for _, m in pair_counts)
    return np.stack(elements), np.array([(input_counts[m] * pair_counts[n, m]) ** -0.5 for n, m in pairs])


def _is_planar(frequency: int, orientations: int) -> bool:
    """Frequencies 0 and N / 2 have a cosine only."""
    return 0 < 2 * frequency < orientations


def _compute_harmonics(frequency: int, orientations: int) -> np.ndarray:
    """Return the orthonormal harmonics (N, 1 or 2) of this frequency over a field's orientations."""
    phases = frequency * np.arange(orientations) * 2 * math.pi / orientations
    waves = np.stack([np.cos(phases), np.sin(phases)][: 1 + _is_planar(frequency, orientations)], axis=1)
    return waves / np.linalg.norm(waves, axis=0)


def _generate_angular_blocks(
    m: int, n: int, orientations: int, cutoff: int, direction: np.ndarray
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each angular harmonic that maps frequency n to frequency m, and its block (1 or 2, 1 or 2, taps)."""
    planar = _is_planar(m, orientations), _is_planar(n, orientations)
    for phase, sign, harmonic in product(
        (0, math.pi / 2), (1, -1) if all(planar) else (-1,), range(-cutoff, cutoff + 1)
    ):
        if (harmonic - m + sign * n) % orientations:
            continue
        if not any(planar) and (harmonic < 0 or (harmonic == 0 and phase)):
            continue
        cos, sin = np.cos(harmonic * direction + phase), np.sin(harmonic * direction + phase)
        yield harmonic, np.array([[cos, -sign * sin], [sin, sign * cos]])[: 1 + planar[0], : 1 + planar[1]]
