"""The folder that is written to, on a disk or in a store. A file in it is whole or absent."""

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from shardpipe.errors import ShardpipeError, printable
from shardpipe.manifest.format import RECORDS
from shardpipe.manifest.location import is_manifest, origin_of
from shardpipe.manifest.write import destination, make_folder
from shardpipe.ranks.meeting import NOTES
from shardpipe.storage.address import Location, as_path
from shardpipe.storage.files import temporary_beside
from shardpipe.storage.sequential import look_up_all, open_sequential

MANIFEST = "manifest.json"
_WRITABLE = ("s3", "gs", "az")  # HTTP cannot list, and the Hub would take a commit for each shard


class OutputFolder:
    """Names in it are relative, as "records/x.json". `origin` is the manifest's, in a store."""

    def __init__(self, output: Location) -> None:
        folder = as_path("output", output, "a folder, on a disk or in a store")
        self._name = printable(str(origin_of(folder) or folder))
        if (origin := origin_of(folder)) and origin.scheme not in _WRITABLE:
            raise ShardpipeError(
                f"output must be a folder on a disk, or in s3://, gs:// or az://, not {self}. "
                "Write to a disk, and upload the folder."
            )
        if is_manifest(folder):
            raise ShardpipeError(f"output is a folder, which gets a {MANIFEST}, not {self}.")
        manifest = origin.beside(f"/{origin.key}/{MANIFEST}") if origin else Path(folder, MANIFEST)
        self.path, self.origin = destination("output", manifest)
        self.manifest = self.origin or self.path
        self._sizes: dict[str, int] = {}

    def __str__(self) -> str:
        return self._name

    def location(self, name: str) -> str:
        return self.origin.beside(name) if self.origin else str(self.path.parent / name)

    def names(self) -> set[str]:
        if self.origin:
            from shardpipe.storage.remote.requests import keys_below

            folder = self.origin.key.removesuffix(MANIFEST)
            keys = keys_below(
                self.origin.of(self.origin.removesuffix(MANIFEST), self.origin.secret)
            )
            return {key.removeprefix(folder) for key in keys}
        found: set[str] = set()
        try:
            for prefix in "", f"{RECORDS}/":  # shards first, so that each one's record is seen
                with suppress(FileNotFoundError):
                    found.update(prefix + name for name in os.listdir(self.path.parent / prefix))
        except OSError as error:
            raise ShardpipeError(f"Cannot list the output {self}: {error.strerror}.") from None
        return found

    def sizes(self, tars: Collection[str]) -> dict[str, int]:
        """Of tars that were listed, or -1 if one has gone since. Each is looked up only once."""
        new = [name for name in tars if name not in self._sizes]
        if self.origin and new:
            blobs = look_up_all([self.origin.beside(name) for name in new])
            self._sizes |= {n: blob[0] if blob else -1 for n, blob in zip(new, blobs, strict=True)}
        else:
            for name in new:
                with suppress(FileNotFoundError):
                    self._sizes[name] = os.path.getsize(self.location(name))
        return {name: self._sizes.get(name, -1) for name in tars}

    def has(self, name: str) -> bool:
        if self.origin:
            return bool(look_up_all([self.origin.beside(name)])[0])
        return os.path.exists(self.location(name))

    def read(self, name: str) -> bytes:
        try:
            with open_sequential(self.location(name)) as whole:
                return whole.file.read()
        except OSError as error:
            raise ShardpipeError(f"Cannot read {self.location(name)}: {error.strerror}.") from None

    @contextmanager
    def draft(self, name: str) -> Iterator[Path]:
        """A place to write a file before it is `put`."""
        if self.origin:
            with (
                tempfile.TemporaryDirectory() as folder,
                temporary_beside(Path(folder, "file")) as draft,
            ):
                yield draft
        else:
            make_folder(path := self.path.parent / name)
            with temporary_beside(path) as draft:
                yield draft

    def put(self, drafts: Mapping[str, Path]) -> None:
        """Give drafts their names, in order."""
        if self.origin:
            from shardpipe.storage.remote.requests import upload

            upload({self.origin.beside(name): draft for name, draft in drafts.items()})
            return
        for name, draft in drafts.items():
            _sync(draft)
            _sync(draft.replace(self.path.parent / name).parent)

    def check_size(self, size: int) -> None:
        """Refuse, before the work, a file that the store would not take."""
        if self.origin:
            from shardpipe.storage.remote.requests import check_size

            check_size(self.origin, size)

    def write(self, name: str, text: str) -> None:
        with self.draft(name) as draft:
            draft.write_text(text)
            self.put({name: draft})

    def remove(self, names: Iterable[str]) -> None:
        """In order, and whether or not they are there."""
        for name in names:
            if self.origin:
                from shardpipe.storage.remote.requests import delete

                delete(self.origin.beside(name))
                continue
            try:
                (self.path.parent / name).unlink(missing_ok=True)
            except OSError as error:
                cause = f"Cannot remove {self.location(name)}: {error.strerror}."
                raise ShardpipeError(printable(cause)) from None

    def sweep(self) -> None:
        """Remove the drafts that killed ranks have left. Call it only when all is stored."""
        if not self.origin:
            notes = NOTES.replace("/", "/.") + "*"
            for pattern in ".*.tar.*.tmp", f".{MANIFEST}.*.tmp", f"{RECORDS}/.*.tmp":
                for draft in self.path.parent.glob(pattern):
                    if not draft.match(notes):  # living ranks are still rewriting those
                        draft.unlink(missing_ok=True)
            with suppress(OSError):  # unless it is in use
                (self.path.parent / RECORDS).rmdir()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
