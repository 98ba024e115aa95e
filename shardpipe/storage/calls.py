"""Requests to a store as a whole: making one, explaining its refusal, writing and listing."""

import errno
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import BinaryIO

from urllib3 import BaseHTTPResponse as Response

from shardpipe.errors import ShardpipeError, describe
from shardpipe.storage import wire
from shardpipe.storage.address import Address
from shardpipe.storage.retry import Effort
from shardpipe.storage.stores import forget_stores, store_for
from shardpipe.storage.wire import Refused, Request


def upload(files: Mapping[Address, Path]) -> None:
    """Write files to one store, in order."""
    effort, address = Effort(), list(files)[-1]

    def put(file: BinaryIO) -> None:
        length = {"Content-Length": str(os.fstat(file.fileno()).st_size)}
        request = partial(store_for(address).request, "PUT", address)
        wire.release(ask(address, "PUT", request, length, 6 * effort.timeout, file)[0])

    try:
        with wire.discreetly():
            committed = store_for(address).commit(files)
        if not committed:
            for address, path in files.items():
                with path.open("rb") as file:
                    effort.persist(address, partial(put, file))
    except Refused as refusal:
        raise explained(address, refusal, "written") from None


def keys_below(folder: Address) -> list[str]:
    effort = Effort()

    def get(request: Callable[[], Request]) -> tuple[bytes, Mapping[str, str]]:
        response, _, _ = ask(folder, "GET", request, {}, effort.timeout)
        with wire.translated():
            return response.read(), response.headers

    try:
        keys = store_for(folder).keys(folder, lambda r: effort.persist(folder, partial(get, r)))
        return list(keys)
    except Refused as refusal:
        raise explained(folder, refusal, "listed") from None


def ask(
    address: Address,
    method: str,
    make_request: Callable[[], Request],
    headers: Mapping[str, str],
    timeout: float,
    body: BinaryIO | None = None,
) -> tuple[Response, Request, Request]:
    """The response, the request as the store made it, and the one that redirects led to."""

    def attempt() -> tuple[Response, Request, Request]:
        with wire.discreetly():
            first = make_request()
        response, last = wire.send(method, first, headers, timeout, body)
        return response, first, last

    try:
        return attempt()
    except Refused as refusal:
        if not store_for(address).learn(address, refusal):
            raise
    return attempt()


def explained(address: Address, refusal: Refused, verb: str) -> Exception:
    if refusal.status in (404, 410) and verb == "read":
        return FileNotFoundError(errno.ENOENT, f"no such object ({refusal})", str(address))
    advice = store_for(address).advice if refusal.status in (400, 401, 403) else ""
    forget_stores()
    cause = f"cannot be {verb}: {str(refusal).rstrip('.')}. {advice}"
    return ShardpipeError(describe(address, None, cause.rstrip()))
