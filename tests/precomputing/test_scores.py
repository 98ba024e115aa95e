"""Values that are single numbers are stored end to end, and read like any other."""

import pytest
import torch
from support.commands import printed
from support.precomputing import OPTIONS, encode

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
    assert sum(tar.stat().st_size for tar in folder.glob("*.tar")) < 420 * len(data)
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


def test_damage_costs_only_its_own_sample(manifest, tmp_path):
    data = sp.precompute(sp.ValStream(manifest, **OPTIONS), rate, tmp_path)
    (tar,) = tmp_path.glob("*.tar")
    tar.write_bytes(tar.read_bytes().replace(b"F32", b"F64", 1))
    (fault,) = sp.verify(data)["faults"]
    assert fault["key"] == data.keys()[0]
