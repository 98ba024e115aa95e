"""docs/jobs/speech.md, with a tiny untrained model, against its own feature extractor."""

import json
from pathlib import Path

import pytest

pytest.importorskip("torchvision")

import torch
import transformers
from support import examples, write_tar
from support.jobs import run_commands, run_page
from support.sounds import recording, time_of

import shardpipe as sp

PAGE = "docs/jobs/speech.md"
SEGMENTS = [(0.25, 1.75, "A B"), (2, 2.5, "C"), (3.1, 5.6, "AB C"), (4.5, 6, "CAB")]


def save_model():
    Path("vocab.json").write_text(json.dumps({c: n for n, c in enumerate(["<pad>", *"|ABC"])}))
    transformers.Wav2Vec2CTCTokenizer("vocab.json").save_pretrained("tiny")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 8}
    front = {"conv_dim": [8, 8], "conv_kernel": [40, 16], "conv_stride": [40, 16]}
    config = transformers.Wav2Vec2Config(num_attention_heads=1, **sizes, **front)
    transformers.Wav2Vec2ForCTC(config).save_pretrained("tiny")


@pytest.mark.filterwarnings("ignore::shardpipe.ShardpipeWarning")  # of so few samples
def test_segments_train_with_their_own_sound_and_text():
    listed = [dict(zip(["start", "end", "text"], segment, strict=True)) for segment in SEGMENTS]
    for extension in "flac", "mp3", "opus":
        members = {
            extension: recording(extension, 6),
            "json": json.dumps({"segments": listed}).encode(),
        }
        write_tar(f"talks/{extension}.tar", {f"{extension}.{e}": members[e] for e in members})
    save_model()
    run_commands(*examples(PAGE, "sh"))
    names = run_page(PAGE, name="tiny")
    assert names["losses"].isfinite().all() and len(names["losses"]) == len(names["batch"]["valid"])

    extractor, seen = transformers.Wav2Vec2FeatureExtractor(), []
    for batch in sp.Loader(names["stream"], num_workers=0):
        values = names["inputs"](batch)["input_values"]
        for row in batch["valid"].nonzero()[:, 0]:
            seen.append(key := batch["__key__"][row])
            start, end, text = SEGMENTS[int(key.partition("@")[2])]
            audio = batch["audio"][row, 0, : batch["audio_length"][row]]
            assert (len(audio), batch["text"][row]) == (round(16000 * (end - start)), text)
            assert time_of(audio[:800], 16000, start) == pytest.approx(start, abs=1e-4)
            theirs = extractor(audio.numpy(), sampling_rate=16000, return_tensors="pt")
            assert torch.allclose(values[row, : len(audio)], theirs.input_values[0], atol=1e-4)
    assert sorted(seen) == [f"{e}@{n}" for e in ("flac", "mp3", "opus") for n in (0, 2, 3)]
