"""Runs each library in a separate process, because the peers need other versions of Python and torch."""

import argparse
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from timing import THREADS


def create_parser(description):
    """Return an argument parser with the --peers option."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--peers", type=Path, required=True, help="the peers' virtual environment")
    return parser


def call_in_process(target, *arguments, environment=None):
    """Return the result of target, "module:function", in a new process of this or of environment's Python."""
    python = environment / "bin/python" if environment else sys.executable
    variables = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "RAYON_NUM_THREADS"), str(THREADS))
    with tempfile.NamedTemporaryFile() as result_file:
        command = [python, __file__, target, result_file.name]
        subprocess.run(command, input=pickle.dumps(arguments), env=variables, stdout=subprocess.DEVNULL, check=True)
        return pickle.load(result_file)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    module_name, function_name = sys.argv[1].split(":")
    function = getattr(importlib.import_module(module_name), function_name)
    Path(sys.argv[2]).write_bytes(pickle.dumps(function(*pickle.load(sys.stdin.buffer))))
