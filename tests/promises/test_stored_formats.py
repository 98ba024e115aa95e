"""What a release has stored opens in every later one, and resumes with the same batch.

Never update the fixtures or the figures here. If one fails, users' checkpoints have moved: keep the
old order under its plan version, and add the new one beside it.
"""

import hashlib
import json
import re

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp
from support import ROOT
from support.plans import World, population_of, rows, valid_rows

import shardpipe as sp
from shardpipe.plan.position import Position
from shardpipe.plan.sequence import Share

MANIFEST = ROOT / "tests/fixtures/manifest-v1/manifest.json"
STREAMS = {
    "plain": {"source": MANIFEST, "batch_size": 4, "buckets": 8, "crop": "random", "flip": True},
    "stored": {"source": MANIFEST, "batch_size": 2, "buckets": "stored", "shuffle": "full"},
    "mixed": {
        "source": sp.Mix({"a": (MANIFEST, 1), "b": (MANIFEST, 3)}),
        "batch_size": {8: 3, 16: 2},
        "buckets": [8, 16],
        "sync_buckets": False,
        "rank": 1,
        "world_size": 2,
        "seed": 7,
    },
}


def described(batch):
    """The flag of every row, and all else of the valid ones. What a filler holds is not fixed."""
    names, valid = ("__key__", "target_size", "crop_top_left", "flipped", "source"), batch["valid"]
    columns = {name: np.asarray(batch[name])[np.asarray(valid)] for name in names if name in batch}
    return {name: np.asarray(rows).tolist() for name, rows in (columns | {"valid": valid}).items()}


def test_a_manifest_of_version_1_opens_whole():
    batches = list(sp.ValStream(MANIFEST, batch_size=1))
    assert [batch["__key__"] for batch in batches] == [[f"{n:02}"] for n in range(17)]
    for n, batch in enumerate(batches):
        width, height = [(8, 8), (12, 8), (8, 12), (16, 16), (24, 16)][n * n % 7 % 5]
        assert batch["image"].shape == (1, 3, height, width) and batch["labels.cls"] == n * n
        assert batch["txt"] == [None if n == 4 else f"caption {n}"]


def test_the_same_tars_are_still_the_same_dataset(tmp_path):
    again = sp.build_manifest(MANIFEST.parent / "train-*", tmp_path / "m.json", exclude=["17"])
    first, second = (json.loads(path.read_text()) for path in (MANIFEST, again))
    assert (first["dataset"], first["block"]) == (second["dataset"], second["block"])


@pytest.mark.filterwarnings("ignore:.*mostly fillers")
@pytest.mark.parametrize("name", STREAMS)
def test_a_state_of_format_1_resumes_with_the_same_batches(name):
    saved = json.loads((ROOT / "tests/fixtures/states-v1.json").read_text())[name]
    loader = sp.Loader(sp.TrainStream(**STREAMS[name]))
    loader.load_state_dict(saved["state"])
    assert list(map(described, loader.batches(6))) == list(map(described, saved["next"]))


def test_the_order_of_plan_1_is_literally_this():
    world = World(population_of(np.ones((10, 2)), None), (2,), block=1)
    assert rows(world.epoch()) == [2, 3, 4, 9, 1, 5, 8, 7, 6, 0]


@pytest.mark.parametrize(
    ("arguments", "digest"),
    [
        ({"batch_size": (8,), "world_size": 3, "block": 32}, "06ecf5e49eb2b5b1"),
        ({"batch_size": (8,), "world_size": 3, "block": 1}, "e5eb214e11edd76b"),
        ({"batch_size": (4,), "world_size": 5, "sync": False}, "e954d613334c4593"),
        (
            {"sources": (Share("a", 19_000, 9000, 32), Share("b", 1000, 6500, 3))},
            "480d2e953327165b",
        ),
    ],
)
def test_plan_1_over_many_spans_and_a_rescale(arguments, digest):
    numbers = np.arange(20_000)
    population = population_of(np.stack([300 + numbers % 7 * 50, 200 + numbers**2 % 613], axis=1))
    before, position = World(population, **arguments).batches(Position(3), 333)
    after, _ = World(population, **arguments | {"batch_size": (50,)}).batches(position)
    order = json.dumps([rows(before + after), valid_rows(after)])
    assert hashlib.sha256(order.encode()).hexdigest()[:16] == digest


VIEW = ROOT / "tests/fixtures/manifest-v2/view.json"


def changing_source():
    """Each entry is of another kind. The last lies past the saved state."""
    whole, view = sp.Dataset(MANIFEST), sp.Dataset(VIEW)
    mix = sp.Mix({"a": (view, 1), "b": (whole.split(0.5)[1], 2)}, epoch_size=20)
    return sp.Timeline({0: view, 3: whole, 9: mix, 11: sp.Mix(mix.sources, 30), 16: view})


def test_a_manifest_of_version_2_opens_whole():
    view = sp.Dataset(VIEW)
    assert view.keys() == [f"{n:02}" for n in range(1, 17)] and view[2]["labels.cls"] == 9
    assert view.column("score").tolist() == [n / 4 for n in range(1, 17)]
    assert view.column("kind").tolist() == [("rare", "é", "é", None)[n % 4] for n in range(1, 17)]
    assert view.where("even").keys() == view.keys()[1::2] and "with 21 visits" in repr(view)


