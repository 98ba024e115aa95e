"""Stored values belong to their sample and to their function."""

import io
import json
import subprocess
import sys
import threading
import time
import zlib
from argparse import Namespace
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from PIL import Image
from support import write_tar
from support.commands import printed
from support.precomputing import Counting

import shardpipe as sp
from shardpipe.precomputing import run
from shardpipe.precomputing.function import identify


@pytest.fixture
def texts(tmp_path):
    write_tar(tmp_path / "a.tar", {f"{n}.txt": str(n).encode() for n in range(8)})
    return tmp_path / "a.tar"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


def scaled(batch, factor=1):
    return {"n": [factor * int(text) for text in batch["txt"]]}


def column(source, function, output, version="", same_function=False, **arguments):
    stream = sp.ValStream(source, **{"batch_size": 4} | arguments)
    data = sp.precompute(stream, function, output, version=version, same_function=same_function)
    return data.column("n").tolist()


def closure(factor, rank=0):
    return lambda batch: scaled(batch, factor) if rank >= 0 else None


def with_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Linear(1, 1)
    return lambda batch: {"n": model(torch.tensor([[float(text)] for text in batch["txt"]]))}


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, batch):
        return scaled(batch, self.factor)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda b: scaled(b, 1), lambda b: scaled(b, 2)),
        (partial(scaled, factor=1), partial(scaled, factor=2)),
        (closure(1), closure(2)),
        (Scaler(1), Scaler(2)),
        (Scaler(1).__call__, Scaler(2).__call__),
        (torch.no_grad()(closure(1)), torch.no_grad()(closure(2))),
        (with_model(1), with_model(2)),
    ],
)
def test_another_function_is_refused(texts, output, first, second):
    half = sp.Dataset(texts).keep(list("0123"))
    expected = column(half, first, output)
    for source in half, texts:  # when all is done, and when it would add to the values
        with pytest.raises(sp.ShardpipeError, match="same_function=True"):
            column(source, second, output)
    assert column(texts, first, output)[:4] == expected


def test_another_transform_is_refused_if_it_changes_the_values(texts, output):
    column(texts, scaled, output)
    assert column(texts, scaled, output, transform=lambda sample: sample) == list(range(8))
    with pytest.raises(sp.ShardpipeError, match="gives other values"):
        column(texts, scaled, output, transform=lambda sample: sample | {"txt": "1"})


def test_a_version_does_not_excuse_other_code_but_same_function_does(texts, output):
    column(texts, scaled, output, "1")
    with pytest.raises(sp.ShardpipeError, match="is not the same"):
        column(texts, lambda batch: scaled(batch), output, "1")
    assert column(texts, lambda batch: scaled(batch), output, "1", True) == list(range(8))


def test_the_same_function_is_known_on_another_rank_python_and_process(tmp_path):
    ours = identify(closure(3), [])
    assert identify(closure(3, rank=5), []) == ours
    assert identify(with_model(1), []) == identify(with_model(1), [])
    assert ours.is_surely(ours._replace(python="3.99", bytecode="other"), has_version=False)
    assert not ours.is_surely(ours._replace(python="3.99", source="other"), has_version=False)

    script = (
        "from shardpipe.precomputing.function import identify\n"
        "SETTINGS = {'a': 1.5, 'b': object()}\n"
        "def f(batch): return [SETTINGS[key] for key in batch if key in {'a', 'b', 'c'}]\n"
        "print(identify(f, []))\n"
    )
    processes = []
    for n in range(2):  # each has its own addresses, hash seed, file name and line numbers
        (path := tmp_path / f"job{n}.py").write_text("\n" * n + script)
        processes.append(subprocess.Popen([sys.executable, path], stdout=subprocess.PIPE))
    first, second = (process.communicate()[0] for process in processes)
    assert first == second and b"bytecode" in first


def backwards(batch, rows=slice(None)):
    order = torch.arange(len(batch["valid"])).flip(0)[rows]
    return {n: v[order] if torch.is_tensor(v) else [v[i] for i in order] for n, v in batch.items()}


@pytest.mark.parametrize(
    "transform",
    [
        backwards,
        lambda b: backwards(b) | {"__key__": np.array(b["__key__"])[::-1]},
        lambda b: backwards(b, [0, 0, 1, 2, 3]),
        lambda b: {"txt": b["txt"]},
    ],
)
def test_values_follow_their_keys_through_a_batch_transform(texts, output, transform):
    assert column(texts, scaled, output, batch_transform=transform) == list(range(8))


