"""Which samples a table's rows are for, and what its cells mean."""

import datetime
import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import write_tar

import shardpipe as sp
from shardpipe.manifest.records import read_records, values_of

pytestmark = pytest.mark.filterwarnings("ignore:Joining")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def joined(shards, tables, **options):
    """`shards` give each tar's keys, and `tables` each file's text or Parquet columns."""
    for name, keys in shards.items():
        write_tar(name, {f"{key}.txt": f"{name} {key}".encode() for key in keys})
    for name, content in tables.items():
        if isinstance(content, dict):
            pq.write_table(pa.table(content), name, row_group_size=2, **options)
        else:
            with open(name, "w") as file:
                file.write(content)
    return sp.Dataset(sp.build_manifest(list(shards), "m.json", table=list(tables), workers=1))


def column(data, name):
    return [None if value != value else value for value in data.column(name).tolist()]


def cells(text):
    return values_of(read_records("t.csv", text.encode(), "key", ""), "x")


def test_a_table_beside_a_shard_belongs_to_it():
    shards = {"run1/0.tar": "ab", "run2/0.tar": "abc"}
    first = {"run1/0.csv": "key,n\na,1\nb,1\nc,1\n"}  # the download of c failed
    assert column(joined(shards, first), "n") == [1, 1, None, None, None]
    sp.Dataset("m.json").where([True, False, False, True, False]).save("some.json")
    again = sp.build_manifest("some.json", "again.json", table="run1/0.csv")
    assert column(sp.Dataset(again), "n") == [1, None]
    both = first | {"run2/../run2/0.scores.parquet": {"key": list("cb"), "n": [3, 2]}}
    assert column(joined(shards, both), "n") == [1, 1, None, 2, 3]
    assert column(joined({"run1/0.tar": "a", "run2/0.tar": "c"}, both), "n") == [1, 3]


def test_any_other_table_needs_keys_that_name_one_sample():
    shards = {"0.tar": "ab", "1.tar": ["./b", "c"]}
    assert column(joined(shards, {"t.csv": "key,n\na,1\nc,2\n"}), "n") == [1, None, None, 2]
    with pytest.raises(sp.ShardpipeError, match=r"may be for .*0\.tar or for .*1\.tar"):
        joined(shards, {"t.csv": "key,n\na,1\nb,2\n"})
    assert column(joined({"0.tar": "a", "1.tar": "b"}, {"0.csv": "key,n\na,1\nb,2"}), "n") == [1, 2]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("key;x\na;1,5\nb;2\nc;<NA>", [1.5, 2, None]),
        ('key,x\na,"1,05"\nb,"2,5"', [1.05, 2.5]),
        ("key;x\na;1,2\nb;3\nc;1,2,3", ["1,2", "3", "1,2,3"]),
        ("key,x\na,10115\nb,01067\nc,80331", ["10115", "01067", "80331"]),
        (f"key,x\na,1\nb,{2**64}", ["1", str(2**64)]),
        (f"key,x\na,\nb,{2**64 - 1}", [None, 2**64 - 1]),
        (
            'key\tx\tn\na\t"a road\t1\nb\t27"\t2\nc\t"Hi" he said\t3',
            ['"a road', '27"', '"Hi" he said'],
        ),
        ('key|x\na|"a road\nb|27"', ['"a road', '27"']),
        ('key\tx\tn\na\t"two\nlines"\t1\nb\t"27"""\t2', ["two\nlines", '27"']),
        ('key,x\na,"a kite\nred, and high"', ["a kite\nred, and high"]),
    ],
)
def test_cells(text, values):
    assert cells(text) == values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('key,x\na,"3,17"\nb,5', "line 2: the comma"),
        ("key\tx\na\t1,050\nb\t750", "line 2: the comma"),
        ("key;x\na;1,1\nb;1,10", "the comma"),
        ("key;x\na;1,250\nb;2.5", "the comma"),
        ('key\tx\tn\na\t"a road\t1\nb\t27"\t2\nc\tshort', "line 2: a quote that opens here"),
    ],
)
def test_ambiguous_cells(text, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        cells(text)


@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY"])
def test_parquet_types(encoding):
    table = {
        "key": [b"a", b"b", b"c"],
        "hash": [None, 2**60 + 1, 2**60 + 2],
        "id": pa.array([decimal.Decimal(2**63 + 1), None, 1], pa.decimal128(38, 0)),
        "price": [decimal.Decimal("1.25"), None, None],
        "long": [datetime.timedelta(seconds=9), datetime.timedelta(seconds=10.5), None],
        "taken": [datetime.datetime(2024, 1, 1, hour) for hour in (6, 12, 18)],
        "a.b": [None, None, "x"],
        "nothing": [None] * 3,
        "licence": ["x" * 300] * 3,
        "essay": ["", "", "x" * 100_000],
        "thumbnail": [b"\xff"] * 3,
    }
    texts = dict.fromkeys(["key", "a.b", "licence", "essay"], encoding)
    options = {"use_dictionary": False, "column_encoding": texts} if encoding else {}
    with pytest.warns(sp.ShardpipeWarning, match="not taken: essay, licence, thumbnail"):
        data = joined({"0.tar": "abc"}, {"t.parquet": table}, **options)
    for name in "hash", "id", "price", "a.b", "nothing":
        assert column(data, name) == pa.array(table[name]).to_pylist()
    assert column(data, "long") == [9, 10.5, None]
    assert data.where("taken >= '2024-01-01T12:00:00'").keys() == ["b", "c"]


def test_parquet_rows_are_fit_for_json():
    table = {"name": ["a"], "day": [datetime.date(2024, 1, 2)], "raw": [b"x"], "tags": [[1]]}
    pq.write_table(pa.table(table), "t.parquet")
    with open("t.parquet", "rb") as file:
        (record,) = read_records("t.parquet", file.read(), "name", "")
    assert record.columns == {"name": "a", "day": "2024-01-02", "raw": None, "tags": [1]}


WIDE = "\n".join(json.dumps({"key": "a", f"tag{n}": True}) for n in range(2000))
LATIN = pa.array(["Köln".encode("latin-1")]).view(pa.string())


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"t.jsonl": '{"key": "a", "x": ' + "[" * 100_000}, "line 1: it is nested too deeply"),
        ({"t.jsonl": '{"key": "a", "x": ' + "1" * 5000 + "}"}, "too long a number|no 64-bit"),
        ({"t.jsonl": '{"key": "\\ud83d", "x": 1}'}, "no key matches"),
        ({"t.jsonl": WIDE}, "at most 2,000 columns"),
        ({"t.parquet": {"key": ["a"], "city": LATIN}}, 'column "city": its text is not UTF-8'),
        ({"t.parquet": {"key": LATIN}}, "not UTF-8"),
        ({"t.parquet": {"key": [["a"]]}}, "no number or short text"),
        ({"t.parquet": {"key": [2.0**60]}}, "has lost digits"),
        ({"t.csv": f"key,x\na,{2**60 + 1}", "u.csv": "key,x\nb,0.5"}, "no 64-bit type"),
        ({"t.csv": f"key,x\na,{2**60 + 1}\nb,\na,{2**60}"}, "several rows"),
        ({"t.csv": "key,x\na,1", "u.csv": "key,nsfw\na.jpg,1"}, "u.csv: no key matches"),
    ],
    ids=range(11),
)
def test_bad_tables(tables, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        joined({"0.tar": "ab"}, tables)
