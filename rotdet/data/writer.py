"""Writes a data set's labels in a named format. It never replaces the files that they were read from."""

from pathlib import Path

from rotdet.data.conversion_log import ConversionLog
from rotdet.data.formats.coco import write_coco
from rotdet.data.formats.dota import write_dota
from rotdet.data.formats.yolo import write_yolo
from rotdet.data.formats.yolo_description import DESCRIPTION_NAME, remove_splits
from rotdet.data.reader import DatasetReader
from rotdet.structures.dataset import Dataset
from rotdet.utils.errors import InputError
from rotdet.utils.outputs import Output

_FORMATS_BY_SUFFIX = {".json": "coco", ".geojson": "geojson"}


def write_labels(
    dataset: Dataset, reader: DatasetReader, destination: Path, format_name: str | None = None, overwrite: bool = False
) -> None:
    """Write the labels of dataset, which reader has read, and add to reader.notes.

    The files of an earlier conversion of the same source are replaced or removed. Those of other sources are kept.
    """
    format_name = format_name or _FORMATS_BY_SUFFIX.get(destination.suffix.lower(), "dota")
    _check_destination(dataset, reader, destination, format_name)
    if not any(scene.labelled for scene in dataset.scenes):
        raise InputError(f"{reader.source} contains images but no labels, so there is nothing to convert")
    output, old_splits = Output(destination, overwrite, reader.files_read), _list_yolo_splits(destination)
    with output.stage(merged=[DESCRIPTION_NAME]) as staged:
        if format_name == "geojson":
            from rotdet.data.formats.geojson import write_geojson

            write_geojson(dataset, reader.layout.root, staged)
        elif format_name == "yolo-obb":
            write_yolo(dataset, staged, destination / DESCRIPTION_NAME)
        else:
            {"dota": write_dota, "coco": write_coco}[format_name](dataset, staged)
        names = {path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file()}
    if names:  # the destination is a directory
        reader.notes += ConversionLog(output).record(reader.source, format_name, names - {DESCRIPTION_NAME})
    if format_name == "yolo-obb":
        remove_splits(destination / DESCRIPTION_NAME, old_splits - _list_yolo_splits(destination))


def _list_yolo_splits(destination: Path) -> set[str]:
    return {path.name for path in destination.glob("labels/*/")}


def _check_destination(dataset: Dataset, reader: DatasetReader, destination: Path, format_name: str) -> None:
    """Raise if the output would replace a file that was read, or be added to a directory of such files."""
    targets = {destination, destination / "labels.geojson"}
    for split in {scene.split for scene in dataset.scenes}:
        directories = {"dota": Path(split, "labelTxt"), "yolo-obb": Path("labels", split)}
        targets.add(destination / directories.get(format_name, f"{split or 'annotations'}.json"))
    inputs = {path.resolve() for path in reader.files_read}
    inputs |= {path.parent for path in inputs if path.suffix.lower() == ".txt"} - {destination.resolve()}
    if any(target.resolve() in inputs for target in targets):
        raise InputError(
            f"writing to {destination} would overwrite the labels that were read; choose another destination"
        )
