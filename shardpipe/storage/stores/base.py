"""What a store must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from xml.etree import ElementTree

from shardpipe.storage.address import Address
from shardpipe.storage.wire import Refused, Request

# Sends the request that its argument makes, with retries, and returns the body and the headers.
Fetch = Callable[[Callable[[], Request]], tuple[bytes, Mapping[str, str]]]


class Store(ABC):
    """Methods raise `Passing` or `Refused`, and may be called from many threads at once."""

    advice: str  # for whoever was refused: where credentials come from

    @abstractmethod
    def request(self, method: str, address: Address) -> Request: ...

    @abstractmethod
    def keys(self, folder: Address, fetch: Fetch) -> Iterator[str]:
        """The key of every object below a folder, whose own key is empty or ends in a slash."""

    def learn(self, address: Address, refusal: Refused) -> bool:
        """Whether a refusal has told how to ask better."""
        return False

    def commit(self, files: Mapping[Address, Path]) -> bool:
        """Write files in a way of the store's own, or return False to have each sent by PUT."""
        return False


def paged_keys(fetch: Fetch, page: Callable[[str], Request], key: str, token: str) -> Iterator[str]:
    """An XML listing. `page` asks for what follows a token; `key` and `token` find the elements."""
    after = ""

    def request() -> Request:
        return page(after)

    while True:
        try:
            listing = ElementTree.fromstring(fetch(request)[0])
        except ElementTree.ParseError:
            raise Refused("its listing is not XML") from None
        yield from (element.text or "" for element in listing.iterfind(key))
        if not (after := listing.findtext(token) or ""):
            return
