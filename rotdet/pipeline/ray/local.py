"""A Ray on this machine that listens on loopback only, contacts nothing, and leaves nothing behind."""

import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path

from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError
from rotdet.utils.logging import log_message
from rotdet.utils.package import require_module
from rotdet.utils.parallel import get_cpu_count

# A head probes three cloud metadata addresses, unless its home directory holds this file.
NO_METADATA_PROBE = "ray_bootstrap_config.yaml"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_ENVIRONMENT = {
    # Without this, Ray finds its address through a socket toward a public DNS server, and listens there.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, any other busy process starves the training
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


@contextmanager
def start_local_ray(gpus: int, dashboard: bool = False) -> Iterator[Path]:
    """Run Ray for the duration of the block, and yield a temporary directory. Ray must not be imported yet."""
    if "ray" in sys.modules and os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        raise RuntimeError("Ray was imported before rotdet could keep it to loopback")
    os.environ.update(_ENVIRONMENT)
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray would store one in the user's home
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    import ray

    # Ray's sockets lie in this directory, and a socket's path must be short.
    temporary_directory = Path(
        tempfile.mkdtemp(prefix="rotdet-", dir=None if len(tempfile.gettempdir()) < 20 else "/tmp")
    )
    (temporary_directory / NO_METADATA_PROBE).write_text("{}")
    # Ray keeps its files here. Its helpers connect to the cluster that one of them names, and not to another one.
    os.environ["RAY_TMPDIR"] = str(temporary_directory)
    home = str(Path.home())
    os.environ["HOME"] = str(temporary_directory)
    keep_logs = False
    # Ray's processes inherit this, so a SIGTERM to the whole group leaves them time for a checkpoint.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        ray.init(
            address="local",
            num_cpus=get_cpu_count(),
            num_gpus=gpus,
            include_dashboard=dashboard,
            dashboard_port=0,
            object_store_memory=256 << 20,
            runtime_env={"env_vars": {"HOME": home}},
            logging_level=logging.ERROR,
            log_to_driver=False,
        )
        os.environ["HOME"] = home
        write_atomically(temporary_directory / "ray" / "ray_current_cluster", ray.get_runtime_context().gcs_address)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        yield temporary_directory
    except Exception as error:
        keep_logs = not isinstance(error, InputError | OSError)
        raise
    finally:
        os.environ["HOME"] = home
        ray.shutdown()
        if keep_logs:
            log_message(f"Ray's logs are in {temporary_directory}")
        else:
            shutil.rmtree(temporary_directory, ignore_errors=True)


def get_ray_command() -> list[str]:
    """Return the arguments that run this Python's ``ray`` command, which may not be on PATH."""
    require_module("ray", "a cluster")
    (script,) = entry_points(group="console_scripts", name="ray")
    return [sys.executable, "-m", script.module]
