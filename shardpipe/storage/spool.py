"""OLD NAMES."""

# ruff: noqa
from shardpipe.readahead.spool import SPOOLED as SPOOLED
from shardpipe.readahead.spool import Spool as Spool
from shardpipe.storage.memory import memory_file as memory_file


nameless_file = memory_file
