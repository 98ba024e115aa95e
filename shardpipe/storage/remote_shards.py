"""The remote shards of a run, read many neighbouring members at a time."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from shardpipe.errors import ShardpipeError, abridge, describe
from shardpipe.storage.address import is_remote, parse_address
from shardpipe.storage.cache.folder import Cache
from shardpipe.storage.cache.ranges import RangeCache
from shardpipe.storage.remote.objects import RemoteObject, probe_all
from shardpipe.storage.retry import Retrier
from shardpipe.storage.sequential import command_of
from shardpipe.storage.shard import REINDEX, Data, Extent, Piece, Shard, read_in_pieces
from shardpipe.storage.unpacked import UnpackedShards, quota_for

MAX_PROBES = 16  # of one host's shards, at the start; every other is checked when it is read
TRIES = 2  # what fails its check once may have been damaged on the way


class RemoteShards:
    """A stream's shards in stores. Making one checks them, and reserves disk for any copies.

    `shards` may include local ones, so that one reservation, `unpacked`, serves them too. Those
    that are `retired` need not exist any more.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        cache: Cache,
        retired: Container[Shard] = (),
    ) -> None:
        self._retired = retired
        # One with neither size nor digest was missing when it was indexed, and was left out.
        remote = [s for s in shards if is_remote(s.url) and (s.size or s.digest)]
        self.shards = list(dict.fromkeys(remote))
        self._objects = {s.url: RemoteObject(parse_address(s.url), s.size or None) for s in remote}
        self._started: dict[str, float] = {}  # by each host's own clock
        hosts = defaultdict(list)
        for shard in remote:
            place = self._objects[shard.url].address
            if place.scheme == "pipe":
                command_of(place)
            else:
                hosts[place.root].append(shard)

        self._copies = {shard.url: shard for shard in remote if shard.digest}
        for host, group in hosts.items():
            probed = self._probe(group[:: -(-len(group) // MAX_PROBES)])
            self._started[host] = max((own.first_seen or 0 for own in probed.values()), default=0)
            if not all(source.seekable for source in probed.values()):
                plain = [shard for shard in group if not shard.digest]
                quota_for(sum(shard.size for shard in plain), cache)
                for shard, source in self._probe(plain).items():
                    copy = shard._replace(unpacked_size=shard.size, digest=_key(source))
                    self._copies[shard.url] = copy

        copies = (self._copies.get(shard.url, shard) for shard in shards)
        self.unpacked = UnpackedShards.reserve(copies, cache)
        self.cache: RangeCache | None = None
        if cache.keeps_ranges:
            reserved = self.unpacked and self.unpacked.quota
            self.cache = RangeCache(reserved or cache.quota())

    @property
    def shared(self) -> bool:
        """Whether what one process fetches serves the others."""
        return bool(self.cache) or len(self._copies) == len(self._objects)

    def read(
        self, extents: Sequence[Extent], wanted: Container[Extent], retrier: Retrier
    ) -> Iterator[tuple[Extent, Data]]:
        """Members of one shard, in order of offset, each once. They are asked for as one range.

        Yields those of `wanted` that are sound; the others only go to the disk cache. A shard that
        is out of reach or has been replaced raises `ShardpipeError`.
        """
        url = extents[0].shard.url
        source = self._objects[url]
        fetch = partial(self._fetch, source, retrier)
        with _reporting_absence(url):
            if url in self._copies:
                needed = [extent for extent in extents if extent in wanted]
                found = self._from_copy(source, needed, retrier)
                if len(found) < len(needed):  # the copy was at fault, perhaps, and is made again
                    found = self._from_copy(source, needed, retrier)
                yield from found.items()
            elif self.cache:
                source.probe(retrier)  # for its version
                yield from self.cache.read(_key(source), extents, wanted, fetch).items()
            else:
                yield from ((extent, data) for extent, data in fetch(extents) if extent in wanted)

    def pieces(
        self, extents: Sequence[Extent], wanted: Container[Extent], retrier: Retrier
    ) -> Iterator[Piece]:
        """As `read`, with no wait for a whole member. So a damaged one may be passed on too."""
        url = extents[0].shard.url
        if self.cache or url in self._copies:
            yield from ((extent, 0, data) for extent, data in self.read(extents, wanted, retrier))
            return
        source = self._objects[url]
        with _reporting_absence(url):
            for _ in range(TRIES):
                if not (
                    extents := (yield from read_in_pieces(extents, partial(source.parts, retrier)))
                ):
                    return
        self._check_age(source)

    def _fetch(
        self, source: RemoteObject, retrier: Retrier, extents: Sequence[Extent]
    ) -> Iterator[tuple[Extent, Data]]:
        for _ in range(TRIES):
            failed = []
            parts = source.parts(retrier, [(extent.offset, extent.end) for extent in extents])
            for extent, data in zip(extents, parts, strict=True):
                if extent.matches(data):
                    yield extent, data
                else:
                    failed.append(extent)
            if not (extents := failed):
                return
        self._check_age(source)

    def _from_copy(
        self, source: RemoteObject, extents: Sequence[Extent], retrier: Retrier
    ) -> dict[Extent, bytes]:
        assert self.unpacked
        shard, found = self._copies[source.address], {}
        descriptor = self.unpacked.open(shard, retrier, source)
        try:
            for extent in extents:
                if extent.matches(data := os.pread(descriptor, extent.size, extent.offset)):
                    found[extent] = data
        finally:
            os.close(descriptor)
        if len(found) < len(extents):
            self.unpacked.discard(shard)
            self._check_age(source)
        return found

    def _check_age(self, source: RemoteObject) -> None:
        """Wrong bytes are no mere damage if the object is younger than the run."""
        started = self._started.get(source.address.root)
        if started and (source.modified or 0) > started:
            raise source.replaced()

    def _probe(self, shards: Iterable[Shard]) -> dict[Shard, RemoteObject]:
        """Those that are there."""
        sources = {shard: self._objects[shard.url] for shard in shards}
        absent = {source.address for source in probe_all(list(sources.values()))}
        if gone := sorted(s.url for s in sources if s.url in absent and s not in self._retired):
            cause = f"cannot be opened: no such object (HTTP 404). {REINDEX}"
            raise ShardpipeError(describe(abridge(gone), None, cause))
        return {shard: source for shard, source in sources.items() if shard.url not in absent}


def _key(source: RemoteObject) -> str:
    facts = json.dumps([source.address, source.size, source.version])
    return hashlib.sha256(facts.encode()).hexdigest()[:32]


@contextmanager
def _reporting_absence(url: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot open this shard: {error.strerror}. {REINDEX}"
        raise ShardpipeError(describe(url, None, cause)) from None
