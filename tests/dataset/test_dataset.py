"""What a `Dataset` selects, gives and saves."""

import datetime
import io
import json
import pickle
from itertools import permutations

import numpy as np
import pyarrow
import pytest
import torch
from PIL import Image
from support import ROOT, picture, valid_keys, write_tar
from support.commands import printed, result
from support.views import Run, dataset, visits

import shardpipe as sp
from shardpipe.arrays import CHUNK
from shardpipe.manifest import keys
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.view import view_of
from shardpipe.manifest.write import rewrite

SCORES = [5.5, None, 2, 7, float("nan"), -1]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return dataset(tmp_path_factory.mktemp("data"), range(60), per_shard=20)


@pytest.fixture(scope="module")
def six(data):
    columns = {
        "score": SCORES,
        "lang": ["en", "de", None, "en", "", "it's"],
        "safe": [True, False, None, True, True, False],
        "class": np.arange(6, dtype=np.int8) - 2,
        "my count": torch.arange(6, dtype=torch.bfloat16, requires_grad=True) * 100,
    }
    view = data.where("n < 6")
    for name, values in columns.items():
        view = view.with_column(name, values)
    return view


def numbers(view):
    return view.column("n").tolist()


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("score > 2", [0, 3]),
        ("score != 2", [0, 3, 5]),
        ("not score > 2", [1, 2, 4, 5]),
        ("-1 <= score < 5.5", [2, 5]),
        ("score not in (2, 7)", [0, 5]),
        ("score is None", [1, 4]),
        ("score is not None and score > n", [0, 3]),
        ("lang == 'en' or lang == \"it's\"", [0, 3, 5]),
        ("lang != 'en'", [1, 4, 5]),
        ("lang not in ['en', 'fr'] and lang >= 'a'", [1, 5]),
        ("lang in ('de')", [1]),
        ("lang == lang", [0, 1, 3, 4, 5]),
        ("safe", [0, 3, 4]),
        ("safe == false", [1, 5]),
        ("  class in {-2, 1000}\n OR `my count` >= 500 ", [0, 5]),
        ("class > -1000 AND NOT (n < 1 or n > 2)", [1, 2]),
        ("width > height and bytes > 100", [1, 3, 5]),
        ("n in []", []),
        ("2 < score", [0, 3]),
        ("n in [1.0, 2.5, -1, 300]", [1]),
        ("has('png; .JPG') and not has('png') and n < 2", [0, 1]),
    ],
)
def test_conditions(six, condition, expected):
    assert numbers(six.where(condition)) == expected


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("scor > 2", "no column 'scor'.*bytes, checksum, class, height, lang"),
        ("lang == en", "put it in quotes"),
        ("lang > 2", '"lang" holds text'),
        ("score == '2'", '"score" holds numbers'),
        ("'e' in lang", "does not search a text"),
        pytest.param("lang == '" + "\\'" * 40_000, "mistake of syntax", id="open quote"),
        ("score > lang", "only one of"),
        ("score", "is not true or false"),
        ("score = 2", "mistake of syntax"),
        ("", "mistake of syntax"),
        ("score == None", "is None"),
        ("(score > 2) & safe", "is not understood.*and, or and not"),
        ("width / height > 1", "with_column"),
        ("__import__('os').system('false') == 0", "is not understood"),
        pytest.param("not " * 20_000 + "safe", "too deeply|syntax", id="deep"),
        pytest.param("n > 1 or " * 20_000, "at most 100,000", id="long"),
        ([True], "one value for each of the 6"),
        (np.arange(6), "True and False"),
    ],
)
def test_wrong_conditions(six, condition, message):
    with pytest.raises(sp.ShardpipeError, match=message):
        six.where(condition)


def test_large_whole_numbers_stay_exact(six):
    ids = [None, 2**62 + 1, 2**62 + 2, 2**63 + 1, 2**63 + 2, 0]
    masked = np.ma.masked_equal(np.array([n or 1 for n in ids], np.uint64), 1)
    for given in ids, pyarrow.array(ids, pyarrow.uint64()), masked:
        view = six.with_column("id", given).with_column("round", [2.0**62] * 6)
        assert np.isnan(view.column("id")[0]) and view.column("id")[1:5].tolist() == ids[1:5]
        assert numbers(view.where(f"id in [{ids[1]}, {ids[3]}, -1, 0.5]")) == [1, 3]
        assert numbers(view.where("id > round")) == [1, 2, 3, 4]
        assert numbers(view.where(f"id > {2.0**62}")) == [1, 2, 3, 4]
    for odd in 0.5, -1, 2**64:
        with pytest.raises(sp.ShardpipeError, match="no 64-bit type"):
            six.with_column("id", [odd, *ids[1:]])


