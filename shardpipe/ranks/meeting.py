"""Work that only its own rank can do: all ranks report, and rank 0 concludes.

Each rank keeps rewriting a note in the output. An earlier launch may have left notes too, so every
rank draws a token. A note counts only if it repeats its reader's token, which shows that it was
written since the reader began.
"""

import json
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from typing import Any, Protocol

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.ranks.launch import Ranks
from shardpipe.ranks.life import Silence, poll, pulsing
from shardpipe.storage.retry import Retrier

NOTES = "records/rank-"  # and then the rank

_Notes = dict[int, dict[str, Any]]  # by rank


class Folder(Protocol):
    """One that all ranks reach, and in which a file is whole or absent."""

    def names(self) -> set[str]: ...

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, text: str) -> None: ...


class Meeting:
    """Every rank enters it, does its work, and calls `finish`. One rank alone writes no note.

    An exception that leaves the `with` block is told to the others, whose `finish` raises.
    """

    def __init__(self, folder: Folder, ranks: Ranks) -> None:
        self._folder, self._ranks, self._patience = folder, ranks, Retrier().patience
        self._token = uuid.uuid4().hex
        self._note: dict[str, Any] = {"token": self._token, "heard": [], "beat": 0}
        self._lock, self._pulse = threading.Lock(), ExitStack()
        self._partners = [0] if ranks.rank else list(range(1, ranks.world_size))

    def __enter__(self) -> "Meeting":
        if self._partners:
            self._post()
            self._pulse.enter_context(pulsing(self._post, self._patience))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._pulse.close()
        if error and self._partners:
            with suppress(ShardpipeError, OSError):  # then the others go by the silence
                self._hear(self._read_notes())
                self._post(error=f"{type(error).__name__}: {error}"[:1000])

    def finish(self, report: Any, conclude: Callable[[list[Any]], object]) -> None:
        """Rank 0 calls `conclude` with all reports, by rank. The others return after that.

        A report is anything small that JSON can hold.
        """
        if self._ranks.rank:
            self._post(report=report)
            self._wait_for("concluded")
            return
        conclude([report, *(note["report"] for note in self._wait_for("report"))])
        if self._partners:
            self._post(concluded=True)

    def _wait_for(self, entry: str) -> list[dict[str, Any]]:
        """The partners' notes, once each has that entry."""
        silences = {rank: Silence(self._patience) for rank in self._partners}
        found: _Notes = {}
        looks = poll(self._read_notes, self._ranks.world_size)
        while len(found) < len(self._partners):
            began, notes = next(looks)
            self._hear(notes)
            for rank, note in self._of_this_launch(notes):
                if "error" in note:
                    raise ShardpipeError(printable(f"Rank {rank} has failed: {note['error']}"))
                if entry in note:
                    found[rank] = note
            silent = [r for r in silences if silences[r].is_too_long(notes.get(r), began)]
            if missing := [rank for rank in silent if rank not in found]:
                raise self._missing_error(missing)
        return [found[rank] for rank in self._partners]

    def _read_notes(self) -> _Notes:
        names = self._folder.names()
        present = (rank for rank in self._partners if _note_of(rank) in names)
        return {rank: json.loads(self._folder.read(_note_of(rank))) for rank in present}

    def _hear(self, notes: _Notes) -> None:
        if (heard := [note["token"] for note in notes.values()]) != self._note["heard"]:
            self._post(heard=heard)

    def _of_this_launch(self, notes: _Notes) -> Iterator[tuple[int, dict[str, Any]]]:
        return ((rank, note) for rank, note in notes.items() if self._token in note["heard"])

    def _post(self, **entries: Any) -> None:
        with self._lock:
            self._note |= entries | {"beat": self._note["beat"] + 1}
            self._folder.write(_note_of(self._ranks.rank), json.dumps(self._note))

    def _missing_error(self, ranks: Iterable[int]) -> ShardpipeError:
        return ShardpipeError(
            f"Rank(s) {abridge(list(map(str, ranks)))} of {self._ranks.world_size} gave no sign in "
            f"{self._folder} for SHARDPIPE_PATIENCE={self._patience:g} s, so samples would be "
            "missing. Every rank must take part, and see the same output. For one process to "
            "write alone, pass distributed=False."
        )


def _note_of(rank: int) -> str:
    return f"{NOTES}{rank}"
