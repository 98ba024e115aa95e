"""Contenders compared: a check and a trial for each, then timed runs in turns."""

from statistics import median

from tools.benchmark.comparison.indexes import index_for
from tools.benchmark.comparison.job import Job
from tools.benchmark.comparison.timing import RATE, timed, trial
from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.launch import in_child, run_function
from tools.benchmark.table import Column, Figures, Row, figure, ratios, take_rounds

ROUNDS, SECONDS = 2, 2.0
COLUMNS: dict[str, Column] = {
    "Contender": lambda row: row.name,
    "Workers": lambda row: "default" if row["workers"] is None else row["workers"],
    "Samples/s": figure(RATE, ",.0f"),
    "CPU ms/sample": figure("cpu_per_sample", "#.3g", 1e3),
    "Peak PSS, MB": figure("peak_pss", ",.0f", 1e-6),
}


def compare(jobs: dict[str, Job], rounds: int, seconds: float) -> list[Row]:
    """`jobs` has each contender's own, by its name."""

    def measure(row: Row) -> Figures:
        contender, job = CONTENDERS[row.name], jobs[row.name]
        figures, process = run_function(timed, contender, job, row["workers"], seconds, watch=True)
        return figures | {"peak_pss": max(process.pss.values())}

    return take_rounds([tried(name, job, seconds) for name, job in jobs.items()], measure, rounds)


def entered(name: str) -> Row:
    row = Row(contender=name)
    if missing := CONTENDERS[name].missing():
        row.skipped = f"{' and '.join(missing)} not installed"
    return row


def tried(name: str, job: Job, seconds: float) -> Row:
    """A contender's row, with its output checked and its workers chosen."""
    row, contender = entered(name), CONTENDERS[name]
    if row.in_play:
        with row.noting_failure():
            index_for(contender.library, job.data)
            rates, psnr = in_child(trial, contender, job, seconds / 3)
            row.settings |= {"workers": best_of(rates), "trial": rates, "psnr": psnr}
    return row


def best_of(rates: dict[int | None, float]) -> int | None:
    """A trial is short, so the first count stays unless another is clearly faster."""
    first, fastest = next(iter(rates)), max(rates, key=rates.__getitem__)
    return fastest if rates[fastest] > 1.03 * rates[first] else first


def ratio_columns(rows: list[Row]) -> dict[str, Column]:
    """Each row's speed over that of webdataset, of the best peer, and of the limit."""

    def ratio_to(base: Row) -> Column:
        return lambda row: f"{median(ratios(row, base, RATE)):.2f}"

    named = {row.name: row for row in rows if row.in_play}
    bases = {"x webdataset": named.get("webdataset")}
    if peers := [row for name, row in named.items() if CONTENDERS[name].peer]:
        best = max(peers, key=lambda row: median(row.figures(RATE)))
        if best.name != "webdataset":
            bases[f"x best peer ({best.name})"] = best
    bases["x limit"] = named.get("limit")
    return {heading: ratio_to(base) for heading, base in bases.items() if base}
