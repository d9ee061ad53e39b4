"""The options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rotdet.utils.errors import InputError

if TYPE_CHECKING:
    from rotdet.api.workspace import Workspace

PARAMS = Path("params.yaml")
ParamsFile = Annotated[Path, typer.Option("--params", help="The settings file; its directory is the workspace.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting; may be repeated.")
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace files that rotdet did not write, or that were edited since.")
]


@contextmanager
def open_workspace(
    params: Path, assignments: list[str] | None = None, options: dict[str, Any] | None = None, overwrite: bool = False
) -> Iterator[Workspace]:
    """Yield the workspace of a settings file. options holds the command's own options by their settings' keys."""
    from rotdet.api.workspace import Workspace
    from rotdet.config.params import load_params, locate_setting_errors, parse_overrides

    if not params.is_file():
        raise InputError(
            f"there is no {params} here: run this in a workspace (`rotdet init DIR` creates one), or see --help"
        )
    overrides = parse_overrides(assignments or []) | drop_none_values(options or {})
    workspace = Workspace(params.parent, load_params(params, overrides), False, overwrite, list(overrides))
    with locate_setting_errors(params, overrides):
        workspace.check_inputs()
        yield workspace


def drop_none_values(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options whose value is not None."""
    return {key: value for key, value in options.items() if value is not None}


def is_standalone(context: typer.Context, paths: str, first: object, second: object, *standalone_options: str) -> bool:
    """Return True if a command got its two paths, and False if it got neither and so runs the pipeline's stage.

    Raises for an option that has no effect in that mode. standalone_options are parameter names.
    """
    if bool(first) != bool(second):
        raise InputError(f"give both {paths}, or neither to run the pipeline's stage")
    if first:
        refuse_options(context, ("params", "overrides"), f"is for the pipeline's stage, and has no effect with {paths}")
    else:
        refuse_options(context, standalone_options, f"needs {paths}; the pipeline's stage reads params.yaml and --set")
    return bool(first)


def refuse_options(context: typer.Context, names: tuple[str, ...], reason: str) -> None:
    """Raise if the command line has one of the options, given by their parameter names."""
    for parameter in context.command.params:
        source = context.get_parameter_source(parameter.name or "")
        if parameter.name in names and source and source.name == "COMMANDLINE":
            raise InputError(f"{'/'.join([*parameter.opts, *parameter.secondary_opts])} {reason}")
