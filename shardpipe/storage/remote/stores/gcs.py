"""gs://bucket/key, through the XML API. google-auth finds the credentials."""

import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, urlencode

import google.auth
from google.auth import exceptions
from google.auth.transport.requests import Request as Transport

from shardpipe.storage.address import Address, redact
from shardpipe.storage.remote.http import TRANSIENT_STATUSES, Refused, Request
from shardpipe.storage.remote.stores.base import Fetch, Store, list_s3_keys
from shardpipe.storage.retry import TransientError

SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"


class GCS(Store):
    """Google Cloud Storage, for gs:// locations."""

    advice = (
        "Credentials come from GOOGLE_APPLICATION_CREDENTIALS, `gcloud auth application-default "
        "login` or the machine's service account."
    )

    def __init__(self) -> None:
        super().__init__()
        self._emulator = host = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
        host = host or "https://storage.googleapis.com"
        self._endpoint = host if "://" in host else f"http://{host}"
        self._credentials: Any = None  # None reads public buckets
        self._searched = False

    def request(self, method: str, address: Address) -> Request:
        return self._authorised(f"{address.root}/{quote(address.key)}")

    def keys(self, folder: Address, fetch: Fetch) -> Iterator[str]:
        def page(token: str) -> Request:
            query = {"list-type": 2, "prefix": folder.key}
            query |= {"continuation-token": token} if token else {}
            return self._authorised(f"{folder.root}?{urlencode(query, quote_via=quote)}")

        return list_s3_keys(fetch, page)

    def _forget(self) -> None:
        self._searched = False

    def _authorised(self, path: str) -> Request:
        headers: dict[str, str] = {}
        with self._lock:
            if not self._searched or (self._credentials and not self._credentials.valid):
                self._log_in()
            if self._credentials:
                self._credentials.apply(headers)
        return Request(f"{self._endpoint}/{path}", headers)

    def _log_in(self) -> None:
        transport = _WatchedTransport()
        try:
            if not self._searched:
                self._credentials, self._searched = self._search(transport), True
            if self._credentials:
                self._credentials.refresh(transport)
        except (exceptions.GoogleAuthError, OSError) as error:
            if transport.may_pass(error):
                cause = transport.fault or type(error).__name__
                raise TransientError(f"credentials cannot be renewed: {cause}") from None
            cause = str(error if isinstance(error, OSError) else error.args[0])
            raise Refused(f"credentials were not accepted: {redact(cause)}") from None

    def _search(self, transport: "_WatchedTransport") -> Any:
        named = os.environ.get("GOOGLE_APPLICATION_CREDENTIALS")
        if self._emulator and not named:
            return None
        try:
            return google.auth.default(scopes=[SCOPE], request=transport)[0]
        except exceptions.DefaultCredentialsError:
            # Off Google's cloud no metadata server answers, and that is no fault.
            if named or (transport.fault and (self._credentials or transport.met_metadata)):
                raise
            return None


class _WatchedTransport(Transport):
    """google-auth's HTTP client, which notes how its last request went.

    The library's errors do not say: it calls no fault of the metadata server retryable.
    """

    fault = ""  # a passing one
    refused = met_metadata = False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self.fault = "the token server does not answer"
        response = super().__call__(*arguments, **options)  # type: ignore[no-untyped-call]
        self.fault = f"HTTP {response.status}" if response.status in TRANSIENT_STATUSES else ""
        self.refused = response.status >= 400 and not self.fault
        self.met_metadata |= "Metadata-Flavor" in response.headers
        return response

    def may_pass(self, error: Exception) -> bool:
        lost = any(isinstance(e, exceptions.TransportError) for e in (error, error.__cause__))
        return bool(self.fault or getattr(error, "retryable", False) or (lost and not self.refused))
