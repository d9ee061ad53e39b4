"""No command replaces or deletes a file that rotdet did not write, or leaves temporary files after a rerun."""

import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
import torch
import typer
from helpers import GOLDEN, create_user_environment, run_command, write_scene
from shape_scenes import write_raster
from workspaces import FEW_SCENES, init_workspace, invoke, read_tree

from rotdet import cli
from rotdet.utils.errors import InputError

LABEL = "10 10 50 10 50 30 10 30 ship 0\n"
USER_TEXT = "the user's own\n"
# Each command, and a file that it writes.
WRITING_COMMANDS = [
    ("init out", "out/params.yaml"),
    ("init out", "out/data/tiles/index.npz"),
    ("init out", "out/results/model.safetensors"),
    ("init out", "out/results/report/report.md"),
    ("convert scenes out", "out/labelTxt/a.txt"),
    ("convert scenes out --to yolo-obb", "out/labels/a.txt"),
    ("convert scenes out --to coco", "out/annotations.json"),
    ("convert scenes out.json", "out.json"),
    ("convert rasters out.geojson", "out.geojson"),
    ("tile scenes out", "out/index.npz"),
    ("tile scenes out --loose", "out/labelTxt/a__1__0___0.txt"),
    ("merge tiles out", "out/Task1_ship.txt"),
    ("merge tiles out.zip", "out.zip"),
    ("predict model.safetensors scenes --out a.json", "a.json"),
    ("predict model.safetensors scenes --out out.zip", "out.zip"),
    ("predict model.safetensors scenes --out out", "out/Task1_tennis-court.txt"),
    ("predict model.safetensors rasters --out out.geojson", "out.geojson"),
    ("predict model.safetensors scenes --draw out", "out/a.jpg"),
    ("export model.safetensors notes.txt", "notes.txt"),
    ("import-weights backbone.pth out.safetensors", "out.safetensors"),
]
# Tested on a workspace below, or on a cluster.
STAGE_COMMANDS = {"download", "train", "evaluate", "report", "sweep", "repro", "cluster"}


def write_user_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(USER_TEXT)
    return path


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """The current directory, with an input for every command."""
    from rotdet.models.backbones.re_resnet import ReResNet

    monkeypatch.chdir(tmp_path)
    write_scene(tmp_path / "scenes", "a", LABEL, (64, 64))
    write_raster(tmp_path / "rasters/a.tif", np.ones((64, 64, 3), np.uint8))
    (tmp_path / "rasters/a.txt").write_text(LABEL)
    write_user_file(tmp_path / "tiles/Task1_ship.txt").write_text("a__1__0___0 0.9 0 0 9 0 9 5 0 5\n")
    with zipfile.ZipFile(GOLDEN / "workspace_v1.zip") as archive:
        (tmp_path / "model.safetensors").write_bytes(archive.read("results/model.safetensors"))
    state = ReResNet(18, width=8).state_dict()
    torch.save({key.replace("bn1.", "bn1.batch_norm_[8]."): value for key, value in state.items()}, "backbone.pth")
    return tmp_path


def test_every_command_is_covered_or_writes_nothing():
    covered = {command.split()[0] for command, _ in WRITING_COMMANDS} | STAGE_COMMANDS
    assert set(typer.main.get_command(cli.app).commands) - covered == {"doctor", "ui"}


@pytest.mark.parametrize(("command", "name"), WRITING_COMMANDS)
def test_command_refuses_user_file_and_changes_nothing_unless_overwrite_is_given(command, name, inputs):
    user_file, unrelated_file = write_user_file(inputs / name), write_user_file((inputs / name).with_name("other.md"))
    before = read_tree(inputs)
    with pytest.raises(InputError, match="--overwrite"):
        invoke(command)
    assert read_tree(inputs) == before
    invoke(f"{command} --overwrite")
    assert unrelated_file.read_text() == USER_TEXT
    if not command.startswith("init"):
        assert user_file.read_bytes() != USER_TEXT.encode()


def test_previous_output_is_replaced_unless_the_user_edited_it(inputs):
    invoke("convert scenes out")
    (inputs / "scenes/labelTxt/a.txt").write_text(LABEL * 2)
    invoke("convert scenes out")
    assert (inputs / "out/labelTxt/a.txt").read_text() == LABEL * 2
    (inputs / "out/labelTxt/a.txt").write_text(LABEL * 3)
    with pytest.raises(InputError, match=r"a\.txt would be overwritten"):
        invoke("convert scenes out")
    assert (inputs / "out/labelTxt/a.txt").read_text() == LABEL * 3


@pytest.mark.parametrize(
    "command",
    [
        "tile scenes scenes --loose",
        "tile rasters rasters --loose",
        "convert scenes scenes",
        "merge tiles tiles",
        "export model.safetensors model.safetensors",
    ],
)
@pytest.mark.parametrize("option", ["", "--overwrite"])
def test_inputs_are_never_written_to(command, option, inputs):
    before = read_tree(inputs)
    with pytest.raises(InputError):
        invoke(f"{command} {option}")
    assert read_tree(inputs) == before


