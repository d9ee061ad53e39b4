"""Labels as annotation tools export them: rotations, pixel units, EXIF orientation and unusual names."""

import json
import os

import label_samples as samples
import numpy as np
import pytest
import shapely
from helpers import REAL_DATA
from hypothesis import given, settings
from hypothesis import strategies as st
from label_samples import POINTS, QUAD, measure_corner_error, write_files
from PIL import Image, ImageOps
from rasterio.transform import Affine
from shape_scenes import UTM, write_raster

from rotdet import geometry
from rotdet.data.formats.dota import format_labels, parse_dota
from rotdet.data.formats.task1 import read_task1, write_task1
from rotdet.data.layout import find_images
from rotdet.data.reader import DatasetReader
from rotdet.data.writer import write_labels
from rotdet.structures.dataset import Dataset, Scene
from rotdet.structures.detections import ClassDetections
from rotdet.structures.names import normalize_class_name, sanitize_class_name
from rotdet.utils.errors import InputError

CASES = REAL_DATA.parent / "cases" / "files"
ROTATED = shapely.get_coordinates(shapely.affinity.rotate(shapely.Polygon(POINTS), 30))[:4]  # clockwise with y down
BNDBOX = f"<bndbox>{samples.format_tags(['xmin', 'ymin', 'xmax', 'ymax'], [10, 10, 50, 30])}</bndbox>"
SIZE = {"original_width": 100, "original_height": 40}
STUDIO_BOX = {"x": ROTATED[0, 0], "y": ROTATED[0, 1] * 2.5, "width": 40, "height": 50, "rotation": 30}
seeded = settings(derandomize=True, deadline=None, database=None)


def format_cvat(shape):
    return f'<annotations>\n<image name="a.b.png" width="100" height="40">\n{shape}</image></annotations>'


def format_studio(*values, image="/data/upload/1/0a1b2c3d-a.b.png"):
    results = [SIZE | {"id": "r1", "value": value} for value in values]
    return json.dumps([{"data": {"image": image}, "annotations": [{"result": results}, {"was_cancelled": True}]}])


ROTATED_EXPORTS = {
    "CVAT box": ("xml", format_cvat('<box label="x" xtl="10" ytl="10" xbr="50" ybr="30" rotation="30"/>')),
    "CVAT ellipse": ("xml", format_cvat('<ellipse label="x" cx="30" cy="20" rx="20" ry="10" rotation="30"/>')),
    "CVAT polygon": ("xml", format_cvat(f'<polygon label="x" points="{";".join(f"{x},{y}" for x, y in ROTATED)}"/>')),
    "CVAT COCO": ("json", samples.format_coco(segmentation=[], bbox=[10, 10, 40, 20], attributes={"rotation": 30})),
    "CVAT COCO outline": ("json", samples.format_coco(segmentation=[QUAD], attributes={"rotation": 30})),
    "CVAT VOC": (
        "xml",
        samples.format_voc(
            f"{BNDBOX}<attributes><attribute><name>rotation</name><value>30</value></attribute></attributes>"
        ),
    ),
    "VOC polygon": (
        "xml",
        samples.format_voc(
            f"{BNDBOX}<polygon>{samples.format_tags([a + n for n in '1234' for a in 'xy'], ROTATED.ravel())}</polygon>"
        ),
    ),
    "labelme with capitals": ("json", samples.format_labelme(" Polygon", ROTATED.tolist())),
    "Detectron2": ("json", samples.format_coco(bbox=[30, 20, 40, 20, -30])),
    "Label Studio rectangle": ("json", format_studio(STUDIO_BOX | {"rectanglelabels": ["x"]})),
    "Label Studio separate label": (
        "json",
        format_studio(STUDIO_BOX, {"labels": ["x"]}, image="/data/local-files/?d=set%201/a.b.png"),
    ),
    "Label Studio polygon": ("json", format_studio({"points": (ROTATED * [1, 2.5]).tolist(), "polygonlabels": ["x"]})),
    "Label Studio minimal": (
        "json",
        json.dumps([{"image": "s3://b/a.b.png", "annotation_id": 1, "label": [SIZE | STUDIO_BOX | {"labels": ["x"]}]}]),
    ),
    "YOLO-OBB in pixels": ("txt", f"3 {' '.join(map(str, ROTATED.ravel()))}"),
}


@pytest.mark.parametrize("name", ROTATED_EXPORTS)
def test_rotated_export_matches_shapely_rotation(name, tmp_path):
    suffix, text = ROTATED_EXPORTS[name]
    reader = DatasetReader(need_images=True)
    (scene,) = reader.read(write_files(tmp_path, {"images/a.b.png": None, f"a.b.{suffix}": text})).scenes
    assert measure_corner_error(scene.quads, ROTATED) < 1e-6 and not reader.notes


