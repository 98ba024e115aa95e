"""What `inspect` says of clips and of lengths is what the streams then do."""

import base64
import io
import re
from collections import Counter

import numpy as np
import pytest
from PIL import Image
from support import picture, valid_keys, write_tar
from support.clips import numbered_clip, numbers_in
from support.commands import printed, refusal, result
from support.groups import CLIPS, TOKENS, write_clips, write_damaged, write_tokens
from support.sounds import recording

import shardpipe as sp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CLIP_FLAGS = ("--buckets", "24x16,16x24", "--frames", "1,5,9", "--fps", 16)
EDGE_FLAGS = ("--by", "npy", "--edges")


def epoch(manifest, arguments, world_size=1):
    streams = [
        sp.TrainStream(manifest, rank=rank, world_size=world_size, **arguments)
        for rank in range(world_size)
    ]
    return [batch for stream in streams for batch in sp.Loader(stream, num_workers=0)]


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips"), 19)


def test_frames_are_shown_by_ratio(clips):
    flags = *CLIP_FLAGS, "--batch-size", "19x1:4,19x5:2,19x9:1"
    counts = Counter()
    for batch in epoch(clips, CLIPS):
        counts["{4}x{3}x{2}".format(*batch["video"].shape)] += len(valid_keys([batch]))
    report = result("inspect", clips, *flags)
    assert {b["name"]: b["samples"] for b in report["buckets"] if b["samples"]} == counts
    text = printed("inspect", clips, *flags)
    assert re.search(r"size +ratio +1 frame +5 frames +9 frames\n", text)
    for size, ratio in ("16x24", "0.67"), ("24x16", "1.50"):
        cells = [size, ratio, *(str(counts[f"{size}x{frames}"]) for frames in (1, 5, 9))]
        assert cells in [line.split() for line in text.splitlines()]
    assert "3 of 19 samples are left out" in text
    assert "48x32 with 26 frames" in printed("inspect", clips, *flags, "--key", "clips6-26")


def test_a_strip_shows_the_frames_that_training_gets(tmp_path):
    members = {"a.mp4": numbered_clip(60), "b.jpg": picture(48, 32), "c.mp4": numbered_clip(8)}
    manifest, page = write_damaged(tmp_path, members, "c.mp4"), tmp_path / "a.html"
    printed("inspect", manifest, *CLIP_FLAGS, "--batch-size", 1, "--html", page)
    figures = {
        re.search('<code title="(.)"', text)[1]: text
        for text in re.findall("<figure>.*?</figure>", page.read_text("utf-8"))
    }
    jpegs = {key: re.findall('base64,([^"]*)', text) for key, text in figures.items()}
    strip = [Image.open(io.BytesIO(base64.b64decode(jpeg))) for jpeg in jpegs["a"]]
    arguments = CLIPS | {"fields": {"video": CLIPS["fields"]["video"]}, "on_error": "skip"}
    (batch,) = (b for b in epoch(manifest, arguments) if valid_keys([b]) == ["a"])
    trained = numbers_in(batch["video"][0])
    assert numbers_in(np.stack(strip).transpose(3, 0, 1, 2)) == [trained[i] for i in (0, 3, 5, 8)]
    assert "{:.2f} to {:.2f} s".format(*batch["video_times"][0, [0, -1]]) in figures["a"]
    assert len(jpegs["b"]) == 1 and 'class="fault"' in figures["c"]


def test_the_waste_is_that_of_the_real_batches(tmp_path):
    manifest = write_tokens(tmp_path, np.random.default_rng(0).integers(1, 36, 61))
    flags = *EDGE_FLAGS, "4,8,16,32", "--budget", 32, "--world-size", 2
    batches = epoch(manifest, TOKENS, 2)
    used = sum(batch["tokens_length"][batch["valid"]].sum().item() for batch in batches)
    waste = 1 - used / sum(batch["tokens"].numel() for batch in batches)
    shares = result("inspect", manifest, *flags)["waste"]
    assert shares["total"] == pytest.approx(waste, abs=1e-6)
    assert shares["padding"] + shares["remainders"] == pytest.approx(waste, abs=1e-5)
    text = printed("inspect", manifest, *flags, "--html", tmp_path / "a.html")
    assert f"{waste:.1%} is waste" in text and "up to 16" in text
    assert f"{waste:.1%} is waste" in (tmp_path / "a.html").read_text("utf-8")


def test_the_advice_goes_by_the_cause_of_the_waste(tmp_path):
    manifest = write_tokens(tmp_path, range(1, 65))

    def report(step, batch_size):
        edges = ",".join(map(str, range(step, 65, step)))
        return result("inspect", manifest, *EDGE_FLAGS, edges, "--batch-size", batch_size)

    assert not report(4, 2)["advice"]
    assert "Use more edges" in report(32, 2)["advice"][0]
    halved = report(32, 24)["waste"]["total"]
    advice = report(16, 24)["advice"][0]
    assert "To waste less, use a smaller batch." in advice and f"and waste {halved:.0%}" in advice


def test_stored_shapes_are_named(clips, tmp_path):
    manifest = write_tokens(tmp_path, [3, 5, 3])
    buckets = result("inspect", manifest, "--by", "npy", "--batch-size", 1)["buckets"]
    assert [(b["name"], b["samples"]) for b in buckets] == [("(3,)", 2), ("(5,)", 1)]
    field = "--field", 'video=Video("mp4;jpg", fps=12)'
    buckets = result("inspect", clips, "--buckets", "stored", *field)["buckets"]
    assert {"48x32", "32x48 with 13 frames"} <= {bucket["name"] for bucket in buckets}
    assert "will not stack" in printed("inspect", clips, *field)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--edges 4,8", "--edges needs --by"),
        ("--by npy --buckets 256", "Give one of them"),
        ("--by npy --frames 5", "need buckets that resize"),
        ("--by npy --edges 4,x", "must be a number, not 'x'"),
        ("--by npy --edges 4,64 --budget 32", "at most the budget"),
        ("--fps 16", "--fps goes with --frames"),
        ("--frames 5 --batch-size 512:4", r"\(512, 5\)"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(clips, flags, message):
    assert re.search(message, refusal("inspect", clips, *flags.split()))


def test_recordings_in_several_formats_are_no_gaps(tmp_path):
    members = {"a.flac": recording("flac", 0.1), "b.wav": recording("wav", 0.1), "b.txt": b"b"}
    manifest = sp.build_manifest(write_tar(tmp_path / "a.tar", members), tmp_path / "a.json")
    (advice,) = result("inspect", manifest, "--batch-size", 1)["advice"]
    assert 'have no "txt"' in advice
