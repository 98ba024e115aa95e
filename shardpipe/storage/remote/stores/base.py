"""What a store must do."""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from xml.etree import ElementTree

from shardpipe.storage.address import Address
from shardpipe.storage.remote.http import Refused, Request

# Sends the request that its argument makes, with retries, and returns the body and the headers.
Fetch = Callable[[Callable[[], Request]], tuple[bytes, Mapping[str, str]]]


class Store(ABC):
    """A provider of remote files: how to ask it for one, and how to list them.

    Methods raise `TransientError` or `Refused`, and may be called from many threads at once.
    """

    advice: str  # for whoever was refused: where credentials come from
    denials: tuple[int, ...] = (400, 401, 403)  # statuses that newer credentials may mend
    max_upload: float = math.inf  # bytes, since a file is written in one request

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._renewed = -math.inf

    @abstractmethod
    def request(self, method: str, address: Address) -> Request: ...

    @abstractmethod
    def keys(self, folder: Address, fetch: Fetch) -> Iterator[str]:
        """The key of every object below a folder, whose own key is empty or ends in a slash."""

    def learn(self, address: Address, refusal: Refused, timeout: float) -> bool:
        """Whether a refusal has told how to ask better."""
        return False

    def renew(self, refused_at: float) -> None:
        """Have credentials read again, once for all the threads that were refused together."""
        with self._lock:
            if self._renewed <= refused_at:
                self._renewed = time.monotonic()
                self._forget()

    @abstractmethod
    def _forget(self) -> None:
        """Drop the credentials in hand. The lock is held."""

    def commit(self, files: Mapping[Address, Path]) -> bool:
        """Write files in a way of the store's own, or return False to have each sent by PUT."""
        return False


def list_s3_keys(fetch: Fetch, page: Callable[[str], Request]) -> Iterator[str]:
    """The keys of a listing in S3's format."""
    keys = list_pages(fetch, page, "{*}Contents/{*}Key", "{*}NextContinuationToken")
    return (key.text or "" for key in keys)


def list_pages(
    fetch: Fetch, page: Callable[[str], Request], entry: str, token: str
) -> Iterator[ElementTree.Element]:
    """An XML listing. `page` asks for what follows a token; `entry` and `token` find elements."""
    after = ""

    def request() -> Request:
        return page(after)

    while True:
        try:
            listing = ElementTree.fromstring(fetch(request)[0])
        except ElementTree.ParseError:
            raise Refused("its listing is not XML") from None
        yield from listing.iterfind(entry)
        if not (after := listing.findtext(token) or ""):
            return
