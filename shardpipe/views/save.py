"""Writes a view as a manifest."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from shardpipe.errors import ShardpipeError
from shardpipe.manifest.columns import Piece, assemble
from shardpipe.manifest.extras import Extras, Parent
from shardpipe.manifest.files import destination, local_or_uploaded
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.rewrite import rewrite
from shardpipe.storage.address import Address
from shardpipe.storage.locations.expand import Location
from shardpipe.views.view import View


def save(view: View, output: Location) -> Path | str:
    path, origin = destination("path", output)
    if not len(view):
        raise ShardpipeError("The view has no sample, and a manifest needs one.")
    kept = None if view.samples is None else view.all_flags()
    if kept is not None and _is_at(view.manifest, path, origin):
        raise ShardpipeError(
            f"{view.manifest} is the manifest that this view is of, and would lose the other "
            "samples. Save the view under another name."
        )
    records = {"splits": view.splits} if view.splits else {}
    with local_or_uploaded(path, origin) as local:
        rewrite(view.manifest, kept, _extras(view), local, origin, **records)
    return origin or path


def _is_at(manifest: Manifest, path: Path, origin: Address | None) -> bool:
    if origin or manifest.origin:
        return origin == manifest.origin
    with suppress(OSError):  # one of them is not there
        return path.samefile(manifest.path)
    return False


def _extras(view: View) -> Extras:
    """Its columns, counts and parent, for its own samples alone."""
    manifest, counts = view.manifest, view.counts
    stored, _, parent = manifest.extras
    columns = {**stored, **view.added}
    if counts and not (counts.rates == 1).all():
        counts = counts._replace(group_of=view.by_index(counts.group_of))
    else:
        counts = None
    if view.samples is None:
        return Extras(columns, counts, parent)
    for name in columns:  # anew, so that no text of a sample that is left out is kept
        piece = Piece(slice(None), view.cells(name), view.name_at)
        columns[name] = assemble(name, len(view), [piece])
    if parent:
        return Extras(columns, counts, parent._replace(numbers=view.by_index(parent.numbers)))
    numbers = np.asarray(view.samples)
    return Extras(columns, counts, Parent(manifest.dataset, len(manifest), numbers))
