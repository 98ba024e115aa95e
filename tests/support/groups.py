"""Small datasets of clips and of arrays, in which a sample's key says where it belongs."""

import io

import numpy as np

import shardpipe as sp
from support import picture, write_tar
from support.clips import numbered_clip

# (frames at 24 fps, height, width). A picture has no frames.
KINDS = [(0, 32, 48), (0, 48, 32), (4, 32, 48), (8, 32, 48), (12, 48, 32), (13, 32, 48)]
KINDS += [(26, 32, 48), (26, 48, 32)]
AT_16_FPS = {0: 1, 4: None, 8: 5, 12: 5, 13: 9, 26: 9}  # the count that each gets, of 1, 5 and 9
FRAMES = sp.Buckets({16: ["24x16", "16x24"]}, frames=[1, 5, 9])
VIDEO = {"video": sp.Video("mp4;jpg", fps=16), "txt": "txt"}
CLIPS = {"buckets": FRAMES, "fields": VIDEO, "batch_size": {(16, 1): 4, (16, 5): 2, (16, 9): 1}}

EDGES = [4, 8, 16, 32]
TOKENS = {
    "buckets": sp.Buckets.by("tokens", EDGES),
    "fields": {"tokens": sp.Field("npy", collate="pad")},
    "batch_size": {edge: 32 // edge for edge in EDGES},
}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def size_of(key):
    """The stored frames of a clip, or the length of an array."""
    return int(key.rpartition("-")[2])


def write_clips(folder, count, name="clips", kinds=KINDS, video=True):
    members = {}
    for number in range(count):
        frames, height, width = kinds[number % len(kinds)]
        key = f"{name}{number}-{frames}"
        if frames:
            members[f"{key}.mp4"] = numbered_clip(frames, (height, width))
        else:
            members[f"{key}.jpg"] = picture(width, height, number)
        members[f"{key}.txt"] = f"caption {number}".encode()
    return _indexed(folder, name, members, video=video)


def write_tokens(folder, lengths, name="tokens"):
    members = {f"{name}{i}-{n}.npy": npy(np.arange(1, n + 1)) for i, n in enumerate(lengths)}
    return _indexed(folder, name, members)


def write_damaged(folder, members, name):
    """A manifest, one of whose members has changed since it was indexed."""
    manifest = _indexed(folder, "damaged", members, video=True)
    write_tar(folder / "damaged.tar", members | {name: bytes(len(members[name]))})
    return manifest


def _indexed(folder, name, members, **options):
    tar = write_tar(folder / f"{name}.tar", members)
    return sp.build_manifest(tar, folder / f"{name}.json", **options)
