import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import REAL_DATA, needs_real_data, write_scene
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

from rotdet import geometry
from rotdet.data.formats.coco import write_coco
from rotdet.data.formats.dota import format_labels, parse_dota, write_dota
from rotdet.data.reader import DatasetReader
from rotdet.structures.dataset import Dataset, Scene
from rotdet.structures.names import DOTA_CLASSES
from rotdet.utils.errors import InputError

CLEAN = "10 10 50 10 50 30 10 30 ship 0\n60 60 100 60 100 80 60 80 small-vehicle 1\n"
TEXT_VARIANTS = {
    "clean": CLEAN,
    "header": "imagesource:GoogleEarth\ngsd:0.5\n" + CLEAN,
    "header without a number": "imagesource: GF\ngsd:null\n" + CLEAN,
    "title and column names": "Scene 3, 2024\nx1 y1 x2 y2 x3 y3 x4 y4 class difficult\n" + CLEAN,
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "blank rows": "\n\n" + CLEAN.replace("\n", "\n  \n,,,,\n"),
    "tabs": CLEAN.replace(" ", "\t"),
    "commas": CLEAN.replace(" ", ", "),
    "semicolons and quotes": CLEAN.replace(" ", ";").replace("ship", '"ship"'),
    "capitals and spaces": CLEAN.replace("ship", "SHIP").replace("small-vehicle", "Small Vehicle"),
    "decimals": CLEAN.replace("10 10", "10.0 1e1"),
    "no flag, no last line end": CLEAN.replace("ship 0", "ship").strip(),
    "self-crossing": CLEAN.replace("50 30 10 30", "10 30 50 30"),
}


def read_label_text(tmp_path, text, **options):
    (tmp_path / "a.TXT").write_bytes(text if isinstance(text, bytes) else text.encode())
    return DatasetReader(**options).read(tmp_path / "a.TXT")


@pytest.mark.parametrize("variant", TEXT_VARIANTS)
def test_text_variants_give_the_same_labels(variant, tmp_path):
    dataset = read_label_text(tmp_path, TEXT_VARIANTS[variant])
    (scene,) = dataset.scenes
    assert scene.quads.tolist() == [[10, 10, 50, 10, 50, 30, 10, 30], [60, 60, 100, 60, 100, 80, 60, 80]]
    assert [dataset.classes[label] for label in scene.labels] == ["ship", "small-vehicle"]
    assert scene.difficult.tolist() == [0, 1]


@pytest.mark.parametrize(
    "line",
    [
        "10 10 50 10 50 30 10 ship 0",
        "10 10 50 10 50 30 10 30",
        "10 10 50 10 50 30 10 30 5 ship 0",
        "10 10 50 10 50 30 10 30 ship 0.97",
        "10 10 50 1O 50 30 10 30 ship 0",
        "x10 10 50 10 50 30 10 30 ship 0",
        "10 10 50 nan 50 30 10 30 ship 0",
        "10,5 10,5 50,5 10,5 50,5 30,5 10,5 30,5 ship 0",
        "0 0.1 0.1 0.5 0.1",
    ],
)
@pytest.mark.parametrize(("before", "line_number"), [("gsd:1\n\n", 3), (CLEAN, 3), ("", 1)])
def test_invalid_row_raises_with_line_number(line, before, line_number, tmp_path):
    with pytest.raises(InputError, match=rf"a\.TXT:{line_number}: "):
        read_label_text(tmp_path, f"{before}{line}\n")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_non_utf8_encoding_raises(encoding, tmp_path):
    with pytest.raises(InputError, match="save the file as UTF-8"):
        read_label_text(tmp_path, CLEAN.replace("ship", "bâteau").encode(encoding))


def test_unknown_class_error_lists_known_classes(tmp_path):
    text = CLEAN.replace("small-vehicle", "container-crane")
    with pytest.raises(InputError, match=r"a\.TXT:2: unknown class 'container-crane'.*plane.*helicopter"):
        read_label_text(tmp_path, text, classes=DOTA_CLASSES["dota-v1.0"])
    assert read_label_text(tmp_path, text, classes=DOTA_CLASSES["dota-v1.5"]).scenes[0].labels.tolist() == [6, 15]


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(*[st.floats(-1e5, 1e5)] * 2, *[st.floats(1, 1e3)] * 2, st.floats(-4, 4)), max_size=5))
def test_dota_labels_round_trip(boxes):
    count = len(boxes)
    scene = Scene("a", geometry.boxes_to_quads(boxes), np.arange(count) % 2, np.arange(count) % 3)
    file = parse_dota(Path("a"), format_labels(scene, ["Cargo Ship", "7"]))
    np.testing.assert_allclose(file.quads, scene.quads, atol=1e-6)
    assert (file.names, file.difficult) == ((["Cargo-Ship", "7"] * 3)[:count], scene.difficult.tolist())


def test_directory_converts_to_npz_dota_and_coco_with_notes(tmp_path):
    write_scene(
        tmp_path / "set/train",
        "a.b__1",
        CLEAN + "600 600 640 600 640 600 600 600 ship 0\n300 0 340 0 340 9 300 9 ship 0\n",
    )
    write_scene(tmp_path / "set/train", "empty", "gsd:1\n", size=(40, 30))
    write_scene(tmp_path / "set/train", "forgotten", None)
    write_scene(tmp_path / "set/test", "unseen", None)
    reader = DatasetReader(need_images=True)
    reader.read(tmp_path / "set").save(tmp_path / "labels.npz")
    dataset = Dataset.load(tmp_path / "labels.npz")
    assert [(scene.name, scene.split, scene.labelled, len(scene.quads), scene.width) for scene in dataset.scenes] == [
        ("unseen", "test", False, 0, 256),
        ("a.b__1", "train", True, 4, 256),
        ("empty", "train", True, 0, 40),
    ]
    for note, expected in zip(
        reader.notes,
        ["forgotten.png: dropped", "txt:3: dropped from training", "txt:4: dropped from training"],
        strict=True,
    ):
        assert expected in note
    write_dota(dataset, tmp_path / "out")
    assert (tmp_path / "out/train/labelTxt/a.b__1.txt").read_text().startswith(CLEAN)
    write_coco(dataset, tmp_path / "out")
    coco = COCO(tmp_path / "out/train.json")
    assert (coco.anns[1]["bbox"], coco.cats[coco.anns[1]["category_id"]]["name"]) == ([10, 10, 40, 20], "ship")
    assert coco.annToMask(coco.anns[1]).sum() == 800


def test_missing_image_raises(tmp_path):
    write_scene(tmp_path, "a", CLEAN)
    (tmp_path / "labelTxt/b.txt").write_text(CLEAN)
    with pytest.raises(InputError, match=r"b\.txt:1: its image is missing"):
        DatasetReader().read(tmp_path)


@needs_real_data
def test_real_validation_labels_have_expected_counts():
    archive = REAL_DATA / "dota-v1.0-val-labels/labelTxt.zip"
    scenes = DatasetReader().read(archive).scenes
    assert len(scenes) == len(zipfile.ZipFile(archive).namelist()) == 458
    assert (sum(len(scene.quads) for scene in scenes), sum(scene.difficult.sum() for scene in scenes)) == (28853, 1909)
