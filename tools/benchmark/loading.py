"""Loaders compared: a check and a trial for each, then timed runs in turns."""

from dataclasses import replace

from tools.benchmark.contenders import CONTENDERS
from tools.benchmark.data import index_for
from tools.benchmark.job import Failure, Job, Step
from tools.benchmark.launch import in_child
from tools.benchmark.results import Row, best_of, progress, turns
from tools.benchmark.step import step_of

SOAK_PARTS = 10


def compare(jobs: dict[str, Job], rounds: int, seconds: float) -> list[Row]:
    rows = [_try(name, job, seconds / 3) for name, job in progress(list(jobs.items()), "trials")]
    for row in turns(rows, rounds):
        if row.in_play:
            with row.noting_failure():
                contender, job = CONTENDERS[row.contender], jobs[row.contender]
                speed, process = in_child("timed", contender, job, row.workers, seconds)
                figures = speed._asdict() | {"peak_pss": max(pss for _, pss in process.memory)}
                row.runs.append({k: value for k, value in figures.items() if value is not None})
    return rows


def step_within_reach(job: Job, seconds: float) -> Step:
    """A step that asks for half of what the slower loader supplies with the cores to itself."""
    rows = [_try(name, job, seconds / 3) for name in ("shardpipe", "dataloader")]
    if failed := next((row.failed for row in rows if row.failed), None):
        raise Failure(failed)
    return step_of(job.batch_size / (min(row.trial[row.workers] for row in rows) / 2))


def soak(job: Job, seconds: float) -> Row:
    """One long run. Here `runs` has its tenths."""
    row, contender = Row("shardpipe"), CONTENDERS["shardpipe"]
    with row.noting_failure():
        index_for(contender.library, job.data)
        parts, process = in_child("soak", contender, job, seconds / SOAK_PARTS, SOAK_PARTS)
        for start, speed, end in parts:
            so_far = [(when, pss) for when, pss in process.memory if when <= end]
            looks = [pss for when, pss in so_far if when >= start] or [so_far[-1][1]]
            row.runs.append(
                {"samples_per_second": speed.samples_per_second, "peak_pss": max(looks)}
            )
    return row


def _try(name: str, job: Job, seconds: float) -> Row:
    row, contender = Row(name), CONTENDERS[name]
    if missing := contender.missing():
        return replace(row, skipped=f"{' and '.join(missing)} not installed")
    with row.noting_failure():
        index_for(contender.library, job.data)
        trial, _ = in_child("trial", contender, job, contender.worker_counts(job), seconds)
        row.trial, row.workers = trial.rates, best_of(trial.rates)
        row.psnr = trial.quality and trial.quality._asdict()
    return row
