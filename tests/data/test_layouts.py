"""Which files of a directory are read, and which split each scene gets."""

import json
import zipfile

import pytest
from label_samples import DOTA_ROW, QUAD, YOLO_ROW, format_coco, format_voc, write_files

from rotdet.data.layout import find_images
from rotdet.data.reader import DatasetReader
from rotdet.data.writer import write_labels
from rotdet.utils.errors import InputError
from rotdet.utils.outputs import Output


def create_yolo_files(*paths):
    """Return an image and a label file for each path, in which {} stands for images or labels."""
    return {f"{path.format('images')}.png": None for path in paths} | {
        f"{path.format('labels')}.txt": YOLO_ROW for path in paths
    }


def read_splits(source):
    return {scene.name: scene.split for scene in DatasetReader().read(source).scenes}


FLAT = create_yolo_files("{}/a", "{}/b")
SITES = create_yolo_files("{}/north/a", "{}/south/b")
SPLIT_LAYOUTS = {
    "prefixed directories": (create_yolo_files("train_{}/a", "test_{}/b"), "test"),
    "suffixed directories": (create_yolo_files("{}_train/a", "{}-val/b"), "val"),
    "test-dev": (create_yolo_files("{}/train/a", "{}/test-dev/b"), "test"),
    "holdout": (create_yolo_files("{}/train/a", "{}/holdout/b"), "test"),
    "data set name in directories": (create_yolo_files("ships_train/{}/a", "ships_val/{}/b"), "val"),
    "nested": (create_yolo_files("trainval/train/{}/a", "trainval/val/{}/b"), "val"),
    "export named train inside test": (
        create_yolo_files("train/{}/train/a", "test/{}/train/b")
        | {"test/data.yaml": "train: images/train", "test/train.txt": "b.png"},
        "test",
    ),
    "CVAT subset Train inside val": (
        {"train/a.png": None, "val/b.png": None, "train/a.txt": DOTA_ROW}
        | {"val/train.xml": '<annotations><image name="b.png" subset="Train"/></annotations>'},
        "val",
    ),
    "unknown directory": (create_yolo_files("{}/train/a", "{}/later/b"), "unlisted"),
    "yaml directories": (SITES | {"data.yaml": "train: images/north\ntest: images/south"}, "test"),
    "yaml from another machine": (
        SITES | {"ships.yaml": "train: [/content/x/images/north]\nval: ../images/south\nnames: [ship]"},
        "val",
    ),
    "yaml repeats train": (
        SITES | {"data.yaml": "train: images/north\nval: images/north\ntest: images/south"},
        "test",
    ),
    "yaml repeats test": (
        create_yolo_files("{}/train/a", "{}/test/b")
        | {"data.yaml": "train: images/train\nval: images/test\ntest: images/test"},
        "test",
    ),
    "yaml overrides name": (
        create_yolo_files("{}/train/a", "{}/test/b") | {"data.yaml": "train: images/train\nval: images/test"},
        "val",
    ),
    "yaml lists": (
        FLAT | {"data.yaml": "train: x.txt\ntest: y.txt", "x.txt": "./images/a.png", "y.txt": "./images/b.png"},
        "test",
    ),
    "autosplit": (FLAT | {"autosplit_train.txt": "./images/a.png", "autosplit_val.txt": "./images/b.png"}, "val"),
    "CVAT subsets": (
        {"images/a.png": None, "images/b.png": None}
        | {"x.xml": '<annotations><image name="a.png" subset="Train"/><image name="b" subset="Test"/></annotations>'},
        "test",
    ),
}


@pytest.mark.parametrize("layout", SPLIT_LAYOUTS)
def test_held_out_scenes_are_not_in_train(layout, tmp_path):
    files, expected = SPLIT_LAYOUTS[layout]
    assert read_splits(write_files(tmp_path, files)) == {"a": "train", "b": expected}


@pytest.mark.parametrize(
    "paths",
    [("{}/train_station/a", "{}/contest/b"), ("my_test_data/{}/a", "my_test_data/{}/b"), ("{}/a", "batch2/{}/b")],
)
def test_directories_that_are_not_splits_are_all_read_without_a_split(paths, tmp_path):
    assert read_splits(write_files(tmp_path, create_yolo_files(*paths))) == {"a": "", "b": ""}


def test_only_a_test_list_leaves_the_other_scenes_for_training(tmp_path):
    assert read_splits(write_files(tmp_path, FLAT | {"test.txt": "b"})) == {"a": "", "b": "test"}


