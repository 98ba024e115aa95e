"""The column `checksum` is the same for exact duplicates, and only for those."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import picture
from support.films import film
from support.sounds import recording

import shardpipe as sp


def dataset(folder, *samples, **options):
    with sp.Writer(folder, **options) as out:
        for number, sample in enumerate(samples):
            out.write({"__key__": number} | sample)
    for tar in folder.glob("*.tar"):
        tar.unlink()  # so nothing can be read
    return sp.Dataset(out.manifest)


def firsts(data):
    """For each sample, the first that has its checksum."""
    checksums = data.column("checksum").tolist()
    return list(map(checksums.index, checksums))


def test_it_goes_by_the_main_file_or_else_by_all_members(tmp_path):
    cat, dog, sound = picture(8, 8, 1), picture(8, 8, 2), recording("wav", 0.1)
    data = dataset(
        tmp_path / "all",
        {"jpg": cat, "txt": "a cat"},
        {"jpg": dog, "txt": "a cat"},
        {"jpeg": cat, "txt": "another caption"},
        {"wav": sound, "txt": "a chord"},
        {"wav": sound, "txt": "another caption"},
        {"txt": "1", "cls": 2},
        {"txt": "2", "cls": 1},
        {"cls": 2, "txt": "1"},
    )
    assert firsts(data) == [0, 1, 0, 3, 3, 5, 6, 5]
    other = dataset(tmp_path / "other", {"jpg": dog}).column("checksum")
    assert data.where(f"checksum == {other[0]}").keys() == ["1"]
    assert data.with_column("checksum", range(8)).column("checksum").tolist() == list(range(8))


def test_it_uses_all_its_bits_where_a_crc_has_few(tmp_path):
    dots = ({"png": np.array([[[n // 256, n % 256, 0]]], np.uint8)} for n in range(600))
    checksums = dataset(tmp_path, *dots).column("checksum")
    assert checksums.dtype == np.int64 and len(set(checksums.tolist())) == 600
    shares = np.unpackbits(checksums.view(np.uint8).reshape(-1, 8), axis=1).mean(axis=0)
    assert abs(shares - 0.5).max() < 0.1


def test_windows_are_the_same_only_with_the_same_file_and_bounds(tmp_path):
    sample = {name.partition(".")[2]: data for name, data in film(0).items()}
    windows = dataset(tmp_path, sample, sample, windows="json.scenes").windows()
    assert firsts(windows) == [0, 1, 2, 3, 4] * 2


def test_an_older_manifest_refuses_until_it_is_indexed_again(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "fixtures/packed-v1", tmp_path / "old")
    data = sp.Dataset(folder / "manifest.json")
    assert "checksum" not in data.columns
    for use in lambda: data.column("checksum"), lambda: data.where("checksum > 0"):
        with pytest.raises(sp.ShardpipeError, match=r"no checksums.*shardpipe index"):
            use()
    indexed = sp.build_manifest(folder / "train-*.tar", folder / "manifest.json")
    assert len(sp.Dataset(indexed).column("checksum")) == len(data)