def test_cvat_mask_is_row_major_and_points_are_noted(tmp_path):
    shapes = '<mask label="x" rle="2, 3, 2, 3" left="8" top="10" width="5" height="2"/>\n<points label="x"/>'
    reader = DatasetReader()
    (scene,) = reader.read(write_files(tmp_path, {"a.xml": format_cvat(shapes)})).scenes
    assert measure_corner_error(scene.quads, [10, 10, 13, 10, 13, 12, 10, 12]) < 1e-9
    assert "a.xml:4: dropped, because a points" in reader.notes[0]


def test_label_studio_task_without_annotation_is_unlabelled(tmp_path):
    tasks = [*json.loads(format_studio()), {"data": {"image": "b.png"}, "annotations": []}]
    dataset = DatasetReader().read(write_files(tmp_path, {"a.b.png": None, "b.png": None, "x.json": json.dumps(tasks)}))
    assert [(scene.name, scene.labelled) for scene in dataset.scenes] == [("a.b", True)]


@pytest.mark.parametrize(
    ("suffix", "text", "message"),
    [
        ("json", samples.format_coco(bbox=[10, 10, 40, 20, 0.5]), "annotation 1: .*could be radians"),
        ("json", samples.format_coco(bbox=[10, 10, 40, 20], angle=30), "annotation 1: .*'angle' has an unknown unit"),
        (
            "json",
            samples.format_coco(segmentation={"size": [40, 100], "counts": [4000, 9]}),
            "annotation 1: .*run lengths",
        ),
        ("json", samples.format_coco(segmentation={"size": [40, 100], "counts": "1"}), "annotation 1: .*mask is empty"),
        ("xml", samples.format_voc(f"{BNDBOX}<angle>30</angle>"), ":3: .*angle of unknown unit"),
        ("json", samples.format_labelme("blob", POINTS), "shape 1: .*unknown shape_type 'blob'"),
        ("xml", "<annotations>\n<track/></annotations>", ":2: tracks are not read"),
        ("txt", "10 10 50 10 50 30 10 30 10", ":1: the class could be the first .* --from"),
        ("txt", "0 38 35 89 58 83 71 32 48\n0 .1 .1 .5 .1 .5 .3 .1 .3\n" * 2, ":2: expected all coordinates in pixels"),
        ("txt", "0 38 35 89 58 83 71 32 48 1", ":1: expected a class id and 8 coordinates"),
    ],
)
def test_ambiguous_or_corrupt_export_raises_with_cause(suffix, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        DatasetReader().read(write_files(tmp_path, {"a.b.png": None, f"a.b.{suffix}": text}))


def test_detectron2_bbox_mode_makes_small_angles_degrees(tmp_path):
    write_files(tmp_path, {"a.json": samples.format_coco(bbox=[30, 20, 40, 20, 2], bbox_mode=4)})
    quads = DatasetReader().read(tmp_path).scenes[0].quads
    assert geometry.quads_to_boxes(quads)[0] == pytest.approx([30, 20, 40, 20, -np.radians(2)])


@pytest.mark.parametrize("is_class_first", [False, True])
def test_integer_rows_are_identified_by_their_geometry(is_class_first, tmp_path):
    quads = geometry.boxes_to_quads(np.random.default_rng(0).uniform([50, 50, 9, 9, 0], [500, 500, 40, 20, 3], (5, 5)))
    rows = np.insert(quads.round().astype(int), 0 if is_class_first else 8, 7, axis=1)
    dataset = DatasetReader().read(write_files(tmp_path, {"a.txt": "\n".join(" ".join(map(str, row)) for row in rows)}))
    assert dataset.classes == ["7"] and np.array_equal(dataset.scenes[0].quads, quads.round())


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("labelled_on", ["displayed", "stored"])
def test_labels_of_exif_photo_cover_the_displayed_object(orientation, labelled_on, tmp_path):
    pixels, exif = np.zeros((64, 96), np.uint8), Image.Exif()
    pixels[8:24, 16:56], exif[0x0112] = 255, orientation
    Image.fromarray(pixels).save(tmp_path / "a.jpg", exif=exif)
    displayed = np.array(ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")))

    def find_bounds(image):
        points = np.argwhere(image > 128)[:, ::-1]
        return [points.min(axis=0).tolist(), (points.max(axis=0) + 1).tolist()]

    image = displayed if labelled_on == "displayed" else pixels
    size = {"imageWidth": image.shape[1], "imageHeight": image.shape[0]}
    write_files(
        tmp_path, {"a.json": json.dumps(json.loads(samples.format_labelme("rectangle", find_bounds(image))) | size)}
    )
    for reader in (DatasetReader(), DatasetReader(images=False)):
        (scene,) = reader.read(tmp_path).scenes
        assert geometry.quad_bounds(scene.quads).reshape(2, 2).tolist() == find_bounds(displayed) and not reader.notes


def test_undecidable_exif_frame_is_noted(tmp_path):
    exif, reader = Image.Exif(), DatasetReader()
    exif[0x0112] = 3
    Image.new("RGB", (100, 40)).save(write_files(tmp_path, {"a.xml": samples.format_voc(BNDBOX)}) / "a.jpg", exif=exif)
    assert reader.read(tmp_path).scenes[0].quads.tolist() == [QUAD] and "EXIF orientation" in reader.notes[0]


@pytest.mark.parametrize("format_name", ["dota", "coco", "yolo-obb", "geojson"])
def test_unusual_scene_and_class_names_survive_every_format(format_name, tmp_path):
    stems = ["# 7 quay", os.fsdecode(b"Malm\xf6"), 'a "b", c; 1.5', "north/DJI", "south/DJI"]
    classes = ['12" gun', "boat <10m", "1.5", "a|b", "船", "true", '"x"', "#1"]
    quads = geometry.boxes_to_quads([[10 + 10 * index, 20, 8, 20, 0.1] for index in range(len(classes))])
    for index, stem in enumerate(stems):
        for directory in ("in", "out"):
            georeference = UTM[0], UTM[1] @ Affine.translation(100 * index, 0)
            image = write_raster(tmp_path / directory / "x.tif", np.ones((40, 100, 1), np.uint8), georeference)
            (destination := image.parent / "images" / f"{stem}.tif").parent.mkdir(parents=True, exist_ok=True)
            image.rename(destination)
        shapes = [
            {"label": name, "points": quad.reshape(4, 2).tolist()}
            for name, quad in zip(classes, quads + index, strict=True)
        ]
        write_files(tmp_path / "in", {f"labels/{stem}.json": json.dumps({"shapes": shapes})})
    reader = DatasetReader()
    write_labels(reader.read(tmp_path / "in"), reader, tmp_path / "out", format_name)
    DatasetReader().read(tmp_path / "out").save(tmp_path / "labels.npz")
    dataset, expected_names = Dataset.load(tmp_path / "labels.npz"), [stems[0], "Malmö", *stems[2:]]
    scenes = {scene.name: scene for scene in dataset.scenes}
    assert scenes.keys() == set(expected_names) == find_images([tmp_path / "out"]).keys()
    for index, name in enumerate(expected_names):
        actual = [normalize_class_name(dataset.classes[label]) for label in scenes[name].labels]
        assert actual == list(map(normalize_class_name, classes))
        assert max(map(measure_corner_error, scenes[name].quads, quads + index)) < 0.01


@seeded
@given(st.text('01.e-n"#,;| \\/é', min_size=1, max_size=6).filter(str.strip), st.integers(0, 2))
def test_any_class_name_survives_dota(name, flag):
    file = parse_dota(
        REAL_DATA, format_labels(Scene("a", np.array([QUAD]), np.zeros(1, int), np.array([flag])), [name])
    )
    assert (file.names, file.difficult) == ([sanitize_class_name(name)], [flag])


@seeded
@given(
    names=st.lists(st.text('a01.#",;| \t\n\\é\x85', min_size=1, max_size=6), min_size=1, max_size=3),
    score=st.floats(0, 9),
)
def test_any_scene_name_survives_task1(names, score, tmp_path_factory):
    directory = tmp_path_factory.getbasetemp() / "task1"
    detections = ClassDetections(names, np.full(len(names), score), np.tile(QUAD, (len(names), 1)))
    write_task1({'12" gun': detections}, directory)
    assert read_task1(directory)['12"-gun'].images == names


@pytest.mark.skipif(not CASES.is_dir(), reason="needs the reported cases in ../shared/cases")
@pytest.mark.parametrize(
    "name",
    [
        "coco-compressed-rle",
        "cvat-coco-rotation",
        "cvat-xml",
        "exif-jpeg",
        "label-studio-json",
        "multipolygon",
        "same-name-in-two-flights",
        "vector-file-per-raster",
        "voc-polygon-tag",
        "yolo-obb-in-pixels",
    ],
)
def test_reported_case_gives_expected_objects(name):
    expected, reader = json.loads((CASES / name / "expected.json").read_text()), DatasetReader()
    dataset = reader.read(CASES / name / "input")
    assert {scene.image for scene in dataset.scenes} == expected["images"].keys() and not reader.notes
    for scene in dataset.scenes:
        objects = expected["images"][scene.image]
        ious = geometry.iou([np.ravel(item["corners"]) for item in objects], scene.quads)
        assert ious.shape == (3, 3) and ious.max(axis=1).min() > expected.get("least_iou", 0.99)
        assert [dataset.classes[label] for label in scene.labels[ious.argmax(axis=1)]] == [
            item["class"] for item in objects
        ]
