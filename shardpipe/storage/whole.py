"""A shard read once, from its first byte to its last."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from typing import NamedTuple


class Whole(NamedTuple):
    file: BufferedReader
    size: int
    version: str = ""  # what a store calls this content; a local file has none


@contextmanager
def open_whole(url: str) -> Iterator[Whole]:
    """Raises `FileNotFoundError` for a shard that is not there."""
    with open(url, "rb") as file:
        yield Whole(file, os.fstat(file.fileno()).st_size)
