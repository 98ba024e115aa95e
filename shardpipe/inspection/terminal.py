"""Sizes and tables, as text for a terminal."""

import re
from collections.abc import Sequence

from tqdm import tqdm

from shardpipe.errors import printable


def size(count: float) -> str:
    text = tqdm.format_sizeof(count, "B") if count >= 1000 else f"{count:.0f}B"
    return re.sub(r"(?=[a-zA-Z])", " ", text, count=1)


def table(rows: Sequence[Sequence[object]], left: int = 1) -> list[str]:
    """Aligned columns: the first `left` of them to the left, and the others to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    forms = [f"{{:{'<' if i < left else '>'}{width}}}" for i, width in enumerate(widths)]
    return [("  " + "  ".join(forms).format(*row)).rstrip() for row in cells]
