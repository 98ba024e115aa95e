"""Until its importers have switched to `manifest.overwrite`."""

from shardpipe.manifest.overwrite import back_up_columns as keep_columns
from shardpipe.manifest.overwrite import check_replaceable
from shardpipe.manifest.overwrite import find_backups as kept_beside
from shardpipe.manifest.read import open_if_sound

__all__ = ["check_replaceable", "keep_columns", "kept_beside", "open_if_sound"]
