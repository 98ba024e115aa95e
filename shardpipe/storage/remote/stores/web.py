"""http:// and https://, with a signed query, a password in the URL, or one in ~/.netrc."""

import base64
import netrc
import os
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit

from shardpipe.errors import ShardpipeError
from shardpipe.storage.address import Address
from shardpipe.storage.remote.http import Refused, Request
from shardpipe.storage.remote.stores.base import Fetch, Store


class Web(Store):
    """Any web server, for http:// and https:// locations."""

    advice = (
        "A signature or password may be missing, or have expired. A manifest keeps neither: give "
        "a stream fresh URLs as remote=Remote(urls=...), and a command in SHARDPIPE_URLS."
    )

    def __init__(self) -> None:
        super().__init__()
        self._forget()

    def request(self, method: str, address: Address) -> Request:
        url = address.secret or address
        if callable(url):
            try:
                url = url(str(address))
            except Exception as error:
                raise ShardpipeError(f"Remote(urls=...) failed to sign {address}.") from error
            if not isinstance(url, str):
                raise Refused(f"Remote(urls=...) must return a URL, not {type(url).__name__}")
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        if login:
            login = f"{unquote(parts.username or '')}:{unquote(parts.password or '')}"
        elif not parts.query and (found := self._logins.get(parts.hostname or "")):
            login = f"{found[0]}:{found[2]}"  # stores refuse a password on top of a signature
        basic = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
        return Request(parts._replace(netloc=host).geturl(), basic if login else {})

    def keys(self, folder: Address, fetch: Fetch) -> Iterator[str]:
        raise Refused("HTTP cannot list a folder: name the shards, as in train-{000..127}.tar")

    def _forget(self) -> None:
        try:
            self._logins = netrc.netrc(os.environ.get("NETRC")).hosts
        except (OSError, netrc.NetrcParseError):
            self._logins = {}
