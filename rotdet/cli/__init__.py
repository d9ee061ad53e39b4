"""The ``rotdet`` command. Each subcommand imports what it needs when it runs, which keeps start-up short."""

import atexit
import gc
import os
import sys
from typing import Annotated

import typer

import rotdet
from rotdet.cli import cluster, data, experiments, models, scores
from rotdet.utils.errors import InputError

app = typer.Typer(
    help="Oriented object detection in aerial images. Without arguments, a stage's command works on params.yaml.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _command in (
    experiments.init,
    data.download,
    data.convert,
    data.tile,
    experiments.train,
    models.predict,
    scores.merge,
    scores.evaluate,
    experiments.sweep,
    experiments.report,
    experiments.ui,
    models.import_weights,
    models.export,
    models.doctor,
):
    app.command()(_command)
app.command(context_settings={"ignore_unknown_options": True})(experiments.repro)
app.add_typer(cluster.app, name="cluster")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"rotdet {rotdet.__version__}")
        raise typer.Exit


@app.callback()
def _define_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line. An error in the user's input ends it with one line, and no traceback."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # for class names in an ASCII locale
    if sys.argv[1:2] in (["evaluate"], ["merge"]):  # these take half a second, create no cycles and use no BLAS
        gc.disable()
        atexit.register(gc.freeze)  # also skips the collections at exit
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app()
    except InputError as error:
        sys.exit(f"error: {error}")
    except ModuleNotFoundError as error:  # in an installation for prediction only
        sys.exit(f"error: this command needs {error.name}, which is not installed")
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename and error.strerror else error
        sys.exit(f"error: {cause}")
