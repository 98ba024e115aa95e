"""The share of a token budget that is filled, under packs and in buckets by length."""

from itertools import islice

import numpy as np
import pytest
from support.commands import printed, result
from support.groups import write_tokens

import shardpipe as sp

pytestmark = pytest.mark.filterwarnings("ignore:.*fillers")

LENGTHS = np.random.default_rng(0).integers(1, 30, 90).tolist()
PACKED = {"buckets": sp.Packs("npy", 50), "fields": {"npy": sp.Field("npy", collate="concat")}}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("tokens"), LENGTHS)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (sp.TrainStream, {}),
        (sp.TrainStream, {"sync_buckets": False, "global_batch_size": 12}),
        (sp.ValStream, {}),
    ],
)
def test_the_report_has_the_real_packs(tokens, kind, options):
    streams = [
        kind(tokens, batch_size=2, rank=r, world_size=3, **PACKED, **options) for r in range(3)
    ]
    report = streams[0].report()
    summary = report.summary
    per_step, steps = summary["batches_per_step"], summary["steps_per_epoch"]
    ranks = [list(sp.Loader(stream, num_workers=0)) for stream in streams]
    assert {len(own) for own in ranks} == {steps * per_step}
    for step in range(steps):
        real = [batch for own in ranks for batch in own[step * per_step :][:per_step]]
        for ours, batch in zip(report.step(step)["batches"], real, strict=True):
            assert ours["keys"] == batch["__key__"] and ours["valid"] == batch["valid"].tolist()
            assert ours["packs"] == batch["pack"].tolist()
            assert ours["lengths"] == batch["length"].tolist()
    assert summary["fillers"] == sum((~b["valid"]).sum() for own in ranks for b in own)
    share = sum(LENGTHS) / (50 * 6 * steps * per_step)
    assert summary["fill"]["share"] == pytest.approx(share, abs=1e-6)
    assert f"fill {share:.1%} of the budget" in repr(report) and f"{share:.1%}" in report.html()


def test_the_command_packs_by_a_budget(tokens):
    flags = "inspect", tokens, "--by", "npy", "--budget", 50
    stream = sp.TrainStream(tokens, batch_size=1, **PACKED)
    assert result(*flags)["fill"] == stream.report().summary["fill"]
    (batch,) = islice(stream, 3, 4)
    assert result(*flags, "--key", batch["__key__"][-1])["samples"][0]["step"] == 3
    assert "pack 0" in printed(*flags, "--step", 3)
    assert "fewer packs in a step" in " ".join(result(*flags, "--batch-size", 20)["advice"])


def test_the_command_packs_images_alone(manifest, tmp_path):
    flags = "--budget", 64, "--crop", "NativeSize(16)", "--html", tmp_path / "a.html"
    summary = result("inspect", manifest, *flags)
    stream = sp.ValStream(manifest, batch_size=101, crop=sp.NativeSize(16))
    tokens = sum(image[0].numel() // 256 for image in next(iter(stream))["image"])
    assert summary["fill"]["share"] == pytest.approx(tokens / 64 / summary["steps_per_epoch"], 1e-5)
    assert summary["advice"] == [] and "<img" in (tmp_path / "a.html").read_text("utf-8")


def test_buckets_by_length_count_what_their_batch_sizes_leave_of_the_budget(tokens):
    summary = result("inspect", tokens, "--by", "npy", "--edges", "16,30", "--budget", 59)
    share = sum(LENGTHS) / (59 * summary["steps_per_epoch"])
    assert summary["fill"]["share"] == pytest.approx(share, abs=1e-6)
    assert share < 0.8 * (1 - summary["waste"]["total"])
    stream = sp.TrainStream(
        tokens, batch_size={16: 3, 30: 1}, buckets=sp.Buckets.by("npy", [16, 30])
    )
    assert stream.report().summary["fill"]["share"] == pytest.approx(share * 59 / 48, abs=1e-6)
