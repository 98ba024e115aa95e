"""Which samples may share a batch: the meanings of the `buckets` argument.

base     what a grouping must do, and the one that does not group
stored   by the stored shape of the picture, or else of the first array
ratios   pictures and clips, by frame count, resolution and aspect ratio
named    `Buckets.by`: by the length or shape of a field, or by a column
"""

from typing import Literal

from shardpipe.fields import Fields, ParsedFields, parse_fields
from shardpipe.plan.buckets import Buckets, as_buckets
from shardpipe.schedule.grouping.base import Bucket as Bucket
from shardpipe.schedule.grouping.base import Grouping as Grouping
from shardpipe.schedule.grouping.base import Ungrouped
from shardpipe.schedule.grouping.named import ByLength, ByName
from shardpipe.schedule.grouping.ratios import ByAspectRatio
from shardpipe.schedule.grouping.stored import ByShape

BucketsArgument = int | list[int] | list[str] | Buckets | Literal["stored"] | None


def grouping_of(buckets: object, fields: Fields | ParsedFields | None = None) -> Grouping:
    """Read the `buckets` argument."""
    parsed = {} if fields is None else parse_fields(fields)
    if buckets is None:
        return Ungrouped(parsed)
    if isinstance(buckets, str) and buckets == "stored":
        return ByShape(parsed)
    buckets = as_buckets(buckets)
    if buckets.name is None:
        return ByAspectRatio(parsed, buckets)
    if buckets.edges:
        return ByLength(parsed, buckets.name, buckets.edges)
    return ByName(parsed, buckets.name)
