"""The examples of docs/jobs/vision-language.md."""

import io
import json
import shlex
import subprocess
import wave

import numpy as np
import pytest
import torch
from support import examples, picture, valid_keys, write_tar
from support.commands import printed
from support.groups import size_of, write_tokens

import shardpipe as sp

PAGE = "docs/jobs/vision-language.md"
LENGTHS = np.random.default_rng(0).lognormal(4.5, 0.8, 40).clip(1, 512).astype(int).tolist()

pytestmark = pytest.mark.filterwarnings("ignore:.*fillers")


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(word, language="python"):
    """Run the example that has a word. It gives its batches to `step`."""
    (code,) = (code for code in examples(PAGE, language) if word in code)
    if language == "sh":
        *others, ours = map(shlex.split, code.splitlines())
        for command in others:
            subprocess.run(command, check=True)
        return printed(*ours[1:])
    batches = []
    exec(code, names := {"sp": sp, "torch": torch, "step": batches.append})
    return names, batches


def test_tokens_under_a_budget_and_their_waste(tmp_path):
    write_tokens(tmp_path, LENGTHS, "text")
    names, _ = run("text.json")
    assert names["batch"]["tokens"].shape[1] in names["edges"]
    assert "is waste" in run("--budget", "sh")


def test_a_vision_language_batch(tmp_path):
    (folder := tmp_path / "chats").mkdir()
    for number, length in enumerate(LENGTHS):
        (folder / f"{number}-{length}.jpg").write_bytes(picture(40 + number, 32))
        np.save(folder / f"{number}-{length}.tokens.npy", np.arange(length, dtype=np.uint16))
    run("chats.tar", "sh")
    _, batches = run("chats.json")
    assert sorted(map(size_of, valid_keys(batches))) == sorted(LENGTHS)
    for batch in batches:
        rows, edge = batch["tokens"].shape
        assert rows == 2048 // (196 + edge) and batch["image"].shape == (rows, 3, 224, 224)
        for key, valid, labels in zip(
            batch["__key__"], batch["valid"], batch["labels"], strict=True
        ):
            assert labels[labels != -100].tolist() == list(range(size_of(key) if valid else 0))


@pytest.mark.filterwarnings("ignore:1 of 41 samples are left out")
def test_audio_by_duration():
    members, rate = {}, 32
    for number, length in enumerate([*np.minimum(LENGTHS, 15 * rate).tolist(), 15 * rate + 1]):
        with wave.open(file := io.BytesIO(), "wb") as recording:
            recording.setparams((1, 2, rate, length, "NONE", ""))
            recording.writeframes(np.full(length, 16384, "<i2").tobytes())
        members[f"{number}-{length}.wav"] = file.getvalue()
        members[f"{number}-{length}.json"] = json.dumps(
            {"duration": length / rate, "text": "hi"}
        ).encode()
    write_tar("speech/0.tar", members)
    run("json.duration", "sh")
    _, batches = run("read_wav")
    assert sorted(int(key.partition("-")[0]) for key in valid_keys(batches)) == list(range(40))
    for batch in batches:
        lengths, audio = list(map(size_of, batch["__key__"])), batch["audio"]
        assert audio.dtype == torch.float32 and audio.numel() <= 60 * rate
        assert audio.shape[1] == max(lengths) and batch["audio_length"].tolist() == lengths
        assert (2 * audio.sum(1)).tolist() == lengths and set(batch["text"]) == {"hi"}
