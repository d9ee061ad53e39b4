import json

import numpy as np
import pyogrio
import pytest
import shapely
from helpers import REAL_DATA, needs_real_data, write_scene
from label_samples import (
    POINTS,
    QUAD,
    format_coco,
    format_labelme,
    format_tags,
    format_voc,
    measure_corner_error,
    write_files,
)
from pycocotools import mask as coco_mask
from rasterio import warp
from rasterio.transform import Affine
from shape_scenes import DEGREES, UTM, write_raster

from rotdet import geometry
from rotdet.data.reader import DatasetReader
from rotdet.data.writer import write_labels
from rotdet.structures.names import normalize_class_name
from rotdet.utils.errors import InputError

DIOR = [f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"]


ONE_BOX = {
    "dota": ("txt", "10 10 50 10 50 30 10 30 bâteau 0\n"),
    "yolo-obb": ("txt", "1 0.1 0.25 0.5 0.25 0.5 0.75 0.1 0.75\n"),
    "ssdd": (
        "xml",
        format_voc(f"<rotated_bndbox>{format_tags([a + n for n in '1234' for a in 'xy'], QUAD)}</rotated_bndbox>"),
    ),
    "dior-r": ("xml", format_voc(f"<robndbox>{format_tags(DIOR, QUAD)}</robndbox>")),
    "rolabelimg": (
        "xml",
        format_voc(f"<robndbox>{format_tags(['cx', 'cy', 'w', 'h', 'angle'], [30, 20, 20, 40, np.pi / 2])}</robndbox>"),
    ),
    "rolabelimg axis-aligned": (
        "xml",
        format_voc(f"<bndbox>{format_tags(['xmin', 'ymin', 'xmax', 'ymax'], [10, 10, 50, 30])}</bndbox>"),
    ),
    "fair1m": (
        "xml",
        format_voc(f"<points>{format_tags(['point'] * 5, [f'{x},{y}' for x, y in [*POINTS, POINTS[0]]])}</points>"),
    ),
    "hrsc2016": (
        "xml",
        "<HRSC_Image><HRSC_Object><Class_ID>bâteau</Class_ID>"
        + format_tags([f"mbox_{key}" for key in ("cx", "cy", "w", "h", "ang")], [30, 20, 40, 20, 0])
        + "</HRSC_Object></HRSC_Image>",
    ),
    "coco": ("json", format_coco(segmentation=[QUAD])),
    "coco parts": ("json", format_coco(segmentation=[[10, 10, 20, 10, 10, 30], [50, 10, 50, 30, 40, 20]])),
    "coco box": ("json", format_coco(segmentation=[], bbox=[10, 10, 40, 20])),
    "coco rotated box": ("json", format_coco(bbox=[30, 20, 20, 40, 90])),
    "coco mask": ("json", format_coco(segmentation={"size": [40, 100], "counts": [410, *[20] * 79, 2010]})),
    "labelme": ("json", format_labelme("rectangle", [[50, 10], [10, 30]])),
    "x-anylabeling": ("json", format_labelme("rotation", POINTS)),
}
SAVE_VARIANTS = {
    "clean": lambda suffix, text: (suffix, text),
    "on Windows": lambda suffix, text: (suffix.upper(), "\ufeff" + text.replace("\n", "\r\n")),
    "with blank lines": lambda suffix, text: (suffix, "\n" + text.replace("\n", "\n\n")),
}


@pytest.mark.parametrize("saved", SAVE_VARIANTS)
@pytest.mark.parametrize("name", ONE_BOX)
def test_all_formats_and_save_variants_give_the_same_quad(name, saved, tmp_path):
    suffix, text = SAVE_VARIANTS[saved](*ONE_BOX[name])
    write_files(
        tmp_path, {"images/a.b.PNG": None, f"labels/a.b.{suffix}": text, "classes.txt": "\ufeffcar\r\nbâteau\r\n"}
    )
    for source, named in [(tmp_path, "auto"), (tmp_path / f"labels/a.b.{suffix}", name.split()[0])]:
        dataset = DatasetReader(source_format=named).read(source)
        ((quad,),) = (scene.quads for scene in dataset.scenes)
        assert (
            dataset.classes == ["bâteau"]
            and dataset.scenes[0].name == "a.b"
            and measure_corner_error(quad, QUAD) < 1e-6
        )


@pytest.mark.parametrize("compressed", [False, True])
def test_rle_mask_gives_minimum_area_rectangle(compressed, tmp_path):
    mask = coco_mask.decode(coco_mask.frPyObjects([[30, 2, 70, 20, 62, 36, 22, 18]], 40, 100))[..., 0]
    counts = np.diff([0, *np.flatnonzero(np.diff(mask.T.ravel())) + 1, mask.size]).tolist()
    if compressed:
        counts = coco_mask.encode(mask)["counts"].decode()
    write_files(tmp_path, {"a.json": format_coco(segmentation={"size": [40, 100], "counts": counts})})
    cells = shapely.union_all([shapely.box(x, y, x + 1, y + 1) for y, x in np.argwhere(mask)])
    expected = shapely.get_coordinates(cells.minimum_rotated_rectangle)[:4]
    assert measure_corner_error(DatasetReader().read(tmp_path / "a.json").scenes[0].quads, expected) < 1e-6


@needs_real_data
def test_real_label_files_match_expected_values():
    for name, expected_values in json.loads((REAL_DATA / "formats/expected.json").read_text())["labels"].items():
        dataset = DatasetReader().read(REAL_DATA / "formats" / name)
        names = [normalize_class_name(dataset.classes[label]) for scene in dataset.scenes for label in scene.labels]
        assert {key: names.count(key) for key in names} == {
            normalize_class_name(k): n for k, n in expected_values["classes"].items()
        }, name
        assert sum(np.count_nonzero(scene.difficult) for scene in dataset.scenes) == expected_values["difficult"], name
        for first in filter(None, [expected_values.get("first"), expected_values.get("first_rotated")]):
            index = first.get("index", 0)
            assert names[index] == normalize_class_name(first["class"]), name
            assert measure_corner_error(dataset.scenes[0].quads[index], first["corners"]) < 1e-3, name


@needs_real_data
def test_ssdd_has_its_official_split():
    dataset = DatasetReader(need_images=True).read(REAL_DATA / "ssdd")
    counts = {name: [len(scene.quads) for scene in dataset.select_splits([name])] for name in ("train", "test")}
    assert {name: (len(actual), sum(actual)) for name, actual in counts.items()} == {
        "train": (928, 2041),
        "test": (232, 546),
    }


XML, YOLO = ONE_BOX["dior-r"][1], ONE_BOX["yolo-obb"][1]
LAYOUTS = {
    "HRSC2016": {
        **{f"{top}/AllImages/{n}.bmp": None for top, n in [("FullDataSet", "a"), ("FullDataSet", "b"), ("Train", "a")]},
        **{
            f"{top}/Annotations/{n}.xml": XML for top, n in [("FullDataSet", "a"), ("FullDataSet", "b"), ("Train", "a")]
        },
        "FullDataSet/Segmentations/a.png": None,
        "FullDataSet/sysdata.xml": "<sysdata/>",
        "ImageSets/trainval.txt": "a\r\nb\r\n",
        "ImageSets/val.txt": "b\r\n",
    },
    "DIOR-R": {
        **{f"JPEGImages-trainval/{n}.jpg": None for n in "ab"},
        **{
            f"Annotations/{format_name} Bounding Boxes/{n}.xml": XML
            for format_name in ("Oriented", "Horizontal")
            for n in "ab"
        },
        "ImageSets/Main/train.txt": "a\n",
        "ImageSets/Main/val.txt": "b\n",
        "ImageSets/Main/ship_val.txt": "b 1\n",
    },
    "Ultralytics": {
        "images/train/a.png": None,
        "images/val/b.png": None,
        "labels/train/a.txt": YOLO,
        "labels/val/b.txt": YOLO,
        "data.yaml": "names: {0: car, 1: bâteau}",
    },
    "Roboflow": {
        **{f"{split}/images/{n}.png": None for split, n in [("train", "a"), ("valid", "b")]},
        **{f"{split}/labels/{n}.txt": YOLO for split, n in [("train", "a"), ("valid", "b")]},
        "data.yaml": "names: [car, bâteau]",
        "README.roboflow.txt": "2 images of 100 40 3 8 1",
    },
    "COCO": {
        "train2017/a.png": None,
        "val2017/b.png": None,
        **{
            f"annotations/instances_{s}2017.json": ONE_BOX["coco"][1].replace("a.b", n)
            for s, n in [("train", "a"), ("val", "b")]
        },
    },
    "side by side": {
        **{f"{split}/{n}.png": None for split, n in [("Train", "a"), ("Val", "b")]},
        **{f"{split}/{n}.json": ONE_BOX["labelme"][1] for split, n in [("Train", "a"), ("Val", "b")]},
        "notes.txt": "ask about the harbour",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_standard_layouts_give_expected_splits(layout, tmp_path):
    reader = DatasetReader(need_images=True)
    dataset = reader.read(write_files(tmp_path, LAYOUTS[layout]))
    assert [(scene.name, scene.split, len(scene.quads)) for scene in dataset.scenes] == [
        ("a", "train", 1),
        ("b", "val", 1),
    ]
    assert dataset.classes == ["bâteau"] and not reader.notes


def test_two_formats_for_one_scene_require_source_format(tmp_path):
    write_files(
        tmp_path,
        {"images/a.png": None, "images/b.png": None, "labels/a.txt": YOLO, "labelTxt/a.txt": ONE_BOX["dota"][1]},
    )
    with pytest.raises(InputError, match="name one with --from"):
        DatasetReader().read(tmp_path)
    assert DatasetReader(source_format="dota", rename={"*": "ship"}).read(tmp_path).classes == ["ship"]
    yolo = DatasetReader(source_format="yolo-obb").read(tmp_path)
    assert yolo.classes == ["1"] and [(s.labelled, len(s.quads)) for s in yolo.scenes] == [(True, 1), (True, 0)]


NESTED_ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(12))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.xml": f'<!DOCTYPE a [<!ENTITY e0 "x">{NESTED_ENTITIES}]><annotation>&e12;</annotation>'},
            r"a\.xml:1: XML entities",
        ),
        ({"a.xml": XML.replace("</object>", "")}, r"a\.xml:\d+: this is not well-formed"),
        ({"a.xml": XML.replace(">50<", ">5O<")}, r"a\.xml:3: cannot be read"),
        ({"a.xml": XML.replace("x_left_top", "x")}, r"a\.xml:3: 'x_left_top' is missing"),
        ({"a.xml": XML.replace("bâteau", "")}, r"a\.xml:3: this object has no class"),
        ({"a.json": '{"shapes": [\n{"label": "x",}]}'}, r"a\.json:2: this is not valid JSON"),
        ({"a.json": format_labelme("rotation", POINTS).replace("â", "\\u0000")}, "control character"),
        ({"a.json": "[" * 100_000}, "nested too deeply"),
        ({"a.json": format_labelme("polygon", [[1, 2], [3, float("nan")], [4, 4]])}, r"a\.json: shape 1: .*finite"),
        ({"a.json": format_coco(segmentation=[QUAD], category_id=3)}, r"a\.json: annotation 1: .*category 3"),
        ({"a.txt": YOLO, "classes.txt": "car"}, r"a\.txt:1: class 1 is beyond"),
        ({"a.txt": f"{YOLO}0 0.1 0.2 0.3\n"}, r"a\.txt:2: expected a class id"),
        ({"a.xml": XML, "train.txt": "a", "test.txt": "x\nA.png"}, "is listed for test too"),
        ({"a.shp": "<OGRVRTDataSource/>"}, "not a valid .shp"),
    ],
)
def test_invalid_labels_raise_with_file_and_line(files, message, tmp_path):
    write_files(tmp_path, {"a.png": None, **files})
    with pytest.raises(InputError, match=message):
        DatasetReader().read(tmp_path)