def test_dates_compare_as_moments(six):
    times = ["2024-01-01 06:00:00.000", "2024-01-01T18:00", "2024-01-02", "NA", None, "2023-12-31"]
    view = six.with_column("t", times).with_column("day", [datetime.date(2024, 1, 2)] * 6)
    view = view.with_column("zoned", ["2024-01-01 23:00-0500", "2024-01-02T01:00:00Z"] * 3)
    view = view.with_column("us", ["1/2/2024"] * 6).with_column(
        "code", list(map(str, range(7, 13)))
    )
    view = view.with_column("named", ["31 Jan 2024"] * 6)
    for condition, expected in {
        "t >= '2024-01-01T12:00:00'": [1, 2],
        "t in ['2024-01-01T06:00', '2024-01-02 00:00:00']": [0, 2],
        "t < '2024'": [5],
        "t < day": [0, 1, 5],
        "zoned >= '2024-01-02'": [1, 3, 5],
        "zoned >= '2024-01-02 03:00+01:00'": [0, 2, 4],
        "us == '1/2/2024' and code == '9'": [2],
    }.items():
        assert numbers(view.where(condition)) == expected, condition
    for condition, message in {
        "t > '1/1/2024'": "holds dates",
        "t > ''": "holds dates",
        "t > '2024-01-01 12:00Z'": "only some of the times have a zone",
        "us > '2024-01-01'": "1/2/2024.*with_column",
        "named < '2024-02-01'": "31 Jan 2024.*with_column",
        "code > '9'": "with_column",
    }.items():
        with pytest.raises(sp.ShardpipeError, match=message):
            view.where(condition)


def test_a_single_sample_is_read_as_its_members_were_recorded(tmp_path):
    mask = Image.fromarray(np.array([[0] * 4 + [3] * 4] * 8, np.uint8))
    mask.putpalette([n * 67 % 256 for n in range(768)])
    mask.save(file := io.BytesIO(), "PNG")
    members = {"a.jpg": picture(8, 8), "a.m.png": file.getvalue(), "a.b.txt": b"1 .5 .5 .5 .5"}
    shard = write_tar(tmp_path / "a.tar", members | {"b.jpg": picture(8, 8), "c.txt": b"alone"})
    manifest = Manifest(sp.build_manifest(shard, tmp_path / "plain.json", split="first"))
    roles = {"m.png": {"kind": "mask"}, "b.txt": {"kind": "boxes", "format": "yolo"}}
    rewrite(manifest, None, manifest.extras, tmp_path / "m.json", roles=roles)
    first, second, third = sp.Dataset(tmp_path / "m.json")
    assert first["m.png"].unique().tolist() == [0, 3]
    assert first["b.txt"] == "1 .5 .5 .5 .5"
    assert second["image"].shape == (3, 8, 8) and third["txt"] == "alone"


def test_wrong_arguments(six):
    for call, message in [
        (lambda: six.with_column("x", [1, "a", 2, 3, 4, 5]), 'types: sample "00000".*"00001"'),
        (lambda: six.with_column("width", range(6)), "any text but width"),
        (lambda: six.repeat(-1), "0 or more"),
        (lambda: six.repeat([1, 1, 1, float("inf"), 1, 1]), 'not inf, as sample "00003"'),
        (lambda: six.repeat("lang"), "takes numbers"),
        (lambda: six.repeat("score"), 'no value for 2 sample.*"00001"'),
        (lambda: six.repeat(1e9), "at most 2,000,000,000"),
        (lambda: six.balance("lang"), "lang is not None"),
        (lambda: six.split(10), "between 0 and 1"),
        (lambda: sp.Dataset(six.split(0.5, by="key")), "unpack them"),
        (lambda: Run(six.split(0.5, by="key")), "unpack them"),
        (lambda: six.keep([1]), "Keys are strings"),
        (lambda: six[1:3], "whole number or a key"),
        (lambda: Run(six.repeat(0)), "repeats every sample 0 times"),
        (lambda: Run(six.repeat(0.1)), "0.6 visits an epoch"),
        (lambda: Run(six.where("n > 9").balance("n").repeat(2)), "has no sample"),
        (lambda: six.where("n > 9").save("never.json"), "no sample"),
    ]:
        with pytest.raises(sp.ShardpipeError, match=message):
            call()


