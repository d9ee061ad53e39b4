"""Prints the progress of training, and passes its metrics on in groups."""

import statistics
import time
from collections.abc import Callable
from datetime import timedelta

from rotdet.training.checkpoints import Row
from rotdet.training.distributed import get_rank_and_world_size, run_on_leader
from rotdet.utils.logging import log_message

_INTERVAL_SECONDS = 15


class ProgressReporter:
    """Collects rows, and reports them every 15 seconds and after each validation.

    All workers call on_report at the same steps, as Ray Train requires. Only the first one prints.
    """

    def __init__(
        self, step_count: int, batch_size: int, note: str, on_report: Callable[[list[Row]], None] | None
    ) -> None:
        self.step_count, self.batch_size, self.note, self.on_report = step_count, batch_size, note, on_report
        self._rows: list[Row] = []
        self._reported_at = float("-inf")

    def __call__(self, row: Row) -> None:
        """Buffer row, and report the buffered rows if a report is due."""
        self._rows.append(row)
        is_due = run_on_leader(lambda: time.monotonic() - self._reported_at > _INTERVAL_SECONDS)
        if is_due or "val_map" in row or row["step"] == self.step_count:
            if get_rank_and_world_size()[0] == 0:
                log_message(self._format_line(row))
            rows, self._rows, self._reported_at = self._rows, [], time.monotonic()
            if self.on_report:
                self.on_report(rows)

    def _format_line(self, row: Row) -> str:
        speed = statistics.fmean(earlier["tiles_per_second"] for earlier in self._rows)
        remaining = timedelta(seconds=round((self.step_count - row["step"]) * self.batch_size / speed))
        line = f"step {row['step']}/{self.step_count}  loss {row.get('loss', float('nan')):.3f}"
        line += f"  {speed:.1f} tiles/s  {remaining} left"
        return f"{line}  validation mAP {row['val_map']:.4f}{self.note}" if "val_map" in row else line