def test_reused_directory_loses_only_unedited_outputs_of_the_previous_call(inputs):
    for name in ("plane", "car"):
        shutil.copy("tiles/Task1_ship.txt", f"tiles/Task1_{name}.txt")
    invoke("merge tiles out")
    write_user_file(inputs / "out/Task1_car.txt")
    for name in ("plane", "car"):
        (inputs / f"tiles/Task1_{name}.txt").unlink()
    invoke("merge tiles out")
    assert sorted(path.name for path in (inputs / "out").iterdir()) == ["Task1_car.txt", "Task1_ship.txt"]


@pytest.mark.parametrize(
    ("setting", "name"),
    [("data.source", "data/tiles"), ("data.source", "results"), ("train.start_from", "results/model.safetensors")],
)
def test_init_refuses_an_input_that_is_a_stage_output_even_with_overwrite(setting, name, inputs):
    write_user_file(inputs / "results/model.safetensors")
    write_scene(inputs / "data/tiles", "a", LABEL)
    for option in ("", "--overwrite"):
        with pytest.raises(InputError, match=f"{setting} overlaps"):
            invoke(f"init . --set {setting}={name} {option}")


def test_pipeline_keeps_user_files_in_its_output_directories(tmp_path):
    init_workspace(tmp_path, FEW_SCENES, "train.steps=2", "train.validations=0")
    directories = "data/raw", "data/tiles", "results/data", "results/detections", "results/submission", "results/report"
    user_files = [write_user_file(tmp_path / name / "notes.md") for name in (*directories, "runs/predicted")]
    without_environment = {"PATH": os.defpath}
    rotdet = shutil.which("rotdet", path=create_user_environment()["PATH"])
    run_command(rotdet, "repro", cwd=tmp_path, variables=without_environment)
    assert [path.read_text() for path in user_files] == [USER_TEXT] * len(user_files)

    for stage, name in [
        ("download", "data/raw/train/labelTxt/train0000.txt"),
        ("convert", "results/data/report.md"),
        ("train", "results/model.safetensors"),
        ("report", "results/report/report.md"),
    ]:
        original = (tmp_path / name).read_bytes()
        edited = write_user_file(tmp_path / name)
        with pytest.raises(InputError, match="--overwrite"):
            invoke(f"{stage} --params {tmp_path}/params.yaml")
        assert edited.read_text() == USER_TEXT
        edited.write_bytes(original)

    weights, params = (tmp_path / "results/model.safetensors").read_bytes(), tmp_path / "params.yaml"
    params.write_text(params.read_text().replace("start_from: null", "start_from: results/model.safetensors"))
    assert "train.start_from overlaps" in run_command("dvc", "repro", cwd=tmp_path, expect_failure=True).stderr
    assert (tmp_path / "results/model.safetensors").read_bytes() == weights


def kill_when(condition, command, signal_number=signal.SIGKILL):
    with subprocess.Popen(command, env=create_user_environment(), stderr=subprocess.DEVNULL) as process:
        while not condition():
            assert process.poll() is None, "the command ended before it could be interrupted"
            time.sleep(0.001)
        process.send_signal(signal_number)


@pytest.mark.parametrize("command", ["tile scenes out", "export model.safetensors out/model.onnx"])
def test_rerun_removes_partial_files_of_a_killed_command(command, inputs):
    write_scene(inputs / "scenes", "large", LABEL, (3000, 3000))
    kill_when(lambda: list(inputs.glob("out/.*.partial")), ["rotdet", *command.split()])
    assert list(inputs.glob("out/.*.partial"))
    run_command("rotdet", *command.split())
    assert not list(inputs.rglob("*.partial"))


def test_partial_file_of_a_running_writer_is_kept(tmp_path):
    from rotdet.utils.atomic import atomic_file

    with atomic_file(tmp_path / "first") as file:
        script = "from rotdet.utils.atomic import *; write_atomically(Path('second'), '')"
        run_command(sys.executable, "-c", script, cwd=tmp_path)
        file.write(b"whole")
    assert (tmp_path / "first").read_bytes() == b"whole"


OPEN_TRACKER = """
from pathlib import Path
from rotdet.config.params import Params
from rotdet.pipeline.tracking.tracker import Tracker
from rotdet.api.workspace import Workspace
Tracker(Workspace(Path(), Params()), "identity")
"""


def count_tables(path):
    try:
        with sqlite3.connect(f"file:{path}?mode=ro", uri=True) as connection:
            return connection.execute("SELECT count(*) FROM sqlite_master WHERE type = 'table'").fetchone()[0]
    except sqlite3.Error:
        return 0


def test_tracking_works_after_an_interrupted_creation_of_its_database(tmp_path, monkeypatch):
    """The half-migrated file is also copied to the final location, as earlier releases left it."""
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, "-c", OPEN_TRACKER]
    kill_when(lambda: any(count_tables(path) > 12 for path in tmp_path.rglob("mlflow.db")), command)
    (interrupted,) = tmp_path.rglob("mlflow.db")
    assert interrupted.parent != tmp_path
    shutil.copy(interrupted, tmp_path)
    run_command(*command)
    assert not list(tmp_path.glob(".*.partial"))
