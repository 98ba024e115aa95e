"""The examples of docs/jobs/vision-language.md."""

import shlex

import numpy as np
import pytest
import torch
from support import examples, picture, valid_keys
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
        return printed(*shlex.split(code)[1:])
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
    run("pack chats", "sh")
    _, batches = run("chat-shards")
    assert sorted(map(size_of, valid_keys(batches))) == sorted(LENGTHS)
    for batch in batches:
        rows, edge = batch["tokens"].shape
        assert rows == 2048 // (196 + edge) and batch["image"].shape == (rows, 3, 224, 224)
        for key, valid, labels in zip(
            batch["__key__"], batch["valid"], batch["labels"], strict=True
        ):
            assert labels[labels != -100].tolist() == list(range(size_of(key) if valid else 0))
