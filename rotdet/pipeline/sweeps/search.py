"""Chooses a search's trials with Optuna, whose own storage lets an interrupted search resume."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from rotdet.pipeline.databases import create_database
from rotdet.pipeline.sweeps.plan import Plan, Trial, format_overrides
from rotdet.utils.fingerprint import fingerprint_value

_STATES = {"finished": TrialState.COMPLETE, "stopped": TrialState.PRUNED, "failed": TrialState.FAIL}


def _create_distribution(name: str, values: list[Any]) -> BaseDistribution:
    if name == "choice":  # by position, because Optuna stores only plain values
        return CategoricalDistribution(range(len(values)))
    is_integer = all(isinstance(value, int) for value in values) and values[1] > 1
    return (IntDistribution if is_integer else FloatDistribution)(values[0], values[1], log=name == "log_uniform")


class Search:
    """An Optuna study. Other settings, data or a new training algorithm start another one."""

    def __init__(self, plan: Plan, directory: Path, base_key: str) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.plan, self._trial_numbers = plan, dict[str, int]()
        self._space = {
            key: _create_distribution(*next(iter(space.items()))) for key, space in plan.settings.search.items()
        }
        storage_uri = f"sqlite:///{directory / 'optuna.db'}"
        create_database(storage_uri, optuna.storages.RDBStorage)
        self._study = optuna.create_study(
            storage=storage_uri,
            study_name=fingerprint_value([base_key, asdict(plan.settings)["search"]])[:16],
            direction="maximize",
            load_if_exists=True,
        )
        self._study.sampler = optuna.samplers.TPESampler(
            seed=plan.settings.seeds[0] + len(self._study.trials), constant_liar=True
        )

    def list_earlier_trials(self) -> list[Trial]:
        """Return the trials of previous calls."""
        return [
            self._convert_trial(optuna_trial)
            for optuna_trial in self._study.trials
            if optuna_trial.params.keys() == self._space.keys()
        ]

    def is_unfinished(self, trial: Trial) -> bool:
        """Return True if the study has no result of this trial."""
        return self._study.trials[self._trial_numbers[trial.name]].state == TrialState.RUNNING

    def suggest_trials(self) -> Iterator[Trial]:
        """Yield new trials, each sampled from the results so far, until the budget is reached."""
        while len(self._study.trials) < self.plan.settings.budget.trials:
            yield self._convert_trial(self._study.ask(self._space))

    def tell(self, trial: Trial, status: str, score: float | None) -> None:
        """Give the study a trial's result."""
        state = _STATES[status if score is not None or status != "finished" else "failed"]
        self._study.tell(self._trial_numbers[trial.name], score if state == TrialState.COMPLETE else None, state)

    def _convert_trial(self, optuna_trial: optuna.Trial | FrozenTrial) -> Trial:
        spaces = self.plan.settings.search
        varied = {
            key: spaces[key]["choice"][value] if "choice" in spaces[key] else value
            for key, value in optuna_trial.params.items()
        }
        trial = self.plan.create_trial(
            f"{optuna_trial.number + 1}: {format_overrides(varied)}", self.plan.settings.seeds[0], varied
        )
        self._trial_numbers[trial.name] = optuna_trial.number
        return trial
