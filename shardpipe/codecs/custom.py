"""The codecs that a `Field` asks for: a user's own function, and a part of a decoded member."""

from collections.abc import Callable
from typing import Any

from shardpipe.codecs.base import Codec, Context
from shardpipe.codecs.paths import Missing, reach


class Undecoded(Codec):
    """A member's bytes as they are in the tar."""

    unzips = False


class Function(Undecoded):
    """What a user's function makes of those bytes."""

    name = "function"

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
        self.unzips = whole.unzips

    def decode(self, data: bytes, context: Context) -> Any:
        try:
            if (value := reach(self._whole.document(data, context), self._path)) is None:
                raise Missing("it is null")
        except Missing as error:
            if self._optional:
                return None
            raise ValueError(
                f'path="{self._path}": {error}. With optional=True, that gives None'
            ) from None
        return value

    def collate(self, values: list[Any]) -> Any:
        return self._whole.collate(values)
