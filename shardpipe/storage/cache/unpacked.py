"""OLD NAMES."""

# ruff: noqa
from shardpipe.storage.unpacked import UnpackedShards as UnpackedShards
