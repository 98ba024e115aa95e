"""Latents of 32 KB with tokens, a caption and JSON, against webdataset.

    npy          latent.npy, tokens.npy of 77, txt and json
    padded       the same with 8 to 77 tokens, which are padded, and one value from the JSON
    precomputed  what `precompute` stores: two safetensors and the size keys, with txt and json

shardpipe has a Loader with its defaults. webdataset decodes each member with one direct call, and
batches in its workers, whose number a short trial picks. The two must give the same rows. Only
shardpipe verifies checksums.
"""

import io
import json
import tarfile
import time
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import safetensors.torch
import torch
import webdataset as wds
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import shardpipe as sp
from tools.benchmark.comparison.compare import best_of
from tools.benchmark.data import write_tar
from tools.benchmark.internals import usable_cores
from tools.benchmark.launch import Failure, in_child
from tools.benchmark.table import Figures, Row, Table, plain, ratios, spread, take_rounds

KINDS = ("npy", "padded", "precomputed")
LATENT, TOKENS, SHARDS = (4, 64, 64), 77, 8
SIZE_KEYS = ("original_size", "target_size", "crop_top_left")
RATE = "Samples/s"

Batch = dict[str, Any]
Batches = Generator[Batch, None, None]


def run(
    scratch: Path,
    kinds: tuple[str, ...] = KINDS,
    samples: int = 8192,
    batch_size: int = 64,
    rounds: int = 3,
    seconds: float = 1.5,
) -> Table:
    table = {}
    for kind in kinds:
        in_child(write, scratch / kind, kind, samples)
        workers = best_of(in_child(_check_and_try, scratch / kind, kind, batch_size, seconds / 2))
        table[kind, "shardpipe"] = Row(data=kind, loader="shardpipe", workers="default")
        table[kind, "webdataset"] = Row(data=kind, loader="webdataset", workers=workers)

    def measure(row: Row) -> Figures:
        for path in (scratch / row["data"]).rglob("*.tar"):
            path.read_bytes()  # some systems drop what has lain idle in the page cache
        settings = scratch / row["data"], row["data"], batch_size
        if row["loader"] == "shardpipe":
            return in_child(_timed, partial(from_shardpipe, *settings), seconds)
        return in_child(_timed, partial(from_webdataset, *settings, row["workers"]), seconds)

    def of_webdataset(row: Row) -> str:
        return spread(ratios(row, table[row["data"], "webdataset"], RATE), ".2f")

    rows = take_rounds(list(table.values()), measure, rounds)
    about = f"{samples:,} samples with a latent of 32 KB, in shuffled batches of {batch_size}."
    return Table(about, rows, plain(rows) | {"x webdataset": of_webdataset})


