"""Wrong arguments, and manifests that make no sense, are a ShardpipeError that says why."""

import itertools
import json
import zlib

import pytest
from support import write_shards

import shardpipe as sp
from shardpipe.manifest.format import layout_crc
from shardpipe.manifest.read import Manifest


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("exclude", None),
        ("exclude", b"keys.txt"),
        ("keep", str.isdigit),
        ("keep", 5),
        ("keep", "a\0b"),
        ("output", None),
        ("output", b"m.json"),
        ("skip_bad", "no"),
        ("distributed", "false"),
        ("split", ["last"]),
        ("join", "a.tar"),
    ],
)
def test_a_wrong_argument_is_named(tmp_path, name, value):
    with pytest.raises(sp.ShardpipeError, match=f"^{name} "):
        sp.build_manifest(**{"urls": "a.tar", "output": tmp_path / "m.json", name: value})


@pytest.mark.parametrize(
    "wrong", [{"urls": b"a"}, {"urls": ["a\0"]}, {"keep": [["a"]]}, {"keep": itertools.count()}]
)
def test_wrong_shards_or_keys_are_refused(tmp_path, wrong):
    with pytest.raises(sp.ShardpipeError, match=r", not "):
        sp.build_manifest(**{"urls": "a.tar", "output": tmp_path / "m.json", **wrong})


@pytest.fixture
def path(tmp_path):
    return sp.build_manifest(write_shards(tmp_path, 4, 2), tmp_path / "m.json")


def places(value, path=()):
    """The path to every value in some JSON."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def test_no_value_of_a_manifest_can_be_absurd(path):
    text = path.read_text()
    for *parents, key in places(json.loads(text)):
        for absurd in -1, 10**30, 1.5, True, None, [[]], f"uint64[{10**30}] at 0\0":
            head = branch = json.loads(text)
            for parent in parents:
                branch = branch[parent]
            branch[key] = absurd
            if key != "layout_crc32" and (parents or [key])[0] != "shards":
                head["layout_crc32"] = layout_crc(head)
            path.write_text(json.dumps(head))
            with pytest.raises(sp.ShardpipeError):
                Manifest(path)


def test_no_key_of_a_manifest_can_be_missing(path):
    head = json.loads(path.read_text())
    for key in head.keys() - {"format"}:
        path.write_text(json.dumps({k: v for k, v in head.items() if k != key}))
        with pytest.raises(sp.ShardpipeError, match=f"{key} is missing"):
            Manifest(path)


def test_columns_must_fit_though_their_checksums_hold(path):
    head = json.loads(path.read_text())
    (tables,) = path.parent.glob("*.tables")
    data = bytearray(tables.read_bytes())
    data[int(head["fields"]["jpg"]["shape"].split()[-1])] = 200
    head["tables"]["crc32"] = crc = f"{zlib.crc32(data):08x}"
    path.with_suffix(f".{crc}.tables").write_bytes(data)
    path.write_text(json.dumps(head))
    with pytest.raises(sp.ShardpipeError, match="out of range"):
        Manifest(path)
    head["fields"]["jpg"]["size"] = "uint8[3] at 0"
    path.write_text(json.dumps(head | {"layout_crc32": layout_crc(head)}))
    with pytest.raises(sp.ShardpipeError, match="wrong lengths"):
        Manifest(path)


@pytest.mark.parametrize(
    ("text", "what"),
    [
        ("[" * 1_000_000, "nested too deeply"),
        ('{"images": []}', "but some other JSON"),
        ('{"a": 1}\n{"a": 2}\n', "but JSON Lines"),
        ('{"version": 2, "shards": []}', "MDS"),
        ('{"shardlist": []}', "a list of shards of wids"),
        ("a.tar\n", "but plain text"),
        ("<html>", "failed download"),
    ],
    ids=range(7),
)
def test_what_is_given_for_a_manifest_is_named(tmp_path, text, what):
    (tmp_path / "m.json").write_text(text)
    with pytest.raises(sp.ShardpipeError, match=what):
        Manifest(tmp_path / "m.json")


def test_a_tar_or_a_folder_is_no_damaged_manifest(path):
    for given, what in (path.with_name("train-000.tar"), "a tar"), (path.parent, "a folder"):
        with pytest.raises(sp.ShardpipeError, match=f"not a shardpipe manifest but {what}"):
            Manifest(given)
