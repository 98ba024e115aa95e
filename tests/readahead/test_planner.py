"""The policy of read-ahead, one function at a time."""

import numpy as np
import pytest

from shardpipe.readahead import planner
from shardpipe.readahead.planner import MAX_READ_BYTES, MEMBER, MIN_RISK_BYTES, OPENING_STEPS

PHOTO, MB = 100_000, 10**6


def members(offsets, sizes=PHOTO, steps=0, shards=0, epochs=0):
    made = np.zeros(len(offsets), MEMBER)
    made["offset"], made["size"], made["cell"] = offsets, sizes, np.arange(len(offsets))
    made["step"], made["shard"], made["epoch"] = steps, shards, epochs
    return made


def photos(numbers, **fields):
    """Photos that lie one after the other, with a header between them."""
    return members(np.array(numbers) * (PHOTO + 512), **fields)


def cells(reads):
    return [read["cell"].tolist() for read in reads.each()]


def apart(count, size, steps, epochs=0):
    """Reads of one member each."""
    return planner.join(members([0] * count, size, steps, np.arange(count), epochs))


def test_neighbours_are_one_read_that_is_due_with_the_first_of_them():
    reads = planner.join(photos([2, 0, 1, 5, 4], steps=[9, 7, 8, 3, 6]))
    assert cells(reads) == [[4, 3], [1, 2, 0]]  # photo 3 is not wanted, and is not read over
    assert reads.steps.tolist() == [3, 7] and reads.sizes.tolist() == [2 * PHOTO, 3 * PHOTO]


@pytest.mark.parametrize("field", ["shards", "epochs"])
def test_no_read_spans_shards_or_epochs(field):
    assert cells(planner.join(photos([0, 1, 2], **{field: [0, 0, 1]}))) == [[0, 1], [2]]


def test_a_small_unwanted_member_is_read_over_but_a_large_one_is_not():
    label, caption = PHOTO + 512, PHOTO + 10_000  # with a document of 8 KB between them
    sample = members([0, label, caption], [PHOTO, 4, 100])
    assert cells(planner.join(sample)) == [[0, 1, 2]]
    assert cells(planner.join(photos([0, 1, 2], sizes=100))) == [[0], [1], [2]]  # captions alone


def test_a_long_run_is_cut_into_even_reads():
    sizes = planner.join(photos(range(90))).sizes
    assert sizes.tolist() == [30 * PHOTO] * 3 and sizes.sum() > 2 * MAX_READ_BYTES


def test_members_longer_than_a_read_are_read_singly():
    videos = members(np.arange(4) * (50 * MB + 512), 50 * MB)
    assert cells(planner.join(videos)) == [[0], [1], [2], [3]]


def test_a_member_that_two_steps_want_is_in_one_read():
    assert cells(planner.join(photos([3, 3], steps=[1, 20]))) == [[0, 1]]


def test_no_members_make_no_reads():
    reads = planner.join(members([]))
    assert reads.each() == [] and planner.paced(reads, 0, PHOTO, MB) == 0


def test_a_plan_takes_neighbours_from_all_steps_in_view_and_from_no_later_one():
    coming = photos([0, 1, 2, 10, 11], steps=[0, 7, 8, 2, 3])
    reads, rest, until = planner.plan(coming, 0, 8, last=False)
    assert (cells(reads), sorted(rest["cell"]), until) == ([[0, 1]], [2, 3, 4], 2)
    reads, rest, until = planner.plan(coming, 0, 9, last=True)
    assert (cells(reads), len(rest), until) == ([[0, 1, 2], [3, 4]], 0, 9)


def test_the_horizon_covers_a_span_within_the_bound():
    assert 100 * MB * 3 < planner.horizon(3 * MB, 100, 10_000, 800 * MB) <= 400 * MB
    assert planner.horizon(30 * MB, 100, 10_000, 800 * MB) < 800 * MB
    assert planner.horizon(3 * MB, 100, 10_000, 0) == 0
    assert planner.horizon(3 * MB, 1, 10_000, 800 * MB) > 32 * MAX_READ_BYTES


def test_reads_start_in_bursts_and_only_where_there_is_room():
    reads = apart(100, 3 * MB, steps=np.arange(1, 101))
    assert planner.paced(reads, 0, 3 * MB, 800 * MB) == 17
    assert planner.paced(reads, 0, 3 * MB, 10 * MB) == 3
    assert planner.paced(reads, 0, 3 * MB, -1) == 0
    assert planner.paced(apart(100, 3 * MB, steps=200), 0, MB, 800 * MB) == 2  # no hurry


def test_a_burst_holds_the_next_step_and_two_steps_worth():
    assert planner.paced(apart(50, 3 * MB, steps=4), 4, 3 * MB, 800 * MB) == 50
    assert planner.paced(apart(50, 10 * MB, steps=9), 0, 100 * MB, 800 * MB) == 20


def test_little_is_risked_on_the_next_epoch():
    reads = apart(200, MB, steps=np.arange(200), epochs=[0] * 50 + [1] * 150)
    assert planner.worth_risking(reads, 0, 500 * MB, 0) == 50 + 90
    assert planner.worth_risking(reads, 0, 500 * MB, 95 * MB) == 50
    assert planner.worth_risking(reads, 0, MB, 0) == 50 + MIN_RISK_BYTES // MB
    assert planner.worth_risking(reads, 1, MB, 0) == 200


def test_opening_steps_are_read_alone_and_break_up_no_read():
    late = 100 + OPENING_STEPS
    reads = planner.join(photos(range(5), steps=[100, late + 2, late - 1, late, late + 1]))
    alone, rest = planner.opening(reads, 100, MB)
    assert (cells(alone), cells(rest), rest.steps.tolist()) == ([[0], [2]], [[1, 3, 4]], [late])
    alone, rest = planner.opening(reads, 100, PHOTO)
    assert (cells(alone), cells(rest)) == ([[0]], [[1, 2, 3, 4]])


def test_more_memory_is_asked_for_only_where_it_would_lengthen_reads():
    short, long = apart(9, PHOTO, 0), apart(9, 50 * MB, 0)
    wanted = planner.memory_wanted(short, 3 * MB, 100, 100 * MB)
    assert planner.horizon(3 * MB, 100, 1000, wanted) >= 300 * MB
    assert not planner.memory_wanted(short, 3 * MB, 100, wanted)
    assert not planner.memory_wanted(short, 3 * MB, 1, 0)  # a full shuffle has no neighbours
    assert not planner.memory_wanted(long, 50 * MB, 100, 100 * MB)
