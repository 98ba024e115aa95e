"""Counts what was handed over and what was skipped, and stops a run that skips too much."""

from collections.abc import Sequence
from dataclasses import dataclass

from shardpipe.decode.settings import Skip
from shardpipe.errors import ShardpipeError, describe, log
from shardpipe.schedule.job import Job

MIN_ROWS = 1000  # that a share is taken of, so that one early failure does not end a run


@dataclass
class Counters:
    """One rank's totals."""

    rows: int = 0  # fillers aside
    fillers: int = 0  # that were planned
    skipped: int = 0  # that failed
    rejected: int = 0  # by the transform
    bytes_read: int = 0
    retries: int = 0
    cache_hits: int = 0  # pictures that the pixel cache had
    cache_misses: int = 0

    @property
    def samples(self) -> int:
        return self.rows - self.skipped - self.rejected

    def add_rejected(self, job: Job, numbers: Sequence[int]) -> None:
        if numbers and not self.rejected:
            first = job.rows[numbers[0]]
            cause = 'the transform set "valid" to False. Later ones are only counted.'
            log.warning(f"shardpipe left out {describe(first.url, first.key, cause)}")
        self.rejected += len(numbers)

    def add_failures(self, failures: list[str], skip: Skip | None) -> None:
        self.skipped += len(failures)
        for failure in failures:
            log.warning(f"shardpipe skipped {failure}")
        if skip and failures and self.skipped > skip.limit * max(self.rows, MIN_ROWS):
            raise ShardpipeError(
                f"{self.skipped:,} of {self.rows:,} samples have failed, past the limit of "
                f"{skip.limit:.0%}. The last was {failures[-1]} `shardpipe verify --decode` lists "
                "the damage; on_error=Skip(limit=...) allows more."
            )
