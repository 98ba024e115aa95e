"""s3://bucket/key. botocore finds the endpoint and the credentials, and signs."""

import threading
from collections.abc import Iterator
from typing import Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from shardpipe.storage.address import Address, redact
from shardpipe.storage.retry import Passing
from shardpipe.storage.stores.base import Fetch, Store, paged_keys
from shardpipe.storage.wire import Refused, Request

_OPERATIONS = {"GET": "get_object", "PUT": "put_object"}


class S3(Store):
    advice = "Credentials are found as by the AWS CLI: see `aws configure list`."

    def __init__(self) -> None:
        self._session = botocore.session.get_session()
        self._regions: dict[str, str] = {}  # by bucket, where not the configured one
        self._clients: dict[str | None, Any] = {}  # by region
        self._lock = threading.Lock()

    def request(self, method: str, address: Address) -> Request:
        return self._signed(_OPERATIONS[method], Bucket=address.root, Key=address.key)

    def keys(self, folder: Address, fetch: Fetch) -> Iterator[str]:
        def page(token: str) -> Request:
            more = {"ContinuationToken": token} if token else {}
            return self._signed("list_objects_v2", Bucket=folder.root, Prefix=folder.key, **more)

        return paged_keys(fetch, page, "{*}Contents/{*}Key", "{*}NextContinuationToken")

    def learn(self, address: Address, refusal: Refused) -> bool:
        region = refusal.headers.get("x-amz-bucket-region")
        if not region or refusal.status not in (301, 400):
            return False
        self._regions[address.root] = region
        return True

    def _signed(self, operation: str, **parameters: str) -> Request:
        try:
            client = self._client(self._regions.get(parameters["Bucket"]))
            return Request(client.generate_presigned_url(operation, parameters))
        except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
            raise Passing(f"credentials cannot be renewed: {type(error).__name__}") from None
        except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
            raise Refused(redact(" ".join(str(error).split()))) from None

    def _client(self, region: str | None) -> Any:
        with self._lock:
            if region not in self._clients:
                signature = "s3v4" if self._session.get_credentials() else UNSIGNED
                client = self._session.create_client(
                    "s3", region, config=Config(signature_version=signature)
                )
                # Or a listing's keys would come percent-encoded.
                client.meta.events.unregister(
                    "before-parameter-build.s3.ListObjectsV2",
                    botocore.handlers.set_list_objects_encoding_type_url,
                )
                self._clients[region] = client
            return self._clients[region]
