"""Reads a sweep file, and lists and checks its trials. Nothing here needs the data, torch or Ray."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rotdet.api.prepared import get_scored_splits
from rotdet.api.workspace import Workspace
from rotdet.config.params import Params, locate_setting_errors, parse_params
from rotdet.utils.errors import InputError, SettingError, require, require_positive
from rotdet.utils.validation import validate_settings
from rotdet.utils.yaml_files import flatten_mapping, read_mapping

MAX_TRIALS = 10_000
_SHARED_SECTIONS = ("data", "splits", "tile")
Overrides = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The limits of a sweep."""

    trials: int = 20  # of a search
    minutes: float | None = None  # no trial starts after this long

    def __post_init__(self) -> None:
        require(0 < self.trials <= MAX_TRIALS, "trials", f"must be from 1 to {MAX_TRIALS}")
        require(self.minutes is None or self.minutes > 0, "minutes", "must be above 0")


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The resources of each trial."""

    workers: int = 1
    cpus: int | None = None  # for each worker; by default 1, or with a GPU its fraction of the machine's
    gpus: float | None = None  # for each worker: 0, 1, or a fraction of one; by default 1 if there is a GPU

    def __post_init__(self) -> None:
        require_positive(self, "workers", *(["cpus"] if self.cpus is not None else []))
        require(self.gpus is None or 0 <= self.gpus <= 1, "gpus", "must be from 0 to 1; use workers for several GPUs")
        require(self.workers == 1 or self.gpus in (None, 0, 1), "gpus", "must be 0 or 1 with several workers")


@dataclass(frozen=True, kw_only=True)
class SweepSettings:
    """The content of a sweep file."""

    set: Overrides = field(default_factory=dict)  # for every trial, on top of params.yaml
    variants: dict[str, Overrides | None] = field(default_factory=dict)
    grid: dict[str, list[Any]] = field(default_factory=dict)  # every combination, with every variant
    search: dict[str, dict[str, list[Any]]] = field(default_factory=dict)  # {key: {choice|uniform|log_uniform: [...]}}
    baseline: str | None = None  # by default the first variant
    seeds: tuple[int, ...] = (0,)
    held_out: bool = False  # refuse to score on scenes that are trained on
    budget: Budget = field(default_factory=Budget)
    resources: Resources = field(default_factory=Resources)

    def __post_init__(self) -> None:
        require(self.seeds and len({*self.seeds}) == len(self.seeds), "seeds", "must list different seeds")
        is_alone = not (self.variants or self.grid or len(self.seeds) > 1)
        require(is_alone or not self.search, "search", "takes one seed, and no variants or grid")
        count = len(self.seeds) * max(len(self.variants), 1)
        for key, values in self.grid.items():
            require(values, f"grid.{key}", "must list values")
            count *= len(values)
        require(count <= MAX_TRIALS, "grid", f"makes {count:,} trials; the limit is {MAX_TRIALS:,}")
        for key, space in self.search.items():
            require(len(space) == 1 and _is_space(*next(iter(space.items()))), f"search.{key}", _SPACE_FORMS)


_SPACE_FORMS = "must be {choice: [...]}, {uniform: [low, high]} or {log_uniform: [low, high]} with low above 0"


def _is_space(distribution: str, values: list[Any]) -> bool:
    if distribution == "choice":
        return bool(values)
    is_range = len(values) == 2 and all(isinstance(value, int | float) for value in values) and values[0] < values[1]
    return is_range and (distribution == "uniform" or (distribution == "log_uniform" and values[0] > 0))


@dataclass(frozen=True)
class Trial:
    """One variant with one seed."""

    variant: str
    seed: int
    varied: Overrides
    params: Params

    @property
    def name(self) -> str:
        """The name in messages and in MLflow."""
        return f"{self.variant}, seed {self.seed}"


def format_overrides(overrides: Mapping[str, Any]) -> str:
    """Return KEY=VALUE pairs on one line."""
    return " ".join(
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in overrides.items()
    )


class Plan:
    """A sweep's trials. overrides come from the command line, and take precedence over the file's ``set``."""

    def __init__(self, path: Path, workspace: Workspace, base: dict[str, Any], overrides: Overrides) -> None:
        self.path, self.name, self.workspace, self._base = path, path.stem, workspace, base
        with locate_setting_errors(path, {}):
            self.settings = validate_settings(SweepSettings, read_mapping(path))
            self._overrides = overrides
            self.trials = [] if self.settings.search else list(self._list_fixed_trials())
            self.search_extremes = [  # each choice, and both ends of each range
                self.create_trial(format_overrides({key: value}), self.settings.seeds[0], {key: value}, f"search.{key}")
                for key, space in self.settings.search.items()
                for value in next(iter(space.values()))
            ]
            variants = [trial.variant for trial in self.trials]
            self.baseline = self.settings.baseline or next(iter(variants), None)
            require(self.baseline in (None, *variants), "baseline", "must name a variant")
            require(len({trial.name for trial in self.trials}) == len(self.trials), "grid", "lists a value twice")

    @property
    def scored_splits(self) -> tuple[str, ...]:
        """The splits that rank the trials. A search selects settings, so it must not see the test scenes."""
        return self.workspace.params.splits.validate if self.settings.search else get_scored_splits(self.workspace)

    def format_trials(self) -> str:
        """Return the list that --dry-run prints."""
        if self.settings.search:
            spaces = [
                f"{key}: {distribution} {values}"
                for key, space in self.settings.search.items()
                for distribution, values in space.items()
            ]
            return "\n".join([*spaces, f"{self.settings.budget.trials} trials, chosen as the search goes"])
        return "\n".join(
            [
                *(f"{trial.name}: {format_overrides(trial.varied)}" for trial in self.trials),
                f"{len(self.trials)} trials",
            ]
        )

    def _list_fixed_trials(self) -> Iterator[Trial]:
        """Seed by seed, so that a report in mid-sweep has every variant early."""
        settings = self.settings
        points = [
            dict(zip(settings.grid, values, strict=True)) for values in itertools.product(*settings.grid.values())
        ]
        for seed, (name, variant), point in itertools.product(
            settings.seeds, (settings.variants or {"": {}}).items(), points
        ):
            label = f"{name} {format_overrides(point)}".strip() or "params.yaml"
            yield self.create_trial(
                label, seed, _flatten_overrides(variant or {}) | point, f"variants.{name}" if name else "grid"
            )

    def create_trial(self, variant: str, seed: int, varied: Overrides, location: str = "search") -> Trial:
        """Return a trial with checked settings. location is the key of the sweep file that an error names."""
        common = _flatten_overrides(self.settings.set) | self._overrides
        overrides = common | varied | {"train.seed": seed, "run.workers": self.settings.resources.workers}
        try:
            for key in common | varied:
                _check_sweepable(key, key in varied)
            params = parse_params(self._base, overrides)
            Workspace(self.workspace.root, params).get_plugin_files()
            params.train.check_workers(params.run.workers)
            require(params.splits.score != (), "splits.score", "in params.yaml must name the split to score")
            require(
                (params.train.validations > 1 and params.splits.validate) or not self.settings.search,
                "train.validations",
                "must be 2 or more in a search, with a split in splits.validate",
            )
        except SettingError as error:
            if error.key in self._overrides:
                raise InputError(f"--set: {error}") from error
            source = "set" if error.key in common and error.key not in varied else location
            raise SettingError(
                source if source.endswith(error.key) else f"{source}.{error.key}", error.reason
            ) from error
        return Trial(variant, seed, varied, params)


def _flatten_overrides(overrides: Overrides) -> Overrides:
    """Sections may be written nested, ``model: {arn: false}``, as well as dotted."""
    nested = {key: value for key, value in overrides.items() if "." not in key and isinstance(value, dict)}
    return {key: value for key, value in overrides.items() if key not in nested} | dict(flatten_mapping(nested))


def _check_sweepable(key: str, varied: bool) -> None:
    section = key.partition(".")[0]
    advice = f"vary it with `dvc exp run -S {key}=VALUE`, and compare with `dvc exp show`"
    require(section not in _SHARED_SECTIONS, key, f"cannot be swept, as all trials share the prepared data: {advice}")
    require(key != "train.seed", key, "comes from the sweep's seeds")
    require(not (varied and section == "run"), key, "changes no result, so it cannot be varied")
