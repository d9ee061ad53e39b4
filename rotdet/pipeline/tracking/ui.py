"""Opens MLflow's web pages for a workspace."""

import os
import signal
import socket
import subprocess
import sys
import time
import webbrowser

from rotdet.api.workspace import Workspace
from rotdet.pipeline.tracking.tracker import prepare_store
from rotdet.utils.errors import InputError
from rotdet.utils.logging import log_message


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def serve_ui(workspace: Workspace, port: int, browser: bool) -> None:
    """Serve on loopback until interrupted. With a tracking server, only open its address."""
    uri = prepare_store(workspace)
    if uri.startswith("http"):
        log_message("the runs are on the tracking server that run.tracking_uri or MLFLOW_TRACKING_URI names")
        if browser:
            webbrowser.open(uri)
        return
    if _is_listening(port):
        raise InputError(f"port {port} is in use; choose another with --port")
    address = f"http://127.0.0.1:{port}"
    # The store goes through the environment, where other users cannot read a password in it.
    environment = os.environ | {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    with subprocess.Popen(command, env=environment, cwd=workspace.root) as server:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            while server.poll() is None and not _is_listening(port):
                time.sleep(0.2)
            if server.poll() is not None:
                raise InputError("MLflow's server did not start; its messages are above")
            log_message(f"MLflow is at {address}; Ctrl-C stops it")
            if browser:
                webbrowser.open(address)
            server.wait()
        finally:
            server.terminate()
