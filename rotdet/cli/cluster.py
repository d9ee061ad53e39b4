"""Commands for a Ray cluster."""

from typing import Annotated

import typer

from rotdet.cli.options import PARAMS, Overwrite, ParamsFile, open_workspace
from rotdet.utils.package import require_module

app = typer.Typer(help="Run the pipeline or a sweep on a Ray cluster.", no_args_is_help=True, rich_markup_mode=None)
Name = Annotated[str | None, typer.Option(help="The workspace's name in storage.  [default: generated once]")]


@app.command(context_settings={"ignore_unknown_options": True})
def node(
    options: Annotated[list[str], typer.Argument(help="Those of `ray start`: --head, or --address HOST:PORT.")],
) -> None:
    """Run a node of a cluster until it is stopped."""
    require_module("ray", "a cluster")
    from rotdet.pipeline.cluster.node import run_node

    raise typer.Exit(run_node(options))


@app.command()
def submit(
    command: Annotated[list[str] | None, typer.Argument(help="After --.  [default: dvc repro]")] = None,
    address: Annotated[str, typer.Option(help="The cluster's job endpoint.")] = "http://127.0.0.1:8265",
    package: Annotated[str, typer.Option(help="The rotdet to send: installed, none, or a wheel.")] = "installed",
    wait: Annotated[bool, typer.Option(help="Follow the job's log until it ends.")] = True,
    name: Name = None,
) -> None:
    """Send this workspace to a cluster with `ray job submit`, and run a command in it."""
    require_module("ray", "a cluster")
    from rotdet.pipeline.cluster.snapshots import get_workspace_name
    from rotdet.pipeline.cluster.submit import submit_job

    with open_workspace(PARAMS) as workspace:
        options = ["--address", address] + ["--no-wait"] * (not wait)
        name = get_workspace_name(workspace, name)
        raise typer.Exit(submit_job(workspace, name, command or ["dvc", "repro"], package, options))


@app.command()
def pull(name: Name = None, params: ParamsFile = PARAMS, overwrite: Overwrite = False) -> None:
    """Download dvc.lock and results/ from this workspace's latest job."""
    from rotdet.pipeline.cluster.snapshots import get_workspace_name, pull_results

    with open_workspace(params, overwrite=overwrite) as workspace:
        pull_results(workspace, get_workspace_name(workspace, name))


@app.command()
def run(
    name: Annotated[str, typer.Option(help="The workspace's name in storage.")], params: ParamsFile = PARAMS
) -> None:
    """A job's entry point: restore the workspace from storage, run its command, and save it."""
    from rotdet.pipeline.cluster.job import run_job
    from rotdet.pipeline.cluster.snapshots import get_workspace_name

    with open_workspace(params) as workspace:
        raise typer.Exit(run_job(workspace, get_workspace_name(workspace, name)))
