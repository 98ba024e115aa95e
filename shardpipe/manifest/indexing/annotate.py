"""Writes a manifest with columns: from its members, or from tables."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from shardpipe.errors import ShardpipeError, abridge
from shardpipe.manifest.columns import Column
from shardpipe.manifest.indexing.tables import RECORD, table_columns
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.rewrite import rewrite
from shardpipe.storage.address import Address


@contextmanager
def drafted_manifest(path: Path, write: Callable[[Path], None]) -> Iterator[Manifest]:
    """The index alone, in a hidden folder beside `path`. Columns are joined to it."""
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        write(Path(folder, path.name))
        yield Manifest(Path(folder, path.name))


def write_with_columns(
    manifest: Manifest,
    columns: Mapping[str, Column],
    tables: Sequence[str],
    path: Path,
    origin: Address | None = None,
) -> None:
    """A column that the manifest has already is replaced."""
    records = {}
    if tables:
        joined, record = table_columns(manifest, list(tables))
        if clash := sorted(joined.keys() & columns.keys()):
            raise ShardpipeError(
                f"The table has {abridge(clash)} too. Give the member's column another name, as in "
                f"my_{clash[0]}=json.{clash[0]}."
            )
        columns = {**columns, **joined}
        records["joins"] = manifest.head.get("joins", {}) | {RECORD: record}
    extras = manifest.extras._replace(columns={**manifest.extras.columns, **columns})
    rewrite(manifest, None, extras, path, origin, **records)
