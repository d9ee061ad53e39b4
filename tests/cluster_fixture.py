"""A cluster on one machine: each node has a private network namespace and disk. MLflow and S3 are real servers.

The test process must run in a separate network namespace, as under `make test-cluster`. That namespace holds the
bridge and the servers, and has no external route.
"""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import psutil
from helpers import ROOT

SERVER_ADDRESS, HEAD_ADDRESS = "10.77.0.1", "10.77.0.2"
TRACKING_URI, JOB_ENDPOINT = f"http://{SERVER_ADDRESS}:5000", f"http://{HEAD_ADDRESS}:8265"


def run_shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def wait_until(condition, timeout_seconds=240):
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {timeout_seconds} seconds"
        time.sleep(0.1)
    return result


def is_listening(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def kill_process_tree(pid, signal_number=signal.SIGKILL):
    """Send signal_number to a process that the tests started, and to its descendants."""
    with contextlib.suppress(psutil.NoSuchProcess):
        processes = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)


class LocalCluster:
    """Each node mounts a separate, empty tmpfs at ``node_directory``. Workspaces are created there."""

    def __init__(self, directory):
        self.directory, self.node_directory, self.secret = directory, directory / "p", secrets.token_hex(16)
        self.node_directory.mkdir()
        self.processes, self.nodes = [], {}
        self.variables = {
            "AWS_ACCESS_KEY_ID": "rotdet",
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_ENDPOINT_URL": f"http://{SERVER_ADDRESS}:8333",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "ROTDET_CACHE": str(self.node_directory / "cache"),
        }

    def start(self):
        run_shell("ip link set lo up; ip link add hub type bridge")
        run_shell(f"ip addr add {SERVER_ADDRESS}/24 dev hub; ip link set hub up")
        # The nodes' Python has rotdet's dependencies but not rotdet, which must come with the job.
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", self.directory / "python"], check=True)
        packages = next(self.directory.glob("python/lib/*/site-packages"))
        (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        self.start_s3()
        self.start_tracking()
        self.start_node(HEAD_ADDRESS, "--head", "--dashboard-host", HEAD_ADDRESS)
        wait_until(lambda: is_listening(HEAD_ADDRESS, 8265))
        self.add_node()

    def stop(self):
        for process in self.processes:
            if process.poll() is None:
                kill_process_tree(process.pid)
                process.wait()

    def spawn(self, name, *command, **variables):
        with (self.directory / f"{name}.log").open("a") as log:
            process = subprocess.Popen(
                list(map(str, command)), env=os.environ | variables, stdout=log, stderr=log, cwd=self.directory
            )
        self.processes.append(process)
        return process

    def start_s3(self):
        keys = [{"accessKey": "rotdet", "secretKey": self.secret}]
        users = {"identities": [{"name": "rotdet", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}]}
        (self.directory / "s3.json").write_text(json.dumps(users))
        (self.directory / "s3").mkdir()
        options = f"-dir=s3 -ip={SERVER_ADDRESS} -s3 -s3.config=s3.json -master.volumeSizeLimitMB=256 -volume.max=100"
        self.spawn("s3", "weed", "server", *options.split(), "-master.telemetry=false")
        wait_until(lambda: is_listening(SERVER_ADDRESS, 8333))

    def start_tracking(self):
        options = f"--host {SERVER_ADDRESS} --workers 1 --backend-store-uri sqlite:///mlflow.db"
        options += " --artifacts-destination artifacts"
        variables = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
        self.tracking_server = self.spawn(
            "mlflow", sys.executable, "-m", "mlflow", "server", *options.split(), **variables
        )
        wait_until(lambda: is_listening(SERVER_ADDRESS, 5000))

    def add_node(self):
        self.start_node(f"10.77.0.{len(self.nodes) + 2}", "--address", f"{HEAD_ADDRESS}:6379")

    def start_node(self, address, *options):
        launcher = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from rotdet.cli import main; main()"
        script = f"""
            mount -t tmpfs none {self.node_directory}
            until ip link show wire >/dev/null 2>&1; do sleep 0.1; done
            ip link set lo up; ip addr add {address}/24 dev wire; ip link set wire up
            exec "$@"
        """
        node = self.nodes[address] = self.spawn(
            address,
            *(
                "unshare",
                "--net",
                "--mount",
                "sh",
                "-ec",
                script,
                "sh",
                self.directory / "python/bin/python",
                "-c",
                launcher,
            ),
            *(
                "cluster",
                "node",
                "--num-cpus=1",
                "--object-store-memory=100000000",
                "--node-ip-address",
                address,
                *options,
            ),
            **self.variables
            | dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(self.node_directory))
            | {"PAUSE": "0.04"},
        )
        wait_until(lambda: Path(f"/proc/{node.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink())
        link = f"node{len(self.nodes)}"
        run_shell(f"ip link add {link} type veth peer name wire netns {node.pid}; ip link set {link} master hub up")
        wait_until(lambda: "Ray runtime started" in (self.directory / f"{address}.log").read_text())

    @property
    def newest_node(self):
        return list(self.nodes.values())[-1]

    def find_process(self, node, text):
        """Return the process on node whose command line contains text, or None."""
        for process in psutil.Process(node.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if text in " ".join(process.cmdline()):
                    return process
        return None

    def get_node_directory(self, node):
        """Return the path at which this process can read node's ``node_directory``."""
        return Path(f"/proc/{node.pid}/root") / self.node_directory.relative_to("/")
