"""Columns from members, from tables and from `pack`."""

import datetime
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import picture, write_tar
from support.commands import printed, refusal

import shardpipe as sp

KEYS = ["000", "007", "010", "123"]


def tar(folder, documents, name="a.tar"):
    members = {}
    for key, document in zip(KEYS, documents, strict=False):
        members[f"{key}.cls"] = str(int(key) % 3).encode()
        if document is not None:
            text = document if isinstance(document, bytes) else json.dumps(document).encode()
            members[f"{key}.json"] = text
    return write_tar(folder / name, members)


def column(data, name):
    return [None if value != value else value for value in data.column(name).tolist()]


@pytest.fixture
def plain(tmp_path):
    """A manifest whose shard is gone, so that nothing can read it."""
    manifest = sp.build_manifest(tar(tmp_path, [{}] * 4), tmp_path / "m.json")
    os.remove(tmp_path / "a.tar")
    return manifest


def with_table(manifest, name, content):
    path = manifest.with_name(name)
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return sp.Dataset(sp.build_manifest(manifest, manifest, table=path))


def test_columns_from_members_change_no_identity(tmp_path):
    documents = [
        {"a": {"score": 5.5}, "ok": True, "lang": "é", "id": 2**63 - 1},
        {"a": {"score": 3}, "ok": False, "lang": "", "id": -1},
        {"a": {"score": None}, "lang": "é", "id": 0},
    ]
    shard = tar(tmp_path, [*documents, None])
    names = "json.a.score", "json.ok", "json.lang", "number=json.id", "cls"
    text = printed("index", shard, "-o", tmp_path / "m.json", *(f"--column={n}" for n in names))
    data = sp.Dataset(tmp_path / "m.json")
    assert "columns: cls, lang, number, ok, score" in text
    assert column(data, "score") == [5.5, 3, None, None] and column(data, "cls") == [0, 1, 1, 0]
    assert column(data, "ok") == [1, 0, None, None] and column(data, "lang") == ["é", "", "é", None]
    assert data.where("number == 9223372036854775807").keys() == ["000"]
    assert data.where("number == 9223372036854775806").keys() == []
    states = [sp.TrainStream(s, batch_size=1, decode=False).state_dict() for s in (data, shard)]
    assert states[0] == states[1]
    head = json.loads((tmp_path / "m.json").read_text())
    assert head["columns"]["cls"]["values"].startswith("uint8[4]")
    assert {path.suffix for path in tmp_path.iterdir()} == {".tar", ".json", ".tables"}


def test_columns_follow_joins_and_subsets(tmp_path):
    shard = tar(tmp_path, [{"n": n} for n in range(4)])
    joined = write_tar(tmp_path / "b.tar", {f"{k}.json": b'{"m": %d}' % int(k) for k in KEYS[::-1]})
    options = {"join": {"more": joined}, "exclude": ["007"], "columns": ["json.n", "more.json.m"]}
    data = sp.Dataset(sp.build_manifest(shard, tmp_path / "m.json", **options))
    assert column(data, "n") == [0, 2, 3] and column(data, "m") == [0, 10, 123]


@pytest.mark.parametrize(
    ("values", "wanted", "message"),
    [
        ([1, "high"], "json.x", 'several types: sample "000" of .* has 1, and sample "007"'),
        ([True, 1], "json.x", "several types"),
        ([1, [2]], "json.x", r'sample "007".*\[2\], and no single value'),
        (["x" * 256], "json.x", "over 255 bytes"),
        ([1], "json.y", r'No sample has json.y: there is no key "y" \(the keys are x'),
        ([1], "meta.json.x", "No sample has a .meta.json"),
        ([1], "json.width", "my_width=json.width"),
        ([1], "jpg", "a label, a text or a path into JSON"),
    ],
)
def test_members_that_make_no_column(tmp_path, values, wanted, message):
    shard = tar(tmp_path, [{"x": value} for value in values])
    with pytest.raises(sp.ShardpipeError, match=message):
        sp.build_manifest(shard, tmp_path / "m.json", columns=[wanted])
    assert os.listdir(tmp_path) == ["a.tar"]


