"""OLD NAMES."""

# ruff: noqa
from shardpipe.storage.memory import map_file as map_file
