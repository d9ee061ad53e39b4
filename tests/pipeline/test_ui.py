import socket
import subprocess

import requests
from helpers import create_user_environment, run_command
from workspaces import init_workspace


def test_ui_serves_the_workspace_on_the_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    workspace = init_workspace(tmp_path / "work")
    command = "rotdet", "ui", "--port", str(port), "--params", workspace / "params.yaml"
    environment = create_user_environment() | {"BROWSER": "echo opened %s"}
    with subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as server:
        try:
            assert any("MLflow is at" in line for line in server.stderr)
            assert requests.get(f"http://127.0.0.1:{port}/health", timeout=60).ok
        finally:
            server.terminate()
        output = server.communicate()[0]
    assert f"opened http://127.0.0.1:{port}" in output
    assert (workspace / "mlflow.db").exists()


def test_ui_opens_a_tracking_server_unless_no_browser_is_given(tmp_path):
    workspace = init_workspace(tmp_path, "run.tracking_uri=http://127.0.0.1:9")
    options = {"cwd": workspace, "variables": {"BROWSER": "echo opened %s"}}
    outputs = [run_command("rotdet", "ui", option, **options).stdout for option in ("--browser", "--no-browser")]
    assert outputs == ["opened http://127.0.0.1:9\n", ""]
