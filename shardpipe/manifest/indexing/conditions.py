"""What a scan's result depends on, apart from the tar."""

import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
import PIL
from PIL import Image, ImageFile, PngImagePlugin

from shardpipe.formats import limits
from shardpipe.formats.names import Split
from shardpipe.formats.pictures import common

SCAN_VERSION = 5  # raise it whenever the same tar would give another ShardScan

# Globals that programs set, and that decide whether Pillow opens a picture.
_PILLOW_SETTINGS = {
    "LOAD_TRUNCATED_IMAGES": ImageFile,
    "MAX_IMAGE_PIXELS": Image,
    "MAX_TEXT_CHUNK": PngImagePlugin,
    "MAX_TEXT_MEMORY": PngImagePlugin,
}


class ScanOptions(NamedTuple):
    """What a user has asked of a scan."""

    split: Split = "first"
    video: bool = False  # whether a clip that cannot be read is a fault
    columns: tuple[tuple[str, str], ...] = ()  # the extension of each, and its path in the member


def pillow_settings() -> dict[str, float | None]:
    values = {name: getattr(module, name) for name, module in _PILLOW_SETTINGS.items()}
    return {name: np.asarray(value).item() for name, value in values.items()}  # as JSON can hold


def adopt_pillow_settings(settings: dict[str, Any]) -> None:
    """For a scanner process, which must judge a picture as its parent would."""
    for name, value in settings.items():
        setattr(_PILLOW_SETTINGS[name], name, value)


def fault_conditions() -> str:
    """A digest of the versions and limits that a fault may be due to."""
    bounds = [limits.MAX_MEMBER_BYTES, limits.MAX_UNZIPPED_BYTES, common.MAX_PIXELS]
    facts = [PIL.__version__, np.__version__, bounds]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:8]
