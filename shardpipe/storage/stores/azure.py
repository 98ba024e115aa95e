"""az://container/blob. The account and its credentials come from AZURE_* variables or a login."""

import os
import threading
import time
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from azure.core.exceptions import AzureError, ClientAuthenticationError
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobServiceClient, generate_container_sas

from shardpipe.storage.address import Address
from shardpipe.storage.retry import Passing
from shardpipe.storage.stores.base import Fetch, Store, paged_keys
from shardpipe.storage.wire import Refused, Request

SCOPE = "https://storage.azure.com/.default"
_HEADERS = {"x-ms-version": "2021-08-06"}  # with none, a public blob is served by 2009's rules


class Azure(Store):
    advice = (
        "Credentials come from AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_KEY, "
        "AZURE_STORAGE_SAS_TOKEN, `az login` or the machine's identity."
    )

    def __init__(self) -> None:
        self._token: Any = None
        self._anonymous = False
        self._lock = threading.Lock()

    def request(self, method: str, address: Address) -> Request:
        url, headers = self._authorised(address, f"/{quote(address.key)}", "", method)
        kind = {"x-ms-blob-type": "BlockBlob"} if method == "PUT" else {}
        return Request(url, {**headers, **kind})

    def keys(self, folder: Address, fetch: Fetch) -> Iterator[str]:
        def page(marker: str) -> Request:
            query = {"restype": "container", "comp": "list", "prefix": folder.key}
            query |= {"marker": marker} if marker else {}
            return self._authorised(folder, "", urlencode(query, quote_via=quote), "GET")

        return paged_keys(fetch, page, "Blobs/Blob/Name", "NextMarker")

    def _authorised(self, address: Address, path: str, query: str, method: str) -> Request:
        account, headers = self._account, _HEADERS
        endpoint, _, signature = account.url.partition("?")
        if isinstance(address.secret, str):
            signature = urlsplit(address.secret).query
        elif key := getattr(account.credential, "account_key", None):
            try:
                signature = generate_container_sas(
                    account.credential.account_name,
                    address.root,
                    key,
                    permission="cw" if method == "PUT" else "rl",
                    expiry=datetime.now(timezone.utc) + timedelta(hours=1),
                )
            except ValueError:
                raise Refused("the storage account's key is not base64") from None
        elif not signature:
            headers = headers | self._bearer()
        query = "&".join(filter(None, (query, signature)))
        return Request(f"{endpoint.rstrip('/')}/{address.root}{path}?{query}".rstrip("?"), headers)

    @cached_property
    def _account(self) -> Any:
        """The SDK's reading of the settings. It sends no request."""
        name = _setting("ACCOUNT", "ACCOUNT_NAME")
        try:
            if connection := _setting("CONNECTION_STRING"):
                return BlobServiceClient.from_connection_string(connection)
            if not name:
                raise Refused("set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING")
            url = _setting("SERVICE_ENDPOINT") or f"https://{name}.blob.core.windows.net"
            if key := _setting("KEY", "ACCOUNT_KEY"):
                return BlobServiceClient(url, {"account_name": name, "account_key": key})
            return BlobServiceClient(url, _setting("SAS_TOKEN") or None)
        except ValueError:
            raise Refused("the AZURE_STORAGE_* variables are malformed") from None

    @cached_property
    def _identity(self) -> DefaultAzureCredential:
        return DefaultAzureCredential()

    def _bearer(self) -> dict[str, str]:
        """No header where nobody is logged in: the container may be public."""
        with self._lock:
            if not self._anonymous and (
                not self._token or self._token.expires_on < time.time() + 60
            ):
                try:
                    self._token = self._identity.get_token(SCOPE)
                except AzureError as error:
                    if self._token or not isinstance(error, ClientAuthenticationError):
                        raise Passing("credentials cannot be renewed") from None
                    self._anonymous = True
            return {"Authorization": f"Bearer {self._token.token}"} if self._token else {}


def _setting(*names: str) -> str:
    values = (os.environ.get(f"AZURE_STORAGE_{name}", "").strip() for name in names)
    return next(filter(None, values), "")
