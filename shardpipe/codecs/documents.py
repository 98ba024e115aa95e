"""JSON and MessagePack."""

import json
from typing import Any

import msgpack
import numpy as np

from shardpipe.codecs.base import Codec, Context, unreadable


class _Document(Codec):
    has_keys = True

    def collate(self, values: list[Any]) -> Any:
        """Documents stay a list, even where a batch of them happens to be all numbers."""
        if all(isinstance(value, int | float | np.number | np.bool_) for value in values):
            return values
        return super().collate(values)


class Json(_Document):
    """A JSON document."""

    name = "json"

    def decode(self, data: bytes, context: Context) -> Any:
        try:
            return json.loads(data)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"not JSON ({error})") from None

    def check_quickly(self, data: bytes) -> None:
        self.check(data)


class MessagePack(_Document):
    """A MessagePack document."""

    name = "msgpack"

    def decode(self, data: bytes, context: Context) -> Any:
        with unreadable(self.name):
            return msgpack.unpackb(data, strict_map_key=False)
