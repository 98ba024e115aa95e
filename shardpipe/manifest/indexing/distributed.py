"""Scans on many machines at once. The ranks share a folder, and never wait for each other.

Each scans its own share. Rank 0 then goes on to whatever is still missing, from the far end of the
others' shares, so a rank that is slow, late or dead costs time and nothing else.
"""

from collections.abc import Sequence
from pathlib import Path

from shardpipe.errors import ShardpipeError
from shardpipe.launchers import launched_as
from shardpipe.manifest.indexing.conditions import ScanOptions
from shardpipe.manifest.indexing.scanners import scan_all
from shardpipe.storage.cache.folder import make_private


def scan_together(
    urls: Sequence[str], options: ScanOptions, workers: int, manifest: Path | None
) -> list[Path] | None:
    """As `scan_all` on rank 0, and None on the others. `manifest` is None if it goes to a store."""
    if (launched := launched_as()) is None:
        raise ShardpipeError(
            "--distributed needs a launcher: start it with torchrun, srun or mpirun."
        )
    rank, world_size = launched
    folder = manifest and manifest.with_suffix(".scans")
    if folder:
        try:
            make_private(folder)
        except OSError as error:
            raise ShardpipeError(f"Cannot keep the scans in {folder}: {error.strerror}.") from None
    if rank:
        scan_all(urls[rank::world_size], options, workers, outside=folder)
        return None
    order = sorted(range(len(urls)), key=lambda i: (i % world_size > 0, -i))
    found = scan_all([urls[i] for i in order], options, workers, outside=folder)
    return [path for _, path in sorted(zip(order, found, strict=True))]