def write(folder: Path, kind: str, samples: int) -> None:
    """Shards with all of a sample's members, and `manifest.json`."""
    folder.mkdir()
    random, picture = np.random.default_rng(0), io.BytesIO()
    Image.new("RGB", (48, 32)).save(picture, "PNG")

    def latents(count: int) -> Any:
        return random.random((count, *LATENT), np.float32).astype(np.float16)

    def members(number: int) -> dict[str, bytes]:
        facts = {"id": number, "score": random.random(), "url": f"https://example.com/{number}"}
        own = {"txt": b"%d: a photo of a lighthouse on a cliff, at dusk" % number}
        own["json"] = json.dumps(facts | {"width": 1024, "height": 768, "tags": ["a"]}).encode()
        if kind == "precomputed":
            return own | {"png": picture.getvalue()}
        length = random.integers(8, TOKENS + 1) if kind == "padded" else TOKENS
        tokens = random.integers(49408, size=length)
        return own | {"latent.npy": _as_npy(latents(1)[0]), "tokens.npy": _as_npy(tokens)}

    def encode(batch: Batch) -> Batch:
        count = len(batch["valid"])
        return {"latent": latents(count), "tokens": random.integers(49408, size=(count, TOKENS))}

    source = folder / "source" if kind == "precomputed" else folder
    source.mkdir(exist_ok=True)
    for shard in range(SHARDS):
        numbers = range(shard * samples // SHARDS, (shard + 1) * samples // SHARDS)
        write_tar(source / f"{shard}.tar", ((f"{n:07}", members(n)) for n in numbers))
    sp.build_manifest(_tars(source), source / "manifest.json")
    if kind == "precomputed":
        stream = sp.ValStream(source / "manifest.json", batch_size=256, buckets=["32x32"])
        sp.precompute(stream, encode, folder / "result")
        _join(folder, [*_tars(source), *_tars(folder / "result")])


def from_shardpipe(folder: Path, kind: str, batch_size: int) -> Batches:
    fields: dict[str, Any] = {"latent": "latent.npy", "tokens": "tokens.npy", "txt": "txt"}
    fields["json"] = "json"
    if kind == "padded":
        fields["tokens"] = sp.Field("tokens.npy", collate="pad")
        fields["json"] = sp.Field("json", path="score")
    if kind == "precomputed":
        folder, fields = folder / "result", fields | {"latent": "latent", "tokens": "tokens"}
    stream = sp.TrainStream(folder / "manifest.json", batch_size=batch_size, fields=fields)
    with sp.Loader(stream) as loader:
        yield from loader.batches(10**9)


def from_webdataset(folder: Path, kind: str, batch_size: int, workers: int) -> Batches:
    dataset = wds.WebDataset(_tars(folder), resampled=True, shardshuffle=False).shuffle(1000)
    dataset = dataset.batched(batch_size, collation_fn=partial(_make_batch, kind))
    yield from DataLoader(dataset, batch_size=None, num_workers=workers, collate_fn=dict)


def _make_batch(kind: str, samples: list[dict[str, Any]]) -> Batch:
    def arrays(name: str) -> list[torch.Tensor]:
        if kind == "precomputed":
            return [safetensors.torch.load(s[f"{name}.safetensors"])[name] for s in samples]
        return [torch.from_numpy(np.load(io.BytesIO(s[f"{name}.npy"]))) for s in samples]

    batch: Batch = {"__key__": [sample["__key__"] for sample in samples]}
    batch["txt"] = [sample["txt"].decode() for sample in samples]
    batch["json"] = [json.loads(sample["json"]) for sample in samples]
    # In a worker, this stacks straight into shared memory.
    batch["latent"], tokens = torch.utils.data.default_collate(arrays("latent")), arrays("tokens")
    if kind == "padded":
        batch["tokens"] = pad_sequence(tokens, batch_first=True)
        batch["tokens_length"] = torch.tensor(list(map(len, tokens)))
        batch["json"] = [facts["score"] for facts in batch["json"]]
    else:
        batch["tokens"] = torch.utils.data.default_collate(tokens)
    if kind == "precomputed":
        records = [json.loads(sample["precompute.json"]) for sample in samples]
        batch |= {key: torch.tensor([record[key] for record in records]) for key in SIZE_KEYS}
    return batch


def check(folder: Path, kind: str, batch_size: int) -> None:
    """That each batch of an epoch is what webdataset's pipeline makes of the same samples."""
    stored = _read_samples(_tars(folder))
    with closing(from_shardpipe(folder, kind, batch_size)) as batches:
        for ours in islice(batches, len(stored) // batch_size):
            theirs = _make_batch(kind, [stored[key] for key in ours["__key__"]])
            if ours.keys() - theirs.keys() != {"__url__", "valid"}:
                raise Failure(f"the batches have other keys: {list(ours)} and {list(theirs)}")
            for name, column in theirs.items():
                if not _are_equal(ours[name], column):
                    raise Failure(f'the loaders differ in "{name}"')


def _check_and_try(
    folder: Path, kind: str, batch_size: int, seconds: float
) -> dict[int | None, float]:
    """webdataset's rate with each number of workers."""
    check(folder, kind, batch_size)
    counts = dict.fromkeys([usable_cores(), 0, usable_cores() + 1])
    loaders = {n: partial(from_webdataset, folder, kind, batch_size, n) for n in counts}
    return {workers: _timed(loader, seconds)[RATE] for workers, loader in loaders.items()}


def _are_equal(ours: Any, theirs: Any) -> bool:
    if isinstance(theirs, torch.Tensor):
        return ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    return bool(ours == theirs)


def _timed(open_loader: Callable[[], Batches], seconds: float) -> Figures:
    def consume(seconds: float) -> Figures:
        count, before, start = 0, _cpu_seconds(), time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds or not count:
            count += len(next(batches)["latent"])
        own, workers = (1e6 * (_cpu_seconds() - before) / count).tolist()
        return {RATE: count / elapsed, "CPU µs/sample": own + workers, "In the trainer": own}

    with closing(open_loader()) as batches:
        next(batches)
        consume(seconds / 4)
        return consume(seconds)


def _cpu_seconds() -> Any:
    """This process's, and that of its children."""
    children = psutil.Process().children()
    return np.array([time.process_time(), sum(sum(c.cpu_times()[:2]) for c in children)])


def _join(folder: Path, tars: list[str]) -> None:
    """webdataset cannot join shards, so it gets a copy with the result beside the captions."""
    samples = [
        (key, {name: data for name, data in own.items() if name not in ("__key__", "png")})
        for key, own in _read_samples(tars).items()
    ]
    for shard in range(SHARDS):
        write_tar(folder / f"{shard}.tar", samples[shard::SHARDS])


def _read_samples(tars: list[str]) -> dict[str, dict[str, Any]]:
    samples: dict[str, dict[str, Any]] = {}
    for path in tars:
        with tarfile.open(path) as tar:
            for member in tar:
                key, _, extension = member.name.partition(".")
                if file := tar.extractfile(member):
                    samples.setdefault(key, {"__key__": key})[extension] = file.read()
    return samples


def _tars(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.tar")))


def _as_npy(array: Any) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()
