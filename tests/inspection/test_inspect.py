"""What `inspect` says is what the real streams then do, on every rank."""

import gzip
import os
import re
import shutil
import sys
from collections import Counter, defaultdict
from itertools import islice

import numpy as np
import pytest
import support
from support import picture, write_shards, write_tar
from support.commands import printed, refusal, result

import shardpipe as sp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# Flags, and the same as arguments.
RUNS = {
    "plain": ("--buckets 32 --batch-size 4", {"buckets": 32, "batch_size": 4}),
    "accumulated": (
        "--buckets 32 --batch-size 2 --global-batch-size 12 --seed 5 --shuffle full",
        {"buckets": 32, "batch_size": 2, "global_batch_size": 12, "seed": 5, "shuffle": "full"},
    ),
    "unsynced": (
        "--buckets 32 --batch-size 4 --global-batch-size 24 --no-sync-buckets",
        {"buckets": 32, "batch_size": 4, "global_batch_size": 24, "sync_buckets": False},
    ),
    "tiers": (
        "--buckets 32,64 --batch-size 32:4,64:2 --min-side 24 --field image=jpg --field t=txt",
        {
            "buckets": sp.Buckets.for_resolution([32, 64], min_side=24),
            "batch_size": {32: 4, 64: 2},
            "fields": {"image": "jpg", "t": "txt"},
        },
    ),
    "stored": ("--buckets stored --batch-size 1", {"buckets": "stored", "batch_size": 1}),
}
WORLD = 3


def varied(number, prefix):
    width, height = np.random.default_rng(number % 23).integers(16, 110, 2).tolist()
    caption = {f"{number:05}.txt": b"words"} if number % 10 != 3 else {}
    return {f"{number:05}.jpg": picture(width, height, number), **caption}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("varied")
    return sp.build_manifest(write_shards(folder, 130, 40, make=varied), folder / "train.json")


