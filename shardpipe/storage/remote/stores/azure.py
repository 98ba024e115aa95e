"""az://container/blob. The account and its credentials come from AZURE_* variables or a login."""

import os
import posixpath
import re
import time
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode, urlsplit
from xml.etree.ElementTree import Element

from azure.core.exceptions import AzureError
from azure.identity import DefaultAzureCredential
from azure.storage.blob import BlobServiceClient, generate_container_sas

from shardpipe.storage.address import Address
from shardpipe.storage.remote.http import Refused, Request
from shardpipe.storage.remote.stores.base import Fetch, Store, list_pages
from shardpipe.storage.retry import TransientError

SCOPE = "https://storage.azure.com/.default"
_HEADERS = {"x-ms-version": "2021-08-06"}  # with none, a public blob is served by 2009's rules

# Each of these says that there is a token server to ask.
_IDENTITIES = (
    *("AZURE_CLIENT_ID", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_POD_IDENTITY_AUTHORITY_HOST"),
    *("IDENTITY_ENDPOINT", "MSI_ENDPOINT"),
)
# A token server's lasting refusals, of which the SDK keeps only the text. 90033 is a passing one.
_REJECTION = re.compile(
    r"AADSTS(?!90033\b)[0-9]+|invalid_(client|grant|request)|unauthorized_client"
)


class Azure(Store):
    """Azure Blob Storage, for az:// locations."""

    advice = (
        "Credentials come from AZURE_STORAGE_CONNECTION_STRING, AZURE_STORAGE_KEY, "
        "AZURE_STORAGE_SAS_TOKEN, `az login` or the machine's identity."
    )
    denials = (*Store.denials, 409)  # the answer where an account allows no anonymous request
    max_upload = 5000 << 20

    def __init__(self) -> None:
        super().__init__()
        self._token: Any = None
        self._identity: DefaultAzureCredential | None = None
        self._anonymous = False
        self._needs_token = False  # since a request has had one, or was refused without

    def request(self, method: str, address: Address) -> Request:
        request = self._authorised(address, f"/{quote(address.key)}", "", method)
        kind = {"x-ms-blob-type": "BlockBlob"} if method == "PUT" else {}
        return request._replace(credentials={**request.credentials, **kind})

    def keys(self, folder: Address, fetch: Fetch) -> Iterator[str]:
        def page(marker: str) -> Request:
            query = {"restype": "container", "comp": "list", "prefix": folder.key}
            query |= {"include": "metadata"}
            query |= {"marker": marker} if marker else {}
            return self._authorised(folder, "", urlencode(query, quote_via=quote), "GET")

        return _files(list(list_pages(fetch, page, "Blobs/Blob", "NextMarker")))

    def _forget(self) -> None:
        self._identity, self._anonymous, self._needs_token = None, False, True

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
                    permission={"PUT": "cw", "DELETE": "d"}.get(method, "rl"),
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

    def _bearer(self) -> dict[str, str]:
        """No header where nobody is logged in: the container may be public."""
        with self._lock:
            fresh = self._identity and self._token and self._token.expires_on > time.time() + 60
            if not (fresh or self._anonymous):
                self._log_in()
            return {"Authorization": f"Bearer {self._token.token}"} if self._token else {}

    def _log_in(self) -> None:
        try:
            self._identity = self._identity or DefaultAzureCredential()
            self._token, self._needs_token = self._identity.get_token(SCOPE), True
        except ValueError:
            raise Refused("the AZURE_* variables of its identity are malformed") from None
        except AzureError as error:
            self._identity = None  # it would remember the failure
            if not (self._needs_token and (self._token or any(map(os.environ.get, _IDENTITIES)))):
                self._anonymous = True
            elif rejection := _REJECTION.search(str(error)):
                raise Refused(f"credentials were not accepted: {rejection[0]}") from None
            else:
                raise TransientError("credentials cannot be renewed: no token was given") from None


def _files(blobs: list[Element]) -> Iterator[str]:
    """With a hierarchical namespace, or after BlobFuse, each folder is listed as an empty blob."""
    parents = {posixpath.dirname(blob.findtext("Name", "")) for blob in blobs}
    for blob in blobs:
        name = blob.findtext("Name", "")
        metadata = {entry.tag.lower(): entry.text for entry in blob.iterfind("Metadata/*")}
        if not (
            blob.findtext("Properties/ResourceType") == "directory"
            or metadata.get("hdi_isfolder") == "true"
            or (name in parents and blob.findtext("Properties/Content-Length") == "0")
        ):
            yield name


def _setting(*names: str) -> str:
    values = (os.environ.get(f"AZURE_STORAGE_{name}", "").strip() for name in names)
    return next(filter(None, values), "")