def test_list_entries_distinguish_equal_stems_and_may_start_with_a_hash(tmp_path):
    files = create_yolo_files("{}/north/a", "{}/south/a", "{}/# 7 quay")
    files |= {"train.txt": "# comment\nimages\\north\\a.png", "val.txt": "/data/images/south/a.png\n# 7 quay"}
    scenes = DatasetReader().read(write_files(tmp_path, files)).scenes
    assert {scene.image: scene.split for scene in scenes} == {
        "images/north/a.png": "train",
        "images/south/a.png": "val",
        "images/# 7 quay.png": "val",
    }


def test_zip_keeps_its_splits_and_skips_its_readme(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, text in {"train/a.txt": DOTA_ROW, "test/b.txt": DOTA_ROW, "README.txt": "Ships"}.items():
            archive.writestr(name, text)
    assert read_splits(tmp_path / "a.zip") == {"a": "train", "b": "test"}


def test_skipped_directories_are_listed_in_notes(tmp_path):
    reader = DatasetReader()
    files = FLAT | {"masks/a.png": None, "preview.png": None, "images/1/2/3/4/5/c.png": None}
    assert [scene.name for scene in reader.read(write_files(tmp_path, files)).scenes] == ["a", "b"]
    for expected in ("masks: skipped", "1 unlabelled images skipped", "5: skipped"):
        assert sum(expected in note for note in reader.notes) == 1


def test_label_is_not_paired_with_an_equal_stem_in_another_directory(tmp_path):
    files = {"images/north/a.png": None, "images/south/b.png": None, "labels/south/a.txt": YOLO_ROW}
    with pytest.raises(InputError, match="its image is missing"):
        DatasetReader().read(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"ships/data.yaml": "names: [ship]", "ships/authors.yaml": "names: [Ann]"}, "ship"),
        ({"ships/data.yaml": "names: [ship]", "ships/coco.yaml": "train: images\nnames: [person]"}, "ship"),
        ({"ships/authors.yaml": "names: [Ann]"}, "0"),
        ({"coco.yaml": "train: coco/images\nnames: [person]", "coco/images/x.png": None}, "0"),
        ({"data.yaml": "train: images\nnames: [person]", "classes.txt": "person"}, "0"),
        ({"a.yaml": "names: [person]", "ships.yaml": "path: ships\ntrain: images\nnames: [ship]"}, "ship"),
        ({"ships/boats.yaml": "train: images\nnames: {0: ship, 5: tug}", "ships/broken.yaml": "names: ["}, "ship"),
    ],
)
def test_yolo_class_names_come_only_from_a_related_file(files, expected, tmp_path):
    write_files(tmp_path, create_yolo_files("ships/{}/a") | files)
    reader = DatasetReader()
    assert reader.read(tmp_path / "ships").classes == [expected]
    assert any("class names are not used" in note for note in reader.notes) == (expected == "0")


def test_conflicting_class_lists_raise(tmp_path):
    write_files(tmp_path, FLAT | {"classes.txt": "ship", "data.yaml": "names: [tug]"})
    with pytest.raises(InputError, match=r"classes\.txt and .*data\.yaml disagree"):
        DatasetReader().read(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels/b.json", '{"objects": [{"box": [1, 2, 3, 4]}]}'),
        ("labels/b.xml", "<doc><item/></doc>"),
        ("labels/b.xml", format_voc("<box><xmin>1</xmin></box>").replace("object>", "item>")),
        ("labels/b.txt", "ship: (10, 10)"),
        ("labels/export.csv", "b.png,ship,1,2,3,4"),
    ],
)
def test_label_file_in_unknown_format_raises(name, text, tmp_path):
    write_files(tmp_path, {"images/a.png": None, "images/b.png": None, "labels/a.txt": YOLO_ROW, name: text})
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(InputError, match=rf"{name}:\d+: .*supported format"):
            DatasetReader().read(source)


def test_unknown_file_beside_complete_labels_is_only_noted(tmp_path):
    reader = DatasetReader()
    reader.read(write_files(tmp_path, FLAT | {"images/a.json": "{}", "images/a.png.aux.xml": "<PAMDataset/>"}))
    assert len(reader.notes) == 1 and "a.json:1" in reader.notes[0]


def test_yolo_image_is_background_only_in_a_directory_with_labels(tmp_path):
    reader = DatasetReader()
    files = create_yolo_files("{}/north/a") | {"images/north/b.png": None, "images/south/c.png": None}
    assert [scene.name for scene in reader.read(write_files(tmp_path, files)).scenes] == ["a", "b"]
    assert "c.png: dropped" in reader.notes[0]


