"""OLD NAMES."""

# ruff: noqa
from shardpipe.storage.options import Remote as Remote
from shardpipe.storage.options import Urls as Urls
from shardpipe.storage.options import Signer as Signer


Access = Signer
