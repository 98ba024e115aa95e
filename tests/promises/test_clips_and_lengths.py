"""Real streams of clips and of arrays: on several ranks, resumed, mixed, and with faults."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from support import picture, valid_keys, write_tar
from support.clips import numbered_clip
from support.groups import (
    AT_16_FPS,
    CLIPS,
    EDGES,
    KINDS,
    TOKENS,
    size_of,
    write_clips,
    write_damaged,
    write_tokens,
)

import shardpipe as sp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Case:
    """Two manifests, the arguments to read them with, and the keys that are not left out."""

    def __init__(self, kind, folder):
        self.name = kind
        if kind == "video":
            self.first = write_clips(folder, 27)
            self.second = write_clips(folder, 5, "stills", KINDS[:2], video=False)
            self.arguments, fits = CLIPS, AT_16_FPS.get
        else:
            lengths = np.random.default_rng(0).lognormal(2, 0.9, 50).astype(int)
            self.first = write_tokens(folder, [*lengths, 0, 32, 33])
            self.second = write_tokens(folder, [3, 9, 20, 7, 1], "few")
            self.arguments, fits = TOKENS, lambda length: length <= EDGES[-1]
        self.keys, self.other_keys = (
            sorted(key for key in valid_keys(every) if fits(size_of(key)))
            for source in (self.first, self.second)
            for every in [sp.ValStream(source, batch_size=99, decode=False)]
        )

    def streams(self, world_size, kind=sp.TrainStream, source=None, **changes):
        return [
            kind(source or self.first, rank=rank, world_size=world_size, **self.arguments | changes)
            for rank in range(world_size)
        ]

    def check(self, batch):
        """Every row holds what it should, fillers too."""
        sizes, column = list(map(size_of, batch["__key__"])), batch[self.name]
        if self.name == "video":
            assert {AT_16_FPS[size] for size in sizes} == {column.shape[2]}
            assert len(column) <= CLIPS["batch_size"][16, column.shape[2]]
            return
        edge = column.shape[1]
        assert len(column) <= TOKENS["batch_size"][edge]
        assert batch["tokens_length"].tolist() == sizes
        assert column.tolist() == [[*range(1, n + 1), *[0] * (edge - n)] for n in sizes]


@pytest.fixture(scope="module", params=["video", "tokens"])
def case(request, tmp_path_factory):
    return Case(request.param, tmp_path_factory.mktemp(request.param))


def turns_of(streams, most=None):
    """The batch of every rank, turn by turn, to the end of the epoch."""
    loaders = [sp.Loader(stream, num_workers=0) for stream in streams]
    turns = list(zip(*(islice(loader, most) for loader in loaders), strict=True))
    states = [loader.state_dict() for loader in loaders]
    for loader in loaders:
        loader.close()
    assert all(state == states[0] for state in states) and len(json.dumps(states[0])) < 1000
    return turns, states[0]


def flat(turns):
    return [batch for turn in turns for batch in turn]


def loaded(streams, state):
    for stream in streams:
        stream.load_state_dict(state)
    return streams


def test_an_epoch_has_each_sample_once_and_all_ranks_get_one_shape(case):
    turns, _ = turns_of(case.streams(3))
    assert sorted(valid_keys(flat(turns))) == case.keys
    assert all(len({batch[case.name].shape for batch in turn}) == 1 for turn in turns)
    assert not all(batch["valid"].all() for batch in flat(turns))
    for batch in flat(turns):
        case.check(batch)


def test_a_state_resumes_with_the_same_batches_on_another_world_size(case):
    whole = {tier: 2 * size for tier, size in case.arguments["batch_size"].items()}
    expected, _ = turns_of(case.streams(2))
    _, state = turns_of(case.streams(2), 3)
    rest, _ = turns_of(loaded(case.streams(1, global_batch_size=whole), state))
    for batch, wanted in zip(flat(rest), flat(expected[3:]), strict=True):
        assert batch["__key__"] == wanted["__key__"]
        assert torch.equal(batch[case.name], wanted[case.name])


def test_a_rescaled_run_gives_exactly_the_rest(case):
    before, state = turns_of(case.streams(2), 3)
    after, _ = turns_of(loaded(case.streams(3, sync_buckets=False), state))
    assert sorted(valid_keys(flat(before + after))) == case.keys
    for batch in flat(after):
        case.check(batch)


def test_validation_has_each_sample_once(case):
    turns, _ = turns_of(case.streams(2, sp.ValStream))
    assert sorted(valid_keys(flat(turns))) == case.keys
    for batch in flat(turns):
        case.check(batch)


def test_a_mix_keeps_its_weights_in_workers_too(case):
    sources = {"a": (case.first, len(case.keys)), "b": (case.second, 10)}
    (stream,) = case.streams(1, source=sp.Mix(sources, epoch_size=len(case.keys) + 10))
    with sp.Loader(stream, num_workers=1) as loader:
        batches = list(loader)
    assert Counter(valid_keys(batches)) == Counter(case.keys + 2 * case.other_keys)
    for batch in batches:
        case.check(batch)


@pytest.mark.parametrize("kind", [sp.TrainStream, sp.ValStream])
@pytest.mark.parametrize("sound", ["long-26", "short-8"])
def test_a_broken_clip_is_replaced_by_the_longest_that_there_is(tmp_path, kind, sound):
    members = {f"still{number}-0.jpg": picture(48, 32, number) for number in range(8)}
    members |= {"bad-26.mp4": numbered_clip(26)}
    members |= {f"{sound}.mp4": numbered_clip(size_of(sound), (48, 32))}
    arguments = CLIPS | {"fields": {"video": CLIPS["fields"]["video"]}, "on_error": "skip"}
    with sp.Loader(kind(write_damaged(tmp_path, members, "bad-26.mp4"), **arguments)) as loader:
        batches = list(loader)
    assert sorted(valid_keys(batches)) == sorted(name[:-4] for name in members if "bad" not in name)
    (spare,) = (b for b in batches if b["video"].shape[2] == 9 and not b["valid"].any())
    assert spare["__key__"] == [sound]


def test_a_timeline_adds_a_source_in_the_middle_of_an_epoch(case):
    counts = {"a": (case.first, len(case.keys)), "b": (case.second, 10)}
    old = sp.Mix({"a": counts["a"]})
    timeline = sp.Timeline({0: old, 3: sp.Mix(counts, epoch_size=len(case.keys) + 10)})
    before, state = turns_of(case.streams(2, source=old), 3)
    after, _ = turns_of(loaded(case.streams(3, source=timeline), state))
    seen, rest = Counter(valid_keys(flat(before + after))), valid_keys(flat(after))
    assert seen.total() == len(case.keys) + 10 and {seen[key] for key in case.keys} <= {1, 2}
    added = sum(key in case.other_keys for key in rest)
    assert abs(added - len(rest) * 10 / seen.total()) < 1
    for batch in flat(after):
        case.check(batch)


def test_a_view_repeats_its_samples(case):
    view = sp.Dataset(case.first).exclude(case.keys[:5]).repeat(2)
    batches = flat(turns_of(case.streams(2, source=view))[0])
    assert Counter(valid_keys(batches)) == Counter(2 * case.keys[5:])
    for batch in batches:
        case.check(batch)


def test_a_negative_length_is_left_out_and_counted(tmp_path):
    lengths = {"a": "-1", "b": "0", "c": "1.5", "d": "-0.5"}
    files = {f"{key}.json": f'{{"n": {length}}}'.encode() for key, length in lengths.items()}
    tar = write_tar(tmp_path / "a.tar", files)
    manifest = sp.build_manifest(tar, tmp_path / "a.json", columns=["json.n"])
    with pytest.warns(UserWarning, match='2 of 4 samples are left out.*"n" is negative'):
        stream = sp.ValStream(manifest, batch_size=2, buckets=sp.Buckets.by("n", [2]))
    assert [batch["__key__"] for batch in stream] == [["b", "c"]]
