"""Members that a field misses only by their format, as `"jpg"` misses a sample's `png`."""

import re
from collections import defaultdict
from collections.abc import Collection

from shardpipe.codecs.table import has_frames, is_recording, is_spatial
from shardpipe.errors import printable
from shardpipe.fields import Choices
from shardpipe.manifest.main_image import Presence
from shardpipe.selection.layout import matches


def advise_on_formats(presence: Presence, choices: Choices, unread: Collection[str]) -> str | None:
    """The way on, if some samples have one of the `unread` members in place of one of `choices`."""
    by_name: defaultdict[str, Choices] = defaultdict(tuple)
    for extension in matches(choices, presence.extensions):
        by_name[_name(extension)] += (extension,)
    series = set(map(_unnumbered, by_name))
    missed: dict[str, str] = {}  # for each further choice, a member that it would read
    for extension in sorted(filter(_medium, unread)):
        name = _name(extension)
        if series and _unnumbered(name) not in series:
            continue
        suffix = extension.removeprefix(name)
        others = (_name(own) + suffix for own in choices if _medium(own) == _medium(extension))
        choice = next((own for own in others if matches((own,), [extension])), None)
        if choice and choice not in missed and presence.count(extension, by_name[name]):
            missed[choice] = extension
    if not missed:
        return None
    return printable(
        f"Some samples have {' or '.join(missed.values())} instead. In fields=, name every "
        f'format: "{";".join([*choices, *missed])}".'
    )


def _name(extension: str) -> str:
    """All before the format, as "depth." of "depth.png"."""
    return extension[: extension.removesuffix(".gz").rfind(".") + 1]


def _unnumbered(name: str) -> str:
    return re.sub("[0-9]+", "0", name)


def _medium(extension: str) -> object:
    return next((test for test in (is_spatial, has_frames, is_recording) if test(extension)), None)
