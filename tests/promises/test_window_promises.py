"""Windows keep the eight promises: in views, mixes and timelines, from a store, and precomputed."""

import json
import random
from collections import Counter

import pytest
import torch
from support import ROOT, valid_keys
from support.clips import numbers_in
from support.films import FPS, all_scenes, index_films, listed
from support.reading import refusal
from support.servers import Server

import shardpipe as sp

SCENES = all_scenes()
BUCKETS = sp.Buckets(["24x16", "16x24"], frames=[5, 9])
FIELDS = {"video": sp.Video("mp4"), "caption": sp.Field("window", path="caption")}

pytestmark = pytest.mark.filterwarnings("ignore:.*(over a quarter|mostly fillers|mostly padding)")


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return index_films(tmp_path_factory.mktemp("films"))


@pytest.fixture(scope="module")
def scenes(manifest):
    return sp.Dataset(manifest).windows()


def as_table(keys):
    rows = [(key[:5], *SCENES[key], key) for key in keys]
    names = "key", "start_frame", "end_frame", "caption"
    return dict(zip(names, zip(*rows, strict=True), strict=True))


def loader(source, rank=0, world_size=1, workers=0, **more):
    arguments = {"batch_size": 4 // world_size, "buckets": BUCKETS, "fields": FIELDS} | more
    stream = sp.TrainStream(source, rank=rank, world_size=world_size, **arguments)
    return sp.Loader(stream, num_workers=workers)


def checked_rows(*batches):
    """Each row, padding too, has its own caption, and frames of its own window."""
    rows = []
    for batch in batches:
        names = "__key__", "valid", "caption", "video", "video_times"
        for key, valid, caption, video, times in zip(*map(batch.get, names), strict=True):
            (first, end), numbers = SCENES[key], numbers_in(video)
            assert caption == key and first <= numbers[0]
            assert (times * FPS).tolist() == pytest.approx(numbers) and numbers[-1] < end
            assert not valid or len(numbers) == (9 if end - first >= 9 else 5)
            rows.append((key, bool(valid), video.numpy().tobytes()))
    return rows


@pytest.mark.parametrize("seed", [0, 3])
def test_an_epoch_is_exact_on_any_topology_and_after_a_resume(manifest, tmp_path, seed):
    rng, options = random.Random(seed), {"seed": seed, "crop": "random", "flip": True}
    with Server(manifest.parent) as server:
        films = sp.Dataset(f"{server.url}/{manifest.name}" if seed % 2 else manifest)
        chosen = sorted(rng.sample(list(SCENES), 20))
        view = films.windows(as_table(SCENES) if seed else None).keep(chosen)
        with loader(view, workers=int(seed == 3), **options) as whole:
            first = list(whole.batches(rng.randrange(1, 4)))
            state, rest = whole.state_dict(), list(whole)
        saved = view.save(tmp_path / "view.json")
        ranks = [loader(saved, rank, 2, **options) for rank in range(2)]
        for rank in ranks:
            rank.load_state_dict(state)
        for batch, *parts in zip(rest, *ranks, strict=True):
            assert checked_rows(batch) == checked_rows(*parts)
    assert sorted(key for key, valid, _ in checked_rows(*first, *rest) if valid) == chosen


def test_validation_gives_each_window_once(scenes):
    def valid_rows(world_size):
        options = {"batch_size": 2, "buckets": BUCKETS, "fields": FIELDS, "world_size": world_size}
        ranks = [list(sp.ValStream(scenes, rank=rank, **options)) for rank in range(world_size)]
        assert len(set(map(len, ranks))) == 1
        return sorted(row for rank in ranks for row in checked_rows(*rank) if row[1])

    assert [key for key, *_ in valid_rows(1)] == list(SCENES)
    assert valid_rows(3) == valid_rows(1)


UNDECODED = {"buckets": None, "fields": {"window": "window"}}


@pytest.fixture(params=[1 << 16, 300])
def _in_scattered_blocks_or_not(request, monkeypatch):
    monkeypatch.setattr("shardpipe.selection.samples.SCATTERED_BLOCKS", request.param)


@pytest.mark.usefixtures("_in_scattered_blocks_or_not")
def test_the_windows_of_a_file_are_spread_through_the_epoch(manifest):
    steps = sp.Dataset(manifest).windows(length=0.1, step=0.01)
    keys = valid_keys(loader(steps, batch_size=64, **UNDECODED))
    assert sorted(keys) == sorted(steps.keys())
    places = {key: place for place, key in enumerate(keys)}
    gaps = [abs(places[f"00000@{n}"] - places[f"00000@{n + 1}"]) for n in range(500)]
    assert sum(gaps) / len(gaps) > len(keys) / 4  # a third, for places that are drawn at random


@pytest.mark.usefixtures("_in_scattered_blocks_or_not")
def test_many_windows_come_once_over_a_rescale_and_a_change_of_their_mix(manifest):
    steps = sp.Dataset(manifest).windows(length=0.1, step=0.01)
    a, b = steps.where("score < 3"), steps.where("score >= 3")
    fewer = b.where("start < 3")
    entries = {0: b, 9: fewer}
    mixes = {n: sp.Mix({"a": (a, len(a)), "b": (own, len(own))}) for n, own in entries.items()}
    keys, state = [], None
    for batch_size, count in (64, 5), (48, 7), (80, None):
        run = loader(sp.Timeline(mixes), batch_size=batch_size, **UNDECODED)
        if state:
            run.load_state_dict(state)
        keys += valid_keys(run.batches(count) if count else run)
        state = run.state_dict()
    # After a change, each source goes on with its cycle, and so repeats none before all have come.
    visits = Counter(keys)
    for source in a, fewer:
        counts = {visits[key] for key in source.keys()}  # noqa: SIM118 (it is no dict)
        assert max(counts) - min(counts) <= 1
    assert len(visits) > len(a) + len(fewer) - 20


def test_a_mix_of_windows_and_whole_files_with_repeats(manifest, scenes):
    mix = sp.Mix({"scenes": (scenes.keep(["00001"]).repeat(2), 10), "films": (manifest, 6)})
    fields = {"video": sp.Video("mp4"), "window": sp.Field("window", optional=True)}
    visits = Counter()
    for batch in loader(mix, fields=fields):
        names = "__key__", "valid", "window", "video"
        for key, valid, window, video in zip(*map(batch.get, names), strict=True):
            visits[key] += int(valid)
            assert (window or {}).get("caption") == (key if key in SCENES else None)
            assert set(numbers_in(video)) <= set(range(*SCENES.get(key, (0, 60))))
    assert visits == {f"00001@{n}": 2 for n in range(5)} | {f"{n:05}": 1 for n in range(6)}


def test_a_window_with_other_bounds_is_another_sample(manifest):
    table = as_table(SCENES)
    moved = table | {"end_frame": [end - (end == 6) for end in table["end_frame"]]}
    films = sp.Dataset(manifest)
    before = loader(films.windows(table), **UNDECODED)
    given, state = valid_keys(before.batches(5)), before.state_dict()
    assert "state" in refusal(loader(films.windows(moved), **UNDECODED).load_state_dict, state)
    after = loader(sp.Timeline({0: films.windows(table), 5: films.windows(moved)}), **UNDECODED)
    after.load_state_dict(state)
    again = [key for key in given if key.endswith("@0")]
    assert again and sorted(valid_keys(after)) == sorted({*SCENES} - {*given} | {*again})


@pytest.mark.parametrize("form", ["listed", "table"])
def test_precompute_gives_each_window_a_latent(manifest, tmp_path, form):
    done, films = [], sp.Dataset(manifest).keep(["00001", "00002"])

    def encode(batch):
        done.extend(valid_keys([batch]))
        return {"latent": batch["video"].float().mean(dim=(3, 4))}

    def precompute(table):
        source = films.windows(table if form == "table" else None)
        stream = sp.ValStream(source, batch_size=3, buckets=BUCKETS, fields=FIELDS, flip=True)
        return sp.precompute(stream, encode, tmp_path, version="1")

    table = as_table(keys := films.windows().keys())
    latents = precompute(table)
    assert latents.keys() == sorted(done) == keys
    assert latents.keep(["00002"]).column("start").tolist() == [0, 0.6, 2, 2.5]
    fields = FIELDS | {"latent": "latent"}
    for batch in loader(latents, buckets=sp.Buckets.by("latent"), fields=fields, batch_size=1):
        checked_rows(batch)
        assert torch.equal(batch["latent"], batch["video"].float().mean(dim=(3, 4)))
    if form == "listed":
        assert next(iter(sp.ValStream(latents, batch_size=1)))["window"] == listed(1)[:1]
    done.clear()
    precompute(table | {"caption": ["new", *keys[1:]]})
    assert done == (keys[:1] if form == "table" else [])


def test_a_precomputed_mix_keeps_windows_and_whole_files_apart(manifest, tmp_path):
    films = sp.Dataset(manifest).with_column("file", range(6))
    mix = sp.Mix(
        {"a": (films.keep(["00001"]).windows(length=4), 1), "b": (films.keep(["00002"]), 1)}
    )
    stream = sp.ValStream(mix, batch_size=2, fields={"json": "json"})
    data = sp.precompute(stream, lambda batch: {"n": [1] * len(batch["valid"])}, tmp_path)
    assert [own["window"] and own["window"]["start"] for own in data] == [0, 0.5, None]
    assert data.column("seconds").tolist() == [4, 4, 3]
    assert data.column("file_file").tolist() == [1, 1, 2]
    assert data.exclude(["00001"]).keys() == data.keep(["00002"]).keys() == ["00002"]


@pytest.mark.parametrize("name", ["listed", "saved", "scattered"])
def test_stored_windows_open_and_resume_with_the_same_batches(name):
    folder = ROOT / "tests/fixtures/windows-v3"
    films, stored = (
        sp.Dataset(folder / "films.json"),
        json.loads((folder / "states.json").read_text()),
    )
    source = films.windows(length=1, step=1e-5) if name == "scattered" else films.windows()
    run = loader(folder / "segments.json" if name == "saved" else source, batch_size=1, **UNDECODED)
    run.load_state_dict(stored[name]["state"])
    assert [batch["window"][0] for batch in run.batches(3)] == stored[name]["next"]