def test_equal_keys_and_size_keys_follow_too(tmp_path, output):
    sizes = [(8 + n, 20) for n in range(4)]
    shards = [write_tar(tmp_path / f"{h}.tar", {"a.png": png(0, (h, w))}) for h, w in sizes]

    def only_keys_and_images(batch):
        return {name: backwards(batch)[name] for name in ("__key__", "original_size")}

    stream = sp.ValStream(
        shards, batch_size=4, buckets=["8x8"], batch_transform=only_keys_and_images
    )
    data = sp.precompute(stream, lambda b: {"n": b["original_size"][:, 0]}, output)
    for sample in map(data.__getitem__, range(4)):
        assert sample["n"] == sample["original_size"][0]
    assert data.column("n").tolist() == data.column("height").tolist()


def test_dropped_rows_are_left_out_and_rows_with_no_key_are_refused(texts, output):
    with pytest.raises(sp.ShardpipeError, match='return the "__key__"'):
        column(texts, scaled, output, batch_transform=lambda b: {"txt": b["txt"][::-1]})
    with pytest.warns(sp.ShardpipeWarning, match="2 of 8"):
        found = column(texts, scaled, output, batch_transform=partial(backwards, rows=slice(3)))
    assert found == [1, 2, 3, 5, 6, 7]


def on_ranks(work, delays):
    results = {}

    def rank(number):
        time.sleep(delays[number])
        results[number] = work(rank=number, world_size=len(delays))

    threads = [threading.Thread(target=rank, args=(n,)) for n in range(len(delays))]
    for action in threading.Thread.start, threading.Thread.join:
        list(map(action, threads))
    return [results.get(number) for number in range(len(delays))]


@pytest.mark.filterwarnings("ignore:.*failed or were refused")
@pytest.mark.parametrize("delays", [[0], [0, 0.3], [0.3, 0]])
def test_a_skipped_sample_is_named_and_tried_again(texts, output, delays):
    source, sound = sp.build_manifest(texts, output.parent / "a.json"), texts.read_bytes()
    at = sound.index(b"2" + bytes(511))
    texts.write_bytes(sound[:at] + b"9" + sound[at + 1 :])
    function = Counting(scaled)
    work = partial(column, source, function, output, on_error="skip")
    for _ in range(2):
        assert on_ranks(work, delays) == [[0, 1, 3, 4, 5, 6, 7]] * len(delays)
    (fault,) = json.loads((output / "manifest.json").read_text())["left_out"]
    assert (fault["shard"], fault["key"]) == ("../a.tar", "2") and "CRC-32" in fault["cause"]
    assert "CRC-32" in printed("inspect", output / "manifest.json", "--left-out")

    texts.write_bytes(sound)
    assert on_ranks(work, delays) == [list(range(8))] * len(delays)
    assert sorted(function.keys) == list("01234567")


def test_ranks_wait_while_rank_0_reads_the_records(texts, output, monkeypatch):
    def slowly(task, parts, output):
        time.sleep(1.5)
        write_result(task, parts, output)

    write_result = run.write_result
    monkeypatch.setattr(run, "write_result", slowly)
    monkeypatch.setattr(run, "SILENCE", 0)
    monkeypatch.setenv("SHARDPIPE_PATIENCE", "0.8")
    assert on_ranks(partial(column, texts, scaled, output), [0, 0]) == [list(range(8))] * 2


@pytest.mark.parametrize("theirs", ["4567", "2345"])
def test_of_two_jobs_at_once_the_later_to_end_is_refused(texts, output, theirs):
    first, second = (sp.Dataset(texts).keep(list(keys)) for keys in ("0123", theirs))

    def meanwhile(batch):
        column(second, scaled, output)
        return scaled(batch)

    with pytest.raises(sp.ShardpipeError, match="Another job"):
        column(first, meanwhile, output)
    assert sp.Dataset(output / "manifest.json").keys() == list(theirs)


def test_new_captions_for_all_samples_are_computed(texts, output):
    for caption in b"10", b"20":
        captions = write_tar(output.parent / "c.tar", {f"{n}.txt": caption for n in range(8)})
        source = sp.build_manifest(texts, output.parent / "a.json", join={"long": captions})
        assert column(source, scaled, output, fields={"txt": "long.txt"}) == [int(caption)] * 8


