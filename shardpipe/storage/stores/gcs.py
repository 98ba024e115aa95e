"""gs://bucket/key, through the XML API. google-auth finds the credentials."""

import os
import threading
from collections.abc import Iterator
from functools import cached_property
from typing import Any
from urllib.parse import quote, urlencode

import google.auth
from google.auth import exceptions
from google.auth.transport.requests import Request as Transport

from shardpipe.storage.address import Address, redact
from shardpipe.storage.retry import Passing
from shardpipe.storage.stores.base import Fetch, Store, paged_keys
from shardpipe.storage.wire import Refused, Request

SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"


class GCS(Store):
    advice = (
        "Credentials come from GOOGLE_APPLICATION_CREDENTIALS, `gcloud auth application-default "
        "login` or the machine's service account."
    )

    def __init__(self) -> None:
        self._emulator = host = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
        host = host or "https://storage.googleapis.com"
        self._endpoint = host if "://" in host else f"http://{host}"
        self._lock = threading.Lock()

    def request(self, method: str, address: Address) -> Request:
        return self._authorised(f"{address.root}/{quote(address.key)}")

    def keys(self, folder: Address, fetch: Fetch) -> Iterator[str]:
        def page(token: str) -> Request:
            query = {"list-type": 2, "prefix": folder.key}
            query |= {"continuation-token": token} if token else {}
            return self._authorised(f"{folder.root}?{urlencode(query, quote_via=quote)}")

        return paged_keys(fetch, page, "{*}Contents/{*}Key", "{*}NextContinuationToken")

    def _authorised(self, path: str) -> Request:
        headers: dict[str, str] = {}
        try:
            with self._lock:
                if credentials := self._credentials:
                    if not credentials.valid:
                        credentials.refresh(Transport())
                    credentials.apply(headers)
        except exceptions.GoogleAuthError as error:
            if error.retryable or isinstance(error, exceptions.TransportError):
                raise Passing(f"credentials cannot be renewed: {type(error).__name__}") from None
            raise Refused(f"credentials were not accepted: {redact(str(error.args[0]))}") from None
        return Request(f"{self._endpoint}/{path}", headers)

    @cached_property
    def _credentials(self) -> Any:
        """None reads public buckets."""
        named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        if self._emulator and not named:
            return None
        try:
            return google.auth.default(scopes=[SCOPE])[0]
        except exceptions.DefaultCredentialsError:
            if named:
                raise
            return None
