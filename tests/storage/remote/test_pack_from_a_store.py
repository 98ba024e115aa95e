"""`pack` reads Parquet by range."""

import pytest
from support.commands import refusal, result, unpacked
from support.tables import image, write_table

from shardpipe.packing.parquet import table


@pytest.fixture
def expected(server, tmp_path):
    columns = {"image": [image(seed) for seed in range(6)], "label": list("bcbcbc")}
    for name in "train-00000-of-00002", "train-00001-of-00002":
        write_table(server.folder / f"data/{name}.parquet", columns, row_group_size=2)
    test = {"image": [image()], "label": ["c"]}
    write_table(server.folder / "data/test-00000-of-00001.parquet", test)
    result("pack", server.folder / "data", "-o", tmp_path / "local", "--split=train")
    return list(unpacked(tmp_path / "local").items())


@pytest.mark.parametrize("part_bytes", [100, table.PART_BYTES])
def test_over_http_with_failures(server, expected, tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr(table, "PART_BYTES", part_bytes)
    server.fail_next(503, None, None, 500)
    source = f"{server.url}/data/train-{{00000..00001}}-of-00002.parquet?sig=hush"
    result("pack", source, "-o", tmp_path / "out")
    assert list(unpacked(tmp_path / "out").items()) == expected
    assert all(seen.headers["Range"] and seen.query == "sig=hush" for seen in server.log)


@pytest.mark.parametrize("rest", ["", "/data", "/data/train-*"])
def test_from_the_hub(hub, expected, tmp_path, rest):
    result("pack", f"hf://datasets/org/name{rest}", "-o", tmp_path / "out", "--split=train")
    assert list(unpacked(tmp_path / "out").items()) == expected


def test_a_store_that_fails_is_no_bad_sample(server, expected, tmp_path):
    def error(name):
        return refusal("pack", f"{server.url}/data/{name}", "-o", tmp_path / "out", "--skip-bad")

    assert "is not there" in error("gone.parquet")
    server.ranges = False
    assert "Download it first" in error("test-00000-of-00001.parquet")
