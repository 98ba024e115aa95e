"""The signed links to which the Hub redirects, and how a machine's processes share them.

The Hub limits how often it is asked for a link, and every rank reads every shard. So each link is
kept in a file that only this user can read, under a digest of the request, token included.
"""

import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

from shardpipe.errors import ShardpipeError
from shardpipe.storage.address import Address
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.files import locked, make_private, open_for_locking
from shardpipe.storage.remote import http
from shardpipe.storage.remote.http import Request

LIFETIME = 3600.0  # seconds for which the Hub signs a link


def has_link(address: Address) -> bool:
    """Whether a file is on the Hub, by its hf:// name or by the URL that a browser shows."""
    return address.scheme == "hf" or (address.is_web and _resolves(address))


def find_link(
    request: Request, timeout: float, since: float | None, spent: str
) -> tuple[Request, bool]:
    """The link for a request to the Hub, and whether it was borrowed rather than asked for.

    A link is borrowed if it was resolved after `since`, and is not the `spent` one.
    """
    with _locked_file(request, timeout) as file:
        if file and since is not None:
            url = _read(file, max(since, time.time() - LIFETIME))
            if url and url != spent:
                own = http.same_origin(url, request.url)
                return Request(url, request.credentials if own else {}), True
        # With no Range, or the link would be signed for that range alone.
        response, link = http.send("GET", request, {}, timeout, follows=_resolves)
        http.release(response)
        if file and link is not request:
            _write(file, link.url)
        return link, False


def _resolves(url: str) -> bool:
    """Whether a URL asks for a link, as after a mirror's or a renamed repository's redirect."""
    parts = urlsplit(url)
    asks = re.match(r"(/[^/]+){1,3}/resolve/", parts.path)
    return bool(asks) and parts.query in ("", "download=true", "download=1")


def _read(file: BinaryIO, since: float) -> str:
    with suppress(OSError, ValueError, TypeError):  # empty, or cut short by a full disk
        resolved, url = json.load(file)
        if resolved >= since:
            return str(url)
    return ""


def _write(file: BinaryIO, url: str) -> None:
    with suppress(OSError):
        file.truncate(0)
        file.seek(0)
        file.write(json.dumps([time.time(), url]).encode())


@contextmanager
def _locked_file(request: Request, timeout: float) -> Iterator[BinaryIO | None]:
    """None if no folder can be written, or behind a process whose request has stalled."""
    name = hashlib.sha256(json.dumps([request.url, dict(request.credentials)]).encode()).hexdigest()
    with ExitStack() as stack:
        file = None
        with suppress(OSError):
            descriptor = stack.enter_context(open_for_locking(_folder() / name))
            stack.enter_context(locked(descriptor, timeout=timeout))
            file = stack.enter_context(open(descriptor, "r+b", buffering=0, closefd=False))
        yield file


def _folder() -> Path:
    name = f"shardpipe-links-{os.getuid()}"  # several users may share the temporary folder
    try:
        folder = Cache().folder(name)
    except ShardpipeError:
        make_private(folder := Path(tempfile.gettempdir(), name))
    _sweep(folder)
    return folder


@cache
def _sweep(folder: Path) -> None:
    """Remove expired links, once in a process."""
    for path in folder.iterdir():
        with suppress(OSError):
            if path.stat().st_mtime < time.time() - LIFETIME:
                path.unlink()