def test_broken_json_is_refused_or_with_skip_bad_is_missing(tmp_path):
    shard, output = tar(tmp_path, [{"x": 1}, b"{"]), tmp_path / "m.json"
    assert 'sample "007"' in refusal("index", shard, "-o", output, "--column", "json.x")
    sp.build_manifest(shard, output, columns="json.x", skip_bad=True)
    assert column(sp.Dataset(output), "x") == [1, None]


def test_parquet_is_joined_by_key_and_reads_no_shard(plain):
    before = json.loads(plain.read_text())
    table = {
        "key": ["123", "005", "000", "007", "006"],
        "score": pa.array([5.3, None, 1.5, None, 9], pa.float32()),
        "status": pa.array(["ok", "failed", "ok", None, "failed"]).dictionary_encode(),
        "width": [1, None, 2, None, None],
        "safe": [True, None, False, None, True],
        "day": [datetime.date(2024, 1, n) for n in range(1, 6)],
        "caption": ["x" * 300, "", "", "", ""],
        "tags": [[1], [], [], [], []],
    }
    with pytest.warns(UserWarning) as caught:
        data = with_table(plain, "meta.parquet", table)
    said = " ".join(str(warning.message) for warning in caught)
    assert "1 samples without it, such as 010" in said and "not taken: caption, tags" in said
    assert "2 keys without a sample, such as 005, 006" in said
    assert data.column("score").dtype == np.float32
    assert data.where("score == 5.3").keys() == data.where("score in [5.3]").keys() == ["123"]
    assert column(data, "status") == ["ok", None, None, "ok"]
    assert column(data, "table_width") == [2, None, None, 1]
    assert data.where("safe").keys() == ["123"] and len(data.where("day >= '2024-01-03'")) == 2
    after = json.loads(plain.read_text())
    assert all(before[name] == after[name] for name in ("dataset", "block", "shards", "version"))
    assert after["joins"]["the table"]["keys without a sample"]["count"] == 2


CLEAN = "key,score,lang,ok\n000,5.25,NA,true\n007,,de,false\n010,-1,,\n123,1e3,en,true\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", CLEAN),
        ("T.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n").replace("true", "TRUE") + ",,,\r\n"),
        ("t.tsv", CLEAN.replace(",", "\t").replace("key", "Key")),
        ("t.csv", "sep=;\n" + CLEAN.replace(",", ";").replace("5.25", "5,250")),
        ("t.csv", CLEAN.replace("000,", "0,").replace("007,", "7.0,NaN").replace("010", "10")),
        ("t.csv", "".join(f"{n or ''}, {line}\n" for n, line in enumerate(CLEAN.split()))),
        ("t.csv", CLEAN + CLEAN.replace("007,", "007,#DIV/0!")),
        (
            "t.jsonl",
            '{"key": 0, "score": 5.25, "lang": "NA", "ok": true}\r\n\n'
            '{"key": "007", "score": NaN, "lang": "de", "ok": false}\n{"key": 10, "score": -1}\n'
            '{"key": "123", "score": 1000, "lang": "en", "ok": true}',
        ),
    ],
)
def test_tables_as_people_save_them(plain, name, content):
    data = with_table(plain, name, content)
    assert data.columns == ["bytes", "checksum", "height", "lang", "ok", "score", "width"]
    assert column(data, "score") == [5.25, None, -1, 1000] and column(data, "ok") == [1, 0, None, 1]
    assert column(data, "lang") == ["NA", "de", None, "en"]