def test_columns_are_copies_that_do_not_overflow(data, six):
    assert (data.column("width") * data.column("height") * 1000).max() == 200_000
    data.column("n")[:] = 0
    assert numbers(data) == list(range(60)) and "score" not in data.columns
    assert six.column("safe").tolist()[:2] == [1, 0] and six.column("lang")[2] is None
    assert six.where("n != 2").column("safe").dtype == np.bool_


def test_keys_chain_and_keep_the_stored_order(data, tmp_path):
    (tmp_path / "keys.txt").write_bytes(b"\xef\xbb\xbf00030\r\n00002 \r\n\r\n00011\r\n")
    view = data.keep(tmp_path / "keys.txt")
    assert view.keys() == ["00002", "00011", "00030"] and view.fields == ["jpg", "txt"]
    with pytest.warns(UserWarning, match="1 listed key.*00777"):
        assert numbers(view.exclude(["00011", "00050", "00777"])) == [2, 30]
    assert numbers(view.where([False, True, True]).where(np.array([True, False]))) == [11]


def test_a_sample_keeps_its_side_of_a_split(data, tmp_path):
    rest, held = data.split(0.2, by="key")
    # Never change this: users' validation sets would leak into training.
    assert numbers(held) == [0, 3, 7, 9, 13, 14, 17, 19, 23, 30, 31, 32, 35, 40, 41, 44, 51, 53]
    assert sorted(numbers(rest) + numbers(held)) == list(range(60))
    grown = dataset(tmp_path, range(399, -1, -1), per_shard=400)
    assert sorted(numbers(grown.where("n < 60").split(0.2, by="key")[1])) == numbers(held)
    assert 60 < len(grown.split(0.2, by="key")[1]) < 100
    assert numbers(data.split(0.2, 1, by="key")[1]) != numbers(held)


def test_hashes_tell_keys_apart_at_any_length():
    names = ["", *("a" * n + end for n in range(20) for end in ("b", "c", "é", "\udcff"))]
    hashes = keys.hash_keys(names)
    assert len(set(hashes.tolist())) == len(names) and keys.CHUNK == CHUNK
    assert hashes.tolist() == [keys.hash_keys([name]).item() for name in names]


def test_single_samples(data, tmp_path):
    view = data.where("n >= 41")
    sample = view[1]
    assert sample["txt"] == "42" and sample["image"].shape == (3, 12, 12)
    assert view["00042"]["image"].equal(sample["image"]) and view[np.int64(-1)]["txt"] == "59"
    assert "00042" in view and "00002" not in view and len(list(view)) == 19
    with pytest.raises(KeyError, match=r'^No sample has the key "00002"'):
        view["00002"]
    copy = pickle.loads(pickle.dumps(view))
    loader = torch.utils.data.DataLoader(copy, batch_size=None, num_workers=1)
    assert [sample["__key__"] for sample in loader] == view.keys()

    twins = sp.Dataset([write_tar(tmp_path / f"{n}.tar", {"a.cls": b"x" * n}) for n in (1, 2)])
    with pytest.raises(sp.ShardpipeError, match=r"2 samples have the key.*index: 0, 1"):
        twins["a"]
    with pytest.raises(sp.ShardpipeError, match=r'2.tar: sample "a": .cls: label'):
        twins.where([False, True])["a"]


def test_a_state_knows_a_view_however_it_was_spelt(data, tmp_path):
    half, twice = data.where("n >= 30"), np.where(np.arange(30) < 20, 0.75, 1.5)
    labelled = half.with_column("k", twice > 1).with_column("r", twice)
    groups = [
        [data, data.where("n >= 0").repeat(1), data.repeat(2).repeat(0.5), data.balance("n")],
        [half, data.keep(half.keys()), data.repeat(np.arange(60) >= 30)],
        [half.repeat(twice), labelled.repeat("r"), labelled.balance("k")],
        [half.repeat(2), data.repeat([2] * 60).where("n > 29")],
        [data.where("n >= 31")],
    ]
    states = []
    for number, views in enumerate(groups):
        saved = sp.Dataset(views[-1].save(tmp_path / f"{number}.json"))
        runs = [Run(view, buckets=16) for view in (*views, saved)]
        steps = [run.steps(3) for run in runs]
        assert all(own == steps[0] for own in steps)
        assert all(run.state() == runs[0].state() for run in runs)
        states.append(json.dumps(runs[0].state()))
    assert len(set(states)) == len(groups)
    narrower = sp.Dataset(tmp_path / "1.json").where("n >= 31").save(tmp_path / "again.json")
    assert Run(narrower, json.loads(states[-1]), buckets=16).loader.step == 3


