"""OLD NAMES."""

# ruff: noqa
from shardpipe.storage.cache.folder import NoRoom as NoRoom
from shardpipe.storage.cache.folder import Quota as Quota
from shardpipe.storage.cache.folder import count_in as count_in
from shardpipe.storage.cache.folder import trim as trim