@pytest.mark.filterwarnings("ignore:Joining")
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CLEAN.replace("-1", "low"), r"line 4 \(key \"010\"\) has 'low'"),
        ("t.csv", CLEAN + "000,6,NA,true\n", 'several rows for sample "000".*"score"'),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv", "key;n\n000;750\n007;1.050\n", "line 3.*may mark thousands or a fraction"),
        ("t.csv", "name,score\n000,1\n", "a column key"),
        ("t.csv", "key,score\n000.jpg,1\n", 'no key matches.*"000".*000.jpg'),
        ("t.parquet", {"id": [1]}, "no column key, only id"),
        ("t.parquet", b"PAR1", "not Parquet"),
        ("t.xlsx", b"PK", "is no table"),
    ],
)
def test_a_bad_table_leaves_the_manifest_as_it_was(plain, name, content, message):
    before = plain.read_bytes()
    with pytest.raises(sp.ShardpipeError, match=message):
        with_table(plain, name, content)
    assert plain.read_bytes() == before and len(sp.Dataset(plain)) == 4


def test_several_files_and_a_later_table(plain):
    for number, keys in enumerate([KEYS[:2], KEYS[2:]]):
        table = {"key": keys, "part": [f"p{number}"] * 2, "n": [number + 0.5 * number] * 2}
        pq.write_table(pa.table(table), plain.with_name(f"{number}.parquet"))
    printed("index", plain, "-o", plain, "--table", plain.with_name("*.parquet"))
    data = with_table(plain, "new.csv", "key,n\n" + "".join(f"{key},7\n" for key in KEYS))
    assert column(data, "part") == ["p0", "p0", "p1", "p1"] and column(data, "n") == [7] * 4


def test_pack_records_columns_and_takes_a_condition(tmp_path):
    names = ["3_cat/a.jpg", "3_cat/b.jpg", "1_dog/c.jpg", "1_dog/d.jpg"]
    for seed, name in enumerate(names):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(picture(16 + seed, 16, seed))
    printed("pack", tmp_path / "in", "-o", tmp_path / "folders", "--shuffle")
    data = sp.Dataset(tmp_path / "folders/manifest.json")
    assert column(data, "folder") == [sample["name.txt"][:5] for sample in data]
    assert column(data, "cls") == [sample["cls"] for sample in data]

    rows = (f"{name},a pet,{n / 2},{n},{n or 'x'}\n" for n, name in enumerate(names))
    (tmp_path / "in/metadata.csv").write_text("file_name,text,score,width,odd\n" + "".join(rows))
    words = "pack", tmp_path / "in", "-o", tmp_path / "rows"
    assert '"odd" cannot be a column' in refusal(*words)
    metadata = tmp_path / "in/metadata.csv"
    metadata.write_text(metadata.read_text().replace(",x\n", ",\n"))
    printed(*words)
    data = sp.Dataset(tmp_path / "rows/manifest.json")
    assert data.columns == [
        "bytes",
        "checksum",
        "folder",
        "height",
        "json_width",
        "odd",
        "score",
        "width",
    ]

    data.repeat("score").save(view := tmp_path / "view.json")
    printed("pack", view, "-o", tmp_path / "some", "--where", "score > 0 and width < 19")
    some = sp.Dataset(tmp_path / "some/manifest.json")
    assert column(some, "score") == column(some, "repeats")
    scores = zip((sample["name.txt"] for sample in some), column(some, "score"), strict=True)
    assert dict(scores) == {names[1]: 0.5, names[2]: 1}
    assert "meets 'score > 9'" in refusal(
        "pack", view, "-o", tmp_path / "x", "--where", "score > 9"
    )
    assert "is for a manifest" in refusal("pack", tmp_path / "in", "-o", "x", "--where", "a")


def test_flags_that_are_given_twice_both_count(tmp_path):
    shard, manifest = tar(tmp_path, [{"n": n} for n in range(4)]), tmp_path / "m.json"
    for key in KEYS[:2]:
        (tmp_path / key).write_text(key)
    lists = [f"--exclude={tmp_path / key}" for key in KEYS[:2]]
    printed("index", shard, "-o", manifest, "--column=json.n", *lists)
    assert sp.Dataset(manifest).keys() == KEYS[2:]
    conditions = "--where=n < 3 or n > 9", "--where=n > 0"
    assert "leaves out 1 sample" in printed("inspect", manifest, *conditions, "--left-out")
    assert "Only a table" in refusal("index", manifest, "-o", manifest, "--column=cls")