def test_a_saved_view_is_a_manifest_for_every_command(six, tmp_path):
    view = six.where("n != 5")
    plain, repeated = (
        v.save(tmp_path / f"{n}/v.json") for n, v in enumerate([view, view.repeat(3)])
    )
    again = sp.Dataset(plain)
    for name in view.columns:
        np.testing.assert_equal(again.column(name), view.column(name))
    assert b"it's" not in next(plain.parent.glob("*.tables")).read_bytes()
    assert "5 samples" in printed("verify", repeated, "--workers", 1)
    assert result("inspect", repeated, "--where", "safe", "--batch-size", 1)["visits"] == 9
    assert "3 visits to it" in printed("inspect", repeated, "--key", "00001", "--batch-size", 1)
    assert set(visits(Run(repeated).rest_of_epoch()).values()) == {3}
    with pytest.raises(sp.ShardpipeError, match="would lose the other samples"):
        again.where("safe").save(plain)
    with pytest.raises(sp.ShardpipeError, match="whole shards"):
        sp.ShardList(plain)


def test_a_view_of_joined_and_lacking_members_is_saved_whole(tmp_path):
    data = sp.Dataset(ROOT / "tests/fixtures/manifest-v1/manifest.json")
    for dropped in ["01", "16"], ["04"]:
        view = data.exclude(dropped)
        saved = sp.Dataset(view.save(tmp_path / "view.json"))
        for ours, theirs in zip(saved, view, strict=True):
            assert all(ours.pop(name).equal(theirs.pop(name)) for name in ("image", "affine"))
            assert ours == theirs
        assert sorted(valid_keys(sp.ValStream(saved, batch_size=1))) == view.keys()


def test_damaged_columns_are_refused(six, tmp_path):
    path = six.save(tmp_path / "m.json")
    path.write_text(path.read_text().replace('"missing": 2', '"missing": 1'))
    with pytest.raises(sp.ShardpipeError, match="is damaged"):
        sp.Dataset(path)


def test_what_is_printed(data, six):
    view = six.with_column("note", ["<b>"] * 6).repeat(1.5)
    assert "6 of the 60 samples" in repr(view) and "9 visits" in repr(view)
    assert "fields: jpg, txt; columns: bytes, checksum, class" in repr(view)
    assert "<td>00004</td>" in view._repr_html_() and "<b>" not in view._repr_html_()
    source = sp.Timeline({0: sp.Mix({"a": (six, 1), "b": (data, 1)}), 4000: data})
    assert repr(sp.TrainStream(source, batch_size=2, buckets=16)) == (
        "<TrainStream of 66 samples in a Mix of a, b, changing at step 4_000; "
        "batch_size=2, buckets=16>"
    )


def test_a_view_remembers_the_columns_of_its_conditions(data, tmp_path):
    assert not view_of(data).filtered_by
    view = data.where("width > 0").where("0 < `bytes`").exclude(data.keys()[:1])
    assert view_of(view).filtered_by == {"width", "bytes"}
    saved = sp.Dataset(view.save(tmp_path / "view.json"))
    assert view_of(saved.where("height is not None")).filtered_by == {"width", "bytes", "height"}


@pytest.mark.parametrize("name", ["manifest-v1/manifest.json", "manifest-v3/manifest.json"])
def test_one_member_is_found_where_a_batch_finds_it(name):
    manifest = Manifest(ROOT / "tests/fixtures" / name)
    every = np.arange(len(manifest))
    assert list(map(manifest.key, range(len(manifest)))) == manifest.keys(every)
    for choices in permutations(manifest.fields, 2):
        extensions, extents = manifest.members(choices, every)
        pairs = zip(extensions, zip(*extents, strict=True), strict=True)
        expected = [pair if pair[0] else None for pair in pairs]
        assert [manifest.member(choices, n) for n in range(len(manifest))] == expected