def png(number, size=(8, 8)):
    Image.new("RGB", size[::-1], (number % 256, number // 256, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def test_a_png_with_the_same_size_and_crc_is_computed_again(tmp_path, output):
    seen = {}
    for number in count():
        facts = len(png(number)), zlib.crc32(png(number))
        if (twin := seen.setdefault(facts, number)) != number:
            break
    function = Counting(
        lambda b: {"n": b["image"][:, 0, 0, 0] + 256 * b["image"][:, 1, 0, 0].int()}
    )
    for own in twin, number:
        shard = write_tar(tmp_path / "a.tar", {"a.png": png(own), "b.png": png(7)})
        assert column(sp.build_manifest(shard, tmp_path / "a.json"), function, output) == [own, 7]
    assert function.keys == ["a", "b", "a"]


def sorted_in_place(batch):
    batch["txt"].sort(reverse=True)
    return batch


@pytest.mark.parametrize(
    "transform",
    [
        lambda b: b | {"txt": b["txt"][::-1]},
        lambda b: b | {"image": b["image"].flip(0)},
        lambda b: backwards(b) | {"txt": b["txt"]},
        lambda b: (b["image"].flip(0).float(), b["__key__"]),
        lambda b: {"txt": b["txt"], "pixels": b["image"].flip(0)},
        sorted_in_place,
    ],
)
def test_fields_in_another_order_than_their_keys_are_refused(tmp_path, output, transform):
    members = {f"{n}.png": png(n) for n in range(4)} | {f"{n}.txt": b"%d" % n for n in range(4)}
    shard = write_tar(tmp_path / "a.tar", dict(sorted(members.items())))
    with pytest.raises(sp.ShardpipeError, match="in another order"):
        column(shard, scaled, output, batch_transform=transform)


def test_another_order_may_come_beside_a_field(texts, output):
    def with_negatives(batch):
        return batch | {"negative": batch["txt"][::-1]}

    assert column(texts, scaled, output, batch_transform=with_negatives) == list(range(8))


@pytest.mark.parametrize(
    ("convert", "rounding", "change"),
    [
        (torch.Tensor.float, 1e-6, 1e-3),
        (torch.Tensor.bfloat16, 1e-2, 1e-1),
        (torch.Tensor.tolist, 1e-6, 1e-3),
        (lambda z: z[:, 0].tolist(), 1e-6, 1e-3),
    ],
)
def test_a_function_may_differ_by_rounding_and_no_more(texts, output, convert, rounding, change):
    def embed(batch, error):
        z = torch.tensor([[float(text) - 1, 3.3, torch.nan] for text in batch["txt"]])
        return {"z": convert(z * (1 + error)), "n": scaled(batch)["n"]}

    for error in 0, rounding:
        assert column(texts, partial(embed, error=error), output) == list(range(8))
    with pytest.raises(sp.ShardpipeError, match="gives other values"):
        column(texts, partial(embed, error=change), output)


@pytest.mark.parametrize(
    "function",
    [
        lambda n: partial(
            lambda b, config: scaled(b, config.factor), config=OmegaConf.create({"factor": n})
        ),
        lambda n: partial(lambda b, factors: scaled(b, factors[0]), factors=[n]),
        lambda n: partial(lambda b, args: scaled(b, **vars(args)), args=Namespace(factor=n)),
    ],
)
def test_a_change_that_cannot_be_described_is_found_by_trying(texts, output, function):
    half = sp.Dataset(texts).keep(list("0123"))
    for _ in range(2):
        assert column(half, function(1), output) == [0, 1, 2, 3]
    for source in half, texts:
        with pytest.raises(sp.ShardpipeError, match="gives other values"):
            column(source, function(2), output)
    assert column(texts, function(1), output) == list(range(8))


@pytest.mark.parametrize("noise", [lambda b: torch.rand(1).item(), lambda b: len(b["txt"]) / 9])
def test_a_function_that_differs_from_itself_is_not_refused_for_that(texts, output, noise):
    factors = [1]

    def function(batch):
        return {"n": [factors[0] * int(text) + noise(batch) for text in batch["txt"]]}

    first = column(sp.Dataset(texts).keep(list("0123")), function, output, batch_size=3)
    assert column(texts, function, output)[:4] == first
