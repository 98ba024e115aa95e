"""Each provider's endpoint, credentials and listing: an address goes in, an HTTP request comes out.

A provider's own library finds the credentials and signs. It carries no data, so that faults,
versions and forks are handled once for all stores.

base   what a store must do
web    http:// and https://
s3     s3://
gcs    gs://
azure  az://
hub    hf://
"""

import os
import threading
from importlib import import_module

from shardpipe.errors import ShardpipeError
from shardpipe.storage.address import Address
from shardpipe.storage.remote.stores.base import Store

# A scheme's module and class, and how the variables that configure it begin.
_STORES = {
    "http": ("web", "Web", ("NETRC",)),
    "https": ("web", "Web", ("NETRC",)),
    "s3": ("s3", "S3", ("AWS_",)),
    "gs": ("gcs", "GCS", ("GOOGLE_", "STORAGE_EMULATOR_")),
    "az": ("azure", "Azure", ("AZURE_", "IDENTITY_", "MSI_")),
    "hf": ("hub", "Hub", ("HF_",)),
}

_made: dict[str, tuple[dict[str, str], Store]] = {}
_lock = threading.Lock()


def store_for(address: Address) -> Store:
    """One for each process, made again when its variables change."""
    module, name, prefixes = _STORES[address.scheme]
    settings = {key: os.environ[key] for key in os.environ if key.startswith(prefixes)}
    with _lock:
        if name not in _made or _made[name][0] != settings:
            try:
                _made[name] = settings, getattr(import_module(f"{__name__}.{module}"), name)()
            except ImportError as error:
                raise missing_extra(f"{address.scheme}:// locations", module, error) from None
        return _made[name][1]


def forget_stores() -> None:
    """After a refusal or a fork: the next request looks for credentials afresh."""
    global _made, _lock
    _made, _lock = {}, threading.Lock()


def missing_extra(purpose: str, extra: str, error: ImportError) -> ShardpipeError:
    return ShardpipeError(
        f"{purpose} need {error.name}, which is not installed. In shardpipe's source folder, run: "
        f'pip install ".[{extra}]"'
    )


os.register_at_fork(after_in_child=forget_stores)
