"""Compares a sweep's variants over their seeds."""

import statistics
import warnings
from dataclasses import dataclass

from scipy import stats

from rotdet.pipeline.sweeps.record import SweepRecord, TrialRecord


@dataclass
class Variant:
    """The trials that differ only in their seed."""

    name: str
    trials: list[TrialRecord]

    @property
    def finished(self) -> list[TrialRecord]:
        """The trials that have a score."""
        return [trial for trial in self.trials if trial.score is not None]

    @property
    def scores(self) -> list[float]:
        """The mAP of each finished trial."""
        return [trial.score for trial in self.trials if trial.score is not None]

    @property
    def mean(self) -> float | None:
        """The mean mAP."""
        return statistics.fmean(self.scores) if self.scores else None

    @property
    def standard_deviation(self) -> float | None:
        """The sample standard deviation."""
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    def get_class_ap(self, name: str) -> float | None:
        """Return the mean AP of a class."""
        aps = [trial.metrics["classes"][name]["ap"] for trial in self.finished if trial.metrics]
        return statistics.fmean(aps) if aps and None not in aps else None


def group_by_variant(record: SweepRecord) -> list[Variant]:
    """Return the variants, in the order of their first trials."""
    names = dict.fromkeys(trial.variant for trial in record.trials)
    return [Variant(name, [trial for trial in record.trials if trial.variant == name]) for name in names]


def compare_scores(scores: list[float], baseline: list[float]) -> tuple[float | None, float | None, float | None, str]:
    """Return the difference of the means, the ends of Welch's 95% interval, and a verdict."""
    if not (scores and baseline):
        return None, None, None, ""
    change = statistics.fmean(scores) - statistics.fmean(baseline)
    if min(len(scores), len(baseline)) < 2:
        return change, None, None, "one seed: noise unknown"
    margin = 0.0
    if statistics.variance(scores) + statistics.variance(baseline):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # of a group with no variance
            margin = float(stats.ttest_ind(scores, baseline, equal_var=False).confidence_interval().high) - change
    verdict = "within the noise" if abs(change) <= margin else "better" if change > 0 else "worse"
    return change, change - margin, change + margin, verdict
