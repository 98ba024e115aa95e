"""Requests to a store as a whole: making one, explaining its refusal, writing and listing."""

import errno
import hashlib
import time
from base64 import b64encode
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from shardpipe.errors import ShardpipeError, describe
from shardpipe.storage.address import Address
from shardpipe.storage.remote import http
from shardpipe.storage.remote.http import Refused, Request
from shardpipe.storage.remote.stores import forget_stores, store_for
from shardpipe.storage.remote.stores.base import Store
from shardpipe.storage.retry import Retrier

T = TypeVar("T")


def check_size(address: Address, size: int) -> None:
    """Refuse a file that its store would not take."""
    if size > (most := store_for(address).max_upload):
        cause = (
            f"it needs a file of about {size / 2**30:.1f} GiB, and the store takes at most "
            f"{most / 2**30:.1f} in one request. Write to a disk, and upload with the store's tool."
        )
        raise ShardpipeError(describe(address, None, cause))


def upload(files: Mapping[Address, Path]) -> None:
    """Write files to one store, in order."""
    for address, path in files.items():
        check_size(address, path.stat().st_size)
    retrier, store = Retrier(), store_for(address := list(files)[-1])

    def put(file: BinaryIO, headers: Mapping[str, str]) -> None:
        send = partial(http.send, "PUT", headers=headers, timeout=6 * retrier.timeout, body=file)
        request = partial(store.request, "PUT", address)
        http.release(ask(store, address, request, send, retrier.timeout)[0])

    try:
        with http.silence_logs():
            committed = store.commit(files)
        if not committed:
            for address, path in files.items():
                with path.open("rb") as file:
                    retrier.retry(address, partial(put, file, _body_headers(file)))
    except Refused as refusal:
        raise explain_refusal(address, refusal, "written") from None


def delete(address: Address) -> None:
    """Remove an object, if it is there."""
    retrier, store = Retrier(), store_for(address)
    send = partial(http.send, "DELETE", headers={}, timeout=retrier.timeout)
    request = partial(store.request, "DELETE", address)
    try:
        retrier.retry(
            address, lambda: http.release(ask(store, address, request, send, retrier.timeout)[0])
        )
    except Refused as refusal:
        if refusal.status != 404:
            raise explain_refusal(address, refusal, "removed") from None


def _body_headers(file: BinaryIO) -> dict[str, str]:
    """The store checks the body by its MD5, and a bucket with Object Lock takes none without."""
    md5 = hashlib.md5(usedforsecurity=False)
    while chunk := file.read(1 << 20):
        md5.update(chunk)
    return {"Content-Length": str(file.tell()), "Content-MD5": b64encode(md5.digest()).decode()}


def keys_below(folder: Address) -> list[str]:
    retrier, store = Retrier(), store_for(folder)
    send = partial(http.send, "GET", headers={}, timeout=retrier.timeout)

    def get(request: Callable[[], Request]) -> tuple[bytes, Mapping[str, str]]:
        response, _ = ask(store, folder, request, send, retrier.timeout)
        with http.translate_errors():
            return response.read(), response.headers

    try:
        return list(store.keys(folder, lambda r: retrier.retry(folder, partial(get, r))))
    except Refused as refusal:
        raise explain_refusal(folder, refusal, "listed") from None


def ask(
    store: Store,
    address: Address,
    make_request: Callable[[], Request],
    send: Callable[[Request], T],
    timeout: float,
) -> T:
    """Make a request and send it. A refusal is final once nothing about the request would change.

    So it is sent again if the refusal tells how to ask better, or if credentials were renewed.
    """
    with http.silence_logs():
        try:
            request = make_request()
        except Refused:  # by a token server, whose key may have been replaced on disk
            store.renew(time.monotonic())
            request = make_request()
        learnt = renewed = False
        while True:
            try:
                return send(request)
            except Refused as refusal:
                if not learnt and store.learn(address, refusal, timeout):
                    learnt, request = True, make_request()
                    continue
                if renewed or refusal.status not in store.denials:
                    raise
                store.renew(time.monotonic())
                renewed, refused, request = True, request, make_request()
                if (request.credentials, request.signer) == (refused.credentials, refused.signer):
                    raise


def explain_refusal(address: Address, refusal: Refused, verb: str) -> Exception:
    if refusal.status in (404, 410) and verb == "read":
        return FileNotFoundError(errno.ENOENT, f"no such object ({refusal})", str(address))
    advice = store_for(address).advice if refusal.status in (400, 401, 403) else ""
    forget_stores()
    cause = f"cannot be {verb}: {str(refusal).rstrip('.')}. {advice}"
    return ShardpipeError(describe(address, None, cause.rstrip()))
