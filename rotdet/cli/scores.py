"""Commands that work on detections."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from rotdet.cli.options import PARAMS, Overrides, Overwrite, ParamsFile, is_standalone, open_workspace


def merge(
    source: Annotated[
        Path, typer.Argument(metavar="SRC", help="A directory or zip of Task1 files whose images are tiles.")
    ],
    destination: Annotated[Path, typer.Argument(metavar="DST", help="A directory, or a .zip.")],
    iou: Annotated[float, typer.Option(min=0, max=1, help="The NMS threshold.")] = 0.1,
    overwrite: Overwrite = False,
) -> None:
    """Merge another tool's detections on tiles into detections on scenes."""
    from rotdet.data.formats.task1 import TASK1_PATTERN, read_task1, write_task1
    from rotdet.data.merge import merge_tiles
    from rotdet.utils.logging import log_message
    from rotdet.utils.outputs import Output, refuse_replacing_inputs

    is_single_file = source.suffix.lower() == ".txt"
    refuse_replacing_inputs(
        [source, source.parent][: 1 + is_single_file], [destination], "the detections that are read"
    )
    tiles = read_task1(source)
    scenes = {name: merge_tiles(detections, iou) for name, detections in tiles.items()}
    with Output(destination, overwrite).stage([TASK1_PATTERN]) as staged:
        write_task1(scenes, staged)
    before, after = (sum(len(item.scores) for item in by_class.values()) for by_class in (tiles, scenes))
    log_message(f"kept {after} of {before} detections")


def evaluate(
    context: typer.Context,
    truth: Annotated[Path | None, typer.Option(help="Labels in any format that convert reads.")] = None,
    detections: Annotated[Path | None, typer.Option(help="A directory or zip of Task1 files.")] = None,
    metric: Annotated[
        Literal["voc07", "area", "coco"] | None, typer.Option(help="Which AP is called map.  [default: voc07]")
    ] = None,
    difficult: Annotated[
        Literal["auto", "ignore", "count"], typer.Option(help="With --truth; auto counts them for DOTA v1.5.")
    ] = "auto",
    split: Annotated[str | None, typer.Option(help="With --truth, if that has several.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON only.")] = False,
    params: ParamsFile = PARAMS,
    overrides: Overrides = None,
) -> None:
    """Score detections on whole scenes, as the official DOTA benchmark does."""
    from rotdet.evaluation.scoring import create_class_table, format_headline
    from rotdet.utils.tables import format_table

    if is_standalone(context, "--truth and --detections", truth, detections, "difficult", "split"):
        from rotdet.api import evaluation

        assert truth and detections
        options: dict[str, Any] = {"split": split, "metric": metric or "voc07", "difficult": difficult}
        metrics = evaluation.evaluate(truth, detections, coco=False, **options)
    else:
        from rotdet.pipeline.stages.evaluate import run_evaluate_stage

        with open_workspace(params, overrides, {"evaluate.metric": metric}) as workspace:
            metrics = run_evaluate_stage(workspace)
    if as_json:
        print(json.dumps(metrics, indent=2))
    else:
        print(f"{format_table(create_class_table(metrics))}\n{format_headline(metrics)}")
