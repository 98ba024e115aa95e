"""The examples of docs/guides/webdataset.md run as they are written."""

import pytest
from support import examples, picture, valid_keys, write_tar
from support.shardlists import RATIOS
from torch.utils.data import DataLoader


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, shards, size in ("wide", 512, RATIOS["16:9"]), ("square", 100, RATIOS["1:1"]):
        jpg = picture(*size)
        for n in range(shards):
            write_tar(f"{folder}/{n:03}.tar", {f"{n}.jpg": jpg, f"{n}.txt": b"a caption"})
    steps = []
    scope = {"steps_per_epoch": 1, "step": lambda image, text: steps.append((image.shape, text))}
    blocks = iter(examples("docs/guides/webdataset.md"))

    def run_next(name):
        exec(next(blocks), scope)
        return scope[name]

    images, _ = next(iter(run_next("data")))
    assert images.shape == (32, 48, 48, 3)

    run_next("loader")
    assert steps == [((32, 3, 384, 640), ["a caption"] * 32)] * 2

    assert next(iter(run_next("data")))["image"].shape == (32, 3, 384, 640)
    assert valid_keys(run_next("val")) == list(map(str, range(100)))

    loader = iter(DataLoader(run_next("data"), batch_size=None, num_workers=2))
    assert [next(loader)[0].shape for _ in range(2)] == [(32, 36, 64, 3), (32, 48, 48, 3)]
    with pytest.raises(StopIteration):
        next(blocks)
