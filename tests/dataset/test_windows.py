"""`Dataset.windows`: its three forms, its keys and columns, and what it leaves out or refuses."""

import io
import json
import pickle
import wave
from fractions import Fraction

import numpy as np
import pytest
from support import picture, write_tar
from support.clips import numbered_clip, numbers_in
from support.films import FPS, FRAMES, all_scenes, film, index_films, listed
from support.reading import npy, refusal, samples

import shardpipe as sp
from shardpipe.arrays import Runs
from shardpipe.cli import main

SCENES = all_scenes()


@pytest.fixture(scope="module")
def films(tmp_path_factory):
    return sp.Dataset(index_films(tmp_path_factory.mktemp("films")))


def bounds(data):
    return list(zip(data.column("start").tolist(), data.column("end").tolist(), strict=True))


@pytest.fixture(params=["cut", "saved", "pickled"])
def kept(request, tmp_path):
    """Gives a view back as it is, or after a round trip."""
    return {
        "cut": lambda data: data,
        "saved": lambda data: sp.Dataset(data.save(tmp_path / "view.json")),
        "pickled": lambda data: pickle.loads(pickle.dumps(data)),
    }[request.param]


def test_listed_windows_have_their_keys_columns_and_items(films, kept):
    scenes = kept(films.with_column("frames", list("abcdef")).windows())
    assert scenes.keys() == list(SCENES)
    frames = np.array(list(SCENES.values()))
    np.testing.assert_allclose(bounds(scenes), frames / FPS)
    assert scenes.column("frames").tolist() == (frames[:, 1] - frames[:, 0]).tolist()
    assert scenes.column("seconds").tolist() == ((frames[:, 1] - frames[:, 0]) / FPS).tolist()
    files = [int(key[:5]) for key in SCENES]
    assert scenes.column("file").tolist() == [key[:5] for key in SCENES]
    assert scenes.column("score").tolist() == files
    assert set(scenes.column("file_start")) == {"dawn"}
    assert scenes.column("file_seconds").tolist() == [FRAMES[n % 3] / FPS for n in files]
    assert scenes.column("file_frames").tolist() == ["abcdef"[n] for n in files]
    assert scenes.column("bytes").tolist() == films.column("bytes")[files].tolist()
    assert scenes.fields == ["json", "mp4", "window"]
    assert scenes["00003@2"]["window"] == listed(3)[2]
    assert scenes[-1]["__key__"] == "00005@3" and scenes[-1]["json"]["score"] == 5


def test_views_of_files_and_of_windows(films, kept):
    scenes = kept(films.where("score > 1").repeat(2).windows().where("seconds > 0.9"))
    wanted = [key for key, (first, end) in SCENES.items() if end - first > 9 and key > "00002"]
    assert scenes.keys() == wanted
    assert f"{2 * len(wanted)} visits" in repr(scenes)
    assert scenes.keep(["00003", "00002@1"]).keys() == ["00002@1", "00003@1", "00003@4"]
    assert scenes.exclude(["00003", "00002@1"]).keys() == ["00004@1", "00004@4", "00005@1"]
    assert scenes.where("file == '00004'").keys() == ["00004@1", "00004@4"]
    assert "No listed key" in refusal(scenes.keep, ["00009"])
    assert "Use another name" in refusal(scenes.with_column, "file", wanted)


def test_a_saved_view_of_files_keeps_their_lists(films, tmp_path):
    some = films.where("score in [1, 4]")
    saved = sp.Dataset(some.save(tmp_path / "some.json")).windows()
    assert (saved.keys(), bounds(saved)) == (some.windows().keys(), bounds(some.windows()))


@pytest.mark.parametrize("by", [None, "key", "image"])
def test_windows_take_the_side_of_their_file(films, kept, by):
    scenes = kept(films.windows())
    for files, windows in zip(films.split(0.5, by=by), scenes.split(0.5, by=by), strict=True):
        assert sorted(set(windows.column("file"))) == files.keys() != []
    assert "earlier split" in refusal(films.split(0.5)[0].windows().split, 0.5)