@pytest.fixture(scope="module", params=RUNS)
def run(request, data):
    """The command's first words, and two epochs of real batches as [step][(rank, batch)]."""
    flags, arguments = RUNS[request.param]
    steps = defaultdict(list)
    for rank in range(WORLD):
        stream = sp.TrainStream(data, **arguments, rank=rank, world_size=WORLD)
        per_step = stream.batches_per_step
        for number, batch in enumerate(islice(stream, 2 * stream.steps_per_epoch * per_step)):
            steps[number // per_step].append((rank, batch))
    return ["inspect", data, *flags.split(), "--world-size", WORLD], list(steps.values())


def name_of(batch):
    return "{1}x{0}".format(*batch["image"].shape[2:])


def second_epoch(steps):
    return [pair for step in steps[len(steps) // 2 :] for pair in step]


def test_the_summary_is_that_of_the_real_epoch(run):
    words, steps = run
    report = result(*words, "--epoch", 1)
    assert report["steps_per_epoch"] == len(steps) // 2
    assert (report["samples"], report["fields"]) == (130, {"jpg": 130, "txt": 117})

    sizes, fillers = defaultdict(list), Counter()
    for _, batch in second_epoch(steps):
        sizes[name_of(batch)] += batch["original_size"][batch["valid"]].tolist()
        fillers[name_of(batch)] += int((~batch["valid"]).sum())
    used = [bucket for bucket in report["buckets"] if bucket["samples"]]
    assert {b["name"]: b["samples"] for b in used} == {k: len(v) for k, v in sizes.items()}
    assert report["fillers"] == fillers.total()
    for bucket in used:
        scales = np.array(bucket["shape"]) / sizes[bucket["name"]]
        crops = 1 - scales.min(axis=1) / scales.max(axis=1)
        assert bucket["mean_crop"] == pytest.approx(crops.mean(), abs=1e-5)
        assert bucket["worst_crop"] == pytest.approx(crops.max(), abs=1e-5)
        assert bucket["enlarged"] == (scales.max(axis=1) > 1).sum()
        assert bucket["fillers"] == fillers[bucket["name"]]
        assert bucket["share"] == pytest.approx(len(crops) / report["samples_used"])


def test_moved_pictures_are_those_that_validation_puts_elsewhere(data):
    nearest = {b["__key__"][0]: name_of(b) for b in sp.ValStream(data, batch_size=1, buckets=32)}
    with sp.Loader(sp.TrainStream(data, batch_size=10, buckets=32)) as loader:
        moved = Counter(
            name_of(b) for b in loader for k in b["__key__"] if nearest[k] != name_of(b)
        )
    report = result("inspect", data, "--buckets", 32, "--batch-size", 10)
    assert moved and {b["name"]: b["moved"] for b in report["buckets"] if b["moved"]} == moved


def test_a_step_lists_each_ranks_real_keys(run):
    words, steps = run
    for number in 0, len(steps) // 2 - 1, len(steps) // 2 + 1:
        listed = result(*words, "--step", number)["batches"]
        assert [(b["rank"], b["bucket"], b["keys"], b["shards"], b["valid"]) for b in listed] == [
            (rank, name_of(b), b["__key__"], b["__url__"], b["valid"].tolist())
            for rank, b in steps[number]
        ]


def test_a_key_is_found_at_its_real_step_rank_and_row(run):
    words, steps = run
    places = [
        (key, number, rank, i % (len(steps[0]) // WORLD), row, name_of(batch))
        for number in range(len(steps) // 2, len(steps))
        for i, (rank, batch) in enumerate(steps[number])
        for row, key in enumerate(batch["__key__"])
        if batch["valid"][row]
    ]
    for key, *place in places[::-13]:
        (found,) = result(*words, "--key", key, "--epoch", 1)["samples"]
        assert [found[name] for name in ("step", "rank", "batch", "row", "bucket")] == place


def test_a_rank_reads_the_shards_that_are_listed_for_it(run):
    words, steps = run
    report = result(*words, "--epoch", 1)
    for rank, numbers in enumerate(report["ranks"]["shards"]):
        read = Counter(url for r, b in second_epoch(steps) if r == rank for url in b["__url__"])
        assert {report["shards"][number] for number in numbers} == set(read)
        assert result(*words, "--rank", rank, "--epoch", 1)["shards"] == read


def test_no_shard_is_needed(data, tmp_path):
    for path in data.parent.glob("train.*"):
        shutil.copy(path, tmp_path)
    alone = tmp_path / "train.json"
    assert result("inspect", alone)["buckets"] == result("inspect", data)["buckets"]
    printed("inspect", alone, "--html", tmp_path / "a.html", "--thumbnails", 0)
    assert "cannot open this shard" in refusal("inspect", alone, "--html", tmp_path / "b.html")


def test_compressed_shards_are_unpacked_for_thumbnails_only(data, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "a.tgz").write_bytes(gzip.compress(data.with_name("train-000.tar").read_bytes()))
    manifest = sp.build_manifest(tmp_path / "a.tgz", tmp_path / "a.json")
    printed("inspect", manifest, "--html", tmp_path / "a.html", "--thumbnails", 0)
    assert not (tmp_path / "cache" / "unpacked").exists()
    printed("inspect", manifest, "--html", tmp_path / "a.html")
    assert (tmp_path / "a.html").read_text().count("<img") == 4 + 4  # and those of a step


def test_everything_left_out_is_named_with_its_reason(tmp_path):
    members = {"ok.jpg": picture(64, 64), "tiny.jpg": picture(8, 8), "lone.txt": b"x"}
    shard = write_tar(tmp_path / "a.tar", {**members, "bad.jpg": b"?", ".DS_Store": b""})
    words = "inspect", sp.build_manifest(shard, tmp_path / "a.json", skip_bad=True), "--min-side", 9
    text = printed(*words)
    for reason in '"lone": it lacks a picture', '"tiny": it is under min_side=9', ".DS_Store":
        assert reason in text
    assert re.search('"bad": .*unreadable picture header', text)
    assert "67% of the samples are left out" in text
    assert "It is left out" in printed(*words, "--key", "tiny")


def test_joins_and_lists_of_keys_are_accounted_for(tmp_path):
    shard = write_tar(tmp_path / "a.tar", {f"{key}.jpg": picture(64, 64) for key in "abc"})
    column = write_tar(tmp_path / "b.tar", dict.fromkeys(["a.txt", "c.txt", "stray.txt"], b"x"))
    manifest = sp.build_manifest(shard, tmp_path / "a.json", join={"new": column}, exclude=["c"])
    text = printed("inspect", manifest, "--html", tmp_path / "a.html")
    assert "excluded 1 sample by key" in text
    assert "keys without a sample: 1, such as stray" in text


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--buckets 512 --batch-size 2", "100% of the pictures are enlarged"),
        ("--buckets 16 --batch-size 2", "pack --resize"),
        ("--buckets 32 --world-size 4", "must hold whole batches of 128"),
        ("--buckets 32 --world-size 4", "49% of an epoch's rows are fillers"),
        ("--buckets 32x32 --batch-size 2", "even in their nearest bucket"),
        ("--buckets none", "23 sizes, and will not stack"),
        ("--buckets 32", '13 sample(s) have no "txt"'),
    ],
)
def test_advice_names_what_is_off(data, flags, words):
    assert any(words in line for line in result("inspect", data, *flags.split())["advice"])


def test_sound_settings_draw_no_advice(manifest):
    assert not result("inspect", manifest, "--buckets", 32, "--batch-size", 2)["advice"]


def test_latents_are_grouped_by_their_shape(tmp_path):
    for number in range(5):
        np.save(tmp_path / f"{number}.npy", np.zeros((4, 8, 8 + number % 2)))
    shard = write_tar(tmp_path / "a.tar", {p.name: p.read_bytes() for p in tmp_path.iterdir()})
    words = "inspect", sp.build_manifest(shard, tmp_path / "a.json"), "--batch-size", 2
    buckets = result(*words, "--buckets", "stored", "--html", tmp_path / "a.html")["buckets"]
    assert [(b["name"], b["samples"], b["fillers"]) for b in buckets] == [
        ("(4, 8, 8)", 3, 1),
        ("(4, 8, 9)", 2, 0),
    ]
    assert result(*words)["steps_per_epoch"] == 3


def test_a_key_in_two_shards_is_shown_twice_and_cannot_drive_the_terminal(tmp_path):
    key = "a\x1b[2Jb"
    members = ({f"{own}.jpg": picture(64, 48, n) for own in (key, f"x{key}")} for n in range(2))
    shards = [write_tar(tmp_path / f"{n}.tar", own) for n, own in enumerate(members)]
    words = "inspect", sp.build_manifest(shards, tmp_path / "a.json")
    assert [sample["shard"] for sample in result(*words, "--key", key)["samples"]] == shards
    for text in printed(*words, "--key", key), printed(*words, "--step", 0):
        assert "\x1b" not in text and r"a\x1b[2Jb" in text
    assert os.path.basename(shards[1]) in printed(*words, "--rank", 0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--key 00001.jpg", 'A key has no extension, as "00000"'),
        ("--step -1", "from 0 up"),
        ("--step 1 --epoch 1", "takes no --epoch"),
        ("--step 1 --key a", "not allowed with"),
        ("--rank 1", "outside --world-size 1"),
        ("--global-batch-size 33", "not a multiple"),
        ("--batch-size 256:8", "tiers [256]"),
        ("--buckets 512x", "WIDTHxHEIGHT"),
        ("--buckets stored --min-side 3", "need buckets that resize"),
        ("--html train.json", "ends in .html"),
    ],
)
def test_a_bad_flag_gets_one_line(data, flags, cause):
    assert cause in refusal("inspect", data, *flags.split())


def test_a_bad_manifest_gets_one_line(data):
    assert "`shardpipe index` writes one" in refusal("inspect", data.with_name("train-000.tar"))
    assert "Cannot read the manifest" in refusal("inspect", data.with_name("gone.json"))


def test_a_summary_needs_no_torch(data):
    code = "import sys, shardpipe.cli as c; c.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    assert support.run(sys.executable, "-c", code, "inspect", data, "--buckets", "64").stdout
