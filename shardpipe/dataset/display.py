"""What a dataset prints. It reads no shard, and no more than its first few samples' columns."""

from html import escape

import numpy as np

from shardpipe.errors import abridge, printable
from shardpipe.plan.counting import tally
from shardpipe.views.view import View

ROWS, COLUMNS, CELL = 5, 12, 40  # the most that a notebook's table has, and characters in a cell


def text(view: View) -> str:
    fields, columns = abridge(sorted(view.manifest.fields)), abridge(sorted(view.columns), 20)
    return f"<{_heading(view)}; fields: {fields}; columns: {columns}>"


def html(view: View) -> str:
    samples, names = view.numbers(np.arange(min(ROWS, len(view)))), sorted(view.columns)[:COLUMNS]
    columns = [view.columns[name](samples).array().tolist() for name in names]
    rows = zip(view.manifest.keys(samples), *columns, strict=True)
    lines = [_row("th", ("key", *names)), *(_row("td", row) for row in rows)]
    return f"<p>{escape(text(view)[1:-1])}</p><table>{''.join(lines)}</table>"


def _heading(view: View) -> str:
    manifest = view.manifest
    heading = f"Dataset of {len(view):,}"
    heading += f" of the {len(manifest):,}" * (len(view) < len(manifest))
    heading += f" samples in {printable(str(manifest))}"
    if counts := view.counts:
        visits = tally(view.by_index(counts.group_of), len(counts.rates)) @ counts.rates
        heading += f", with {visits:,.0f} visits an epoch"
    return heading


def _row(tag: str, values: tuple[object, ...]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(_cell(value))}</{tag}>' for value in values)}</tr>"


def _cell(value: object) -> str:
    if value is None or value != value:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else printable(str(value))[:CELL]