def test_regular_windows(films, kept):
    some = films.keep(["00001", "00002"])  # of 4.5 and 3 seconds
    assert bounds(kept(some.windows(length=2))) == [(0, 2), (2, 4), (2.5, 4.5), (0, 2), (1, 3)]
    assert bounds(some.windows(length=4, step=0.25)) == [(0, 4), (0.25, 4.25), (0.5, 4.5), (0, 3)]
    steps = kept(some.windows(length=0.3, step=0.1))
    assert len(steps) == 43 + 28 and set(steps.column("frames")) == {3}
    assert steps["00001@7"]["window"] == {"start": 0.7, "end": 1.0}


TABLE = {"key": ["00004", "00001", "00004"], "start": [2, 0.5, 0], "end": [3, 1.5, 0.7]}
TABLE |= {"text": ["c", "long " * 99, 'a, "b"'], "score": [0.5, None, 2.5]}


@pytest.mark.parametrize("form", ["dict", "arrays", "arrow", "parquet", "csv", "jsonl"])
def test_windows_from_a_table(films, kept, form, tmp_path):
    table = TABLE if form != "arrays" else {name: np.array(own) for name, own in TABLE.items()}
    rows = [dict(zip(TABLE, row, strict=True)) for row in zip(*TABLE.values(), strict=True)]
    if form == "jsonl":
        (table := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    elif form == "csv":  # as a spreadsheet saves it
        lines = ["Key,Start,End,text,score", "4,2,3,c,0.5", f"1,0.5,1.5,{'long ' * 99},"]
        text = "\r\n".join([*lines, '4,0,0.7,"a, ""b""",2.5'])
        (table := tmp_path / "t.csv").write_text(text, "utf-8-sig")
        rows[2]["key"] = "4"
    elif form in ("arrow", "parquet"):
        table = pytest.importorskip("pyarrow").table(TABLE)
        if form == "parquet":
            pytest.importorskip("pyarrow.parquet").write_table(table, tmp_path / "t.parquet")
            table = tmp_path / "t.parquet"
    with pytest.warns(sp.ShardpipeWarning, match='4 of 6 files.*"00000": it has no windows'):
        segments = kept(films.windows(table))
    assert segments.keys() == ["00001@0", "00004@0", "00004@1"]
    assert bounds(segments) == [(0.5, 1.5), (2, 3), (0, 0.7)]
    assert segments[2]["window"] == rows[2] and segments[0]["window"]["score"] is None
    assert segments.where("score > 1 and file_score == 4").keys() == ["00004@1"]


def test_times_as_scene_detectors_and_subtitles_write_them(films):
    starts = ["0:00:01.1", " 00:00:02,250", "0:00:03", "00:01", "00:00:01:12"]
    table = {"key": ["00000"] * 5, "start": starts, "end": ["00:00:04.35"] * 5}
    with pytest.warns(sp.ShardpipeWarning, match="2 of 5 windows .* H:MM:SS"):
        assert bounds(films.keep(["00000"]).windows(table)) == [
            (1.1, 4.35),
            (2.25, 4.35),
            (3, 4.35),
        ]
    with pytest.raises(sp.ShardpipeError, match=r"from 3723\.5 to 7200 seconds"):
        films.windows({"key": ["00000"], "start": ["1:02:03.5"], "end": ["2:00:00"]})


BAD = {
    "is empty": {"start": 1, "end": 1},
    "is reversed": {"start_frame": 9, "end_frame": 3},
    "from -1 to 1 seconds is outside its clip, which has 6": {"start": -1, "end": 1},
    "from 5 to 6.5 seconds is outside": {"start": 5, "end": 6.5},
    "from 50 to 61 frames is outside its clip, which has 60": {"start_frame": 50, "end_frame": 61},
    "needs start and end": {"start": "soon", "end": 2},
    "as whole numbers": [1, 2],
}


def test_bad_windows_are_named_and_keep_their_places(tmp_path, capsys):
    def scenes(number):
        return [] if number else [*BAD.values(), {"start": "5", "end": 6.08}]

    with pytest.warns(sp.ShardpipeWarning) as caught:
        data = sp.Dataset(index_films(tmp_path, 2, scenes)).windows()
    assert "7 of 8 windows are left out" in str(caught[0].message)
    assert 'films-000.tar: sample "00000@0"' in str(caught[0].message)
    assert (data.keys(), bounds(data)) == (["00000@7"], [(5, 6)])
    assert main(["inspect", str(data.save(tmp_path / "good.json")), "--left-out", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [own["key"] for own in report["left_out"]] == [f"00000@{n}" for n in range(7)] + [
        "00001"
    ]
    assert all(cause in own["reason"] for cause, own in zip(BAD, report["left_out"], strict=False))
    assert not report["unnamed"]


def test_a_still_is_one_window_and_a_sample_with_no_length_has_none(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.jpg": picture(8, 8), "b.txt": b"", **film(2)})
    with pytest.warns(sp.ShardpipeWarning, match='"b": it has no video or sound'):
        data = sp.Dataset(tar).windows(length=2)
    assert data.keys() == ["a@0", "00002@0", "00002@1"]
    assert data.column("frames").tolist() == [1, 20, 20]
    assert data.where("has('jpg')").keys() == ["a@0"]


def recording(seconds):
    """Each of its samples says the millisecond that it is in."""
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes((np.arange(int(8000 * seconds)) // 8).astype("<i2").tobytes())
    return file.getvalue()


def test_segments_of_recordings(tmp_path):
    members = {"a.wav": recording(9), "a.jpg": picture(8, 8), "b.wav": recording(3.5), **film(1)}
    table = {"key": ["a", "b", "a", "a"], "start": [1, 0, 4, 8], "end": [2.5, 3.52, 8, 10]}
    with pytest.warns(sp.ShardpipeWarning, match="1 of (4 windows|3 files)"):
        segments = sp.Dataset(write_tar(tmp_path / "a.tar", members)).windows(table)
    assert not len(segments.where("frames is not None"))
    fields, found = {"audio": sp.Audio("wav", rate=8000)}, {}
    buckets = sp.Buckets.by("seconds", [2, 4])
    for batch in sp.ValStream(segments, batch_size=1, buckets=buckets, fields=fields):
        times = (batch["audio"][0, 0, : batch["audio_length"]] * 2**15).round()
        found[batch["__key__"][0]] = times[0], times[-1], batch["audio"].shape[-1] / 8000
    assert found == {"a@0": (1000, 2499, 2), "a@1": (4000, 7999, 4), "b@0": (0, 3499, 4)}


def test_tiles(tmp_path, kept):
    volume = np.arange(2 * 3 * 10 * 8).reshape(2, 3, 10, 8)
    members = {"a.npy": npy(volume), "a.seg.npy": npy(volume[0]), "a.at.npy": npy(np.ones((99, 3)))}
    tiles = kept(sp.Dataset(write_tar(tmp_path / "a.tar", members)).windows(length=(4, 4, 4)))
    corners = [[0, y, x] for y in (0, 4, 6) for x in (0, 4)]
    assert np.stack([tiles.column(f"start_{n}") for n in range(3)], 1).tolist() == corners
    assert tiles.column("end_1").tolist() == [4, 4, 8, 8, 10, 10]
    tile = tiles["a@5"]
    assert tile["window"] == {"start": [0, 6, 4], "end": [3, 10, 8]}
    assert np.array_equal(tile["npy"], volume[:, :, 6:, 4:])
    assert np.array_equal(tile["seg.npy"], volume[0, :, 6:, 4:]) and len(tile["at.npy"]) == 99


def test_the_channels_of_tiles_can_be_marked(tmp_path):
    data = sp.Dataset(write_tar(tmp_path / "a.tar", {"a.npy": npy(np.zeros((4, 6, 20)))}))
    assert len(data.windows(length=(2, 2))) == len(data.windows(length=(None, 2, 2))) == 30
    assert len(data.windows(length=(2, 2, None), step=1)) == 15


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"length": 0}, "seconds above 0"),
        ({"length": 1, "step": (1, 1)}, "step is a number"),
        ({"step": 1}, "a table, or length="),
        ({"table": 5}, "windows(length=5)"),
        ({"length": 1, "step": 1e-9}, "past the limit"),
        ({"length": (8,)}, "2 or 3 sides"),
        ({"length": (8, 8)}, "no array or image of 2 axes"),
        (
            {"table": {"key": ["00001"], "begin": [0], "end": [1]}},
            "has the columns key, begin, end",
        ),
        ({"table": {"key": ["00001"], "start": [0, 1], "end": [1]}}, "start: 2"),
        ({"table": {"key": ["a.mp4"], "start": [0], "end": [1]}}, 'keys such as "00000"'),
        ({"table": {"key": ["00001"], "start": [500], "end": [900]}}, "There is no window"),
    ],
)
def test_refusals(films, arguments, words):
    assert words in refusal(films.windows, **arguments)


def test_what_cannot_be_cut_or_saved(films, tmp_path):
    assert "windows already" in refusal(films.windows().windows, length=1)
    path = index_films(tmp_path, 2, windows=None)
    assert "--windows" in refusal(sp.Dataset(path).windows)
    assert "another name" in refusal(sp.Dataset(path).windows(length=1).save, path)
    for place, words in {"json.shots": "the keys are scenes", "json.score": "no list"}.items():
        assert words in refusal(index_films, tmp_path, 2, windows=place)
    assert "Dataset.windows()" in refusal(index_films, tmp_path, 2, windows="scenes.csv")
    assert "other names" in refusal(index_films, tmp_path, 2, lambda _: [{"from": 0, "to": 1}])


def test_the_command_records_windows_and_a_later_index_keeps_them(tmp_path, capsys):
    for number, flags in (0, ["--windows", "json.scenes"]), (1, []):
        write_tar(tmp_path / f"{number}.tar", film(number))
        assert main(["index", str(tmp_path), "-o", str(tmp_path / "m.json"), *flags]) == 0
    assert "10 window(s) in json.scenes" in capsys.readouterr().out
    assert sp.Dataset(tmp_path / "m.json").windows().keys() == list(all_scenes(2))


def test_windows_in_a_joined_tar(tmp_path):
    def tar(name, numbers, suffix):
        members = (pair for number in numbers for pair in film(number).items())
        return write_tar(tmp_path / name, [pair for pair in members if pair[0].endswith(suffix)])

    metas = [tar("b.tar", [2], "json"), tar("c.tar", [1, 0], "json")]
    arguments = {"join": {"metas": metas}, "windows": "metas.json.scenes", "workers": 1}
    data = sp.Dataset(
        sp.build_manifest(tar("a.tar", range(3), "mp4"), tmp_path / "m.json", **arguments)
    )
    np.testing.assert_allclose(bounds(data.windows()), np.array([*all_scenes(3).values()]) / FPS)
    assert [own["window"]["caption"] for own in data.windows()] == list(all_scenes(3))


def test_lazy_arrays_and_keys_read_like_whole_ones(films, monkeypatch):
    monkeypatch.setattr("shardpipe.arrays.CHUNK", 4)
    counts, values = np.array([0, 3, 0, 0, 7, 1, 0]), np.arange(7) * 10
    lazy, whole = Runs(counts.cumsum()).spread_lazily(values), values.repeat(counts)
    for index in 3, -1, slice(2, 10), slice(3, 3), slice(None, None, 2), [9, 0], whole > 10:
        assert np.array_equal(lazy[index], whole[index])
    assert (lazy.max(), lazy.item(10), (lazy + 1).sum()) == (50, 50, whole.sum() + 11)
    monkeypatch.undo()
    manifest = (steps := films.windows(length=0.3))._view.manifest
    text, ends = manifest.key_bytes(8, 40)
    assert [bytes(key).decode() for key in np.split(text, ends[:-1])] == steps.keys()[8:40]


@pytest.mark.parametrize(("frames", "count"), [(60, 2), (61, 3)])
def test_only_a_remainder_with_a_frame_gets_a_window(tmp_path, frames, count):
    clip = numbered_clip(frames, fps=Fraction(30000, 1001))
    data = sp.Dataset(write_tar(tmp_path / "a.tar", {"a.mp4": clip})).windows(length=1)
    rows = samples(data, fields={"video": sp.Video("mp4")})
    assert len(rows) == count
    assert {n for row in rows for n in numbers_in(row["video"])} == set(range(frames))


def test_a_few_milliseconds_of_sound_get_no_window(tmp_path):
    tar = write_tar(tmp_path / "a.tar", {"a.wav": recording(2.02), "b.wav": recording(2.06)})
    assert sp.Dataset(tar).windows(length=2).keys() == ["a@0", "b@0", "b@1"]
