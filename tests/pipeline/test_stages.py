"""The stages' commands, called individually without DVC. They raise if their inputs are stale."""

import json
import shutil

import pytest
from helpers import write_scene
from workspaces import init_workspace, invoke

from rotdet.api.runs import Run
from rotdet.api.workspace import Workspace
from rotdet.config.params import load_params
from rotdet.pipeline.reports.formatting import create_plot, save_plot
from rotdet.pipeline.sweeps.plan import Plan
from rotdet.pipeline.sweeps.trial import TrialJob
from rotdet.pipeline.tracking.tracker import Tracker
from rotdet.utils.errors import InputError

LABEL = "10 10 50 10 50 30 10 30 vehicle 0\n"


def run_stages(*commands):
    for command in commands:
        invoke(command)


def read_metrics(workspace):
    return json.loads(workspace.metrics.read_text())


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """The current directory, with tiles of a data set that has labelled train, val and test splits."""
    for seed, name in enumerate(["train/a", "train/b", "val/c", "test/d", "test/e"]):
        write_scene((tmp_path / "scenes" / name).parent, name[-1], LABEL, (96, 96), seed)
    settings = "tile={size: 96, gap: 32}", "train.steps=2", "train.validations=2", "predict.score=0.001"
    root = init_workspace(tmp_path / "work", f"data.source={tmp_path / 'scenes'}", *settings, "augment.photometric={}")
    monkeypatch.chdir(root)
    run_stages("download", "convert", "tile")
    return Workspace(root, load_params(root / "params.yaml"))


def test_labelled_test_split_is_scored_by_default_except_in_a_search(workspace, capsys):
    run_stages("train", "predict", "evaluate")
    metrics = read_metrics(workspace)
    assert (metrics["splits"], metrics["scenes"], metrics["scored_on_validation_scenes"]) == (["test"], 2, False)
    assert "validation score" not in capsys.readouterr().out
    run_stages("predict --set splits.score=[val]", "evaluate --set splits.score=[val]")
    assert read_metrics(workspace)["scenes"] == 1 and "a validation score" in capsys.readouterr().out
    for text, splits in [("seeds: [0]", ("test",)), ("search: {train.lr: {choice: [1, 2]}}", ("val",))]:
        (path := workspace.root / "sweep.yaml").write_text(text)
        assert Plan(path, workspace, {}, {}).scored_splits == splits


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        (["train --set tile.size=128"], "tile.size is 128, but `rotdet tile` ran with 96"),
        (["tile --set splits.train=[train,val]", "train"], r"splits.train is \['train'\], but `rotdet tile` ran"),
        (["tile --set data.val_fraction=0.5"], "but `rotdet convert` ran with 0.2"),
        (["train", "predict", "evaluate --set splits.score=[val]"], "but `rotdet predict` ran with None"),
        (["train", "predict --set train.lr=1"], "train.lr is 1.0, but `rotdet train` ran"),
        (
            ["train", "predict", "train --set train.steps=1", "evaluate"],
            "`rotdet train` has run since `rotdet predict`",
        ),
    ],
)
def test_stage_raises_for_inputs_produced_with_other_settings(commands, message, workspace):
    run_stages(*commands[:-1])
    with pytest.raises(InputError, match=message):
        invoke(commands[-1])


def test_tiles_cannot_change_during_a_run(workspace):
    run = Run.from_workspace(workspace)
    with workspace.lock_data(), pytest.raises(InputError, match="another command is using"):
        invoke("tile --size 128")
    invoke("tile --size 128")
    with pytest.raises(InputError, match="changed after the run"):
        run.initialize()


def test_editing_a_scene_in_place_invalidates_stored_scores(workspace):
    def get_keys():
        run = Run.from_workspace(workspace)
        return run.identity, TrialJob(run, ("test",)).key

    keys = [get_keys()]
    for split, name in [("test", "d"), ("val", "c")]:
        size = (workspace.source / split / f"images/{name}.png").stat().st_size
        write_scene(workspace.source / split, name, LABEL, (96, 96), seed=9 + len(keys))
        assert (workspace.source / split / f"images/{name}.png").stat().st_size == size
        keys.append(get_keys())
    assert keys[0][0] == keys[1][0] != keys[2][0] and len({key for _, key in keys}) == 3


def test_detections_use_the_model_class_names_and_replace_earlier_files(workspace):
    run_stages("train", "predict")
    expected = (workspace.detections / "Task1_vehicle.txt").read_text()
    (workspace.source / "train/labelTxt/a.txt").write_text(LABEL + LABEL.replace("vehicle", "plane"))
    run_stages("convert", "tile", "predict")
    assert expected and {path.name: path.read_text() for path in workspace.detections.iterdir()} == {
        "Task1_vehicle.txt": expected
    }
    run_stages("train", "predict")
    assert len(list(workspace.detections.iterdir())) == 2
    shutil.copy(workspace.source / "train/labelTxt/b.txt", workspace.source / "train/labelTxt/a.txt")
    run_stages("convert", "tile", "train", "predict")
    assert [path.name for path in workspace.detections.iterdir()] == ["Task1_vehicle.txt"]


def test_similar_class_names_stay_separate_metrics_in_mlflow(workspace):
    tracker = Tracker(workspace, "identity")
    tracker.log_results({"ap/boat <10m": 0.25, "ap/boat >10m": 0.75, "ap/船": 0.5})
    assert sorted(tracker.client.get_run(tracker.run_id).data.metrics.values()) == [0.25, 0.5, 0.75]


def test_legend_shows_every_name(tmp_path):
    def draw_legend(*names):
        return save_plot(create_plot("x", "y", ""), tmp_path / "a.png", [(name, "red") for name in names]).read_bytes()

    for first, second in [("_other", "_another"), ("船", "車")]:
        assert draw_legend(first) != draw_legend(second)
    names = [f"class {index}" for index in range(200)]
    assert draw_legend(*names) != draw_legend(*names[:-1], "another")