def test_dropped_items_are_listed_in_notes(tmp_path):
    reader = DatasetReader()
    reader.read(
        write_files(tmp_path, {"a.png": None, "a.json": format_labelme("point", [[1, 2]]), "train.txt": "gone"})
    )
    for part in (
        "shape 1: dropped, because a point",
        "a.png: in none of the splits",
        "train.txt:1: gone is listed for train, but was not found",
    ):
        assert part in "\n".join(reader.notes)


@pytest.mark.parametrize("georeference", [UTM, DEGREES, (UTM[0], UTM[1] @ Affine.rotation(30))])
@pytest.mark.parametrize("format_name", ["dota", "coco", "yolo-obb", "geojson"])
def test_round_trip_preserves_corners(format_name, georeference, tmp_path):
    rng = np.random.default_rng(0)
    quads = geometry.boxes_to_quads(rng.uniform([0, 0, 20, 20, -3], [900, 300, 90, 40, 3], (20, 5))) + rng.normal(
        0, 1, (20, 8)
    )
    lines = [f"{' '.join(map(str, quad))} {['ship', 'Лодка'][row % 2]} {row % 3}\n" for row, quad in enumerate(quads)]
    write_files(tmp_path, {"in/labelTxt/Île 1.5__a.txt": "".join(lines), "in/labelTxt/duplicate.txt": ""})
    for directory in ("in", "out"):
        for name in ("Île 1.5__a", "duplicate"):
            write_raster(
                tmp_path / directory / "images" / f"{name}.tif", np.ones((300, 900, 1), np.uint8), georeference
            )
    reader = DatasetReader()
    write_labels(reader.read(tmp_path / "in"), reader, tmp_path / "out", format_name)
    back = reader.read(tmp_path / "out")
    duplicate, scene = back.scenes
    assert [back.classes[label] for label in scene.labels] == ["ship", "Лодка"] * 10 and not len(duplicate.quads)
    assert max(map(measure_corner_error, scene.quads, quads)) < 0.01
    assert format_name == "yolo-obb" or scene.difficult.tolist() == [row % 3 for row in range(20)]
    with pytest.raises(InputError, match="would overwrite"):
        write_labels(back, reader, tmp_path / "out", format_name)


