"""Text, labels, JSON and MessagePack; a path into one of those; and a user's own decoder."""

import json
import re
import secrets
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from shardpipe.codecs.base import Codec, Context, as_value_error
from shardpipe.errors import abridge

_MARK = secrets.randbits(63)  # a number that no member holds


class Text(Codec):
    """UTF-8 text. Any other encoding is a fault, not a guess."""

    name = "text"
    decodes_by_column = True

    def decode(self, data: bytes, context: Context) -> str:
        return read_text(data)

    def check_quickly(self, data: bytes) -> None:
        self.check(data)


class Label(Codec):
    """A whole number, written as text."""

    name = "label"
    stacks = decodes_by_column = True

    def decode(self, data: bytes, context: Context) -> int:
        text = read_text(data)
        # "3.0" is how a column of floats saves a 3. int() alone would also read "1_2", as 12.
        match = re.fullmatch(r"([+-]?\d{1,19})(\.0{1,2})?", text.strip())
        if not match or not -(1 << 63) <= int(match[1]) < 1 << 63:
            raise ValueError(
                f"label {text[:40]!r} is not a whole number of 64 bits. To read a name or a list, "
                "use a Field with a decode function"
            )
        return int(match[1])

    def check_quickly(self, data: bytes) -> None:
        self.check(data)


class _Document(Codec):
    has_keys = decodes_by_column = True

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

    def decode_all(self, contents: list[bytes]) -> list[Any]:
        """As one list, whose documents share their keys, and so cost less to send too.

        A mark stands between them. If all marks are in their places, each member was one document.
        """
        with suppress(ValueError, RecursionError):
            items = json.loads(b"[%b]" % (b",\n%d," % _MARK).join(contents))
            if items[1::2] == [_MARK] * (len(contents) - 1) and len(items) % 2:
                return list(items[::2])
        return super().decode_all(contents)

    def check_quickly(self, data: bytes) -> None:
        self.check(data)


class MessagePack(_Document):
    """A MessagePack document."""

    name = "msgpack"

    def decode(self, data: bytes, context: Context) -> Any:
        with as_value_error(self.name):
            return msgpack.unpackb(data, strict_map_key=False)


class Undecoded(Codec):
    """A member's bytes as they are in the tar."""

    unzips = False
    decodes_by_column = True


class Function(Undecoded):
    """What a user's function makes of those bytes."""

    name = "function"
    decodes_by_column = False  # it may be slow, or have effects

    def __init__(self, function: Callable[[bytes], Any]) -> None:
        self._function = function

    def decode(self, data: bytes, context: Context) -> Any:
        try:
            return self._function(data)
        except (MemoryError, OSError):  # these may be the machine's fault, which is never skipped
            raise
        except Exception as error:
            raise ValueError(f"decode raised {error!r}") from error


class PartOf(Codec):
    """The value at a path in what another codec decodes. A null counts as lacking."""

    name = "part"

    def __init__(self, whole: Codec, path: str, optional: bool) -> None:
        self._whole, self._path, self._optional = whole, path, optional
        self.unzips, self.decodes_by_column = whole.unzips, whole.decodes_by_column

    def decode(self, data: bytes, context: Context) -> Any:
        return self._part_of(self._whole.document(data, context))

    def decode_all(self, contents: list[bytes]) -> list[Any]:
        if self._whole.has_tensors:  # whose value is not always its document
            return super().decode_all(contents)
        return list(map(self._part_of, self._whole.decode_all(contents)))

    def _part_of(self, document: Any) -> Any:
        try:
            if (value := value_at(document, self._path)) is None:
                raise PathNotFound("it is null")
        except PathNotFound as error:
            if self._optional:
                return None
            raise ValueError(
                f'path="{self._path}": {error}. With optional=True, that gives None'
            ) from None
        return value

    def stored_values(self, data: bytes) -> NDArray[Any]:
        from shardpipe.codecs.tensors import as_array

        try:
            return as_array(value_at(self._whole.document(data, Context()), self._path))
        except PathNotFound as error:
            raise ValueError(f'path="{self._path}": {error}') from None

    def collate(self, values: list[Any]) -> Any:
        return self._whole.collate(values)


def read_text(data: bytes) -> str:
    try:
        text = data.removeprefix(BOM_UTF8).decode()  # "utf-8-sig" is written in Python
    except UnicodeDecodeError as error:
        raise ValueError(f"text is not UTF-8 (at byte {error.start:,})") from None
    if "\0" in text:
        raise ValueError("text is not UTF-8 (it has NUL bytes, as UTF-16 does)")
    return text.replace("\r\n", "\n").replace("\r", "\n")


class PathNotFound(ValueError):
    """A path leads nowhere."""


def value_at(value: Any, path: str) -> Any:
    """The value at a path of keys and list positions, which dots part.

    A key may have dots of its own, as those of safetensors do. A key that meets a list is taken
    from each of its items, so "annotations.bbox" gives the box of every annotation.
    """
    if isinstance(value, Mapping):
        return _from_mapping(value, path)
    first, _, rest = path.partition(".")
    if not isinstance(value, list):
        raise PathNotFound(
            f'there is no "{first}" in {"null" if value is None else f"{value!r:.40}"}'
        )
    if not first.removeprefix("-").isdecimal():
        return [value_at(item, path) for item in value]
    if not -len(value) <= int(first) < len(value):
        raise PathNotFound(f"there is no item {first} in a list of {len(value)}")
    return value_at(value[int(first)], rest) if rest else value[int(first)]


def _from_mapping(mapping: Mapping[Any, Any], path: str) -> Any:
    parts = path.split(".")
    for count in range(len(parts), 0, -1):
        key, rest = ".".join(parts[:count]), ".".join(parts[count:])
        if key in mapping:
            return value_at(mapping[key], rest) if rest else mapping[key]
    keys = abridge(list(map(str, mapping))) or "none"
    hint = ', and an item of a list is written as in "captions.0"' * ("[" in parts[0])
    raise PathNotFound(f'there is no key "{parts[0]}" (the keys are {keys}{hint})')
