"""A second call: when all is done, after the source has changed, and with other settings."""

import json

import pytest
from support import picture, sample, write_shards, write_tar
from support.precomputing import OPTIONS, Counting, encode, keys_in_tars, stored

import shardpipe as sp
from shardpipe.precomputing import parts


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "source", 12, 3)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out"


def done_anew(source, output, version="", **arguments):
    """The keys that a call computes, and its result."""
    function, stream = Counting(), sp.ValStream(source, **OPTIONS | arguments)
    data = sp.precompute(stream, function, output, version=version)
    return sorted(map(int, function.keys)), data


def files(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_when_all_is_done_nothing_is_computed_or_written(shards, output, capsys):
    source = files(output.parent / "source")
    assert done_anew(shards, output)[0] == list(range(12))
    assert "12/12" in capsys.readouterr().err and files(output.parent / "source") == source
    before = files(output)
    same = {"batch_size": 3, "decode": sp.Decode(cache=True), "rank": 1, "world_size": 5}
    keys, data = done_anew(shards, output, **same)
    assert (keys, len(data), files(output)) == ([], 12, before)


def test_only_new_and_changed_samples_are_done(shards, output):
    done_anew(shards[1:], output)
    keys, data = done_anew(shards, output)
    assert keys == [0, 1, 2, 3] and data.keys() == keys_in_tars(output)

    members = {k: v for n in (4, 5, 6) for k, v in sample(n).items()}
    write_tar(shards[1], members | {"00005.jpg": picture(50, 30)})
    keys, data = done_anew(shards, output)
    assert keys == [5] and "00007" not in data and data["00005"]["original_size"] == (30, 50)

    for value in 1, 2:
        keys, data = done_anew(sp.Dataset(shards).with_column("n", [value] * 11), output)
        assert not keys and set(data.column("n")) == {value}


@pytest.mark.parametrize(("fields", "again"), [({"image": "jpg"}, []), (None, [1])])
def test_a_new_joined_caption_counts_if_the_stream_reads_it(shards, output, fields, again):
    for caption in b"old", b"new":
        captions = write_tar(output.parent / "c.tar", {"00000.txt": b"same", "00001.txt": caption})
        with pytest.warns(UserWarning, match="Joining"):
            source = sp.build_manifest(shards, output.parent / "a.json", join={"long": captions})
        keys, data = done_anew(source, output, fields=fields)
    assert keys == again
    assert [row["long.txt"] for row in stored(data)[:3]] == ["same", "new", None]


def test_another_split_does_not_replace_the_manifest(shards, output):
    done_anew(shards[:2], output)
    before = files(output)
    with pytest.raises(sp.ShardpipeError, match="none of this stream's samples"):
        done_anew(shards[2:], output)
    assert files(output) == before


def test_other_settings_are_refused(shards, output):
    done_anew(shards[:1], output)
    before = files(output)
    for name, value in {
        "buckets": 48,
        "crop": sp.CenterCrop(),
        "flip": False,
        "decode": sp.Decode(background=(0, 0, 0)),
        "fields": {"image": "jpg"},
        "version": "2",
    }.items():
        for source in shards[:1], shards:
            with pytest.raises(sp.ShardpipeError, match=f"was made with {name} .* this call has"):
                done_anew(source, output, **{name: value})
    with pytest.raises(sp.ShardpipeError, match=r"buckets 32, and this call has \['8x8'\]"):
        done_anew(shards, output, buckets=["8x8"])
    with pytest.raises(sp.ShardpipeError, match=r'"random", .* has CenterCrop\(share=0.5\)\.'):
        done_anew(shards, output, crop=sp.CenterCrop(0.5))
    with pytest.raises(sp.ShardpipeError, match=r'None, .* has {"image": Field\("jpg"\)}'):
        done_anew(shards, output, fields={"image": "jpg"})
    stream = sp.ValStream(shards, **OPTIONS)
    with pytest.raises(sp.ShardpipeError, match="were latent, score, and now are other"):
        sp.precompute(stream, lambda b: {"other": b["cls"]}, output, same_function=True)
    assert files(output) == before


def test_a_tar_that_was_cut_short_is_made_again(shards, output):
    expected = stored(done_anew(shards, output)[1])
    (tar,) = output.glob("*.tar")
    tar.write_bytes(tar.read_bytes()[:3000])
    with pytest.warns(UserWarning, match=tar.name):
        keys, data = done_anew(shards, output)
    assert keys == list(range(12)) and stored(data) == expected
    assert not done_anew(shards, output)[0]


def test_what_was_done_before_an_error_is_kept(shards, output, caplog):
    def failing(batch):
        assert len(function.keys) <= 4, "out of memory"
        return encode(batch)

    function, stream = Counting(failing), sp.ValStream(shards, batch_size=4, buckets=["32x32"])
    with pytest.raises(AssertionError, match="out of memory") as caught:
        sp.precompute(stream, function, output)
    said = getattr(caught.value, "__notes__", caplog.messages)[-1]
    assert "00004, 00005, 00006, 00007" in said and str(shards[1]) in said
    sp.precompute(stream, function := Counting(), output, same_function=True)
    assert sorted(map(int, function.keys)) == list(range(4, 12))


def test_a_shard_is_stored_when_its_time_is_up_and_a_lost_one_is_made_again(
    shards, output, monkeypatch
):
    monkeypatch.setattr(parts, "SHARD_SECONDS", 0)
    expected = stored(done_anew(shards, output, buckets=["32x32"])[1])
    _, lost, damaged = sorted(output.glob("*.tar"))
    lost.unlink()
    keys, data = done_anew(shards, output, buckets=["32x32"])
    assert keys == [4, 5, 6, 7] and stored(data) == expected

    (output / "manifest.json").unlink()
    record = output / "records" / f"{damaged.stem}.json"
    newer = json.dumps(json.loads(record.read_text()) | {"version": 3})
    for text, message in (newer, "Upgrade shardpipe"), (newer[:50], "is damaged"):
        record.write_text(text)
        with pytest.raises(sp.ShardpipeError, match=message):
            done_anew(shards, output, buckets=["32x32"])
