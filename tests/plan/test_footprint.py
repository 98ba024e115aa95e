"""The estimates of a plan's memory are below what it takes, and not far below."""

import tracemalloc

import pytest

from shardpipe.plan.epochs import Epochs
from shardpipe.plan.population import Population
from shardpipe.plan.position import Position, StepSize
from shardpipe.plan.sequence import Share
from shardpipe.plan.train import TrainPlan
from shardpipe.plan.val import ValPlan
from shardpipe.schedule import memory

N = 200_000


def assert_near_peak(estimate, work):
    tracemalloc.start()
    try:
        work()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak / 4 < estimate < peak


@pytest.mark.parametrize(
    "shares",
    [
        [("full shuffle", N, N, 1)],
        [("blocks", 32 * N, 32 * N, 32)],
        [("repeated", 10, N, 1)],
        [("thinned", N, 10, 1)],
        [("large", 32 * N, 16 * N, 32), ("tiny", 10, N, 1)],
    ],
    ids=lambda shares: shares[0][0],
)
def test_an_epoch(shares):
    shares = tuple(Share(*share) for share in shares)
    assert_near_peak(memory.sequence_bytes(shares), lambda: Epochs(shares, 0, None).sequence(0, 0))


def test_a_span():
    shares, step_size = (Share("", N, N, 32),), StepSize((N // 20,))
    plan = TrainPlan(Population.ungrouped(N), shares, seed=0, step_size=step_size)
    estimate = memory.span_bytes(shares, step_size)
    assert_near_peak(estimate, lambda: plan.segment(Position()).batch(0))


@pytest.mark.parametrize("batch", [1, 32])
def test_a_validation_pass(batch):
    assert_near_peak(
        memory.validation_bytes(N, batch),
        lambda: ValPlan(Population.ungrouped(N), batch_sizes=(batch,), rank=0, world_size=1),
    )
