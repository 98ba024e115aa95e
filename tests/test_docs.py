"""Runs the examples of the README and of the pages that have no tests of their own."""

import io
import json
import re
from collections import Counter
from itertools import compress, islice
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import torch
from support import ROOT, examples, picture, run, sample, write_shards, write_tar
from support.commands import write_folder

import shardpipe as sp

PAGES = [
    "README.md",
    "docs/manifest.md",
    *(f"docs/guides/{p}.md" for p in ("streams", "fields", "crops", "transforms", "datasets")),
    *(f"docs/guides/{p}.md" for p in ("mixing", "loader", "recipes", "pixel-cache", "gpu")),
]


def latent(number, _):
    np.save(file := io.BytesIO(), np.zeros((4, 8, 8 + number % 2)))
    return {f"{number}.npy": file.getvalue()}


def thing(number, _):
    """A sample of docs/guides/fields.md. The first has the JSON that the page shows."""
    (shown,) = examples("docs/guides/fields.md", "json")
    other = json.dumps({"caption": "a dog", "tags": [5], "objects": []})
    members = {
        "jpg": picture(64, 48, number),
        "json": (other if number else shown).encode(),
        "cls": b"dog\n" if number % 2 else b"cat",
        "edges.png": picture(32, 24, number, "PNG"),
        "seg.png": picture(32, 24, number, "PNG"),
        "ref.png": picture(20, 50, number, "PNG"),
    }
    members |= {f"{page}.jpg": picture(30, 40, page) for page in range(number % 4)}
    members |= {} if number else {"txt": b"blurry"}
    return {f"{number}.{extension}": data for extension, data in members.items()}


def write_scored():
    """img2dataset's layout, and folders that are named for their repeats."""

    def scored(number, _):
        return sample(number) | {f"{number:05}.json": b'{"aesthetic": %d}' % (4 + number % 5)}

    write_shards("laion", 64, 2, make=scored)
    table = {"key": [f"{n:05}" for n in range(66)], "lang": ["en", "de", "fr"] * 22}
    pyarrow.parquet.write_table(pyarrow.table(table), "laion/0.parquet")
    folders = {"10_my-dog": range(4), "1_dogs": range(4, 12)}
    files = {f"{name}/{n}.jpg": picture(64, 64, n) for name in folders for n in folders[name]}
    write_folder(Path("subjects"), files)


def check_rows(images, *columns):
    """What the pages say of a batch: uint8 RGB pictures, and a value in each column for each."""
    assert images.dtype == torch.uint8 and images.ndim == 4 and images.shape[1] == 3
    assert all(len(column) == len(images) > 0 for column in columns)


class Script:
    """The functions that the examples leave to the reader. Each checks what it is given."""

    def __init__(self):
        self.trained, self.validated, self.saved = [], [], []

    def step(self, images, captions):
        check_rows(images, captions)
        assert all(isinstance(caption, str) for caption in captions)
        self.trained.append(len(images))

    def loss(self, batch):
        """1 for each row, so that a sum of losses counts rows."""
        check_rows(batch["image"], batch["valid"], batch["__key__"])
        self.validated += compress(batch["__key__"], batch["valid"])
        return torch.ones(len(batch["image"]))

    def save(self, state):
        assert json.loads(json.dumps(state)) == state
        self.saved.append(state)


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def names(script, tmp_path, monkeypatch):
    """The data and the functions that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it would ask the network
    sp.build_manifest(write_shards("data", 64, 4), "train.json")
    write_shards("data", 10, 2, "val")
    for name, make in ("art", sample), ("latents", latent), ("things", thing):
        sp.build_manifest(write_shards("more", 8, 1, name, make=make), f"{name}.json")
    for half in range(2):
        write_tar(f"captions/{half:03}.tar", {f"{n:05}.txt": b"new" for n in range(half, 64, 2)})
    image = picture(48, 48)
    for folder, count in ("wide", 512), ("square", 100):
        for number in range(count):
            members = {f"{folder}{number}.jpg": image, f"{folder}{number}.txt": b"a caption"}
            write_tar(f"{folder}/{number:03}.tar", members)
    return {"step": script.step, "loss": script.loss, "save": script.save}


@pytest.mark.filterwarnings("ignore:.*(left out|mostly fillers)")
@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, names, script):
    if page == "docs/guides/datasets.md":
        write_scored()
    for commands in examples(page, "sh"):
        run("bash", "-ec", commands)
    assert examples(page)
    for code in examples(page):
        exec(code, names)
    if page == "README.md":
        assert script.trained == [32] * 2 * 3  # 64 samples, for three epochs
        assert list(Counter(script.validated).values()) == [3] * 10 and names["total"] == 10
        assert [state["epoch"] for state in script.saved] == [1, 2, 3]
        assert [len(batch["txt"]) for batch in islice(names["loader"], 1)] == [32]
    if page == "docs/guides/loader.md":
        assert script.trained == [8] * (8 + 20)  # an epoch, and then `batches(20)`
    names.clear()


def test_the_state_shown_has_the_keys_of_a_real_one(manifest):
    (shown,) = examples("docs/order.md", "json")
    assert list(json.loads(shown)) == list(sp.TrainStream(manifest, batch_size=1).state_dict())


def test_links_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, name, anchor))
    assert not broken
