"""Several datasets as one source."""

import json
import random
from collections import Counter

import pytest
import torch
from support import picture, valid_keys, write_shards

import shardpipe as sp


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Nine PNGs with no label."""
    return write_shards(
        tmp_path_factory.mktemp("small"),
        samples=9,
        shards=1,
        make=lambda n, _: {f"s{n}.png": picture(50 + 5 * n, 50, n, "PNG"), f"s{n}.txt": b"small"},
    )


def loader(mix, workers=0, **arguments):
    stream = sp.TrainStream(mix, **{"batch_size": 10, "buckets": 32} | arguments)
    return sp.Loader(stream, num_workers=workers)


def test_weights_are_shares_and_rows_name_their_source(manifest, small):
    batches = list(loader(sp.Mix({"big": (manifest, 0.7), "small": (small, 0.3)})))
    assert Counter(name for b in batches for name in b["source"]) == {"big": 77, "small": 33}
    assert sum(len(set(batch["source"])) == 2 for batch in batches) > len(batches) / 2
    for batch in batches:
        for key, name, label in zip(
            batch["__key__"], batch["source"], batch.get("cls", []), strict=False
        ):
            assert key.startswith("s") == (name == "small") == (label is None)


def test_a_thinned_source_is_seen_whole_before_any_of_it_returns(manifest, small):
    mixed = loader(sp.Mix({"big": (manifest, 1), "small": (small, 1)}, epoch_size=50))
    keys = [key for _ in range(4) for key in valid_keys(mixed) if not key.startswith("s")]
    assert len(keys) == len(set(keys)) == 100


def test_a_repeat_gets_its_own_augmentation_on_any_number_of_workers(small):
    def draws(workers):
        mix = sp.Mix({"small": (small, 1)}, epoch_size=40)
        with loader(mix, workers, transform=lambda s: s | {"draw": random.random()}) as mixed:
            return torch.cat([batch["draw"] for batch in mixed.batches(8)]).tolist()

    assert len(set(draws(0))) == 80 and draws(0) == draws(2)


def test_the_state_knows_the_weights_but_not_how_they_were_typed(manifest, small):
    first = loader(sp.Mix({"big": (manifest, 0.7), "small": (small, 0.3)}))
    first.skip(14)
    saved = json.loads(json.dumps(first.state_dict()))
    retyped = loader(sp.Mix({"small": (small, 3), "off": ("gone.json", 0), "big": (manifest, 7)}))
    retyped.load_state_dict(saved)
    assert valid_keys(retyped) == valid_keys(first)

    other = loader(sp.Mix({"big": (manifest, 1), "small": (small, 1)}))
    with pytest.raises(sp.ShardpipeError, match="another set of weights"):
        other.load_state_dict(saved)
    other.load_state_dict(first.state_dict(), new_phase=True)
    keys = [key for key in valid_keys(other) if not key.startswith("s")]
    assert other.epoch == 3 and len(keys) == len(set(keys)) == 55


@pytest.mark.parametrize("buckets", [32, "stored"])
def test_validation_sees_every_sample_of_a_mix_once(manifest, small, buckets):
    mix = sp.Mix({"big": (manifest, 1), "small": (small, 99)})
    with sp.Loader(sp.ValStream(mix, batch_size=8, buckets=buckets)) as val:
        keys = valid_keys(val)
    assert len(keys) == len(set(keys)) == 110


def test_a_mix_reaches_a_spawned_stock_worker(manifest, small):
    mix = sp.Mix({"big": (manifest, 1), "small": (small, 1)})
    stream = loader(mix).stream
    stock = torch.utils.data.DataLoader(
        stream, None, num_workers=1, multiprocessing_context="spawn"
    )
    assert next(iter(stock))["__key__"] == next(iter(loader(mix)))["__key__"]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ((-1, 1), "0 or more"),
        ((float("nan"), 1), "0 or more"),
        (("1", 1), "0 or more"),
        ((0, 0), "above 0"),
        ((1, 1e-9), '"b" gets no sample'),
    ],
)
def test_bad_weights_are_refused(manifest, weights, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        loader(sp.Mix({"a": (manifest, weights[0]), "b": (manifest, weights[1])}))


def test_every_state_has_the_same_keys(manifest):
    mix = sp.Mix({"a": (manifest, 1), "b": (manifest, 3)})
    plain, *others = (loader(own).state_dict() for own in (manifest, mix, sp.Timeline({0: mix})))
    assert all(state.keys() == plain.keys() for state in others)


def test_a_dict_is_not_taken_for_a_list_of_tars(manifest):
    for source in {"web": (manifest, 3)}, {0: manifest}, sp.Mix({"a": ({"b": manifest}, 1)}):
        with pytest.raises(sp.ShardpipeError, match=r"A dict is no source.*Mix.*Timeline"):
            loader(source)
