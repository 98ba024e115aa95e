"""What a member's name says: which sample it belongs to, and what kind of value it holds."""

import re
from functools import lru_cache
from typing import Literal

Split = Literal["first", "last"]

# In order of preference, where a sample has several.
PICTURES = (
    *("jpg", "jpeg", "jfif", "jpe", "webp", "avif", "png", "apng", "tif", "tiff", "bmp", "gif"),
    *("ppm", "pgm", "pbm", "pnm", "image", "img"),
)
_KINDS = {
    **dict.fromkeys(PICTURES, "picture"),
    **dict.fromkeys(("txt", "text", "transcript", "caption"), "text"),
    **dict.fromkeys(("cls", "cls2", "class", "count", "index", "inx", "id"), "label"),
    **dict.fromkeys(("json", "jsn"), "json"),
    **dict.fromkeys(("mp", "msg", "msgpack"), "msgpack"),
    **dict.fromkeys(("ten", "tb"), "tenbin"),
    "npy": "array",
    "npz": "npz",
    "safetensors": "safetensors",
}

_LITTER = re.compile(
    r"(^|/)(__MACOSX|\$RECYCLE\.BIN|System Volume Information|@eaDir|\.AppleDouble|\.Trashes"
    r"|\.Trash-\d+|\.Spotlight-V100|\.fseventsd|\.TemporaryItems|\.ipynb_checkpoints|\.git)/"
    r"|(^|/)(\.[^/]*|(eh)?thumbs\.db|desktop\.ini|Icon\r)$"
    r"|Zone\.Identifier$",
    re.IGNORECASE,
)
_METADATA = re.compile(r"__[^/]*__($|/)")


@lru_cache(1024)
def kind_of(extension: str) -> str:
    """How a member decodes. As in webdataset, `seg.png` is a picture and `txt.gz` is text."""
    return _KINDS.get(extension.removesuffix(".gz").rpartition(".")[2], "bytes")


def picture_order(extension: str) -> tuple[bool, int, str]:
    """Sorts the likeliest main picture first: `jpg` before `png`, and both before `depth.png`."""
    name, _, last = extension.removesuffix(".gz").rpartition(".")
    return bool(name), PICTURES.index(last), name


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
