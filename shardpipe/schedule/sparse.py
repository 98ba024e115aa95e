"""What it costs to read only some of a remote shard's samples."""

import numpy as np

from shardpipe.errors import printable
from shardpipe.schedule.selection import Selection
from shardpipe.storage.address import is_remote

COSTLY = 4  # times the requests for each sample that the whole dataset would take


def costly_requests(selection: Selection) -> str | None:
    """Reads do not run over other samples' bytes, so each run of neighbours is a request."""
    view, manifest = selection.view, selection.manifest
    if view.samples is None or not any(is_remote(shard.url) for shard in manifest.shards):
        return None
    runs = sum(int(flags[0]) + np.count_nonzero(flags[1:] > flags[:-1]) for flags in view.flags())
    length = len(view) / runs
    if COSTLY * length > manifest.block or runs <= len(manifest.shards):
        return None
    return printable(
        f"The stream uses {len(view) / len(manifest):.0%} of the samples of {manifest}, with "
        f"{length:.1f} of them in a row. Only their bytes are fetched, which takes about {runs:,} "
        "requests an epoch. `shardpipe pack` writes a saved view as shards that need far fewer."
    )
