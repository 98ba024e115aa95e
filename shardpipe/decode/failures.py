"""Counts the samples that `on_error="skip"` replaces, and stops a run that has too many."""

from shardpipe.decode.job import Skip
from shardpipe.errors import ShardpipeError, log

MIN_ROWS = 1000  # that a share is taken of, so that one early failure does not end a run


class Failures:
    def __init__(self) -> None:
        self.rows = 0
        self.count = 0

    def add(self, rows: int, failures: list[str], skip: Skip | None) -> None:
        self.rows += rows
        self.count += len(failures)
        for failure in failures:
            log.warning(f"shardpipe skipped {failure}")
        if skip and failures and self.count > skip.limit * max(self.rows, MIN_ROWS):
            raise ShardpipeError(
                f"{self.count:,} of {self.rows:,} samples have failed, past the limit of "
                f"{skip.limit:.0%}. The last was {failures[-1]} `shardpipe verify --decode` lists "
                "the damage; on_error=Skip(limit=...) allows more."
            )
