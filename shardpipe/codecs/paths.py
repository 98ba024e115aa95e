"""Reaches into a decoded member by a path such as "meta.captions.0"."""

from collections.abc import Mapping
from typing import Any

from shardpipe.errors import abridge


class Missing(ValueError):
    """A path leads nowhere."""


def reach(value: Any, path: str) -> Any:
    """The value at a path of keys and list positions, which dots part.

    A key may have dots of its own, as those of safetensors do. A key that meets a list is taken
    from each of its items, so "annotations.bbox" gives the box of every annotation.
    """
    if isinstance(value, Mapping):
        return _from_mapping(value, path)
    first, _, rest = path.partition(".")
    if not isinstance(value, list):
        raise Missing(f'there is no "{first}" in {"null" if value is None else f"{value!r:.40}"}')
    if not first.removeprefix("-").isdecimal():
        return [reach(item, path) for item in value]
    if not -len(value) <= int(first) < len(value):
        raise Missing(f"there is no item {first} in a list of {len(value)}")
    return reach(value[int(first)], rest) if rest else value[int(first)]


def _from_mapping(mapping: Mapping[Any, Any], path: str) -> Any:
    parts = path.split(".")
    for count in range(len(parts), 0, -1):
        key, rest = ".".join(parts[:count]), ".".join(parts[count:])
        if key in mapping:
            return reach(mapping[key], rest) if rest else mapping[key]
    keys = abridge(list(map(str, mapping))) or "none"
    hint = ', and an item of a list is written as in "captions.0"' * ("[" in parts[0])
    raise Missing(f'there is no key "{parts[0]}" (the keys are {keys}{hint})')
