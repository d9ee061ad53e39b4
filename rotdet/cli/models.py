"""Commands that use weights and kernels."""

from pathlib import Path
from typing import Annotated

import typer

from rotdet.cli.options import PARAMS, Overrides, Overwrite, ParamsFile, drop_none_values, is_standalone, open_workspace
from rotdet.utils.errors import InputError
from rotdet.utils.logging import log_message
from rotdet.utils.outputs import Output, refuse_replacing_inputs

Plugins = Annotated[list[Path] | None, typer.Option("--plugin", help="A Python file that the model was built with.")]


def predict(
    context: typer.Context,
    weights: Annotated[Path | None, typer.Argument(metavar="[WEIGHTS]", help="A .safetensors or .onnx file.")] = None,
    inputs: Annotated[
        list[Path] | None, typer.Argument(metavar="[INPUT]...", help="Images, or directories of them.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(help="A directory of Task1 files, or a .zip, .json, .csv, .geojson, .gpkg, .fgb or .shp."),
    ] = None,
    draw: Annotated[Path | None, typer.Option(help="A directory for images with the detections drawn on them.")] = None,
    score: Annotated[
        float | None,
        typer.Option(help="The lowest score to keep.  [default: 0.05; in maps and drawn images, each class's best]"),
    ] = None,
    nms_iou: Annotated[
        float | None, typer.Option(help="The IoU above which NMS suppresses a box.  [default: as trained]")
    ] = None,
    merge: Annotated[str | None, typer.Option(help="whole or official.  [default: as trained]")] = None,
    flips: Annotated[bool | None, typer.Option(help="Also predict each window mirrored.")] = None,
    turns: Annotated[bool | None, typer.Option(help="Also predict it rotated by multiples of 90 degrees.")] = None,
    scale: Annotated[list[float] | None, typer.Option(help="May be repeated.  [default: as trained]")] = None,
    size: Annotated[int | None, typer.Option(help="A window's side.  [default: as trained]")] = None,
    gap: Annotated[int | None, typer.Option(help="The overlap of windows.  [default: as trained]")] = None,
    band: Annotated[list[int] | None, typer.Option(help="From 1; once, or three times.  [default: as trained]")] = None,
    value_range: Annotated[
        tuple[float, float] | None,
        typer.Option("--range", metavar="LOW HIGH", help="Black and white of deep images.  [default: as trained]"),
    ] = None,
    metres_per_pixel: Annotated[
        float | None, typer.Option(help="Resample georeferenced scenes to this, or with 0 not.  [default: as trained]")
    ] = None,
    device: Annotated[str | None, typer.Option(help="By default a GPU, if there is one.")] = None,
    backend: Annotated[str, typer.Option(help="auto, torch or onnxruntime.")] = "auto",
    plugins: Plugins = None,
    params: ParamsFile = PARAMS,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
) -> None:
    """Detect objects in whole scenes of any size. Scenes that an earlier call finished are skipped."""
    options = drop_none_values({"score": score, "nms_iou": nms_iou, "merge": merge, "flips": flips, "turns": turns})
    standalone_options = ("out", "draw", "scale", "size", "gap", "band", "value_range", "metres_per_pixel", "backend")
    if not is_standalone(context, "WEIGHTS and INPUT", weights, inputs, *standalone_options, "plugins"):
        from rotdet.pipeline.stages.predict import run_predict_stage

        settings = {"run.device": device} | {f"predict.{key}": value for key, value in options.items()}
        with open_workspace(params, overrides, settings, overwrite) as workspace:
            return run_predict_stage(workspace)
    assert weights and inputs
    if not (out or draw):
        raise InputError("give --out or --draw, or both")
    from rotdet.api.prediction import predict_files

    options |= drop_none_values({"scales": scale, "size": size, "gap": gap, "bands": band})
    options |= drop_none_values({"metres_per_pixel": metres_per_pixel, "ranges": value_range and [value_range]})
    predict_files(weights, inputs, out, draw, overwrite, plugins or (), device=device, backend=backend, **options)


def export(
    weights: Annotated[Path, typer.Argument(metavar="WEIGHTS")],
    destination: Annotated[Path, typer.Argument(metavar="DST.onnx")],
    size: Annotated[int | None, typer.Option(help="The input's side.  [default: the tile size]")] = None,
    plugins: Plugins = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a detector as ONNX, in standard operators only."""
    refuse_replacing_inputs([weights], [destination], "the weights")
    output = Output(destination, overwrite, plugins or ())
    output.check()
    from rotdet.models.export import export_onnx
    from rotdet.models.weights import Weights

    loaded = Weights.load(weights, plugins or ())
    metadata = loaded.metadata.with_options(**drop_none_values({"size": size}))
    with output.stage() as staged:
        export_onnx(loaded.model, metadata, staged)
    log_message(f"wrote {destination}, for images of {metadata.windows.size} x {metadata.windows.size}")


def import_weights(
    source: Annotated[
        Path, typer.Argument(metavar="SRC", help="MMRotate's S2A-Net or ReDet, or the ImageNet ReResNet.")
    ],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="The .safetensors file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Convert an MMRotate checkpoint to a weight file, without running any code from it."""
    refuse_replacing_inputs([source], [destination], "the checkpoint")
    output = Output(destination, overwrite)
    output.check()
    from rotdet.models import importer

    with output.stage() as staged:
        description = importer.import_weights(source, staged)
    log_message(f"wrote {destination}: {description}")


def doctor() -> None:
    """Print versions, devices and the build, and check each op on each device against known values."""
    from rotdet.ops.doctor import check_installation

    if not check_installation():
        raise InputError("some ops gave wrong results; reinstall rotdet, and report the lines above if they remain")
