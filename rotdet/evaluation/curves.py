"""Precision-recall curves, and the values derived from them."""

from dataclasses import dataclass

import numpy as np

F1_KEYS = ("precision", "recall", "f1", "f1_score_threshold")


@dataclass
class PrecisionRecallCurve:
    """Precision and recall after each detection that is not ignored, in descending order of score."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @classmethod
    def from_matches(
        cls, scores: np.ndarray, is_true_positive: np.ndarray, ground_truth_count: int
    ) -> "PrecisionRecallCurve":
        """Accumulate detections that are sorted by descending score."""
        true_positives = np.cumsum(is_true_positive)
        return cls(scores, true_positives / np.arange(1, len(scores) + 1), true_positives / max(ground_truth_count, 1))

    def precision_at(self, recalls: np.ndarray) -> np.ndarray:
        """Return the maximum precision at or above each recall, or 0 for a recall that is not reached."""
        envelope = np.maximum.accumulate(np.append(self.precision, 0)[::-1])[::-1]
        return envelope[np.searchsorted(self.recall, recalls)]

    def compute_voc07_ap(self) -> float:
        """Return the mean interpolated precision at 11 recall thresholds."""
        # As in the official code, three thresholds are slightly above their decimals, such as 0.30000000000000004.
        return float(self.precision_at(np.arange(11) * 0.1).mean())

    def compute_area_ap(self) -> float:
        """Return the area under the interpolated curve."""
        return float((np.diff(self.recall, prepend=0) * self.precision_at(self.recall)).sum())

    def find_best_f1(self) -> dict[str, float | None]:
        """Return the F1_KEYS at the score threshold that maximizes F1."""
        f1 = 2 * self.precision * self.recall / np.maximum(self.precision + self.recall, 1e-12)
        f1[:-1][self.scores[:-1] == self.scores[1:]] = 0  # no threshold separates equal scores
        if not f1.any():
            return dict(zip(F1_KEYS, (0.0, 0.0, 0.0, None), strict=True))
        columns = self.precision, self.recall, f1, self.scores
        return {key: float(column[f1.argmax()]) for key, column in zip(F1_KEYS, columns, strict=True)}
