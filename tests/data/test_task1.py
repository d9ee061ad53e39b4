import zipfile

import numpy as np
import pytest
from helpers import REAL_DATA, needs_real_data, run_command

from rotdet.data.formats.task1 import read_task1, write_task1
from rotdet.data.merge import merge_tiles
from rotdet.structures.detections import ClassDetections
from rotdet.utils.errors import InputError

CLEAN = "P1 0.9 0 0 10 0 10 5 0 5\n0002 0.25 1.5 0 10 0 10 5 0 -5\n"
SQUARE = np.array([0, 0, 10, 0, 10, 10, 0, 10.0])


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace(" ", "\t"),
        CLEAN.replace(" ", ","),
        "image score x1 y1\n" + CLEAN,
        CLEAN.replace("P1", '"P1"'),
    ],
)
def test_text_variants_give_the_same_detections(text, tmp_path):
    (tmp_path / "TASK1_ship.TXT").write_text(text, encoding="utf-8", newline="")
    detections = read_task1(tmp_path)["ship"]
    assert (detections.images, detections.scores.tolist(), detections.quads[1].tolist()) == (
        ["P1", "0002"],
        [0.9, 0.25],
        [1.5, 0, 10, 0, 10, 5, 0, -5],
    )


@pytest.mark.parametrize(
    "line",
    ["P1 0.9 0 0 10 0 10 5 0", "P1 nan 0 0 10 0 10 5 0 5", "P1 0.9 0 0 10 0 10 5 0 5 1", "P1 0,9 0 0 10 0 10 5 0 5"],
)
def test_invalid_row_raises_with_line_number(line, tmp_path):
    (tmp_path / "Task1_ship.txt").write_text(f"{CLEAN}\n{line}\n")
    with pytest.raises(InputError, match=r"Task1_ship\.txt:4: "):
        read_task1(tmp_path)


@pytest.mark.parametrize("name", ["scene 2", "a,b", "港__1", "0", "#3"])
def test_zip_is_flat_has_all_classes_and_round_trips(name, tmp_path):
    write_task1(
        {"Cargo Ship": ClassDetections([name], np.array([0.5]), SQUARE[None]), "plane": ClassDetections.empty()},
        tmp_path / "a.zip",
    )
    assert zipfile.ZipFile(tmp_path / "a.zip").namelist() == ["Task1_Cargo-Ship.txt", "Task1_plane.txt"]
    assert [detections.images for detections in read_task1(tmp_path / "a.zip").values()] == [[name], []]


def test_merge_parses_devkit_and_mmrotate_tile_names():
    tiles = ["a__1__0.5__50___0", "a__1__1024__100___0", "a__2__1__100___0"]
    merged = merge_tiles(
        ClassDetections(tiles, np.array([0.5, 0.5, 0.4]), np.stack([SQUARE / 2, SQUARE + 1, SQUARE])), 0.1
    )
    assert merged.images == ["a__1", "a__2"]
    assert merged.quads.tolist() == [[100, 0, 110, 0, 110, 10, 100, 10]] * 2
    with pytest.raises(InputError, match="not a tile name"):
        merge_tiles(ClassDetections(["P0001"], np.ones(1), SQUARE[None]), 0.1)


@needs_real_data
def test_merge_matches_devkit(tmp_path):
    run_command("rotdet", "merge", REAL_DATA / "dota-merge-example/tiles", tmp_path, "--iou", "0.3")
    actual, reference = (
        sorted(
            (name, *row)
            for name, detections in read_task1(directory).items()
            for row in zip(detections.images, detections.scores, strict=True)
        )
        for directory in (tmp_path, REAL_DATA / "dota-merge-example/merged")
    )
    assert len(actual) == 857 and actual == reference
