"""Runs DVC from this Python environment."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

from rotdet.data.sources.provider import SUBMISSION


def run_dvc(arguments: Sequence[str], directory: Path, stdout: TextIO | None = None) -> int:
    """Return DVC's exit status. DVC finds each stage's command on PATH, so this environment is put first there."""
    search_path = os.environ.get("PATH", os.defpath)
    if not (directory / SUBMISSION).exists():  # a job's own rotdet is first already
        search_path = f"{Path(sys.executable).parent}{os.pathsep}{search_path}"
    command = [sys.executable, "-P", "-m", "dvc", *arguments]
    with subprocess.Popen(command, cwd=directory, env=os.environ | {"PATH": search_path}, stdout=stdout) as process:
        # Ctrl-C reaches the whole process group, and the running stage needs time to save its state.
        previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            return process.wait()
        finally:
            signal.signal(signal.SIGINT, previous_handler)
