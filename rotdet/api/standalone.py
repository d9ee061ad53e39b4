"""The workspace in which ``train()`` works, without Git or DVC."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rotdet.api.workspace import Workspace
from rotdet.config.params import format_params, load_params, locate_setting_errors
from rotdet.data.sources.provider import KNOWN_SOURCES
from rotdet.recipes import find_shipped_file
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError
from rotdet.utils.outputs import Output


def load_recipe(
    root: Path, recipe: str | os.PathLike[str] | None, overrides: Mapping[str, Any], overwrite: bool, origin: str
) -> tuple[Workspace, Path]:
    """Return a workspace with the recipe's settings, and the recipe's file. origin names the overrides in errors."""
    overrides = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in overrides.items()}
    for key in ("data.source", "train.start_from"):
        if overrides.get(key) and overrides[key] not in KNOWN_SOURCES:
            # It was given relative to the current directory, but is read from the workspace.
            overrides[key] = str(Path(str(overrides[key])).expanduser().resolve())
            if not Path(overrides[key]).exists():
                alternatives = f", and is not one of {', '.join(KNOWN_SOURCES)}" if key == "data.source" else ""
                raise InputError(f"{origin}: {key} {overrides[key]} does not exist{alternatives}")
    recipe = recipe or ("quickstart" if overrides.get("data.source", "generated") in KNOWN_SOURCES else "finetune")
    path = Path(recipe) if Path(recipe).suffix else find_shipped_file("recipe", str(recipe))
    workspace = Workspace(root, load_params(path, overrides, origin), overwrite=overwrite)
    with locate_setting_errors(path, overrides, origin):
        workspace.check_inputs()
    return workspace, path


def create_standalone_workspace(
    source: str | os.PathLike[str],
    recipe: str | os.PathLike[str] | None,
    root: Path,
    overrides: Mapping[str, Any],
    plugins: Sequence[str | os.PathLike[str]],
    overwrite: bool,
) -> Workspace:
    """Create or update root, with params.yaml and copies of the plug-ins."""
    if "data.source" in overrides:
        raise InputError("data.source is train()'s first argument, and cannot be in overrides")
    workspace = load_recipe(root.expanduser(), recipe, {**overrides, "data.source": source}, overwrite, "overrides")[0]
    output = Output(workspace.root, overwrite, sidecar_of=workspace.root / "params.yaml")
    if not output.read_manifest():
        workspace.claim_outputs(["params.yaml"])
    with output.stage() as staged:
        write_atomically(staged / "params.yaml", format_params(workspace.params))
        for path in map(Path, plugins):
            write_atomically(staged / "plugins" / path.name, path.read_bytes())
    workspace.get_plugin_files()
    return workspace
