"""The recipes and sweeps that ship with rotdet. Their YAML files are in pipelines/, and the build copies them."""

from pathlib import Path
from typing import Literal

from rotdet.utils.errors import InputError, suggest_name
from rotdet.utils.package import find_installed_file


def get_template_path(name: str) -> Path:
    """Return ``dvc.yaml`` or a directory of ``pipelines/``. When rotdet runs from a checkout, that has priority."""
    checkout = Path(__file__).parents[2]
    if (checkout / "pipelines" / "recipes").is_dir():
        return checkout / name if name == "dvc.yaml" else checkout / "pipelines" / name
    path = find_installed_file(f"templates/{name}")
    assert path is not None
    return path


def find_shipped_file(category: Literal["recipe", "sweep"], name: str) -> Path:
    """Return the file of the named recipe or sweep."""
    paths = {path.stem: path for path in sorted(get_template_path(f"{category}s").glob("*.yaml"))}
    if name not in paths:
        raise InputError(f"there is no {category} {name}: {suggest_name(name, paths)}")
    return paths[name]