@pytest.mark.parametrize("destination", ["annotations", "all.json"])
def test_unlabelled_scenes_stay_unlabelled_through_coco(destination, tmp_path):
    images = {"train/images/a.png": None, "train/images/empty.png": None, "test/images/b.png": None}
    write_files(tmp_path / "in", images | {"train/labelTxt/a.txt": DOTA_ROW, "train/labelTxt/empty.txt": ""})
    reader = DatasetReader()
    write_labels(reader.read(tmp_path / "in"), reader, write_files(tmp_path / "out", images) / destination, "coco")
    scenes = DatasetReader().read(tmp_path / "out").scenes
    assert {scene.name: scene.labelled for scene in scenes} == {"a": True, "empty": True, "b": False}


def test_coco_file_with_an_empty_annotation_list_labels_nothing(tmp_path):
    labelled = format_coco(segmentation=[QUAD])
    empty = json.dumps(json.loads(labelled) | {"annotations": []})
    files = {"train/a.b.png": None, "test/a.b.png": None, "train/x.json": labelled, "test/x.json": empty}
    scenes = DatasetReader().read(write_files(tmp_path, files)).scenes
    assert {scene.split: scene.labelled for scene in scenes} == {"train": True, "test": False}


@pytest.mark.parametrize(
    ("directory", "classes", "expected"),
    [
        ("labelTxt", ["ship", "container-crane"], True),
        ("labelTxt-v1.5", ["ship"], True),
        ("DOTA-v1.5_val", ["ship"], True),
        ("labelTxt", ["ship"], False),
        ("labelTxt", ["container-crane", "helipad"], False),
        ("DOTA-v2.0_val", ["container-crane"], False),
        ("labelTxt", ["container-crane", "tug"], False),
    ],
)
def test_difficult_objects_count_only_in_dota_v15(directory, classes, expected, tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_files(root, {f"{directory}/a.txt": "".join(DOTA_ROW.replace("ship", name) for name in classes)})
    assert DatasetReader(images=False).read(root / directory).count_difficult == expected


def test_find_images_recurses_and_names_scenes_as_the_reader_does(tmp_path):
    write_files(tmp_path, create_yolo_files("{}/north/a", "{}/south/day 1/A", "{}/south/b", "{}/a"))
    (tmp_path / "images/south/loop").symlink_to(tmp_path / "images")
    with Output(tmp_path / "images/drawn").stage() as staged:
        write_files(staged, {"a.jpg": None})
    images = find_images([tmp_path / "images", tmp_path / "images/north/../a.png"])
    assert sorted(images) == ["a", "b", "north/a", "south/day 1/A"]
    assert images["north/a"] == tmp_path / "images/north/a.png"
    assert read_splits(tmp_path / "labels/a.txt").keys() == {"a"}
    (tmp_path / "images/south/loop").unlink()
    assert read_splits(tmp_path).keys() == images.keys()
    with pytest.raises(InputError, match="both for the scene a"):
        find_images([write_files(tmp_path / "other", {"a.png": None, "a.jpg": None})])


def convert(source, destination, format_name):
    reader = DatasetReader()
    write_labels(reader.read(source), reader, destination, format_name)
    return reader.notes


@pytest.mark.parametrize(("format_name", "pattern"), [("dota", "*.txt"), ("yolo-obb", "*.txt"), ("coco", "*.json")])
def test_reused_destination_loses_stale_splits_and_keeps_other_sources(format_name, pattern, tmp_path):
    first = write_files(tmp_path / "first", create_yolo_files("train/{}/a", "val/{}/b"))
    second, destination = write_files(tmp_path / "second", create_yolo_files("test/{}/c")), tmp_path / "out"
    convert(first, destination, format_name)
    assert "2 label files from other sources" in convert(second, destination, format_name)[0]
    (first / "val").rename(first / "train2")
    convert(first, destination, format_name)
    expected = {
        "dota": ["test/labelTxt/c.txt", "train/labelTxt/a.txt", "train/labelTxt/b.txt"],
        "yolo-obb": ["labels/test/c.txt", "labels/train/a.txt", "labels/train/b.txt"],
        "coco": ["test.json", "train.json"],
    }
    assert sorted(str(path.relative_to(destination)) for path in destination.rglob(pattern)) == expected[format_name]
    assert not list(destination.rglob("val"))
    assert format_name != "yolo-obb" or "val" not in (destination / "data.yaml").read_text()


def test_scene_that_another_source_moves_to_a_new_split_is_removed_unless_edited(tmp_path):
    first = write_files(tmp_path / "first", create_yolo_files("val/{}/a", "val/{}/b"))
    convert(first, tmp_path / "out", "dota")
    (tmp_path / "out/val/labelTxt/b.txt").write_text(DOTA_ROW * 2)
    second = write_files(tmp_path / "second", create_yolo_files("train/{}/a", "train/{}/b"))
    (note,) = convert(second, tmp_path / "out", "dota")
    assert "b.txt: no longer in the source, but kept" in note
    assert [path.name for path in (tmp_path / "out/val/labelTxt").iterdir()] == ["b.txt"]
