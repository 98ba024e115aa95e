"""`Audio` in batches: alone, by duration and beside a `Video`."""

import numpy as np
import pytest
import torch
from support import picture
from support.batches import WAYS, from_stream, tar_of
from support.clips import numbered_clip, numbers_in
from support.commands import printed
from support.sounds import clip_with_sound, recording, time_of

import shardpipe as sp

AUDIO = {"audio": sp.Audio("wav;flac", rate=8000)}
RECORDINGS = [{"wav": recording("wav", 0.5, 16000)}, {"flac": recording("flac", 1.25, 44100)}]


def frames_of(*counts):
    return sp.Buckets(["48x32"], frames=counts)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a": sp.Audio("wav", rate=0)}, "rate must be at least 1"),
        (lambda: {"a": sp.Audio("wav", rate=44.1)}, "rate must be a whole number"),
        (lambda: {"a": sp.Audio("wav", rate=8000, channels=99)}, "channels is at most"),
        (lambda: {"a": sp.Audio("jpg", rate=8000)}, "must be one recording"),
        (lambda: {"a": sp.Audio("*.wav", rate=8000)}, "must be one recording"),
        (lambda: {"a": sp.Audio("wav", rate=8000), "a_mask": "png"}, 'adds the key "a_mask"'),
        (lambda: {"a": sp.Video("mp4", fps="even")}, 'None, "fit", or a number'),
    ],
)
def test_wrong_fields_are_refused(tmp_path, make, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        from_stream(tmp_path, RECORDINGS, fields=make())


@pytest.mark.parametrize("way", WAYS)
def test_rows_are_padded_to_the_longest(tmp_path, way):
    batch = way(tmp_path, RECORDINGS, fields=AUDIO)
    assert batch["audio"].shape == (2, 1, 10_000) and batch["audio"].dtype == torch.float32
    assert batch["audio_length"].tolist() == [4000, 10_000]
    assert batch["audio_mask"].equal(torch.arange(10_000) < batch["audio_length"][:, None])
    assert not batch["audio"][0, 0, 4000:].any()


def test_the_index_has_seconds_and_a_batch_has_its_edge(tmp_path):
    manifest = str(tmp_path / "speech.json")
    assert "0.5 to 1.25 seconds" in printed(
        "index",
        tar_of(tmp_path, [{"wav": data} for s in RECORDINGS for data in s.values()]),
        "-o",
        manifest,
    )
    assert sp.Dataset(manifest).column("seconds").tolist() == [0.5, 1.25]
    buckets = sp.Buckets.by("seconds", [1, 2])
    stream = sp.ValStream(manifest, batch_size=1, buckets=buckets, fields=AUDIO)
    found = [(batch["audio"].shape[2], batch["audio_length"].item()) for batch in stream]
    assert found == [(8000, 4000), (16_000, 10_000)]


def test_without_the_field_a_recording_stays_bytes_even_if_it_is_damaged(tmp_path):
    samples = [{"mp4": numbered_clip(4), "wav": data} for data in (b"junk", RECORDINGS[0]["wav"])]
    stored = [sample["wav"] for sample in samples]
    assert from_stream(tmp_path, samples)["wav"] == stored
    fields = {"video": sp.Video("mp4"), "wav": "wav"}
    assert from_stream(tmp_path, samples, fields=fields, buckets=frames_of(4))["wav"] == stored
    with pytest.raises(sp.ShardpipeError, match=r'sample "0": \.wav: '):
        from_stream(tmp_path, samples, fields=AUDIO)
    batch = from_stream(tmp_path, samples, fields=AUDIO, on_error="skip")
    assert batch["valid"].tolist() == [False, True]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("fps", "seconds"), [(16, 0.5), (None, 1 / 3), ("fit", 2)])
def test_sound_goes_with_the_frames_and_is_marked_where_there_is_none(tmp_path, way, fps, seconds):
    clips = clip_with_sound(48), numbered_clip(48)
    samples = [{"mp4": clip, "flac": recording("flac", 2, 44100)} for clip in clips]
    fields = {"own": sp.Audio("mp4", rate=16000), "video": sp.Video("mp4", fps=fps)}
    fields["beside"] = sp.Audio("flac", rate=16000)
    batch = way(tmp_path, samples, fields=fields, buckets=frames_of(8))
    count = round(16000 * seconds)
    assert batch["own"].shape == batch["beside"].shape == (2, 1, count)
    assert batch["own_length"].tolist() == [count, 0] and not batch["own_mask"][1].any()
    for row, name in enumerate(["own", "beside"]):
        samples, start = batch[name][row, 0], numbers_in(batch["video"][row])[0] / 24
        assert time_of(samples[:800], 16000, start) == pytest.approx(start, abs=1e-4)


def test_sound_beside_precomputed_frames_keeps_to_them(tmp_path):
    audio = {"audio": sp.Audio("mp4", rate=16000)}
    fields = {"video": sp.Video("mp4", fps=16), **audio}
    source = tar_of(tmp_path, [{"mp4": clip_with_sound(48)}])
    stream = sp.ValStream(source, batch_size=1, buckets=frames_of(8), fields=fields)
    sp.precompute(stream, lambda batch: {"latent": batch["video"][:, 0]}, tmp_path / "out")
    fields = {"latent": "latent", **audio}
    (batch,) = sp.ValStream(tmp_path / "out/manifest.json", batch_size=1, fields=fields)
    assert batch["audio"].equal(next(iter(stream))["audio"])


def test_an_image_has_no_sound(tmp_path):
    fields = {"video": sp.Video("mp4;jpg", fps=16), "audio": sp.Audio("mp4;jpg", rate=16000)}
    batch = from_stream(tmp_path, [{"jpg": picture(48, 32)}], fields=fields, buckets=frames_of(1))
    assert batch["audio"].shape == (1, 1, 1000) and batch["audio_length"].tolist() == [0]


def test_a_transform_may_change_the_last_axis(tmp_path):
    def energies(sample):
        return sample | {"audio": sample["audio"].unfold(1, 100, 100).square().mT.numpy()}

    buckets = sp.Buckets.by("seconds", [2.0])
    batch = from_stream(tmp_path, RECORDINGS, fields=AUDIO, buckets=buckets, transform=energies)
    assert batch["audio"].shape == (2, 1, 100, 100) and batch["audio_length"].tolist() == [40, 100]


@pytest.mark.parametrize(
    ("frames", "counts", "expected"),
    [(46, [4, 16], range(0, 46, 3)), (10, [4, 16], [0, 3, 6, 9]), (2, [4], [0, 0, 1, 1])],
)
def test_fit_spreads_the_frames_over_the_clip(tmp_path, frames, counts, expected):
    fields = {"video": sp.Video("mp4", fps="fit"), "depth": sp.Video("mp4")}
    tar = tar_of(tmp_path, [{"mp4": numbered_clip(frames)}])
    batch = next(iter(sp.TrainStream(tar, batch_size=1, buckets=frames_of(*counts), fields=fields)))
    assert numbers_in(batch["video"][0]) == numbers_in(batch["depth"][0]) == list(expected)
    assert batch["video_times"][0].numpy() == pytest.approx(np.array(expected) / 24)
