"""The convert stage."""

import os

from rotdet.api import preparation
from rotdet.api.prepared import fingerprint_splits
from rotdet.api.workspace import Workspace
from rotdet.data.sources.provider import find_linked_files
from rotdet.pipeline.reports.data import write_data_report
from rotdet.structures.dataset import count_objects_by_class
from rotdet.utils.atomic import write_atomically
from rotdet.utils.errors import InputError
from rotdet.utils.tables import format_table
from rotdet.utils.yaml_files import read_mapping


def run_convert_stage(workspace: Workspace) -> None:
    """Convert the labels, print their counts, and write the data report."""
    _check_dvc_sees_inputs(workspace)
    dataset, notes = preparation.convert(workspace)
    # The train stage depends on this, so that DVC reruns it for an edited validation scene and no other.
    write_atomically(
        workspace.data / "validation.sha256", fingerprint_splits(workspace, workspace.params.splits.validate)
    )
    print(format_table(count_objects_by_class(dataset)))
    print("\n".join(notes) or "nothing was dropped")
    write_data_report(workspace, dataset, notes)


def _check_dvc_sees_inputs(workspace: Workspace) -> None:
    """Only the download stage notices an edit under a linked directory, and only if it always runs."""
    if "DVC_STAGE" in os.environ and (path := next(find_linked_files(workspace.source), None)):
        download_stage = read_mapping(workspace.root / "dvc.yaml")["stages"].get("download", {})
        if not download_stage.get("always_changed"):
            raise InputError(
                f"{path} is under a linked directory, whose edits DVC misses; in dvc.yaml, set `always_changed: true` "
                "in the download stage"
            )
