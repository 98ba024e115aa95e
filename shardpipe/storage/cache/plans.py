"""Large results that one process of a machine makes, and that all of them then map.

A file is a pickle whose arrays lie apart, so that loading copies none of them:

    checksum | number of parts | size of each | the pickle | each array

The checksum covers the file's name too. Only this user can write to the folder, as `Cache.folder`
sees to, so a pickle there is as trusted as the user's own modules.
"""

import io
import os
import pickle
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import xxhash

from shardpipe.errors import ShardpipeError, log
from shardpipe.storage.cache.eviction import PLANS, Pin, evict, plans_in
from shardpipe.storage.cache.folder import Cache, NoRoom
from shardpipe.storage.files import atomic_write, lock_file
from shardpipe.storage.memory import map_file

KEPT = 3  # of a series: for epochs, the one before, the present one, and the next
MAX_WAIT = 900.0  # seconds for a maker that is alive, but may be stopped

_ALIGNMENT, _CHECKSUM_BYTES = 64, 16
_FAULTS = OSError, ShardpipeError, NoRoom  # of the cache, which must only cost time

Value = TypeVar("Value")

_reported: set[Cache] = set()


class PlanFile:
    """The place of one result. `series` and `key` are 16 hex digits each.

    `given` are objects that the result may hold, and that every process has for itself.
    """

    def __init__(self, cache: Cache, series: str, key: str, given: Sequence[object] = ()) -> None:
        self._cache, self._series, self._name, self._given = cache, series, series + key, given

    def load(self) -> Any:
        """None unless the file is there, and whole."""
        with suppress(*_FAULTS):
            if self._path("plan").exists():
                return self._map()
        return None

    def load_or_make(self, make: Callable[[], Value]) -> Value:
        """The first process to come makes it, and the others wait. If it dies, the next does.

        If it could not store its result, the others make theirs side by side, not one at a time.
        """
        found: Value | None = self.load()
        if found is not None:
            return found
        with ExitStack() as turn:
            self._take_turn(turn)
            if (found := self.load()) is not None:
                return cast(Value, found)
            if self._has_failed():
                turn.close()
            try:
                made = make()
                found = self._store(made)
            finally:
                with suppress(*_FAULTS):  # a hole takes no room, so a full disk allows it
                    os.truncate(self._path("lock"), int(found is None))
        return made if found is None else found

    def _take_turn(self, turn: ExitStack) -> None:
        with suppress(*_FAULTS):
            turn.enter_context(Pin(self._path("plan").with_suffix("")))
            turn.enter_context(lock_file(self._path("lock"), MAX_WAIT))
            if not self._has_failed():  # so nobody else is writing
                for left in self._path("plan").parent.glob(f".{self._name}.*"):
                    left.unlink()  # by a maker that was killed

    def _has_failed(self) -> bool:
        with suppress(*_FAULTS):
            return self._path("lock").stat().st_size > 0
        return True

    def _store(self, value: object) -> Any:
        """Write it, and map it in place of this process's own copy. None if that fails."""
        if (found := self.load()) is not None:  # from a process that made it beside this one
            return found
        pieces = _lay_out(value, self._given)
        try:
            with Pin(self._path("plan").with_suffix("")):
                self._reserve(_CHECKSUM_BYTES + sum(map(len, pieces)))
                with atomic_write(self._path("plan")) as file:
                    file.writelines([self._checksum(pieces), *pieces])
                return self._map()
        except _FAULTS as error:
            _report(self._cache, "It has no room." if isinstance(error, NoRoom) else str(error))
            return None

    def _reserve(self, size: int) -> None:
        """Count the new file in, once the oldest of its series have gone."""
        quota = Cache(self._cache.root, self._cache.size or None).quota()  # 0 is about ranges
        if size > quota.limit:  # or all else would be evicted for nothing
            raise NoRoom
        with quota.ledger() as ledger:
            others = [own for own in plans_in(quota.root, self._series) if own.name != self._name]
            for item in sorted(others, reverse=True)[KEPT - 1 :]:
                ledger.release(evict(quota.root, item, item.size))
            ledger.reserve(size)

    def _map(self) -> Any:
        pin = Pin(self._path("plan").with_suffix(""))
        with self._path("plan").open("rb") as file:
            whole = map_file(file.fileno())
        checksum, body = whole[:_CHECKSUM_BYTES], whole[_CHECKSUM_BYTES:]
        if checksum != self._checksum([body]):
            return None
        weakref.finalize(whole.obj, pin.__exit__)  # it is in use for as long as an array is
        sizes = np.frombuffer(body, "<u8", int.from_bytes(body[:8], "little"), 8).tolist()
        parts, end = [], _CHECKSUM_BYTES + 8 * (1 + len(sizes))
        for size in sizes:
            end += -end % _ALIGNMENT + size
            parts.append(whole[end - size : end])
        return _Unpickler(parts[0], parts[1:], self._given).load()

    def _checksum(self, pieces: Iterable[bytes | memoryview]) -> bytes:
        checksum = xxhash.xxh3_128(self._name.encode())
        for piece in pieces:
            checksum.update(piece)
        return checksum.digest()

    def _path(self, extension: str) -> Path:
        return self._cache.folder(PLANS) / f"{self._name}.{extension}"


def _report(cache: Cache, cause: str) -> None:
    """Once for each cache, and not in every epoch."""
    if cache not in _reported:
        _reported.add(cache)
        log.warning(
            "shardpipe: a plan cannot be kept in the cache, so every rank and every restart makes "
            f"its own. {cause}"
        )


def _lay_out(value: object, given: Sequence[object]) -> list[bytes | memoryview]:
    """All of a file that follows its checksum."""
    arrays: list[pickle.PickleBuffer] = []
    _Pickler(text := io.BytesIO(), arrays, given).dump(value)
    parts = [text.getbuffer(), *(array.raw() for array in arrays)]
    pieces: list[bytes | memoryview] = [np.array([len(parts), *map(len, parts)], "<u8").tobytes()]
    end = _CHECKSUM_BYTES + len(pieces[0])
    for part in parts:
        pieces += [bytes(-end % _ALIGNMENT), part]
        end += -end % _ALIGNMENT + len(part)
    return pieces


class _Pickler(pickle.Pickler):
    def __init__(
        self, file: io.BytesIO, arrays: list[pickle.PickleBuffer], given: Sequence[object]
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=arrays.append)
        self._places = {id(own): place for place, own in enumerate(given) if own is not None}

    def persistent_id(self, value: object) -> int | None:
        return self._places.get(id(value))

    def reducer_override(self, value: object) -> Any:
        """An array that is one value many times stays that."""
        if isinstance(value, np.ndarray) and value.size > 1 and not any(value.strides):
            return np.broadcast_to, (value.flat[0], value.shape)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, text: memoryview, arrays: list[memoryview], given: Sequence[object]) -> None:
        super().__init__(io.BytesIO(text), buffers=arrays)
        self._given = given

    def persistent_load(self, place: int) -> object:
        return self._given[place]
