"""Sweeps on a real local Ray, with the real Optuna and MLflow."""

import csv
import json
import os
import shutil
import signal
import subprocess
import time

import pytest
from helpers import ROOT, create_user_environment, run_command
from workspaces import CPU_COUNT, FEW_SCENES, init_workspace, invoke, list_mlflow_runs, needs_ray, needs_two_cores

from rotdet.config.params import load_params

pytestmark = needs_ray
SPECIAL_CHARACTER_NAME = "=1+1<b>_%"
VARIANTS = f"""
seeds: [0, 1]
variants:
  plain:
  "{SPECIAL_CHARACTER_NAME}": {{model.box_loss: "example:linear_iou_loss", model.box_loss_args: {{weight: 2}}}}
"""
FAILING_VARIANT = '  broken: {model.box_loss: "broken:loss"}\n'


@pytest.fixture
def workspace(tmp_path):
    init_workspace(
        tmp_path,
        FEW_SCENES,
        "train.steps=40",
        "run.checkpoint_minutes=7",
        "tile={size: 128, gap: 64, predict_size: 300}",
        "train.validations=2",
        "train.warmup_steps=5",
        "splits.validate=[train]",
        "augment.photometric={}",
    )
    shutil.copy(ROOT / "plugins/example.py", tmp_path / "plugins")
    (tmp_path / "plugins/broken.py").write_text("def loss(boxes, targets):\n    raise ValueError('invalid loss')\n")
    return tmp_path


def read_trials(workspace):
    path = workspace / "runs/sweeps/s/sweep.json"
    return json.loads(path.read_text())["trials"] if path.exists() else []


def kill_driver_when(workspace, condition):
    """Start the sweep, and kill only its driver as soon as condition(trials) holds."""
    with subprocess.Popen(["rotdet", "sweep", "s.yaml"], cwd=workspace, env=create_user_environment()) as driver:
        while driver.poll() is None and not condition(read_trials(workspace)):
            time.sleep(0.05)
        os.kill(driver.pid, signal.SIGKILL)
    assert driver.returncode == -signal.SIGKILL


def get_weight_mtimes(workspace):
    return {path: path.stat().st_mtime_ns for path in workspace.glob("runs/*/model.safetensors")}


def test_killed_sweep_resumes_and_reports_an_added_failing_variant(workspace, capsys):
    (workspace / "s.yaml").write_text(VARIANTS)
    invoke(f"sweep {workspace}/s.yaml --dry-run --params {workspace}/params.yaml")
    assert "4 trials" in capsys.readouterr().out and not read_trials(workspace)
    kill_driver_when(workspace, lambda rows: {"finished", "running"} <= {row["status"] for row in rows})
    mtimes_before = get_weight_mtimes(workspace)
    invoke(f"report --params {workspace}/params.yaml")
    reports = workspace / "results/sweeps/s"
    assert 0 < len(mtimes_before) < 4 and "Unfinished trials" in (reports / "report.md").read_text()

    (workspace / "s.yaml").write_text(VARIANTS + FAILING_VARIANT)
    assert "2 of 6 trials failed" in run_command("rotdet", "sweep", "s.yaml", cwd=workspace, expect_failure=True).stderr
    assert len(get_weight_mtimes(workspace)) == 4 and mtimes_before.items() <= get_weight_mtimes(workspace).items()
    for weights in get_weight_mtimes(workspace):
        assert list(weights.parent.rglob("*.safetensors")) == [weights]

    page, rows = (reports / "report.md").read_text(), list(csv.DictReader((reports / "report.csv").open()))
    assert r"ValueError: invalid loss (broken.py:2)" in page and r"=1+1\<b\>\_%" in page and "<b>" not in page
    assert r"{=1+1\textless{}b\textgreater{}\_\%}" in (reports / "report.tex").read_text()
    assert [(row["variant"], row["seeds"]) for row in rows] == [
        ("plain", "2"),
        (f"'{SPECIAL_CHARACTER_NAME}", "2"),
        ("broken", "0"),
    ]
    assert float(rows[0]["gflops"]) > 0.1 and float(rows[0]["latency_ms"]) > 0 and rows[1]["low_95"]
    best = load_params(reports / "params.yaml")
    assert (best.train.steps, best.run) == (40, load_params(workspace / "params.yaml").run)

    client, (parent, *children) = list_mlflow_runs(workspace)
    assert {child.data.tags["mlflow.parentRunId"] for child in children} == {parent.info.run_id}
    assert sorted((child.info.run_name, child.info.status) for child in children) == [
        (f"{name}, seed {seed}", "FAILED" if name == "broken" else "FINISHED")
        for name in (SPECIAL_CHARACTER_NAME, "broken", "plain")
        for seed in (0, 1)
    ]
    for child in children:
        steps = sorted(row.step for row in client.get_metric_history(child.info.run_id, "loss"))
        assert steps == ([] if child.data.params["variant"] == "broken" else [10, 20, 30, 40])
    assert parent.info.status == "FAILED" and "report.md" in {
        file.path for file in client.list_artifacts(parent.info.run_id)
    }


SEARCH = """
set: {train: {steps: 120, micro_batch: 1, batch_size: 2, schedule: constant}, model.nearest_anchors: 8}
search:
  train.lr: {choice: [1e-9, 3e-3]}
  train.weight_decay: {log_uniform: [1e-4, 1e-2]}
budget: {trials: 3}
seeds: 1
"""


@needs_two_cores
def test_asha_stops_a_trial_and_frees_its_workers_and_killed_search_resumes(workspace):
    """The loss does not decrease at a learning rate of 1e-9. With this seed, the second of three trials has it."""
    (workspace / "s.yaml").write_text(f"{SEARCH}resources: {{workers: 2, cpus: {CPU_COUNT // 2}}}")
    kill_driver_when(workspace, lambda rows: len(rows) == 3 and rows[2]["losses"])
    proposed = [trial["variant"] for trial in read_trials(workspace)]
    (workspace / "s.yaml").write_text(f"{SEARCH}resources: {{cpus: 1}}")
    run_command("rotdet", "sweep", "s.yaml", cwd=workspace)
    assert [trial["variant"] for trial in read_trials(workspace)] == proposed
    converging, stopped, resumed = read_trials(workspace)
    assert (converging["varied"]["train.lr"], converging["status"]) == (3e-3, "finished")
    assert (stopped["varied"]["train.lr"], stopped["status"], stopped["losses"][-1][0]) == (1e-9, "stopped", 60)
    assert resumed["status"] in ("finished", "stopped")
    assert "RUNNING" not in [mlflow_run.info.status for mlflow_run in list_mlflow_runs(workspace)[1]]