def test_existing_data_yaml_keeps_text_and_class_ids(tmp_path):
    write_scene(tmp_path / "in/val", "a", f"{' '.join(map(str, QUAD))} ship 0")
    user_text, out = "# mine\npath: /somewhere\ntrain: images/train\nnames: [tug, ship]\n", tmp_path / "out"
    out.mkdir()
    (out / "data.yaml").write_text(user_text)
    with pytest.raises(InputError, match=r"data.yaml lists the classes \['tug', 'ship'\]"):
        write_labels((reader := DatasetReader()).read(tmp_path / "in"), reader, out, "yolo-obb")
    assert [path.read_text() for path in out.iterdir()] == [user_text]
    for _ in range(2):
        write_labels((reader := DatasetReader(["tug", "ship"])).read(tmp_path / "in"), reader, out, "yolo-obb")
        assert (out / "data.yaml").read_text() == f"{user_text}val: images/val\n"
    assert (out / "labels/val/a.txt").read_text().startswith("1 ")


@pytest.mark.parametrize(
    ("suffix", "crs"),
    [("geojson", "EPSG:4326"), ("geojson", "EPSG:3857"), ("shp", "EPSG:28992"), ("gpkg", "EPSG:4326")],
)
def test_layer_in_any_crs_is_assigned_to_multiple_rasters(suffix, crs, tmp_path):
    for name, left in (("west", 0), ("east", 200)):
        write_raster(
            tmp_path / f"{name}.tif", np.ones((200, 200, 3), np.uint8), (UTM[0], UTM[1] @ Affine.translation(left, 0))
        )
    quads = geometry.boxes_to_quads([[50, 60, 40, 10, 0.5], [208, 100, 40, 10, 0.1], [900, 60, 40, 10, 0]])
    rings = np.transpose(warp.transform(UTM[0], crs, *(UTM[1] @ tuple(quads.reshape(-1, 2).T)))).reshape(-1, 4, 2)
    shapes = [*shapely.polygons(rings), None]
    class_names = [np.array(["ship", "Kahn", "ship", "ship"], object)]
    pyogrio.raw.write(
        tmp_path / f"layer.{suffix}", shapely.to_wkb(shapes), class_names, ["Kind"], crs=crs, geometry_type="Polygon"
    )
    with pytest.raises(InputError, match=r"--class-field.*Kind"):
        DatasetReader().read(tmp_path)
    reader = DatasetReader(class_field="kind")
    dataset = reader.read(tmp_path)
    east, west = dataset.scenes
    assert max(map(measure_corner_error, [*west.quads, *east.quads], [*quads[:2], quads[1] - [200, 0] * 4])) < 0.01
    assert [dataset.classes[label] for label in west.labels] == ["ship", "Kahn"]
    assert (west.difficult.tolist(), east.difficult.tolist()) == ([0, 1], [0])
    assert [note.split(": ", 1)[1] for note in reader.notes] == [
        "feature 3: dropped, because it lies on no raster, or only on nodata",
        "feature 4: dropped, because it is not a polygon",
    ]


def test_geojson_output_requires_georeference(tmp_path):
    write_scene(tmp_path, "a", ONE_BOX["dota"][1])
    reader = DatasetReader()
    with pytest.raises(InputError, match="no coordinate system"):
        write_labels(reader.read(tmp_path), reader, tmp_path / "out.geojson")
    assert not list(tmp_path.glob("*.*"))
