"""Shards of films whose JSON lists their scenes, and whose frames show their own numbers."""

import json

import shardpipe as sp
from support import write_shards
from support.clips import numbered_clip

FPS, FRAMES = 10, (60, 45, 30)
SIZES = (32, 48), (48, 32)


def scenes_of(number):
    """(first frame, end) of each. They have 5, 9 or more frames."""
    return [(0, 6), (6, 16), (20, 29), (25, 30), (31, FRAMES[number % 3])][: 4 + (number % 3 < 2)]


def listed(number):
    """Odd films give seconds, and even ones frames."""
    items = [
        {"start": first / FPS, "end": end / FPS}
        if number % 2
        else {"start_frame": first, "end_frame": end}
        for first, end in scenes_of(number)
    ]
    return [item | {"caption": f"{number:05}@{n}"} for n, item in enumerate(items)]


def film(number, scenes=listed):
    clip = numbered_clip(FRAMES[number % 3], SIZES[number % 2], FPS)
    clip += b"\0\0\0\x0cfree" + number.to_bytes(4, "big")  # so that no two are the same file
    document = {"scenes": scenes(number), "score": number, "start": "dawn"}
    return {f"{number:05}.mp4": clip, f"{number:05}.json": json.dumps(document).encode()}


def index_films(folder, count=6, scenes=listed, name="films", **more):
    tars = write_shards(folder, count, 2, name, make=lambda number, _: film(number, scenes))
    arguments = {"windows": "json.scenes", "columns": ["json.score", "json.start"]} | more
    return sp.build_manifest(tars, folder / f"{name}.json", workers=1, **arguments)


def all_scenes(count=6):
    """(first frame, end) by key."""
    return {f"{f:05}@{n}": own for f in range(count) for n, own in enumerate(scenes_of(f))}
