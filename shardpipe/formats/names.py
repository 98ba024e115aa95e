"""What a member's name says: which sample it belongs to, and its extension."""

import re
from typing import Literal

Split = Literal["first", "last"]

_LITTER = re.compile(
    r"(^|/)(__MACOSX|\$RECYCLE\.BIN|System Volume Information|@eaDir|\.AppleDouble|\.Trashes"
    r"|\.Trash-\d+|\.Spotlight-V100|\.fseventsd|\.TemporaryItems|\.ipynb_checkpoints|\.git)/"
    r"|(^|/)(\.[^/]*|(eh)?thumbs\.db|desktop\.ini|Icon\r)$"
    r"|Zone\.Identifier$",
    re.IGNORECASE,
)
_METADATA = re.compile(r"__[^/]*__($|/)")


def why_ignored(name: str) -> str | None:
    """Why a file in a tar belongs to no sample, or None if it does belong to one."""
    if _LITTER.search(name):
        return "hidden files and system litter"
    if _METADATA.match(name):
        return "__metadata__ entries"
    if "." not in name.rpartition("/")[2].rstrip("."):
        return "files with no extension"
    return None


def split_name(name: str, split: Split) -> tuple[str, str]:
    """A member's key and lower-case extension. Folders stay in the key."""
    start = name.rfind("/") + 1
    dot = name.index(".", start)
    if split == "last":
        stop = len(name) - 3 if name.lower().endswith(".gz") else len(name)
        dot = max(dot, name.rfind(".", start, stop))
    return name[:dot], name[dot + 1 :].lower()
