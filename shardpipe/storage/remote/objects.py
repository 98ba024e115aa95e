"""An object in a store. Every response is checked for length and version, and a cut is resumed."""

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import BufferedReader, RawIOBase
from itertools import compress
from typing import Any, TypeVar

from urllib3 import BaseHTTPResponse as Response

from shardpipe.errors import ShardpipeError, describe
from shardpipe.storage.address import Address
from shardpipe.storage.remote import http
from shardpipe.storage.remote.http import Refused, Request
from shardpipe.storage.remote.links import find_link, has_link
from shardpipe.storage.remote.requests import ask, explain_refusal
from shardpipe.storage.remote.stores import store_for
from shardpipe.storage.retry import Retrier, TransientError
from shardpipe.storage.shard import REINDEX, Data
from shardpipe.waiting import ThreadPool

BUFFER = 1 << 19  # several photos, since every read of a socket gives up the GIL twice
PROBES_AT_ONCE = 16
MAX_ROUTE_FAILURES = 4  # in a row, before the URL that a redirect led to is given up
MAX_HEAD_START = 60.0  # seconds by which a rank may be ahead of one that borrows its links

T = TypeVar("T")
_turns: dict[str, threading.Lock] = {}


class RemoteObject:
    """A file in a store. The first response fixes its version, and its size if none is given."""

    def __init__(self, address: Address, size: int | None = None) -> None:
        self.address = address
        self.size = size
        self.version = ""  # stays empty if the server names none
        self.seekable = True
        self.first_seen: float | None = None  # these two by the server's clock
        self.modified: float | None = None
        self._route: Request | None = None  # where a redirect or the caller's signer led
        self._route_failures = 0
        self._spent = ""  # the URL of the route that was last given up
        # A link leads to the content that the name had then. Only a shard of a manifest may borrow
        # one, since its size and its members' CRCs are known.
        self._borrow_since = None if size is None else time.time() - MAX_HEAD_START

    def open(self, retrier: Retrier, start: int = 0, stop: int | None = None) -> BufferedReader:
        """Raises `FileNotFoundError` if there is no such object."""
        return BufferedReader(_Download(self, retrier, start, stop), BUFFER)

    def parts(self, retrier: Retrier, spans: Sequence[tuple[int, int]]) -> Iterator[Data]:
        """The bytes from each start to its stop, in order: by one request, and seldom copied."""
        chunk, at = memoryview(b""), spans[0][0]
        with _Download(self, retrier, at, max(at + 1, spans[-1][1])) as download:
            for start, stop in spans:
                pieces = [chunk[max(0, start - at) : stop - at]]
                while at + len(chunk) < stop and (data := download.next_chunk(BUFFER)):
                    chunk, at = memoryview(data), at + len(chunk)
                    pieces.append(chunk[max(0, start - at) : stop - at])
                yield pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def probe(self, retrier: Retrier) -> None:
        """Ask for one byte. A HEAD would not show that Range works, nor pass a signature."""
        if self.first_seen is None:
            with self.open(retrier, 0, 1) as file:
                file.read()

    def replaced(self) -> ShardpipeError:
        cause = (
            "was replaced while it was in use. If its bytes are the same, resume from your last "
            f"state. {REINDEX}"
        )
        return ShardpipeError(describe(self.address, None, cause))

    def _get(self, headers: Mapping[str, str], timeout: float) -> Response:
        """By the known route while that works, and else by asking the store again."""
        if has_link(self.address):
            headers = headers or {"Range": "bytes=0-"}  # a huge file is not served without one
        if tried := self._route:
            with suppress(Refused):  # most likely a signature that has run out
                return self._follow(tried, headers, timeout)
        with _turn(self.address, timeout):
            if (route := self._route) is None or route is tried:
                return self._resolve(headers, timeout)
        with suppress(Refused):  # another thread's route may be good for its range alone
            return self._follow(route, headers, timeout)
        return self._resolve(headers, timeout)

    def _follow(self, route: Request, headers: Mapping[str, str], timeout: float) -> Response:
        try:
            response, _ = http.send("GET", route, headers, timeout)
        except Refused:
            self._spent = route.url
            raise
        except TransientError:
            self._route_failures += 1
            if self._route_failures >= MAX_ROUTE_FAILURES:
                self._route, self._route_failures, self._spent = None, 0, route.url
            raise
        self._route_failures = 0
        return response

    def _resolve(self, headers: Mapping[str, str], timeout: float) -> Response:
        self._route, store = None, store_for(self.address)
        way = self._by_link if has_link(self.address) else self._directly
        request = partial(store.request, "GET", self.address)
        return ask(store, self.address, request, partial(way, headers, timeout), timeout)

    def _directly(self, headers: Mapping[str, str], timeout: float, request: Request) -> Response:
        response, last = http.send("GET", request, headers, timeout)
        if last is not request or callable(self.address.secret):
            self._route = last
        return response

    def _by_link(self, headers: Mapping[str, str], timeout: float, request: Request) -> Response:
        # If a borrowed link has expired, another rank may have got its successor meanwhile.
        for since in self._borrow_since, self._borrow_since, None:
            link, borrowed = find_link(request, timeout, since, self._spent)
            if not borrowed:
                break
            with suppress(Refused, ShardpipeError), ExitStack() as on_failure:
                response = self._follow(link, headers, timeout)
                on_failure.callback(http.release, response)
                self._check(response.headers, _span(response)[1])  # it may lead to an older upload
                on_failure.pop_all()
                self._route = link
                return response
            self._spent = link.url
        self._route = link
        return self._follow(link, headers, timeout)

    def _check(self, headers: Mapping[str, str], size: int | None) -> None:
        version = (headers.get("ETag") or headers.get("Last-Modified", "")).removeprefix("W/")
        if version and self.version and version != self.version:
            raise self.replaced()
        self.size = size if self.size is None else self.size
        if size is not None and size != self.size:
            if self.first_seen is not None:
                raise self.replaced()
            cause = f"has {size:,} bytes, and had {self.size:,} when it was indexed. {REINDEX}"
            raise ShardpipeError(describe(self.address, None, cause))
        self.version = self.version or version
        if self.first_seen is None:
            self.modified = http.parse_date(headers.get("Last-Modified"))
            self.first_seen = http.parse_date(headers.get("Date")) or 0.0