@pytest.mark.parametrize("name", ["view", "timeline"])
def test_a_state_of_format_2_resumes_with_the_same_batches(name):
    saved = json.loads((ROOT / "tests/fixtures/states-v2.json").read_text())[name]
    source = VIEW if name == "view" else changing_source()
    loader = sp.Loader(sp.TrainStream(**STREAMS["plain"] | {"source": source}), num_workers=0)
    loader.load_state_dict(saved["state"])
    assert saved["state"]["format"] == 2 and loader.step == 14
    assert list(map(described, loader.batches(8))) == saved["next"]


# Twelve samples have a png, and the first three of them a jpg too.
RARE = ROOT / "tests/fixtures/rare-jpg.tar"


def weight_schedule():
    def mix(weight):
        return sp.Mix({"a": (MANIFEST, weight), "b": (VIEW, 1)}, epoch_size=60)

    return sp.Timeline({0: mix(1), 3: mix(5), 9: mix(0.2)})


def later_streams():
    rare = sp.Dataset(RARE)
    return {
        "rare main image": {"source": RARE, "batch_size": 2},
        "mostly left out": {"source": RARE, "batch_size": 2, "fields": {"image": "jpg"}},
        "rare in a timeline": {"source": sp.Timeline({0: MANIFEST, 2: rare}), "batch_size": 2},
        "mix": {"source": sp.Mix({"a": (MANIFEST, 1), "b": (rare, 1)})},
        "weights": {"source": weight_schedule()},
    }


def resumed_loader(arguments, state):
    loader = sp.Loader(sp.TrainStream(**STREAMS["plain"] | arguments), num_workers=0)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def saved_runs(file):
    runs = json.loads((ROOT / "tests/fixtures" / file).read_text())
    return [pytest.param(name, run, id=f"{file}: {name}") for name, run in runs.items()]


@pytest.mark.filterwarnings("ignore::shardpipe.ShardpipeWarning")
@pytest.mark.parametrize(
    ("name", "saved"), saved_runs("states-v2-first-rules.json") + saved_runs("states-v3.json")
)
def test_a_run_keeps_the_rules_that_it_began_with_over_every_restart(name, saved):
    state, arguments = saved["state"], later_streams()[name]
    for expected in saved["next"]:
        loader = resumed_loader(arguments, state)
        assert [described(batch) for batch in loader.batches(1)] == [expected]
        state = loader.state_dict()


@pytest.mark.filterwarnings("ignore::shardpipe.ShardpipeWarning")
def test_after_an_earlier_releases_change_the_next_has_its_weights():
    state = json.loads((ROOT / "tests/fixtures/states-v2-first-rules.json").read_text())
    timeline = weight_schedule()
    late = sp.Timeline({**timeline.entries, 12: timeline.entries[0]})
    loader = resumed_loader({"source": late}, state["weights"]["state"])
    loader.skip(12 - loader.step)
    names = [n for b in loader for n, valid in zip(b["source"], b["valid"], strict=True) if valid]
    assert len(names) > 8 and abs(names.count("a") - names.count("b")) <= 1
    assert re.search(" 3:.* 9:.* 12=", loader.state_dict()["selection"])


@pytest.mark.filterwarnings("ignore")
def test_a_mix_of_format_1_resumes_through_a_distributed_checkpoint(tmp_path):
    saved = json.loads((ROOT / "tests/fixtures/states-v1.json").read_text())["mixed"]
    dcp.save({"train": saved["state"]}, checkpoint_id=tmp_path)
    loader = sp.Loader(sp.TrainStream(**STREAMS["mixed"]), num_workers=0)
    dcp.load({"train": loader}, checkpoint_id=tmp_path)
    assert list(map(described, loader.batches(6))) == list(map(described, saved["next"]))
    other = sp.Mix({"a": (MANIFEST, 1), "b": (MANIFEST, 2)})
    for state in saved["state"], loader.state_dict():
        with pytest.raises(sp.ShardpipeError, match="set of weights"):
            sp.TrainStream(**STREAMS["mixed"] | {"source": other}).load_state_dict(state)


def test_shards_packed_by_the_first_release_still_open():
    """Made by `pack --resize 32x16` from a red 100 x 20 picture and a blue 30 x 60 one."""
    manifest = ROOT / "tests/fixtures/packed-v1/manifest.json"
    (batch,) = sp.ValStream(manifest, batch_size=2, buckets=["32x16"])
    assert batch["__key__"] == ["cool/blue", "warm/Cafe_rouge_v2-722d3418"]
    assert batch["name.txt"] == ["cool/blue.jpg", "warm/Café rouge.v2.png"]
    assert (batch["txt"], batch["cls"].tolist()) == (["blue", "red"], [0, 1])
    assert batch["original_size"].tolist() == [[60, 30], [20, 100]]
    assert batch["crop_top_left"].tolist() == [[24, 0], [0, 24]]
    assert batch["image"].shape == (2, 3, 16, 32)
    assert batch["image"].float().mean((2, 3)).argmax(1).tolist() == [2, 0]
