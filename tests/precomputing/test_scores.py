"""Values that are single numbers are in no tar, and are read like any other."""

import shutil

import pytest
import torch
from support import ROOT
from support.commands import printed
from support.precomputing import OPTIONS, Counting, die, encode, exit_codes, rows, stored

import shardpipe as sp


def rate(batch):
    mean = batch["image"].float().mean((1, 2, 3))
    return {"score": mean, "half": mean.bfloat16()[:, None], "bright": mean > mean.new_tensor(127)}


@pytest.fixture(scope="module")
def scored(manifest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scores")
    return folder, sp.precompute(sp.ValStream(manifest, **OPTIONS), rate, folder)


def values_by_key(batches, function=dict):
    names = "score", "half", "bright", "original_size", "crop_top_left"
    return {
        key: [(str(own[name].dtype), own[name][row].tolist()) for name in names]
        for batch in batches
        for own in [batch | function(batch)]
        for row, key in enumerate(batch["__key__"])
        if batch["valid"][row]
    }


def test_they_come_back_from_the_result_its_view_and_its_packed_copy(manifest, scored, tmp_path):
    folder, data = scored
    expected = values_by_key(sp.ValStream(manifest, **OPTIONS), rate)
    assert not list(folder.glob("*.tar"))
    printed("pack", folder / "manifest.json", "-o", tmp_path / "packed")
    for source in data, data.save(tmp_path / "view.json"), tmp_path / "packed/manifest.json":
        assert values_by_key(sp.ValStream(source, batch_size=16)) == expected
    assert data[7]["score"] == data.column("score")[7] and data[7]["half"].dtype == torch.bfloat16
    assert data[7]["txt"] == sp.Dataset(manifest)[7]["txt"]
    assert sp.verify(data, decode=True)["ok"]


def test_they_stay_when_latents_are_added(manifest, scored, tmp_path):
    def latents(batch):
        return {"latent": encode(batch)["latent"]}

    stream = sp.ValStream(scored[1], **OPTIONS | {"fields": {"image": "jpg;png"}})
    data = sp.precompute(stream, latents, tmp_path)
    assert [data[n]["score"] for n in range(9)] == list(scored[1].column("score")[:9])
    assert data[0]["latent"].ndim > 1


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_score_costs_little_more_than_its_own_bytes(tmp_path):
    count = 600
    with sp.Writer(tmp_path / "source") as writer:
        for n in range(count):
            writer.write({"__key__": f"{n:04}", "cls": n})
    source = tmp_path / "source/manifest.json"
    functions = {
        "score": lambda b: {"score": b["cls"].sin()},
        "vector": lambda b: {"vector": b["cls"].expand(2, -1).T},
        "both": lambda b: {"vector": b["cls"].expand(2, -1).T, "score": b["cls"].sin()},
    }
    for name, function in functions.items():
        sp.precompute(sp.ValStream(source, batch_size=count), function, tmp_path / name)
    score, vector, both = (bytes_in(tmp_path / name) / count for name in functions)
    index = sum(path.stat().st_size for path in source.parent.glob("manifest.*")) / count
    assert score - index < 40 and both - vector < 14


def test_every_type_keeps_its_bits_and_a_nan_is_no_gap(manifest, tmp_path):
    given = [
        *(torch.tensor(3, dtype=dtype) for dtype in (torch.uint8, torch.uint64, torch.float16)),
        *(torch.tensor([[-0.0]]), torch.tensor(1.5).to(torch.float8_e4m3fn), 2**40, 0.1),
        *(float("nan"), None),
    ]
    source = sp.Dataset(manifest)
    source = source.keep(source.keys()[: len(given)])
    stream = sp.ValStream(source, batch_size=len(given), buckets=["32x32"])
    data = sp.precompute(stream, lambda _: {"any": given}, tmp_path)
    expected = [torch.tensor(2**40), torch.tensor(0.1, dtype=torch.float64)]
    expected = [*given[:5], *expected, torch.tensor(torch.nan, dtype=torch.float64), None]
    assert [repr(sample.get("any")) for sample in data] == list(map(repr, expected))
    assert data.column("any")[:7].tolist() == [3, 3, 3, 0, 1.5, 2**40, 0.1]
    view = data.where("any is None").save(tmp_path / "gaps.json")
    assert [repr(sample.get("any")) for sample in sp.Dataset(view)] == list(map(repr, expected[7:]))


def test_they_go_to_workers_and_beside_images(scored):
    _, data = scored
    scores = dict(zip(data.keys(), data.column("score").tolist(), strict=True))
    fields = {"image": "jpg;png", "mine": "score", "same": "score.safetensors"}
    stream = sp.TrainStream(data, batch_size=8, buckets=32, fields=fields)
    for batch in sp.Loader(stream, num_workers=1):
        assert batch["mine"].tolist() == [scores[key] for key in batch["__key__"]]
        assert batch["mine"].equal(batch["same"])


def test_a_killed_job_is_finished_by_other_ranks(manifest, scored, tmp_path, monkeypatch):
    monkeypatch.setattr("shardpipe.precomputing.parts.SHARD_SECONDS", 0)
    function = Counting(lambda batch: die() if len(function.keys) > 40 > lives else rate(batch))

    def work(_):
        sp.precompute(sp.ValStream(manifest, **OPTIONS), function, tmp_path, version="1")
        assert 0 < len(function.keys) < 40

    lives = 0
    assert exit_codes(1, work) == [-9]
    lives = 99
    assert exit_codes(2, work) == [0, 0]
    assert stored(tmp_path / "manifest.json") == stored(scored[1])


def test_other_weights_other_samples_and_a_damaged_record_are_refused(manifest, tmp_path):
    source, weights = sp.Dataset(manifest), [1.0]

    def run(keys):
        stream = sp.ValStream(source.keep(source.keys()[keys]), **OPTIONS)
        return sp.precompute(stream, lambda b: {"s": rate(b)["score"] * weights[0]}, tmp_path)

    run(slice(8))
    with pytest.raises(sp.ShardpipeError, match="none of this stream's samples"):
        run(slice(8, 16))
    assert len(run(slice(9))) == 9
    weights[0] = 2.0
    with pytest.raises(sp.ShardpipeError, match="gives other values"):
        run(slice(10))
    record = min(tmp_path.glob("records/*.json"))
    before, start, rest = record.read_text().partition('"s.safetensors":"')
    record.write_text(before + start + rest[:20] + "AAAA" + rest[24:])
    with pytest.raises(sp.ShardpipeError, match=r"The record .* is damaged"):
        run(slice(10))


def test_a_value_is_a_single_number_in_some_parts_and_longer_in_others(
    manifest, tmp_path, monkeypatch
):
    monkeypatch.setattr("shardpipe.precomputing.parts.SHARD_SECONDS", 0)
    source = sp.Dataset(manifest)
    given = {key: list(range(n, n + 1 + n // 4 % 2)) for n, key in enumerate(source.keys()[:12])}
    stream = sp.ValStream(source.keep(list(given)), batch_size=4, buckets=["32x32"])
    data = sp.precompute(
        stream, lambda b: {"ids": [torch.tensor(given[key]) for key in b["__key__"]]}, tmp_path
    )
    assert len(list(tmp_path.glob("*.tar"))) == 1
    for own in data, data.save(tmp_path / "view.json"):
        assert [row["ids"][1] for row in stored(own)] == list(given.values())
        assert sp.verify(own, decode=True)["ok"]


def test_windows_have_their_files_scores_and_their_own(tmp_path):
    with sp.Writer(tmp_path / "source") as writer:
        for n in range(3):
            writer.write({"__key__": str(n), "npy": torch.arange(32.0).view(4, 8) + n})
    stream = sp.ValStream(tmp_path / "source/manifest.json", batch_size=3)
    files = sp.precompute(stream, lambda b: {"least": b["npy"][:, 0, 0]}, tmp_path / "files")
    fields = {"npy": sp.Array("npy"), "least": "least"}
    stream = sp.ValStream(files.windows(length=(4, 4)), batch_size=6, fields=fields)
    tiles = sp.precompute(
        stream, lambda b: {"step": b["npy"].flatten(1)[:, 0] - b["least"]}, tmp_path / "tiles"
    )
    found = [(sample["least"].item(), sample["step"].item()) for sample in tiles]
    assert found == [(n, step) for n in range(3) for step in (0, 4)]
    saved = sp.Dataset(files.windows(length=(4, 4)).save(tmp_path / "tiles.json"))
    assert [sample["least"].item() for sample in saved] == [0, 0, 1, 1, 2, 2]


def rate_some(batch):
    sums = batch["image"][:, 0, 0].sum(1, keepdim=True).half()
    return {"top": [None if k == "01" else s for k, s in zip(batch["__key__"], sums, strict=True)]}


def of_each_format(fixtures, count):
    """Samples with a score in a tar, with one in the manifest, and with none."""
    names = "precomputed-v1", "precomputed-v2", "manifest-v1"
    sources = {name: sp.Dataset(fixtures / name / "manifest.json") for name in names}
    mix = sp.Mix({name: (own.keep(own.keys()[:count]), 1) for name, own in sources.items()})
    return sp.ValStream(mix, batch_size=4, buckets=["8x8"], fields={"image": "png"})


def test_the_stored_form_opens_and_is_gone_on_with(tmp_path):
    """Never update the fixture. It has three samples of each source."""
    fixtures = shutil.copytree(ROOT / "tests/fixtures", tmp_path / "fixtures")
    output = fixtures / "scores-v2"
    data = sp.Dataset(output / "manifest.json")
    before = stored(data)
    tops = rows(batch | rate_some(batch) for batch in of_each_format(fixtures, 3))
    assert [row["top"] for row in before] == [row["top"] for row in tops]
    scores = [None] * 3 + [1911, 2047, 2406] * 2
    assert [row["score"] and row["score"][1] for row in before] == scores
    assert [data[n]["crop_top_left"] for n in (1, 4, 7)] == [(0, 2), (0, 4), (0, 4)]

    function = Counting(rate_some)
    data = sp.precompute(of_each_format(fixtures, 4), function, output, same_function=True)
    assert function.keys == ["03"] * 3 and sp.verify(data)["ok"]
    assert stored(data.keep(["00", "01", "02"])) == before
