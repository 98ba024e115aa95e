"""OLD NAMES."""

# ruff: noqa
from shardpipe.storage.cache.eviction import Pin as Pin
