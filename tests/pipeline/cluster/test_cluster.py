"""Jobs on two nodes with no shared directory, and their recovery from faults."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import fsspec
import psutil
import pytest
import requests
import torch
from cluster_fixture import HEAD_ADDRESS, JOB_ENDPOINT, TRACKING_URI, LocalCluster, kill_process_tree, wait_until
from helpers import REAL_DATA, create_user_environment, needs_real_data, run_command, write_scene
from safetensors.torch import load_file
from workspaces import FEW_SCENES, init_workspace, list_executed_stages

from rotdet.config.params import load_params
from rotdet.models.initialization import build_initial_model
from rotdet.pipeline.tracking.tracker import MlflowClient

pytestmark = pytest.mark.cluster
SUBMIT = "rotdet", "cluster", "submit", "--address", JOB_ENDPOINT
SMALL_SETTINGS = "train.batch_size=2", "train.micro_batch=1", "tile={size: 128, gap: 32}", "augment.photometric={}"
# A delay, on the nodes only, makes a small run last long enough to inject faults.
SLOW_LOSS = """import os, time
def loss(boxes, targets):
    time.sleep(float(os.environ.get("PAUSE", 0)))
    return (boxes - targets)[:, :4].abs().sum(dim=1) / 50
"""


@pytest.fixture(scope="module")
def cluster():
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.geteuid() or not shutil.which("weed"):
        pytest.skip("needs root, SeaweedFS's weed on PATH, and a network namespace of its own: `make test-cluster`")
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp") as directory, pytest.MonkeyPatch.context() as patch:
        cluster = LocalCluster(Path(directory))
        for name, value in cluster.variables.items():
            patch.setenv(name, value)
        try:
            cluster.start()
            fsspec.filesystem("s3").mkdir("bucket")
            yield cluster
        finally:
            cluster.stop()


def init_cluster_workspace(cluster, name, *settings, recipe="quickstart"):
    run_settings = (
        "run.workers=2",
        f"run.storage=s3://bucket/{name}",
        f"run.tracking_uri={TRACKING_URI}",
        f"run.experiment={name}",
    )
    return init_workspace(cluster.node_directory / name, *run_settings, *settings, recipe=recipe)


def submit_job(workspace, *command, expect_failure=False):
    token = {"RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"]}
    return run_command(*SUBMIT, "--", *command, cwd=workspace, expect_failure=expect_failure, variables=token)


def train_locally(workspace, workers):
    """Train with the same settings on this machine, without faults, and return the weights."""
    run_command("dvc", "repro", "tile", cwd=workspace)
    local = f"--set=run={{workers: {workers}, cpus: 1}}"
    run_command("rotdet", "train", local, cwd=workspace)
    return load_file(workspace / "results/model.safetensors")


def pull_weights(workspace):
    shutil.rmtree(workspace / "results", ignore_errors=True)
    run_command("rotdet", "cluster", "pull", cwd=workspace)
    return load_file(workspace / "results/model.safetensors")


def search_mlflow_runs(name, uri=TRACKING_URI):
    client = MlflowClient(uri)
    return client, client.search_runs([client.get_experiment_by_name(name).experiment_id])


def test_job_endpoint_requires_a_token(cluster):
    assert requests.get(f"{JOB_ENDPOINT}/api/jobs/", timeout=30).status_code == 401


@pytest.mark.parametrize("recipe", ["quickstart", "redet-quickstart"])
def test_two_nodes_match_one_worker_including_empty_tiles(cluster, recipe):
    for index in range(4):
        labels = "10 10 70 20 66 44 6 34 ship 0\n" * (index % 2)
        write_scene(cluster.node_directory / "scenes", f"s{index}", labels, (128, 128), index)
    settings = (
        "tile.background=1",
        "train.steps=10",
        "train.optimizer=sgd",
        "train.warmup_steps=0",
        "data.val_fraction=0",
    )
    workspace = init_cluster_workspace(
        cluster, recipe, f"data.source={cluster.node_directory / 'scenes'}", *SMALL_SETTINGS, *settings, recipe=recipe
    )
    submit_job(workspace, "dvc", "repro", "train")
    actual, expected = pull_weights(workspace), train_locally(workspace, workers=1)
    torch.manual_seed(0)
    initial_model = build_initial_model(load_params(workspace / "params.yaml").model, ["ship"])
    changes = {name: expected[name] - value.detach() for name, value in initial_model.named_parameters()}
    assert 0 < torch.cat([change.flatten() for change in changes.values()]).norm() < 1
    for name, change in changes.items():
        assert (actual[name] - expected[name]).norm() <= 1e-3 * change.norm(), name
    validations = [
        search_mlflow_runs(recipe)[1][0],
        search_mlflow_runs("rotdet", f"sqlite:///{workspace}/mlflow.db")[1][0],
    ]
    assert validations[0].data.metrics["val_map"] == pytest.approx(validations[1].data.metrics["val_map"], abs=1e-4)


@needs_real_data
def test_job_uploads_scenes_and_returns_weights_and_second_job_runs_no_stage(cluster):
    scenes = shutil.copytree(REAL_DATA / "dota-scenes", cluster.node_directory / "dota")
    workspace = init_cluster_workspace(
        cluster,
        "real",
        f"data.source={scenes}",
        "train.steps=20",
        "train.micro_batch=2",
        "train.validations=1",
        "predict.score=0.01",
        "data.val_fraction=0.4",
    )
    first = submit_job(workspace, "dvc", "repro")
    assert len(list_executed_stages(first)) == 7 and "on 2 x CPU" in first.stdout and "on 2 workers" in first.stdout
    fetched = {
        path: path.stat().st_mtime_ns
        for path in cluster.get_node_directory(cluster.newest_node).glob("cache/objects/?*")
    }
    second = submit_job(workspace, "dvc", "repro")
    assert list_executed_stages(second) == [] and "up to date" in second.stdout

    pull_weights(workspace)
    assert "results/model.safetensors" in (workspace / "dvc.lock").read_text()
    val_images = [
        path
        for path in (scenes / "images").iterdir()
        if path.stem in "".join(map(Path.read_text, workspace.glob("results/detections/*")))
    ]
    run_command(
        "rotdet", "predict", "results/model.safetensors", *val_images, "--out", "here", "--score", 0.01, cwd=workspace
    )
    counts = [
        sum(len(path.read_text().splitlines()) for path in (workspace / name).iterdir())
        for name in ("here", "results/detections")
    ]
    assert len(val_images) == 3 and counts[0] == pytest.approx(counts[1], rel=0.01) and counts[0]
    assert fsspec.filesystem("s3").find("bucket/real/dvc")

    (workspace / "s.yaml").write_text("set: {train.steps: 4}\nvariants: {plain: {model.arf: false}, full: }")
    assert "2 at a time" in submit_job(workspace, "rotdet", "sweep", "s.yaml").stdout
    pull_weights(workspace)
    assert "2 of 2 trials have finished" in (workspace / "results/sweeps/s/report.md").read_text()
    objects = {path: stamp for path, stamp in fetched.items() if not path.name.startswith("lock")}
    assert objects and all(path.stat().st_mtime_ns == stamp for path, stamp in objects.items())

    _, runs = search_mlflow_runs("real")
    texts = [first.stdout, first.stderr, *(str(mlflow_run.to_dictionary()) for mlflow_run in runs)]
    files = [
        *cluster.directory.glob("artifacts/**/*.*"),
        *workspace.glob("results/**/*.*"),
        *cluster.get_node_directory(cluster.nodes[HEAD_ADDRESS]).glob("ray/session_2*/logs/*.*"),
    ]
    texts += [path.read_text(errors="replace") for path in files if path.is_file()]
    assert len(files) > 20 and not [
        secret for secret in (cluster.secret, cluster.variables["RAY_AUTH_TOKEN"]) for text in texts if secret in text
    ]


def test_unreachable_storage_is_reported_before_training(cluster):
    workspace = init_cluster_workspace(
        cluster, "apart", FEW_SCENES, *SMALL_SETTINGS, f"run.storage={cluster.node_directory}/disk"
    )
    output = submit_job(workspace, "dvc", "repro", "train", expect_failure=True).stdout
    assert re.search(r"run.storage must be a location that every node reaches.*10\.77\.0\.3 cannot read", output)
    assert not re.search(r"^step \d+/", output, re.MULTILINE)


def test_run_recovers_from_every_fault_with_identical_weights(cluster):
    steps, s3, log = 700, fsspec.filesystem("s3", use_listings_cache=False), cluster.directory / "job.log"
    settings = f"train.steps={steps}", "run.checkpoint_minutes=0.02", "model.box_loss=slow:loss"
    workspace = init_cluster_workspace(cluster, "faults", FEW_SCENES, *SMALL_SETTINGS, *settings)
    (workspace / "plugins/slow.py").write_text(SLOW_LOSS)

    def list_checkpoints():
        return sorted(s3.glob("bucket/faults/runs/*/checkpoints/step-*"))

    def get_checkpoint_step():
        return int(re.findall(r"\d+", list_checkpoints()[-1])[-1]) if list_checkpoints() else 0

    def wait_until_progress(resume_count):
        wait_until(lambda: log.read_text().count("resuming from step") >= resume_count)
        reached = get_checkpoint_step()
        wait_until(lambda: get_checkpoint_step() > reached)

    def start_job():
        environment = create_user_environment() | {
            "RAY_AUTH_TOKEN": os.environ["RAY_AUTH_TOKEN"],
            "PYTHONUNBUFFERED": "1",
        }
        with log.open("a") as file:
            cluster.processes.append(
                subprocess.Popen(
                    [*SUBMIT, "--", "dvc", "repro", "train"], cwd=workspace, env=environment, stdout=file, stderr=file
                )
            )
        return cluster.processes[-1]

    job = start_job()
    wait_until_progress(0)
    cluster.find_process(cluster.newest_node, "RayTrainWorker").kill()
    wait_until_progress(1)
    kill_process_tree(cluster.newest_node.pid)
    cluster.add_node()
    wait_until_progress(2)
    cluster.newest_node.terminate()
    wait_until(lambda: "stopped with a checkpoint" in log.read_text())
    cluster.add_node()
    wait_until_progress(3)
    stopped_at = re.search(r"stopped with a checkpoint at step (\d+)", log.read_text())[1]
    assert f"resuming from step {stopped_at} " in log.read_text()

    cluster.find_process(cluster.nodes[HEAD_ADDRESS], "-m rotdet train").kill()
    assert job.wait(120)
    wait_until(lambda: not cluster.find_process(cluster.newest_node, "RayTrainWorker"))
    s3.pipe_file(list_checkpoints()[-1], s3.cat_file(list_checkpoints()[-1])[:-100])
    job = start_job()
    # A worker may have restarted on the terminating node, so the number of resumes is not deterministic here.
    wait_until(lambda: re.search("skipping a checkpoint.*resuming from step", log.read_text(), re.DOTALL))
    wait_until_progress(4)

    kill_process_tree(cluster.tracking_server.pid)
    reached = get_checkpoint_step()
    time.sleep(30)
    assert get_checkpoint_step() > reached + 50 or not list_checkpoints()
    cluster.start_tracking()
    assert job.wait(400) == 0, log.read_text()

    actual, expected = pull_weights(workspace), train_locally(workspace, workers=2)
    assert all(torch.equal(actual[name], expected[name]) for name in expected)
    curves = []
    for client, (mlflow_run,) in (
        search_mlflow_runs("faults"),
        search_mlflow_runs("rotdet", f"sqlite:///{workspace}/mlflow.db"),
    ):
        assert mlflow_run.info.status == "FINISHED"
        history = {key: client.get_metric_history(mlflow_run.info.run_id, key) for key in ("loss", "lr", "val_map")}
        curves.append({key: sorted((row.step, row.value) for row in rows) for key, rows in history.items()})
    assert curves[0] == curves[1] and {step for step, _ in curves[0]["loss"]} >= set(range(10, steps + 1, 10))


def test_local_run_recovers_from_kill_during_write_sigterm_and_full_disk(cluster):
    disk = cluster.node_directory / "small disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=40m", "none", disk], check=True)
    settings = "train.steps=120", "run.checkpoint_minutes=0", "run.cpus=1"
    workspace, other_workspace = (
        init_workspace(cluster.node_directory / name, FEW_SCENES, *SMALL_SETTINGS, *settings)
        for name in ("local", "other")
    )
    command = "rotdet", "train", f"--set=run.storage={disk}"
    for directory in (workspace, other_workspace):
        run_command("dvc", "repro", "tile", cwd=directory)

    def start_process(directory, *arguments):
        pipe = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True}
        cluster.processes.append(subprocess.Popen(arguments, cwd=directory, env=create_user_environment(), **pipe))
        return cluster.processes[-1]

    def list_checkpoints():
        return sorted(disk.glob("runs/*/checkpoints/step-*"))

    try:
        concurrent_process, first = (
            start_process(other_workspace, "rotdet", "train"),
            start_process(workspace, *command),
        )
        wait_until(lambda: len(list_checkpoints()) > 1)
        # One worker on one machine trains in the command's process, without Ray.
        worker, directory = psutil.Process(first.pid), list_checkpoints()[0].parent
        while worker.suspend() or time.sleep(0.002) or not list(directory.glob(".*.partial/content")):
            worker.resume()
            time.sleep(0.003)
        kill_process_tree(first.pid)
        assert concurrent_process.wait(240) == 0

        reached, second = (
            list_checkpoints()[-1],
            start_process(workspace, *command, "--set=run.workers=2", "--set=run.checkpoint_minutes=9"),
        )
        for line in second.stderr:
            if line.startswith("step "):
                os.killpg(second.pid, signal.SIGTERM)
                break
        stopped_at = int(re.search(r"stopped with a checkpoint at step (\d+)", second.stderr.read())[1])
        assert (
            second.wait()
            and list_checkpoints()[-1] > reached
            and list_checkpoints()[-1].stem == f"step-{stopped_at:09d}"
        )

        kept = {path: path.read_bytes() for path in list_checkpoints()}
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 4096))
        process = run_command(*command, "--set=run.workers=2", cwd=workspace, expect_failure=True)
        message = process.stderr.splitlines()[-1]
        assert re.fullmatch(r"error: .*step-\d+\.safetensors: No space left on device", message)
        assert {path: path.read_bytes() for path in directory.iterdir()} == kept
        (disk / "filler").unlink()
        run_command(*command, cwd=workspace)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    actual, expected = (
        load_file(directory / "results/model.safetensors") for directory in (workspace, other_workspace)
    )
    assert all(torch.equal(actual[name], expected[name]) for name in expected if "num_batches" not in name)
    client, (mlflow_run,) = search_mlflow_runs("rotdet", f"sqlite:///{workspace}/mlflow.db")
    assert sorted(row.step for row in client.get_metric_history(mlflow_run.info.run_id, "loss")) == list(
        range(10, 121, 10)
    )
    assert json.loads((workspace / "results/run.json").read_text())["mlflow_run_id"] == mlflow_run.info.run_id