def probe_all(objects: Sequence[RemoteObject]) -> set[RemoteObject]:
    """Probe objects side by side, and return those that are not there."""
    retrier = Retrier()

    def gone(remote: RemoteObject) -> bool:
        try:
            remote.probe(retrier)
        except FileNotFoundError:
            return True
        return False

    with ThreadPool(PROBES_AT_ONCE, "probe") as threads:
        try:
            return set(compress(objects, threads.map(gone, objects)))
        finally:
            retrier.stopped.set()


class _Download(RawIOBase):
    """A range of an object as a file, which goes on from the same byte after a cut."""

    def __init__(
        self, remote: RemoteObject, retrier: Retrier, start: int, stop: int | None
    ) -> None:
        self._remote, self._retrier = remote, retrier
        self._position, self._stop = start, stop
        self._response: Response | None = None
        self._unwanted = 0  # bytes that the response has before the position
        self._retry(self._connect)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view, filled = memoryview(buffer), 0
        while filled < len(view) and self._position != self._stop:
            data = self.next_chunk(len(view) - filled)
            view[filled : filled + len(data)] = data
            filled += len(data)
        return filled

    def next_chunk(self, most: int) -> bytes:
        """What has arrived. It is empty only at the end."""
        return b"" if self._position == self._stop else self._retry(partial(self._receive, most))

    def close(self) -> None:
        self._hang_up()
        super().close()

    def _retry(self, attempt: Callable[[], T]) -> T:
        try:
            return self._retrier.retry(self._remote.address, attempt)
        except Refused as refusal:
            raise explain_refusal(self._remote.address, refusal, "read") from None

    def _connect(self) -> None:
        remote, start, stop = self._remote, self._position, self._stop
        last = "" if stop is None else stop - 1
        asked = {"Range": f"bytes={start}-{last}"} if start or stop is not None else {}
        try:
            self._response = response = remote._get(asked, self._retrier.timeout)
        except Refused as refusal:
            if refusal.status != 416:
                raise
            stated = re.search(r"/([0-9]+)$", refusal.headers.get("Content-Range", ""))
            remote._check({}, int(stated[1]) if stated else start)  # it ends before the range
            self._stop = start
            return
        try:
            first, size = _span(response)
            remote._check(response.headers, size)
            if first > start:
                raise TransientError("the response holds another range than was asked for")
        except BaseException:
            self._hang_up()
            raise
        if asked and response.status != 206:
            remote.seekable = False
        self._unwanted = start - first
        if remote.size is not None:
            self._stop = remote.size if stop is None else max(start, min(stop, remote.size))

    def _receive(self, most: int) -> bytes:
        """At least one more byte, or none at the end of an object of unknown size."""
        if self._response is None:
            self._connect()
        if self._response is None or self._position == self._stop:
            return b""
        most = most if self._stop is None else min(most, self._stop - self._position)
        try:
            with http.translate_errors():
                while self._unwanted and (
                    data := self._response.read1(min(self._unwanted, BUFFER))
                ):
                    self._unwanted -= len(data)
                data = self._response.read1(min(most, BUFFER))
            if not data and (self._stop is not None or self._unwanted):
                raise TransientError("the body was cut short")
        except TransientError:
            self._hang_up()
            raise
        self._position += len(data)
        if not data:
            self._stop = self._position
        return data

    def _hang_up(self) -> None:
        response, self._response = self._response, None
        if response is not None:
            http.release(response)


def _span(response: Response) -> tuple[int, int | None]:
    """The offset at which a response starts, and the size of the whole object if it says."""
    if response.status != 206:
        length = response.headers.get("Content-Length", "")
        return 0, int(length) if length.isdecimal() else None
    stated = response.headers.get("Content-Range", "")
    if not (match := re.fullmatch(r"bytes ([0-9]+)-[0-9]+/(?:([0-9]+)|\*)", stated)):
        raise TransientError("the response does not say which range it holds")
    return int(match[1]), int(match[2]) if match[2] else None


@contextmanager
def _turn(address: Address, timeout: float) -> Iterator[None]:
    """The Hub limits how often it is asked where a file is, so one thread asks for all."""
    lock = _turns.setdefault(address, threading.Lock()) if has_link(address) else None
    held = lock and lock.acquire(timeout=timeout)  # behind a stalled request, go ahead without
    try:
        yield
    finally:
        if lock and held:
            lock.release()


os.register_at_fork(after_in_child=_turns.clear)
