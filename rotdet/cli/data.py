"""Commands that prepare data."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rotdet.cli.options import PARAMS, Overrides, Overwrite, ParamsFile, drop_none_values, is_standalone, open_workspace
from rotdet.config.data import LabelFormat, TileSettings

Source = Annotated[Path | None, typer.Argument(metavar="[SRC]", help="A data set's directory.")]
Destination = Annotated[Path | None, typer.Argument(metavar="[DST]")]


ClassField = Annotated[str | None, typer.Option(help="The field of a vector layer that holds the classes, or none.")]
Format = Annotated[LabelFormat, typer.Option("--from", metavar="FORMAT", help="By default, detected from the files.")]


def download(params: ParamsFile = PARAMS, overrides: Overrides = None, overwrite: Overwrite = False) -> None:
    """Download or generate the scenes that data.source names, and fetch a pretrained backbone."""
    from rotdet.api import preparation

    with open_workspace(params, overrides, overwrite=overwrite) as workspace:
        preparation.download(workspace)


def convert(
    context: typer.Context,
    source: Annotated[
        Path | None, typer.Argument(metavar="[SRC]", help="A label file, a zip of them, or a data set's directory.")
    ] = None,
    destination: Destination = None,
    source_format: Format = "auto",
    to: Annotated[
        Literal["dota", "coco", "yolo-obb", "geojson"] | None,
        typer.Option(help="By default coco if DST ends in .json, geojson if in .geojson, and else dota."),
    ] = None,
    classes: Annotated[str | None, typer.Option(help="Comma-separated names, or a release such as dota-v1.0.")] = None,
    class_field: ClassField = None,
    params: ParamsFile = PARAMS,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Read and check labels, and write them in another format."""
    if not is_standalone(context, "SRC and DST", source, destination, "source_format", "to", "classes", "class_field"):
        from rotdet.pipeline.stages.convert import run_convert_stage

        with open_workspace(params, overrides, overwrite=overwrite) as workspace:
            return run_convert_stage(workspace)
    assert source and destination
    from rotdet.data.reader import DatasetReader
    from rotdet.data.writer import write_labels
    from rotdet.structures.dataset import count_objects_by_class
    from rotdet.structures.names import DOTA_CLASSES
    from rotdet.utils.tables import format_table

    class_names = DOTA_CLASSES.get(classes, [name.strip() for name in classes.split(",")]) if classes else None
    reader = DatasetReader(class_names, source_format=source_format, class_field=class_field)
    dataset = reader.read(source)
    write_labels(dataset, reader, destination, to, overwrite)
    print(format_table(count_objects_by_class(dataset)))
    reader.print_notes()


def tile(
    context: typer.Context,
    source: Source = None,
    destination: Destination = None,
    size: Annotated[int | None, typer.Option(help="A tile's side in pixels.  [default: 1024]")] = None,
    gap: Annotated[int | None, typer.Option(help="The overlap of adjacent tiles.  [default: 200]")] = None,
    scale: Annotated[list[float] | None, typer.Option(help="May be repeated.  [default: 1]")] = None,
    min_visible: Annotated[
        float | None, typer.Option(help="The fraction of an object that a tile must contain.  [default: 0.7]")
    ] = None,
    background: Annotated[float | None, typer.Option(help="The fraction of empty tiles to keep.  [default: 0]")] = None,
    loose: Annotated[bool, typer.Option("--loose", help="Also write each tile as a PNG and a label file.")] = False,
    source_format: Format = "auto",
    class_field: ClassField = None,
    params: ParamsFile = PARAMS,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Prepare the tiles of labelled scenes for training."""
    options = drop_none_values(
        {"size": size, "gap": gap, "scales": scale, "min_visible": min_visible, "background": background}
    )
    if not is_standalone(context, "SRC and DST", source, destination, "source_format", "class_field"):
        from rotdet.api import preparation

        settings = {f"tile.{key}": value for key, value in options.items()}
        with open_workspace(params, overrides, settings, overwrite) as workspace:
            preparation.tile(workspace)
        destination = workspace.tiles
    else:
        from rotdet.data.raster.calibration import calibrate_imagery
        from rotdet.data.reader import DatasetReader
        from rotdet.data.tiles.writer import write_tiles

        assert source and destination
        tile_settings = TileSettings(**options)
        reader = DatasetReader(need_images=True, source_format=source_format, class_field=class_field)
        dataset = reader.read(source)
        reader.print_notes()
        if loose:
            from rotdet.data.tiles.store import check_loose_destination

            check_loose_destination(
                destination,
                [*reader.layout.images, *reader.files_read],
                overwrite,
                {scene.split for scene in dataset.scenes},
            )
        dataset.scenes = [scene for scene in dataset.scenes if scene.labelled] or dataset.scenes
        dataset.imagery = calibrate_imagery(dataset.imagery, dataset.scenes, reader.layout.root)
        write_tiles(dataset, reader.layout.root, destination, tile_settings, overwrite)
    if loose:
        from rotdet.data.tiles.store import TileStore

        TileStore(destination).write_loose(destination, overwrite)
