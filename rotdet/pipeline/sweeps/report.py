"""A sweep's report: Markdown with plots, CSV, LaTeX, and the best trial's settings."""

import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rotdet.api.costs import measure_costs
from rotdet.api.runs import WEIGHTS
from rotdet.api.workspace import Workspace
from rotdet.config.params import format_params, parse_params
from rotdet.data.tiles.store import TileStore
from rotdet.evaluation.scoring import METRIC_NAMES, get_caveat
from rotdet.models.weights import Weights
from rotdet.pipeline.reports.formatting import (
    create_plot,
    escape_markdown,
    format_latex_table,
    format_markdown_table,
    save_plot,
)
from rotdet.pipeline.sweeps.comparison import Variant, compare_scores, group_by_variant
from rotdet.pipeline.sweeps.record import SweepRecord, is_running
from rotdet.pipeline.tracking.tracker import open_sweep_tracker
from rotdet.utils.atomic import write_atomically
from rotdet.utils.logging import log_message
from rotdet.utils.tables import format_table, write_csv

_MAX_CURVES = 20
SummaryRow = dict[str, Any]


def report_sweep(workspace: Workspace, name: str) -> None:
    """Write results/sweeps/NAME, log its files to MLflow, and print the main table."""
    record, directory = SweepRecord.load(workspace, name), workspace.results / "sweeps" / name
    variants, running = group_by_variant(record), is_running(workspace, name)
    if record.baseline is None:  # a search
        variants.sort(key=lambda variant: -(variant.mean or 0))
    rows = [_summarize_variant(workspace, record, variant, variants, running) for variant in variants]
    note = get_caveat(record.score_flags)
    table = _create_main_table(rows)
    with workspace.open_output(directory).stage(["*"]) as staged:
        write_csv(staged / "report.csv", [row | {"note": note} for row in rows])
        write_atomically(staged / "report.tex", format_latex_table(table, note))
        plots = _write_plots(variants, rows, staged, note)
        write_atomically(staged / "report.md", _format_page(record, rows, plots, running))
        if scored := [variant for variant in variants if variant.finished]:
            best = max(max(scored, key=lambda variant: variant.mean or 0).finished, key=lambda trial: trial.score or 0)
            title = " ".join(name.split())
            heading = f"# The best trial of the best variant of the sweep {title}. Copy it over params.yaml.\n\n"
            write_atomically(
                staged / "params.yaml",
                heading + format_params(replace(parse_params(best.params, {}), run=workspace.params.run)),
            )
        files = [directory / path.name for path in staged.iterdir()]
    open_sweep_tracker(workspace, name).log_files(*files)
    print(f"{format_table(table)}\n{note}".strip())
    log_message(f"the report is {(directory / 'report.md').relative_to(workspace.root)}; `rotdet ui` opens MLflow")


def _summarize_variant(
    workspace: Workspace, record: SweepRecord, variant: Variant, variants: list[Variant], running: bool
) -> SummaryRow:
    baseline = next((other.scores for other in variants if other.name == record.baseline != variant.name), [])
    change, low, high, verdict = compare_scores(variant.scores, baseline)
    unfinished = ", ".join(dict.fromkeys(trial.status for trial in variant.trials if trial.status != "finished"))
    verdicts = ["baseline" if variant.name == record.baseline else verdict, unfinished]
    row = {"variant": variant.name, "seeds": len(variant.scores), "map": variant.mean, "sd": variant.standard_deviation}
    row |= {"difference": change, "low_95": low, "high_95": high, "verdict": "; ".join(filter(None, verdicts))}
    row |= dict.fromkeys(("parameters", "gflops", "latency_ms", "method"))
    for trial in variant.finished[:1]:
        params = replace(workspace.params, model=parse_params(trial.params, {}).model)
        with (workspace.run_store / trial.identity).as_file(WEIGHTS) as path:
            weights = Weights.load(path, Workspace(workspace.root, params).get_plugin_files())
        device = "cuda" if torch.cuda.is_available() and params.run.device != "cpu" and not running else "cpu"
        row |= measure_costs(weights, TileStore(workspace.tiles).read_tile(0).pixels, device, timed=not running)
        row |= {f"ap/{name}": variant.get_class_ap(name) for name in (trial.metrics or {})["classes"]}
    return row


