"""Commands that set up, run and show experiments."""

from pathlib import Path
from typing import Annotated

import typer

from rotdet.cli.options import PARAMS, Overrides, Overwrite, ParamsFile, open_workspace, refuse_options
from rotdet.utils.errors import InputError
from rotdet.utils.package import require_module


def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR")],
    recipe: Annotated[
        str | None, typer.Option(help="Named settings.  [default: quickstart; finetune if data.source is a directory]")
    ] = None,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Create a Git workspace in which `dvc repro` runs the whole pipeline."""
    from rotdet.config.params import parse_overrides
    from rotdet.pipeline.scaffold import create_workspace
    from rotdet.utils.logging import log_message

    recipe = create_workspace(directory, recipe, parse_overrides(overrides or []), overwrite)
    log_message(f"created {directory} from the recipe {recipe}; run `dvc repro` in it")


def repro(
    arguments: Annotated[list[str] | None, typer.Argument(help="Passed to `dvc repro`.")] = None,
) -> None:
    """Run `dvc repro` with this rotdet, whether or not its environment is activated."""
    from rotdet.pipeline.dvc import run_dvc

    raise typer.Exit(run_dvc(["repro", *(arguments or ())], Path.cwd()))


def train(params: ParamsFile = PARAMS, overrides: Overrides = None, overwrite: Overwrite = False) -> None:
    """Train on the prepared tiles. An interrupted run resumes."""
    with open_workspace(params, overrides, overwrite=overwrite) as workspace:
        from rotdet.pipeline.stages.train import run_train_stage

        run_train_stage(workspace)


def sweep(
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A sweep file, or the name of one that comes with rotdet.")
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and list the trials, and start none.")] = False,
    params: ParamsFile = PARAMS,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Train and compare variants, or search over settings, with Ray Tune. An interrupted sweep resumes."""
    require_module("ray", "a sweep")
    from rotdet.config.params import parse_overrides
    from rotdet.pipeline.sweeps.plan import Plan
    from rotdet.recipes import find_shipped_file
    from rotdet.utils.yaml_files import read_mapping

    path = Path(file) if Path(file).suffix or Path(file).is_file() else find_shipped_file("sweep", file)
    with open_workspace(params, overwrite=overwrite) as workspace:
        plan = Plan(path, workspace, read_mapping(params), parse_overrides(overrides or []))
        from rotdet.pipeline.sweeps.driver import check_plan, run_sweep

        if dry_run:
            print(f"{plan.format_trials()}\n{check_plan(plan).concurrent_runs} at a time")
        else:
            run_sweep(plan)


def report(
    context: typer.Context,
    sweep: Annotated[str | None, typer.Argument(metavar="[SWEEP]", help="Report on this sweep alone.")] = None,
    sweeps: Annotated[bool, typer.Option(help="Report on the sweeps as well as on the pipeline's run.")] = True,
    params: ParamsFile = PARAMS,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the scores, curves and sample images of the pipeline's run and of each sweep, and log them to MLflow."""
    with open_workspace(params, overrides, overwrite=overwrite) as workspace:
        from rotdet.pipeline.sweeps.record import list_sweep_names

        names = list_sweep_names(workspace) if sweeps else []
        if sweep:
            refuse_options(context, ("sweeps",), "cannot be combined with SWEEP")
            names = [name for name in names if name in (sweep, Path(sweep).stem)]
            if not names:
                raise InputError(f"no sweep {sweep} has run here")
        if not names or (not sweep and workspace.metrics.exists()):
            from rotdet.pipeline.stages.report import run_report_stage

            run_report_stage(workspace)
        for name in names:
            from rotdet.pipeline.sweeps.report import report_sweep

            report_sweep(workspace, name)


def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1.")] = 5000,
    browser: Annotated[bool, typer.Option(help="Open a web browser.")] = True,
    params: ParamsFile = PARAMS,
) -> None:
    """Show the workspace's runs in MLflow."""
    with open_workspace(params) as workspace:
        from rotdet.pipeline.tracking.ui import serve_ui

        serve_ui(workspace, port, browser)
