"""Whole runs on real schedules with the shipped constants, counted with no byte being read."""

from itertools import islice
from typing import NamedTuple

import numpy as np
import pytest

from shardpipe.plan.buckets import as_buckets
from shardpipe.plan.population import Population
from shardpipe.plan.position import Position, StepSize
from shardpipe.plan.sequence import Share
from shardpipe.plan.train import TrainPlan
from shardpipe.readahead.planner import MEMBER, OPENING_STEPS
from shardpipe.readahead.queue import ReadQueue, Step
from shardpipe.schedule.schedule import Topology, TrainSchedule, ValSchedule
from shardpipe.storage.options import Remote

SHAPES = [(375, 500), (333, 500), (500, 375), (500, 333), (500, 500), (281, 500), (400, 500)]
SHARES = [0.38, 0.24, 0.12, 0.08, 0.08, 0.02, 0.08]
PHOTO, SHARD_SAMPLES, MB = 109_000, 800, 10**6
DEFAULT = Remote().read_ahead


class Samples:
    """Stands in for a selection, with one member for each sample."""

    def __init__(self, count, size):
        draws = np.random.default_rng(0)
        shapes = draws.choice(len(SHAPES), count, p=SHARES)
        self.population = Population.resized(shapes, np.array(SHAPES), as_buckets(512))
        self.sizes = draws.integers(size // 2, size * 3 // 2, count)
        self.offsets = np.cumsum(self.sizes + 1024) - self.sizes


def steps_of(schedule):
    samples = schedule.selection
    for position in schedule.positions(Position()):
        numbers = schedule.planned(position).samples
        members = np.zeros(len(numbers), MEMBER)
        members["shard"], members["cell"] = numbers // SHARD_SAMPLES, np.arange(len(numbers))
        members["offset"], members["size"] = samples.offsets[numbers], samples.sizes[numbers]
        lengths = schedule.span(position), schedule.length(position)
        yield Step(members, len(numbers), position.epoch, *lengths)


def training(ranks=1, steps=200, size=PHOTO, rows=32, block=29):
    samples = Samples(count := steps * rows * ranks, size)
    sources = (Share("", count, count, block),)
    plan = TrainPlan(samples.population, sources, seed=0, step_size=StepSize((rows * ranks,)))
    return TrainSchedule(samples, Topology(ranks // 2, ranks), plan, 1)


class Run(NamedTuple):
    samples_a_request: float
    sent_share: float  # of the bytes that the batches need
    buffered: list[int]  # bytes after each step, besides that step's own
    bursts: list[int]  # bytes started at each step
    notice: list[int]  # for each step, how many steps earlier its last read started
    lacking: int  # the first step after the run that has not been fetched whole
    warnings: list[int]


def run(schedule, epochs=1, memory=DEFAULT):
    warnings, reads, buffered, bursts, notice = [], [], [], [], []
    queue = ReadQueue(memory, warnings.append)
    queue.follow(steps_of(schedule))
    started = {}  # the step at which each member was asked for
    held = samples = needed = 0

    def start(members, now):
        reads.append(members)
        keys = members[["step", "cell"]].tolist()
        assert not started.keys() & keys
        started.update(dict.fromkeys(keys, now))
        return int(members["size"].sum())

    for now in range(epochs * schedule.length(Position())):
        queued = queue.peek()
        due = sum(start(members, now) for members in queue.take_due())
        notice.append(now - max(map(started.get, queued.step.members[["step", "cell"]].tolist())))
        queue.pop()
        early = sum(start(members, now) for members in queue.take_early(queued.step.epoch))
        held += due + early - queued.size
        buffered.append(held)
        bursts.append(due + early)
        samples, needed = samples + len(queued.step.members), needed + queued.size
    sent = sum(int(read["offset"][-1] + read["size"][-1] - read["offset"][0]) for read in reads)
    lacking = next((n for n in range(1000) if not queue.peek(n) or queue.lacks(now + 1 + n)), 1000)
    return Run(samples / len(reads), sent / needed, buffered, bursts, notice, lacking, warnings)


@pytest.mark.parametrize(("ranks", "length"), [(1, 14.8), (8, 10.7), (64, 10.7)])
def test_an_epoch_of_photos_takes_long_reads_and_little_else(ranks, length):
    done = run(training(ranks))
    assert done.samples_a_request >= length and done.sent_share <= 1.21
    assert done.lacking >= OPENING_STEPS and not done.warnings


def test_a_validation_pass_reads_nothing_else():
    samples = Samples(8 * 6400, PHOTO)
    done = run(ValSchedule(samples, Topology(4, 8), (32,), samples.population))
    assert done.samples_a_request >= 28 and done.sent_share <= 1.02
    assert done.buffered[-1] == 0 and not done.warnings


def test_spans_and_epochs_arrive_before_they_begin():
    notice = run(training(8, steps=400), epochs=2).notice
    assert min(notice[20:400] + notice[420:]) >= 16
    assert min(notice[400:420]) >= OPENING_STEPS - 1


def test_a_run_does_not_start_by_fetching_everything():
    done = run(training(8))
    assert max(done.bursts[:2]) < max(done.buffered) / 3 and max(done.bursts[2:]) < 60 * MB


@pytest.mark.parametrize(("size", "block", "alone"), [(PHOTO, 29, True), (400, 64, False)])
def test_the_first_batch_is_read_alone_if_its_neighbours_would_delay_it(size, block, alone):
    queue = ReadQueue(DEFAULT, pytest.fail)
    queue.follow(steps_of(training(8, size=size, block=block)))
    own = len(queue.peek().step.members)
    steps = np.concatenate(queue.take_due())["step"]
    assert (steps == 0).sum() == own and (len(steps) == own) == alone


@pytest.mark.parametrize("memory", [0, 20 * MB, 200 * MB, DEFAULT])
@pytest.mark.parametrize(
    "data", [{"rows": 64, "steps": 100}, {"size": 50 * MB, "rows": 1, "block": 1, "steps": 100}]
)
def test_what_waits_stays_within_the_bound(data, memory):
    buffered = run(training(**data), epochs=2, memory=memory).buffered
    assert max(buffered) <= memory
    assert max(buffered) > memory / 3 or memory < 200 * MB


def test_the_memory_that_a_warning_names_makes_reads_long():
    short = run(training(8), memory=200 * MB)
    enough = run(training(8), memory=short.warnings[0])
    assert short.samples_a_request < 3 and enough.samples_a_request > 10 and not enough.warnings


@pytest.mark.parametrize("size", [PHOTO, 50 * MB])
def test_samples_with_no_neighbours_bring_no_warning(size):
    assert not run(training(size=size, rows=4, block=1, steps=100), memory=20 * MB).warnings


def test_small_samples_come_into_view_a_few_steps_at_a_time():
    schedule = training(steps=2000, size=4000, block=256)
    steps, seen = islice(steps_of(schedule), 2000), []
    queue = ReadQueue(DEFAULT, pytest.fail)
    queue.follow(seen.append(step) or step for step in steps)
    counts = []
    while queue.peek():
        queue.take_due(), queue.pop(), queue.take_early(0)
        counts.append(len(seen))
    assert len(counts) == 2000 > counts[0] and np.diff(counts).max() <= 8
