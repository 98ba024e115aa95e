"""Runs the examples of docs/jobs/video.md."""

import json
import shlex
from collections import Counter

import pytest
from support import examples, write_shards, write_tar
from support.clips import numbered_clip, numbers_in
from support.commands import printed, write_folder
from support.sounds import clip_with_sound, time_of

import shardpipe as sp

PAGE = "docs/jobs/video.md"
CLIPS = {"a": numbered_clip(30), "b": clip_with_sound(49), "c": numbered_clip(60, fps=30)}
CLIPS |= {"d": numbered_clip(90, fps=30)}  # "b" and "d" fill 33 frames, and the others 17


def write_data():
    for shard, keys in enumerate(["ab", "cd"]):
        files = {f"{key}.mp4": CLIPS[key] for key in keys}
        captions = {f"{key}.txt": key.encode() for key in keys}
        documents = {f"{key}.json": json.dumps({"caption": key}).encode() for key in keys}
        write_tar(f"clips/{shard:03}.tar", files | captions)
        write_folder("footage", files | captions | {f"{shard}.jpg": None, f"{shard}.txt": "still"})
        for name, members in {"video": files, "depth": files, "metas": documents}.items():
            write_tar(f"cosmos/{name}/{shard:03}.tar", members)
    info = {"data_keys": ["video", "metas", "depth"], "data_list": ["000.tar", "001.tar"]}
    write_folder("cosmos", {"wdinfo.json": json.dumps(info | {"root": "."})})
    sp.build_manifest(write_shards("images", 4, 1), "images.json")


@pytest.mark.filterwarnings("ignore:.*(over a quarter|mostly fillers)")
def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()
    for line in "".join(examples(PAGE, "sh")).splitlines():
        printed(*shlex.split(line)[1:])
    steps = Counter()
    names = {"step": lambda video, captions: steps.update([(len(captions), video.shape[2])])}
    clips, with_sound, joint, cosmos = examples(PAGE)
    exec(clips, names)
    assert steps == {(2, 17): 1, (2, 33): 1}
    steps.clear()
    rows = []
    exec(
        with_sound,
        names | {"step_with_sound": lambda *batch: rows.extend(zip(*batch, strict=True))},
    )
    ((video, audio, heard),) = [row for row in rows if row[2].any()]
    assert len(rows) == 4 and audio.shape == (2, 33_000) and heard[:32_000].all()
    start = numbers_in(video)[0] / 24
    assert time_of(audio[1, :1600], 16000, start) == pytest.approx(start, abs=1e-3)
    exec(joint, names)
    assert steps == {(8, 1): 1, (2, 17): 1, (1, 33): 2}
    exec(cosmos, names)
    batch = names["batch"]
    assert batch["caption"] == batch["__key__"]
    assert list(map(numbers_in, batch["depth"])) == list(map(numbers_in, batch["video"]))
