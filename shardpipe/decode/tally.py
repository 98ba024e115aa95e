"""Counts what was handed over and what was skipped, and stops a run that skips too much."""

from dataclasses import dataclass

from shardpipe.decode.job import Job, Skip
from shardpipe.decode.table import stored_bytes
from shardpipe.errors import ShardpipeError, log

MIN_ROWS = 1000  # that a share is taken of, so that one early failure does not end a run


@dataclass
class Tally:
    rows: int = 0  # fillers aside
    skipped: int = 0
    bytes_read: int = 0
    retries: int = 0

    def add(self, job: Job, failures: list[str], skip: Skip | None) -> None:
        self.rows += sum(job.valid)
        self.skipped += len(failures)
        self.bytes_read += stored_bytes(job.rows)
        for failure in failures:
            log.warning(f"shardpipe skipped {failure}")
        if skip and failures and self.skipped > skip.limit * max(self.rows, MIN_ROWS):
            raise ShardpipeError(
                f"{self.skipped:,} of {self.rows:,} samples have failed, past the limit of "
                f"{skip.limit:.0%}. The last was {failures[-1]} `shardpipe verify --decode` lists "
                "the damage; on_error=Skip(limit=...) allows more."
            )
