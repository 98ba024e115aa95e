"""How a manifest stores the outline of a large clip or recording: a section for each track.

docs/reference/formats.md lists the facts of a section.
"""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

Facts = dict[str, Any]  # JSON's values, and arrays of whole numbers


def dump_outline(sections: Mapping[str, Facts]) -> bytes:
    """A line of JSON with each section's length, and then the sections, each compressed."""
    packed = {name: _dump_facts(facts) for name, facts in sections.items()}
    lengths = {name: len(section) for name, section in packed.items()}
    return b"".join([json.dumps(lengths).encode(), b"\n", *packed.values()])


def load_section(outline: bytes, wanted: str) -> Facts | None:
    line, _, rest = outline.partition(b"\n")
    for name, length in json.loads(line).items():
        if name == wanted:
            return _load_facts(rest[:length])
        rest = rest[length:]
    return None


def _dump_facts(facts: Facts) -> bytes:
    """A line of JSON, and then the arrays. Their steps take next to no room at a steady rate."""
    arrays = {name: value for name, value in facts.items() if isinstance(value, np.ndarray)}
    steps = [np.diff(array.astype(np.int64), prepend=0).astype("<i8") for array in arrays.values()]
    head = {name: value for name, value in facts.items() if name not in arrays}
    head["arrays"] = {name: len(array) for name, array in arrays.items()}
    parts = [json.dumps(head).encode(), b"\n", *(own.tobytes() for own in steps)]
    return zlib.compress(b"".join(parts))


def _load_facts(packed: bytes) -> Facts:
    try:
        unpacked = zlib_ng.decompress(packed)
    except zlib_ng.error:  # type: ignore[misc]  # its stub has it as an instance
        raise ValueError("its outline in the manifest is damaged") from None
    start = unpacked.index(b"\n") + 1
    facts: Facts = json.loads(unpacked[:start])
    for name, length in facts.pop("arrays").items():
        facts[name] = np.frombuffer(unpacked, "<i8", length, start).cumsum()
        start += 8 * length
    return facts
