"""The figures of one work, as the JSON file holds them."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from tqdm import tqdm

from tools.benchmark.job import Failure

T = TypeVar("T")


@dataclass
class Row:
    """One contender. `runs` has the figures of each round, by name."""

    contender: str
    workers: int | None = None
    trial: dict[int | None, float] = field(default_factory=dict)
    psnr: dict[str, float] | None = None
    runs: list[dict[str, float]] = field(default_factory=list)
    skipped: str | None = None
    failed: str | None = None

    @property
    def in_play(self) -> bool:
        return not (self.skipped or self.failed)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        """One contender's failure does not cost the others their figures."""
        try:
            yield
        except Failure as failure:
            print(f"{self.contender} failed:\n{failure}", file=sys.stderr)
            self.failed = str(failure).splitlines()[-1]


@dataclass
class Result:
    work: str
    about: str
    rows: list[Row]


def turns(players: Sequence[T], rounds: int) -> Iterator[T]:
    """Every other round goes backwards, so that a drift in the machine's speed favours nobody."""
    order = [p for n in range(rounds) for p in (reversed(players) if n % 2 else players)]
    return progress(order, "runs")


def progress(items: list[T], what: str) -> Iterator[T]:
    yield from tqdm(items, what, leave=False, disable=None)


def best_of(rates: dict[int | None, float]) -> int | None:
    """A trial is short, so the first count stays unless another is clearly faster."""
    first, fastest = next(iter(rates)), max(rates, key=rates.__getitem__)
    return fastest if rates[fastest] > 1.03 * rates[first] else first
