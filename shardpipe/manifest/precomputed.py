"""The marks that `precompute` leaves in a dataset, and that a stream reads."""

from collections.abc import Mapping
from typing import Any

ENTRY = "precomputed"  # in the manifest's JSON
RECORDS, RECORD_FORMAT = "records", "shardpipe-precomputed"  # a folder, with a file for each tar

SIZES = "precompute.json"  # the member with the size keys of the image that was encoded
AXES = "axes"  # in that member: the most that a value made from that image has, up to LATENT_AXES
LATENT_AXES = 2  # a value with this many or more is taken to be aligned with its image
VISIT = "visit"  # in that member: what fixed the crop, flip and frames, or None if nothing is known

# That member among a stream's columns, with no image or beside one. They are no batch keys.
SIZES_COLUMN, VISIT_COLUMN = "\1sizes", "\1visit"


def size_keys(document: Mapping[str, Any]) -> dict[str, Any]:
    """What a sample gets of its `SIZES` member."""
    keys = {key: value for key, value in document.items() if key not in (AXES, VISIT)}
    return {key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()}