def _create_main_table(rows: list[SummaryRow]) -> list[list[Any]]:
    """Return the table of variants, with mAP in percent."""

    def format_value(value: float | None, format_spec: str, factor: float = 100) -> str:
        return "-" if value is None else format(value * factor, format_spec)

    return [["variant", "seeds", "mAP", "sd", "difference", "95% interval", "verdict", "M params", "GFLOPs", "ms"]] + [
        [
            row["variant"],
            row["seeds"],
            *(
                format_value(row[key], format_spec)
                for key, format_spec in (("map", ".2f"), ("sd", ".2f"), ("difference", "+.2f"))
            ),
            "-"
            if row["low_95"] is None
            else f"{format_value(row['low_95'], '+.2f')} to {format_value(row['high_95'], '+.2f')}",
            row["verdict"],
            format_value(row["parameters"], ".3f", 1e-6),
            format_value(row["gflops"], ".2f", 1),
            format_value(row["latency_ms"], ".1f", 1),
        ]
        for row in rows
    ]


def _format_page(record: SweepRecord, rows: list[SummaryRow], plots: list[Path], running: bool) -> str:
    metric_names = {METRIC_NAMES[trial.metrics["metric"]] for trial in record.trials if trial.metrics}
    method = next((row["method"] for row in rows if row["method"]), "one tile")
    classes = list(dict.fromkeys(key for row in rows for key in row if key.startswith("ap/")))
    unfinished = [
        [trial.variant, trial.seed, trial.status, trial.error] for trial in record.trials if trial.status != "finished"
    ]
    parts = [
        f"# Sweep {escape_markdown(record.name)}",
        f"**Each mAP is {caveat}.**" if (caveat := get_caveat(record.score_flags)) else "",
        f"{len(record.trials) - len(unfinished)} of {len(record.trials)} trials have finished.",
        format_markdown_table(_create_main_table(rows)),
        f"mAP is in percent ({'; '.join(sorted(metric_names))}): the mean and standard deviation over seeds. "
        f"The interval is Welch's, for the difference from the baseline. Costs are for {method}."
        + (" Latency is measured once the sweep has ended and the machine is quiet." if running else ""),
        "## AP by class",
        format_markdown_table(
            [["variant", *(key[3:] for key in classes)], *([row["variant"], *map(row.get, classes)] for row in rows)]
        ),
        *(f"![]({path.name})" for path in plots),
        f"## Unfinished trials\n\n{format_markdown_table([['variant', 'seed', 'status', 'cause'], *unfinished])}"
        if unfinished
        else "",
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _write_plots(variants: list[Variant], rows: list[SummaryRow], directory: Path, note: str) -> list[Path]:
    paths = []
    for name, label in (("curve", "validation mAP"), ("losses", "training loss")):
        axes, legend = create_plot("step", label, note), []
        for variant in variants[:_MAX_CURVES]:
            by_step: dict[float, list[float]] = {}
            for step, value in sorted(tuple(point) for trial in variant.trials for point in getattr(trial, name)):
                by_step.setdefault(step, []).append(value)
            low, mean, high = (
                [function(values) for values in by_step.values()] for function in (min, statistics.fmean, max)
            )
            (line,) = axes.plot(list(by_step), mean, marker="." if name == "curve" else "")
            axes.fill_between(list(by_step), low, high, color=line.get_color(), alpha=0.15, linewidth=0)
            legend.append((variant.name, line.get_color()))
        paths.append(save_plot(axes, directory / f"{label.lower().replace(' ', '_')}.png", legend))
    axes, legend = create_plot("latency (ms)", "mAP, with its standard deviation", note), []
    for row in rows[:_MAX_CURVES]:
        if row["latency_ms"] is not None:
            points = axes.errorbar(row["latency_ms"], row["map"], row["sd"], fmt="o", capsize=3)
            legend.append((row["variant"], points[0].get_color()))
    return [*paths, save_plot(axes, directory / "accuracy_latency.png", legend)]
