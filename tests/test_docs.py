"""Runs the examples of the guides that have no tests of their own, and checks the recipes."""

import json
import shlex
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from support import examples, picture, run, sample, valid_keys, write_shards, write_tar
from support.commands import printed, write_folder

import shardpipe as sp

GUIDES = "indexing", "inspecting", "streams", "fields", "crops", "transforms", "datasets", "mixing"
GUIDES += ("pixel-cache",)

pytestmark = pytest.mark.filterwarnings("ignore:.*(left out|mostly (fillers|padding))")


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


@pytest.fixture(autouse=True)
def _data(tmp_path, monkeypatch):
    """The data that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # or importing it would ask the network
    sp.build_manifest(write_shards("data", 64, 4), "train.json")
    for name, make in ("art", sample), ("things", thing):
        sp.build_manifest(write_shards("more", 8, 1, name, make=make), f"{name}.json")
    for half in range(2):
        write_tar(f"captions/{half:03}.tar", {f"{n:05}.txt": b"new" for n in range(half, 64, 2)})


def step(images, captions):
    """What the pages say of a batch: uint8 RGB images, and a caption for each."""
    assert images.dtype == torch.uint8 and images.ndim == 4 and images.shape[1] == 3
    assert len(captions) == len(images) > 0
    assert all(isinstance(caption, str) for caption in captions)


def run_page(page, **names):
    """Run a page's commands and then its Python, and return the names that it leaves."""
    for line in "".join(examples(f"docs/{page}.md", "sh")).replace("\\\n", "").splitlines():
        program, *words = shlex.split(line)
        # `bench` forks, which a process full of other tests' threads must not.
        if program == "shardpipe" and words[0] != "bench":
            printed(*words)
        else:
            run("bash", "-ec", line)
    assert examples(f"docs/{page}.md")
    names = {"step": step} | names
    for code in examples(f"docs/{page}.md"):
        exec(code, names)
    return names


def run_recipe(word, **names):
    (code,) = (code for code in examples("docs/guides/recipes.md") if word in code)
    exec(code, names)
    return names


@pytest.mark.parametrize("guide", GUIDES)
def test_the_examples_run(guide):
    if guide == "datasets":
        write_scored()
    run_page(f"guides/{guide}").clear()  # which stops its loaders


def test_the_loaders_loops_take_the_steps_that_they_say():
    rows = []

    def count(images, captions):
        step(images, captions)
        rows.append(len(images))

    run_page("guides/loader", step=count).clear()
    assert rows == [8] * (8 + 20 + 8)  # an epoch, `batches(20)`, and an epoch on the device


def test_diffusion_trains_on_each_image_once():
    write_folder("photos", {name: data for n in range(10) for name, data in sample(n).items()})
    weights = torch.zeros(10, requires_grad=True)  # a step lowers those of the images that count

    def losses(pixels, captions, sizes):
        assert pixels.min() >= -1 and pixels.max() <= 1
        assert sizes[:, 4:].tolist() == [list(pixels.shape[2:])] * 8
        return weights[[int(caption.split()[1]) for caption in captions]]

    optimizer = torch.optim.SGD([weights], lr=8)
    run_page("jobs/diffusion", losses=losses, optimizer=optimizer, epochs=1)["train"].close()
    assert weights.tolist() == [-1] * 10 and Path("report.html").exists()


def test_dropped_captions_are_a_tenth_new_in_each_epoch_and_the_same_after_a_resume():
    def dropped(batches):
        rows = (row for b in batches for row in zip(b["__key__"], b["txt"], strict=True))
        return frozenset(key for key, caption in rows if not caption)

    with run_recipe("drop_caption")["train"] as train:
        epochs = [dropped(train) for _ in range(4)]
        state = train.state_dict()
        epochs.append(dropped(train))
    assert len(set(epochs)) == 5 and 0.05 < sum(map(len, epochs)) / (5 * 64) < 0.15
    with run_recipe("drop_caption")["train"] as resumed:
        resumed.load_state_dict(state)
        assert dropped(resumed) == epochs[-1] != frozenset()


def test_hydra_builds_the_loader_that_the_config_describes():
    Path("data.yaml").write_text(*examples("docs/guides/recipes.md", "yaml"))
    with run_recipe("instantiate")["train"] as train:
        batch = next(iter(train))
    crop = sp.RandomResizedCrop(scale=(0.5, 1))
    same = next(iter(sp.TrainStream("train.json", batch_size=8, buckets=["64x64"], crop=crop)))
    assert batch["image"].equal(same["image"]) and batch["txt"] == same["txt"]


def test_epochs_of_fixed_steps_give_every_sample_its_turn():
    with run_recipe("epoch_size")["train"] as train:
        epochs = [valid_keys(train) for _ in range(8)]
    assert list(map(len, epochs)) == [5 * 8] * 8
    assert sorted(key for keys in epochs for key in keys) == sorted(
        sp.Dataset("train.json").keys() * 5
    )


def test_only_the_first_of_each_file_is_kept():
    def copied(number, _):
        return {f"{number:05}.{'jpg' if number % 2 else 'png'}": picture(32, 32, number % 5)}

    shards = write_shards("copies", 300, 2, make=copied)
    sp.build_manifest([write_tar("text.tar", {"a.txt": b"no image"}), *shards], "train.json")
    run_recipe("unique.json")
    assert sp.Dataset("unique.json").keys() == [f"{number:05}" for number in range(5)]


def test_blending_is_off_in_the_last_epoch():
    images = []
    run_recipe("blend", step=lambda batch, _: images.append(batch.clone()))["train"].close()
    plain = sp.TrainStream("train.json", batch_size=8, buckets=["64x64"])
    same = [ours.equal(batch["image"]) for ours, batch in zip(images, plain, strict=False)]
    assert same == [False] * 16 + [True] * 8
