"""A validation pass resumes with `resume=True`, and otherwise starts over."""

import json
from itertools import islice

import pytest
from support import valid_keys
from torch.utils.data import DataLoader

import shardpipe as sp


def stream(manifest, **options):
    options = {"batch_size": 8, "buckets": 32, "decode": False, "resume": True} | options
    return sp.ValStream(manifest, **options)


def saved_after(source, batches):
    loop = iter(source)
    seen = list(islice(loop, batches))
    return json.loads(json.dumps(source.state_dict())), seen


@pytest.mark.parametrize("wrap", [sp.Loader, lambda bare: bare])
def test_a_pass_resumes_at_every_step_and_is_followed_by_a_whole_one(manifest, wrap):
    whole = [valid_keys(stream(manifest, rank=rank, world_size=3)) for rank in range(3)]
    for step in range(1, len(stream(manifest, rank=0, world_size=3))):
        states = []
        for rank in range(3):
            state, seen = saved_after(wrap(stream(manifest, rank=rank, world_size=3)), step)
            states.append(state)
            resumed = wrap(stream(manifest, rank=rank, world_size=3))
            resumed.load_state_dict(states[0])
            assert resumed.state_dict() == state
            assert valid_keys(seen) + valid_keys(resumed) == valid_keys(resumed) == whole[rank]
        assert states == [states[0]] * 3


def test_workers_do_not_count_what_they_prefetch(manifest):
    with sp.Loader(stream(manifest), num_workers=2) as loader:
        _, seen = saved_after(loader, 3)
        assert valid_keys(seen) + valid_keys(loader) == valid_keys(stream(manifest))


@pytest.mark.parametrize("loop", [list, lambda loader: list(loader.batches(3))])
def test_a_state_between_passes_fits_any_world_and_gives_a_whole_pass(manifest, loop):
    loop(loader := sp.Loader(stream(manifest, rank=0, world_size=2)))
    resumed = sp.Loader(stream(manifest, batch_size=5))
    resumed.load_state_dict(loader.state_dict())
    assert resumed.epoch == (loop is list), "so a job can tell that its pass was completed"
    assert len(valid_keys(resumed)) == 101


def test_a_short_pass_resumes_to_its_own_end(manifest):
    first, second = sp.Loader(stream(manifest)), sp.Loader(stream(manifest))
    seen = list(islice(first.batches(5), 2))
    second.load_state_dict(first.state_dict())
    assert valid_keys([*seen, *second.batches(5)]) == valid_keys(second.batches(5))


@pytest.mark.parametrize(
    ("change", "message"),
    [({"rank": 0, "world_size": 2}, "world_size=2"), ({"batch_size": 4}, "batch_size=4")],
)
def test_a_pass_that_cannot_resume_says_why(manifest, change, message):
    state, _ = saved_after(stream(manifest), 2)
    resumed = sp.Loader(stream(manifest, **change))
    with pytest.raises(sp.ShardpipeError, match=f"batch_size=8 and world_size=1.*{message}"):
        resumed.load_state_dict(state)


def test_by_default_a_pass_starts_over_and_the_state_has_no_progress(manifest):
    default = sp.Loader(stream(manifest, resume=False))
    assert saved_after(default, 2)[0] == stream(manifest).state_dict()
    state, _ = saved_after(stream(manifest), 2)
    assert list(state) == list(default.state_dict())
    with pytest.warns(UserWarning, match="starts over"):
        default.load_state_dict(state)
    assert len(valid_keys(default)) == 101


def test_a_dataloaders_workers_are_refused(manifest):
    with pytest.raises(sp.ShardpipeError, match="resume=True cannot work"):
        list(DataLoader(stream(manifest), batch_size=None, num_workers=1))


def test_a_nested_loop_gives_whole_passes_or_an_error(manifest):
    loader = sp.Loader(stream(manifest, resume=False, batch_size=32))
    assert [len(valid_keys(loader)) for _ in loader] == [101] * len(loader)
    outer, inner = iter(loader), loader.batches(2)
    next(outer), next(inner)
    with pytest.raises(sp.ShardpipeError, match="nested loop"):
        list(outer)
    loader = sp.Loader(stream(manifest))
    with pytest.raises(sp.ShardpipeError, match="nested loop"):
        [list(loader) for _ in loader]
