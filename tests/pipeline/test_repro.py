"""The whole pipeline, through the real DVC, Ray and MLflow, on a few small scenes."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import time
import zipfile
from functools import partial

import pytest
from helpers import create_user_environment, run_command, write_scene
from workspaces import CPU_COUNT, FEW_SCENES, init_workspace, list_executed_stages, list_mlflow_runs, read_tree

from rotdet.models.weights import Weights


def can_trace():
    return (
        all(map(shutil.which, ["strace", "unshare", "ip"]))
        and subprocess.run(["unshare", "-n", "strace", "true"], capture_output=True).returncode == 0
    )


@pytest.fixture(scope="module")
def finished_workspace(tmp_path_factory):
    """A workspace after its first run. If the system allows, that run had only loopback, and was traced."""
    directory = tmp_path_factory.mktemp("repro")
    (directory / "home").mkdir()
    workspace = init_workspace(
        directory / "my workspace",
        FEW_SCENES,
        "train.steps=20",
        "train.validations=2",
        "splits.predict=[test]",
        "train.micro_batch=2",
        f"run.workers={min(2, CPU_COUNT)}",
    )
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-e",
        "trace=bind,listen,connect,sendto,sendmmsg",
        "-e",
        "signal=none",
        "-o",
        directory / "trace",
    ]
    prefix = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *trace] if can_trace() else []
    # Another cluster has left its address on this machine.
    (directory / "ray").mkdir()
    (directory / "ray/ray_current_cluster").write_text("127.0.0.9:9")
    other_cluster = {"RAY_TMPDIR": str(directory)}
    assert (
        len(
            list_executed_stages(
                run_command(*prefix, "dvc", "repro", cwd=workspace, home=directory / "home", variables=other_cluster)
            )
        )
        == 7
    )
    before = read_tree(workspace)
    yield workspace
    assert read_tree(workspace) == before, "a test changed the shared workspace"


@pytest.fixture
def workspace_copy(finished_workspace, tmp_path):
    """A copy for tests that write. MLflow's database is excluded, since it holds the original's paths."""
    return shutil.copytree(finished_workspace, tmp_path / "copy", symlinks=True, ignore=shutil.ignore_patterns("ml*"))


def test_pipeline_uses_only_loopback_and_writes_no_ray_files_to_home(finished_workspace):
    assert not [path for path in (finished_workspace.parent / "home").iterdir() if "ray" in path.name]
    if not (finished_workspace.parent / "trace").exists():
        pytest.skip("needs strace, and the right to make a network namespace")
    calls = [line for line in (finished_workspace.parent / "trace").read_text().splitlines() if "AF_INET" in line]
    assert len(calls) > 10 and not [line for line in calls if "127.0.0.9" in line]
    assert [line for line in calls if not re.search(r'"(127\.[\d.]+|::1|::ffff:127\.[\d.]+)"', line)] == []


def test_results_are_written_and_logged_to_mlflow(workspace_copy, finished_workspace):
    metrics = json.loads((finished_workspace / "results/metrics.json").read_text())
    assert metrics["scenes"] == 2 and not metrics["scored_on_training_scenes"] and len(metrics["classes"]) == 4
    assert "a validation score" in (finished_workspace / "results/report/report.md").read_text()
    assert len(zipfile.ZipFile(finished_workspace / "results/submission/test.zip").namelist()) == 4
    assert (finished_workspace / "results/data/sample-1.jpg").exists()
    assert "ship" in (finished_workspace / "results/data/report.md").read_text()
    assert Weights.load(finished_workspace / "results/model.safetensors").metadata.thresholds == tuple(
        [pytest.approx(row["f1_score_threshold"]) for row in metrics["classes"].values()]
    )
    assert "results/metrics.json" in run_command("dvc", "metrics", "show", cwd=workspace_copy).stdout
    assert "index.html" in run_command("dvc", "plots", "show", cwd=workspace_copy).stdout

    shutil.copy(finished_workspace / "mlflow.db", workspace_copy)
    client, (mlflow_run, *_) = list_mlflow_runs(workspace_copy)
    data, run_id = mlflow_run.data, mlflow_run.info.run_id
    assert (mlflow_run.info.status, data.params["train.steps"], data.metrics["map"]) == (
        "FINISHED",
        "20",
        metrics["map"],
    )
    assert data.metrics["val_map"] == pytest.approx(metrics["map"], abs=1e-3)
    assert {"ap/ship", "loss_odm_cls", "tiles_per_second"} <= data.metrics.keys()
    assert len(data.tags["mlflow.source.git.commit"]) == 40 and len(data.tags["data_hash"]) == 64
    assert {"model.safetensors", "precision_recall.png", "detections-01.jpg"} <= {
        file.path for file in client.list_artifacts(run_id)
    }


def test_predict_command_reproduces_the_scored_detections(finished_workspace, tmp_path):
    run_command(
        "rotdet",
        "predict",
        finished_workspace / "results/model.safetensors",
        finished_workspace / "data/raw/val",
        "--out",
        tmp_path,
    )
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        path.name: path.read_text() for path in (finished_workspace / "results/detections").iterdir()
    }


def test_only_affected_stages_run_again(workspace_copy):
    assert list_executed_stages(run_command("dvc", "repro", cwd=workspace_copy)) == []
    params = workspace_copy / "params.yaml"
    params.write_text(re.sub(r"\blr: .*", "lr: 0.001", params.read_text()).replace("workers: 2", "workers: 1"))
    process = run_command("dvc", "repro", cwd=workspace_copy)
    stages = list_executed_stages(process)
    assert stages[:2] == ["train", "predict"] and stages[-1] == "report" and "resuming from" not in process.stderr
    assert [mlflow_run.data.params["train.lr"] for mlflow_run in list_mlflow_runs(workspace_copy)[1]] == ["0.001"]


def test_dvc_detects_changes_in_linked_directories_and_start_from(finished_workspace, tmp_path):
    label, start_from = "10 10 50 10 50 30 10 30 ship 0\n", tmp_path / "initial.safetensors"
    write_scene(tmp_path / "scenes/train", "a", label, (96, 96))
    write_scene(tmp_path / "elsewhere", "b", label, (96, 96), seed=1)
    (tmp_path / "scenes/val").symlink_to(tmp_path / "elsewhere")
    shutil.copy(finished_workspace / "results/model.safetensors", start_from)
    settings = f"data.source={tmp_path / 'scenes'}", f"train.start_from={start_from}", "train.steps=1"
    workspace = init_workspace(tmp_path / "work", *settings)

    def train():
        stages = list_executed_stages(run_command("dvc", "repro", "train", cwd=workspace))
        return stages, json.loads((workspace / "results/run.json").read_text())["identity"]

    first_identity = train()[1]
    assert train() == (["download"], first_identity)
    write_scene(tmp_path / "elsewhere", "b", label, (96, 96), seed=2)
    second_identity = train()[1]
    shutil.copy(workspace / "results/model.safetensors", start_from)
    stages, third_identity = train()
    assert stages == ["download", "train"] and len({first_identity, second_identity, third_identity}) == 3
    (workspace / "dvc.yaml").write_text((workspace / "dvc.yaml").read_text().replace("changed: true", "changed: false"))
    assert "always_changed: true" in run_command("dvc", "repro", "--force", cwd=workspace, expect_failure=True).stderr


def test_interrupted_run_resumes_and_is_marked_as_scored_on_training_scenes(tmp_path):
    label = "10 10 50 10 50 30 10 30 =Tür<b>(1) 0\n"
    for name in ("a", "b"):
        write_scene(tmp_path / "scenes", name, label, (96, 96))
    settings = [
        "data.val_fraction=0",
        "splits.predict=[]",
        "tile={size: 96, gap: 32}",
        "train.steps=80",
        "run.checkpoint_minutes=0",
    ]
    workspace = init_workspace(
        tmp_path / "work", f"data.source={tmp_path / 'scenes'}", *settings, recipe="redet-quickstart"
    )
    enable_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background shell job ignores it
    options = {"env": create_user_environment(), "start_new_session": True, "preexec_fn": enable_ctrl_c}
    with subprocess.Popen(["dvc", "repro"], cwd=workspace, **options) as first:
        while first.poll() is None and not list(workspace.glob("runs/*/checkpoints/step-*2?.safetensors")):
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGINT)
    assert first.returncode and list_mlflow_runs(workspace)[1][0].info.status == "KILLED"

    process = run_command("dvc", "repro", cwd=workspace)
    assert list_executed_stages(process)[0] == "train" and "resuming from step" in process.stderr
    client, (mlflow_run,) = list_mlflow_runs(workspace)
    assert sorted(row.step for row in client.get_metric_history(mlflow_run.info.run_id, "loss")) == list(
        range(10, 81, 10)
    )
    assert mlflow_run.data.tags["scored_on_training_scenes"] == "True"
    for text in (
        process.stdout,
        *((workspace / "results" / name).read_text() for name in ("report/report.md", "plots/ap.csv")),
    ):
        assert "a check of fit" in text
    assert "<b>" not in (workspace / "results/report/report.md").read_text()

    write_scene(tmp_path / "scenes", "c", f"{label}1 2 3\n")
    assert re.search(r"error: .*c\.txt:2: ", run_command("dvc", "repro", cwd=workspace, expect_failure=True).stderr)


def test_dvc_experiment_can_change_tile_settings(workspace_copy):
    process = run_command(
        "dvc", "exp", "run", "-S", "tile.gap=64", "-S", "run.workers=1", "--name", "narrow", cwd=workspace_copy
    )
    assert list_executed_stages(process)[:3] == ["convert", "tile", "train"]
    (row,) = (
        row
        for row in csv.DictReader(run_command("dvc", "exp", "show", "--csv", cwd=workspace_copy).stdout.splitlines())
        if row["Experiment"] == "narrow"
    )
    assert row["tile.gap"] == "64" and float(row["map"]) >= 0
