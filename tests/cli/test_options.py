"""Every option of every command has an effect, or is refused."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import typer
from helpers import create_tiny_model, write_scene
from shape_scenes import write_raster
from workspaces import init_workspace, invoke, read_tree

from rotdet import ModelMetadata, cli
from rotdet.models.weights import Weights
from rotdet.utils.errors import InputError

LABELS = "10 10 50 10 50 30 10 30 ship 0\n60 40 90 40 90 60 60 60 ship 1\n"
REFUSED_SETTINGS = ["!--set nonsense=1", "!--params params.yaml"]
# A command, and options that each change its output. An option after "!" must be refused instead.
CASES = {
    "init out": ["--recipe finetune", "--set train.lr=1"],
    "convert scenes out": [
        "--to coco",
        "--classes car,ship,_ --to yolo-obb",
        "!--from coco",
        "!--class-field kind",
        *REFUSED_SETTINGS,
    ],
    "convert layer out": ["--class-field kind"],
    "tile scenes out --size 64 --gap 16": [
        "--size 48",
        "--gap 32",
        "--scale 0.5",
        "--min-visible 0.1",
        "--background 1",
        "--loose",
        "!--from coco",
        "!--class-field kind",
        *REFUSED_SETTINGS,
    ],
    "tile layer out": ["--class-field kind"],
    "merge tiles out": ["--iou 0.99"],
    "evaluate --truth scenes --detections detections": [
        "--metric area",
        "--difficult count",
        "!--split train",
        "--json",
        "--truth scenes/train --detections empty --json",
        "--detections empty",
        *REFUSED_SETTINGS,
    ],
    "predict model.safetensors deep.tif --out out/a.json": [
        "--out out/b.csv",
        "--draw out/images",
        "--score 0.06",
        "--nms-iou 0.5",
        "--merge official",
        "--flips",
        "--turns",
        "--scale 2",
        "--size 96",
        "--gap 8",
        "--band 2",
        "--range 0 2000",
        "--metres-per-pixel 1",
        "!--device gpu",
        "!--device cuda:99",
        "!--backend onnxruntime",
        "!--plugin missing.py",
        "!--out out/a.kml",
        *REFUSED_SETTINGS,
    ],
    "predict model.safetensors scenes --out out": ["!--range 0 100", "!--metres-per-pixel 1", "!--out out.shp"],
    "export model.safetensors out/a.onnx": ["--size 96", "!--plugin missing.py"],
    "convert --params work/params.yaml": ["!--to coco", "!--from coco", "!--classes a", "!--class-field a"],
    "tile --params work/params.yaml": ["!--from coco", "!--class-field a"],
    "predict --params work/params.yaml": [
        "!--out a",
        "!--draw a",
        "!--scale 2",
        "!--size 64",
        "!--gap 1",
        "!--band 1",
        "!--range 0 1",
        "!--metres-per-pixel 1",
        "!--backend torch",
        "!--plugin a.py",
        "!--merge nonsense",
        "!--device gpu",
        "!--nms-iou 2",
        "!--score 2",
    ],
    "evaluate --params work/params.yaml": ["!--split val", "!--difficult count"],
    "report sweep --params work/params.yaml": ["!--no-sweeps"],
}
SETTINGS_COMMANDS = ["download", "convert", "tile", "train", "predict", "evaluate", "report", "sweep ablation"]
# Options that need a server or a cluster, or that other files test.
TESTED_ELSEWHERE = {
    "--overwrite": "test_user_files.py",
    "sweep --dry-run": "pipeline/sweeps/test_sweeps.py",
    "ui --port": "pipeline/test_ui.py",
    "ui --browser": "pipeline/test_ui.py",
    "ui --params": "pipeline/test_ui.py",
}
LAYER = """{"type": "FeatureCollection", "crs": {"type": "name", "properties": {"name": "EPSG:32631"}}, "features": [
{"type": "Feature", "properties": {"class": "ship", "kind": "tug"}, "geometry": {"type": "Polygon", "coordinates":
[[[500005, 5749995], [500025, 5749995], [500025, 5749985], [500005, 5749985], [500005, 5749995]]]}}]}"""


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_scene(tmp_path / "scenes/val", "a", LABELS, (200, 100))
    write_scene(tmp_path / "scenes/train", "b", LABELS.partition("\n")[0], (200, 100), seed=1)
    noise = np.random.default_rng(0).integers(0, 1000, (100, 150, 3), np.uint16)
    write_raster(tmp_path / "deep.tif", noise)
    write_raster(tmp_path / "layer/a.tif", noise.astype(np.uint8))
    (tmp_path / "layer/a.geojson").write_text(LAYER)
    rows = "{0} 0.9 10 10 50 10 50 30 10 30\n{0} 0.95 11 40 50 40 50 60 11 60\n{0} 0.5 11 10 50 10 50 30 11 30\n"
    for name, text in {"tiles": rows.format("a__1__0___0"), "detections": rows.format("a"), "empty": ""}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "Task1_ship.txt").write_text(text)
    model = create_tiny_model(num_classes=1)
    model.head.odm_classify.output.bias.data.fill_(-2.8)
    Weights(model, ModelMetadata.from_options(["ship"], size=64, gap=24, ranges=[[0, 1000]])).save(
        Path("model.safetensors")
    )
    init_workspace(tmp_path / "work")


@pytest.mark.parametrize("command", CASES)
def test_each_option_changes_the_output_or_is_refused(command, inputs, capsys):
    def get_output(options):
        shutil.rmtree("out", ignore_errors=True)
        invoke(f"{command} {options}")
        files = read_tree(Path("out"))
        return capsys.readouterr().out, {path: files[path] for path in files if "/." not in str(path)}

    outputs = []
    for options in CASES[command]:
        if options.startswith("!"):
            with pytest.raises((InputError, FileNotFoundError)) as error:
                get_output(options[1:])
            assert "is missing: run" not in str(error.value), options
            continue
        outputs = outputs or [get_output(""), get_output("")]
        outputs.append(get_output(options))
        assert outputs[0] == outputs[1] and outputs[-1] not in outputs[:-1], options


@pytest.mark.parametrize("command", SETTINGS_COMMANDS)
def test_stage_reads_params_and_set(command, inputs):
    if command.startswith("sweep"):
        pytest.importorskip("ray", reason="Ray has no build for this Python")
    with pytest.raises(InputError, match="nonsense is not a setting"):
        invoke(f"{command} --params work/params.yaml --set nonsense=1")


def test_cases_cover_every_option():
    covered = {
        f"{command.split()[0]} {item.lstrip('!').split()[0]}" for command, items in CASES.items() for item in items
    }
    covered |= {f"{command.split()[0]} {option}" for command in SETTINGS_COMMANDS for option in ("--params", "--set")}
    covered |= TESTED_ELSEWHERE.keys()
    for name, command in typer.main.get_command(cli.app).commands.items():
        for parameter in command.params:
            options = [option for option in parameter.opts + parameter.secondary_opts if option.startswith("--")]
            assert not options or covered & {*options, *(f"{name} {option}" for option in options)}, (name, options)
