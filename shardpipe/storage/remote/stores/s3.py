"""s3://bucket/key. botocore finds the endpoint and the credentials, and signs."""

import os
import re
from collections.abc import Iterator
from typing import Any

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError

from shardpipe.storage.address import Address, redact
from shardpipe.storage.remote import http
from shardpipe.storage.remote.http import Refused, Request
from shardpipe.storage.remote.stores.base import Fetch, Store, list_s3_keys
from shardpipe.storage.retry import TransientError

_OPERATIONS = {"GET": "get_object", "PUT": "put_object", "DELETE": "delete_object"}
_WRONG_REGION = re.compile(r"Authorization(Header|Query)|IllegalLocationConstraint")
_BUSY = re.compile(r"Throttl|LimitExceeded|IDPCommunicationError")  # STS sends these as HTTP 400


class S3(Store):
    """Amazon S3 and the stores that speak its protocol, for s3:// locations."""

    advice = (
        "Credentials and the region are found as by the AWS CLI: see `aws configure list`. "
        "A requester-pays bucket needs AWS_REQUEST_PAYER=requester."
    )
    max_upload = 5 << 30

    def __init__(self) -> None:
        super().__init__()
        self._regions: dict[str, str] = {}  # by bucket, where not the configured one
        self._provider = ""  # botocore's name for where credentials last came from
        self._forget()

    def request(self, method: str, address: Address) -> Request:
        return self._paid(_OPERATIONS[method], Bucket=address.root, Key=address.key)

    def keys(self, folder: Address, fetch: Fetch) -> Iterator[str]:
        def page(token: str) -> Request:
            more = {"ContinuationToken": token} if token else {}
            return self._paid("list_objects_v2", Bucket=folder.root, Prefix=folder.key, **more)

        return list_s3_keys(fetch, page)

    def learn(self, address: Address, refusal: Refused, timeout: float) -> bool:
        """Find the bucket's region as botocore does: in a header, in the body, or by HeadBucket."""
        answer = refusal.redirect or refusal  # the host is signed, so following one cannot work
        if answer.status not in (301, 302, 307, 400):
            return False
        region = _region_in(answer)
        if not region and (answer.status != 400 or _WRONG_REGION.search(str(answer))):
            region = self._ask_region(address.root, timeout)
        if region:
            self._regions[address.root] = region
        return bool(region)

    def _forget(self) -> None:
        self._session = botocore.session.get_session()
        if region := os.environ.get("AWS_REGION"):  # the CLI reads it, and botocore does not
            self._session.set_config_variable("region", region)
        self._clients: dict[str | None, Any] = {}  # by region

    def _ask_region(self, bucket: str, timeout: float) -> str:
        request = self._add_secret("head_bucket", Bucket=bucket)
        try:
            response, _ = http.send("HEAD", request, {}, timeout, follows=lambda _: False)
        except Refused as refusal:
            return _region_in(refusal)
        http.release(response)
        return response.headers.get("x-amz-bucket-region", "")

    def _paid(self, operation: str, **parameters: str) -> Request:
        if not (payer := os.environ.get("AWS_REQUEST_PAYER", "").strip()):
            return self._add_secret(operation, **parameters)
        if payer.lower() != "requester":
            raise Refused(f"AWS_REQUEST_PAYER must be 'requester' or unset, not {payer!r}")
        request = self._add_secret(operation, **parameters, RequestPayer="requester")
        return request._replace(credentials={"x-amz-request-payer": "requester"})

    def _add_secret(self, operation: str, **parameters: str) -> Request:
        try:
            with self._lock:
                credentials = self._credentials()
                client = self._client(self._regions.get(parameters["Bucket"]), bool(credentials))
                bundle = self._session.get_config_variable("ca_bundle")
            signer = hash(credentials and credentials.get_frozen_credentials())
            return Request(client.generate_presigned_url(operation, parameters), {}, signer, bundle)
        except (
            exceptions.BotoCoreError,
            exceptions.ClientError,
            ResponseParserError,
            RuntimeError,
            ValueError,
            KeyError,
            OSError,  # of a token's file, and it must not pass for the shard's
        ) as error:
            if _is_passing(error):
                raise TransientError(
                    f"credentials cannot be renewed: {type(error).__name__}"
                ) from None
            raise Refused(redact(" ".join(str(error).split()))) from None

    def _credentials(self) -> Any:
        """None reads public buckets."""
        if self._clients and not self._provider:  # botocore would search for them again
            return None
        credentials = self._session.get_credentials()
        if not credentials and self._provider == "iam-role":  # botocore hides this server's faults
            raise TransientError("credentials cannot be renewed: the metadata server gives none")
        self._provider = credentials.method if credentials else ""
        return credentials

    def _client(self, region: str | None, signed: bool) -> Any:
        if region not in self._clients:
            config = Config(signature_version="s3v4" if signed else UNSIGNED)
            client = self._session.create_client("s3", region, config=config)
            client.meta.events.register("before-parameter-build.s3", _use_regional_host)
            # Or a listing's keys would come percent-encoded.
            client.meta.events.unregister(
                "before-parameter-build.s3.ListObjectsV2",
                botocore.handlers.set_list_objects_encoding_type_url,
            )
            self._clients[region] = client
        return self._clients[region]


def _use_regional_host(context: dict[str, Any], **_: object) -> None:
    """botocore presigns for the global host, which serves neither newer regions nor new buckets.

    `addressing_style="virtual"` would do the same, but would also rename another endpoint's host.
    """
    context["use_global_endpoint"] = False


def _region_in(answer: Refused) -> str:
    stated = re.search(r"<Region>([\w-]+)</Region>", answer.body)
    return answer.headers.get("x-amz-bucket-region") or (stated[1] if stated else "")


def _is_passing(error: Exception) -> bool:
    """Whether a token server is down or busy, rather than unwilling."""
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        code = error.response.get("Error", {}).get("Code") or ""
        return status in http.TRANSIENT_STATUSES or bool(_BUSY.search(code))
    if isinstance(error, exceptions.CredentialRetrievalError):
        stated = re.search(r"non 200 response \(?([0-9]+)", str(error))  # it is only in the text
        from_server = error.kwargs["provider"] in ("container-role", "iam-role")
        return from_server and (not stated or int(stated[1]) in http.TRANSIENT_STATUSES)
    lost = exceptions.ConnectionError, exceptions.HTTPClientError, ResponseParserError
    return isinstance(error, lost) or "are still expired" in str(error)
