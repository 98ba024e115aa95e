"""Which column of the metadata is the caption."""

import re

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.records import Record, same_column

CAPTION_COLUMNS = ("text", "caption", "prompt")

# How a data frame writes a list or a dict to a CSV.
_WRITTEN_OUT = re.compile(r"""\[(\s*['"].*['"]\s*|[\d\s.,-]*)\]|\{\s*['"].*:.*\}""", re.S)


def columns_of(records: list[Record]) -> list[str]:
    return list(dict.fromkeys(column for record in records for column in record.columns))


def caption_column(records: list[Record], wanted: str | None) -> str | None:
    """`wanted` is the value of --caption-column, which is empty for no caption."""
    columns = columns_of(records)
    names = CAPTION_COLUMNS if wanted is None else filter(None, [wanted])
    found = [name for name in names if any(same_column(name, column) for column in columns)]
    if wanted and not found:
        raise ShardpipeError(f"The metadata has no column {wanted!r}, only {abridge(columns)}.")
    if len(found) > 1:
        raise ShardpipeError(
            f"The caption could be the column {' or '.join(found)}. Pick one with --caption-column."
        )
    if found and (record := row_with_several(records, found[0])):
        raise ShardpipeError(
            printable(
                f'{record.place}: its "{found[0]}" is a list or an object, and a caption is one '
                "text. Repeat the row for each caption, or pass --caption-column '' to keep the "
                "column in the json alone."
            )
        )
    return found[0] if found else None


def row_with_several(records: list[Record], column: str) -> Record | None:
    """The first whose cell is a list or an object. Text counts as one if most cells are like it."""
    spelt = [record for record in records if _WRITTEN_OUT.fullmatch(record.text(column) or "")]
    real = (record for record in records if isinstance(record.value(column), list | dict))
    return next(real, spelt[0] if 2 * len(spelt) > len(records) else None)
