"""The download locations of DOTA's releases, and validation of their contents."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rotdet.data.formats.dota import parse_dota
from rotdet.data.raster.images import IMAGE_SUFFIXES
from rotdet.data.sources.download import RemoteFile, fetch_file, get_drive_url
from rotdet.utils.archives import read_archive
from rotdet.utils.errors import InputError
from rotdet.utils.files import decode_text
from rotdet.utils.logging import log_message, show_progress

HOME_PAGE = "https://captain-whu.github.io/DOTA/dataset.html"
TERMS = f"""DOTA's images and labels are for academic use only; commercial use is forbidden. Its Google Earth
imagery also falls under Google Earth's terms. Cite Xia et al., CVPR 2018. See {HOME_PAGE}"""
_MIRROR = "https://huggingface.co/datasets/isaaccorley/dota/resolve/672e63236622f7da6ee37fca44c50ac368b77cab"
_MAX_AXIS_ALIGNED_FRACTION = 0.9  # about 0.13 in oriented labels, and 1 in the Task2 ones


@dataclass(frozen=True)
class Split:
    """The archives of one split, and its expected scene count."""

    images: tuple[RemoteFile, ...]
    labels: RemoteFile | None
    scene_count: int


def _create_mirror_file(name: str, sha256: str) -> RemoteFile:
    return RemoteFile(f"{name}.tar.gz", f"{_MIRROR}/{name}.tar.gz", sha256)


def _create_drive_file(name: str, file_id: str) -> RemoteFile:
    return RemoteFile(f"{name}.zip", get_drive_url(file_id))


_TRAIN = _create_mirror_file(
    "dotav1.0_images_train", "2fd69eeb9ba0c775db007c7fe11d7708fb905a67ca3a663874147434db68e7ac"
)
_VAL = _create_mirror_file("dotav1.0_images_val", "f7ab9c570b3aba66d07d6ec91801f76c840fde2ffc12b4f8efa02c90aeb32c83")
_TRAIN_2 = _create_mirror_file(
    "dotav2.0_images_train", "ceccafe50e4e49c5f1ad6b0bce917e356c4df29321fd79037c77912bad594989"
)
_VAL_2 = _create_mirror_file("dotav2.0_images_val", "76005d65bc1d0e8ee2dd4b4c2922b47fddc73d07dd93a87eb5f022d22727a0fd")
_TEST = Split(
    (
        _create_drive_file("dotav1.0_images_test_part1", "1fwiTNqRRen09E-O9VSpcMV2e6_d4GGVK"),
        _create_drive_file("dotav1.0_images_test_part2", "1wTwmxvPVujh1I6mCMreoKURxCUI8f-qv"),
    ),
    None,
    937,
)
# The mirror's v1.0 labels appear to be axis-aligned, so the official label files are used. The v2.0 labels have no
# direct link, so the mirror's are used unless the user has saved the official archive.
RELEASES = {
    "dota-v1.0": {
        "train": Split(
            (_TRAIN,), _create_drive_file("dota-v1.0_labels_train", "1I-faCP-DOxf6mxcjUTc8mYVPqUgSQxx6"), 1411
        ),
        "val": Split((_VAL,), _create_drive_file("dota-v1.0_labels_val", "1uFwxA4B7H8zcI1oD11bj0U8z88qroMlG"), 458),
        "test": _TEST,
    },
    "dota-v1.5": {
        "train": Split(
            (_TRAIN,), _create_drive_file("dota-v1.5_labels_train", "12uPWoADKggo9HGaqGh2qOmcXXn-zKjeX"), 1411
        ),
        "val": Split((_VAL,), _create_drive_file("dota-v1.5_labels_val", "1FkCSOCy4ieNg1UZj1-Irfw6-Jgqa37cC"), 458),
        "test": _TEST,
    },
    "dota-v2.0": {
        "train": Split(
            (_TRAIN, _TRAIN_2),
            _create_mirror_file(
                "dotav2.0_annotations_train", "f142824f6eafef3b1922f7ff1583375e4d59d2a841d4670c312be854652631a6"
            ),
            1830,
        ),
        "val": Split(
            (_VAL, _VAL_2),
            _create_mirror_file(
                "dotav2.0_annotations_val", "66cde2e76f131a55243904884b68ef450a73b1404668001df92bc94dde4a2e25"
            ),
            593,
        ),
    },
}


def read_release_files(
    name: str, release: dict[str, Split], splits: Sequence[str], archives: Path
) -> Iterator[tuple[str, bytes]]:
    """Download splits into the archives directory, and yield each file's relative path and content."""
    if unknown := set(splits) - set(release):
        raise InputError(f"{name} has no split {', '.join(sorted(unknown))} to download; it has {', '.join(release)}")
    log_message(TERMS)
    # Labels are validated first, because they are small and the most likely to be wrong.
    labels = {split: _read_checked_labels(release[split], archives / f"{name}_labels_{split}.zip") for split in splits}
    for split, texts in labels.items():
        yield from ((f"{split}/labelTxt/{stem}.txt", content) for stem, content in texts.items())
        image_stems = set()
        for remote in release[split].images:
            for member, content in show_progress(
                read_archive(fetch_file(remote, archives), *IMAGE_SUFFIXES), f"unpacking {remote.name}"
            ):
                if not texts or member.stem in texts:
                    image_stems.add(member.stem)
                    yield f"{split}/images/{member.name}", content
        if len(image_stems) != release[split].scene_count:
            raise InputError(
                f"the archives in {archives} contain {len(image_stems)} of the {release[split].scene_count} "
                f"{split} images"
            )


def _read_checked_labels(split: Split, official_path: Path) -> dict[str, bytes]:
    if split.labels is None:
        return {}
    archive = official_path if official_path.exists() else fetch_file(split.labels, official_path.parent)
    advice = (
        f"Fetch the oriented labels (labelTxt, not Task2_gt) from {HOME_PAGE} and save their zip as {official_path}"
    )
    files = list(read_archive(archive, ".txt"))
    if len(files) != split.scene_count:
        raise InputError(f"{archive} contains {len(files)} label files instead of {split.scene_count}. {advice}")
    quads = np.concatenate(
        [parse_dota(archive / name, decode_text(archive / name, text)).quads for name, text in files]
    )
    corners = quads.reshape(-1, 4, 2)
    axis_aligned = (corners == np.roll(corners, 1, axis=1)).any(axis=2).all(axis=1)
    if axis_aligned.sum() > _MAX_AXIS_ALIGNED_FRACTION * len(axis_aligned):
        raise InputError(
            f"the labels in {archive} are not oriented: {axis_aligned.mean():.0%} are axis-aligned. {advice}"
        )
    return {name.stem: text for name, text in files}
