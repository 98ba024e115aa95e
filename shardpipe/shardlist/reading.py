"""URLs to undecoded samples, as `wds.tarfile_to_samples()`, but with no silent loss."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, Literal

from shardpipe.errors import ShardpipeError, describe, log, one_of
from shardpipe.job import Sample
from shardpipe.storage.address import Address, is_remote, parse_address, redact
from shardpipe.storage.compression import MAX_MEMBER_BYTES, STREAM_ERRORS, decompress_shard
from shardpipe.storage.sequential import open_sequential
from shardpipe.storage.tar import TarEntry, TarError, TarWalk, split_name, why_ignored

MAX_BARREN_SHARDS = 100  # in a row with no sample, so that an endless source cannot spin

Items = Iterable[Mapping[str, Any]]


def read_shards(
    *, on_error: Literal["raise", "skip"] = "raise"
) -> Callable[[Items], Iterator[Sample]]:
    """Return a webdataset stage that reads each shard from end to end, and yields its samples.

    It replaces `wds.tarfile_to_samples()`, which can mistake a truncated tar for a complete one.
    Shards may be local or remote, plain or compressed, and an interrupted download is resumed.

    ```python
    wds.DataPipeline(ShardList("train-{000..511}.tar"), read_shards(), wds.decode("rgb8"))
    ```

    The stage takes items like `{"url": ...}`. A sample has `__key__`, `__url__` and the bytes of
    each member under its extension. An item's `"bucket"` becomes `__bucket__`, since webdataset
    would take a plain name for a member to decode. Hidden and system files are ignored.

    Args:
        on_error: "raise" stops at damage with a `ShardpipeError`. "skip" logs it, and continues
            with the next shard or sample.

    Damage is a truncated or corrupt shard, a sample whose members are not adjacent, or a member
    that appears twice, is a link, is sparse or is over 1 GiB. A missing shard, a store that refuses
    or stays down, and 100 shards in a row without a sample are always errors.
    """
    one_of("on_error", on_error, "raise", "skip")
    return partial(_read_all, skip=on_error == "skip")


class DealtURL(str):
    """A shard's URL that also says who reads it, since webdataset carries only the URL along."""

    place: str  # as storage names the shard: a path, or an `Address`, which shows no secret
    visit: int  # who reads it and in which pass, as a seed for later stages
    endless: bool  # whether more passes follow, as in training

    @classmethod
    def of(cls, text: str, location: str, visit: int, endless: bool) -> "DealtURL":
        url = cls(text)
        url.place, url.visit, url.endless = location, visit, endless
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)  # so that no checkpoint depends on this class


def with_secret(location: str) -> str:
    """With the signature, password or command that any other reader needs to open it."""
    if not isinstance(location, Address) or not isinstance(location.secret, str):
        return location
    return f"pipe:{location.secret}" if location.scheme == "pipe" else location.secret


def _location_of(url: str) -> str:
    """What to open. Only a `ShardList` can say that a command is allowed to run."""
    if isinstance(url, DealtURL):
        return url.place
    return parse_address(url) if is_remote(url) else url


def _without_secret(url: str) -> str:
    """The URL for samples, which end up in batches and logs."""
    name = str(_location_of(url))
    if isinstance(url, DealtURL):
        return DealtURL.of(name, url.place, url.visit, url.endless)
    return name


def _read_all(items: Items, skip: bool) -> Iterator[Sample]:
    barren = 0
    for item in items:
        if not isinstance(item, Mapping) or not isinstance(item.get("url"), str):
            raise ShardpipeError(
                f'read_shards takes items like {{"url": "a.tar"}}, not {redact(repr(item)):.80}. '
                "Put it right after a ShardList."
            )
        url, bucket = _without_secret(item["url"]), item.get("bucket")
        barren += 1
        for sample in _read_shard(_location_of(item["url"]), url, skip):
            barren = 0
            yield sample if bucket is None else {**sample, "__bucket__": bucket}
        if barren >= MAX_BARREN_SHARDS:
            cause = f"the last of {barren} shards in a row that gave no sample. Check the source."
            raise ShardpipeError(describe(url, None, cause))


def _read_shard(location: str, url: str, skip: bool) -> Iterator[Sample]:
    where, compression = "", None
    try:
        with open_sequential(location) as whole:
            stream, compression = decompress_shard(whole.file)
            for sample in _read_samples(url, TarWalk(stream), skip):
                where = f' (last whole sample: "{sample["__key__"]}")'
                yield sample
        return
    except FileNotFoundError:  # more likely a typing slip or a lost mount than one bad shard
        raise ShardpipeError(describe(url, None, "no such file.")) from None
    except TarError as error:
        cause = str(error)
    except EOFError:
        cause = f"the {compression} stream is cut short"
    except STREAM_ERRORS as error:
        cause = f"cannot be read: {getattr(error, 'strerror', None) or error}"
    _raise_or_log(describe(url, None, f"{cause}{where}."), skip)


def _read_samples(url: str, tar: TarWalk, skip: bool) -> Iterator[Sample]:
    """A sample is yielded once the next header, or the end marker, shows that it is whole."""
    seen: dict[str, frozenset[str]] = {}  # the extensions that each key last had
    for key, members in groupby(_list_members(tar), lambda member: member[0]):
        contents: dict[str, bytes] = {}
        sound = True
        for _, extension, entry in members:
            is_repeated = extension in contents
            if cause := "appears twice in the tar" if is_repeated else _why_unreadable(entry):
                _raise_or_log(describe(url, key, f".{extension}: {cause}."), skip)
                sound = False
            else:
                contents[extension] = tar.read(entry.size)
        if sound and key in seen and seen[key].isdisjoint(contents):
            cause = (
                "its members are not neighbours, so it would come in pieces. Repack with tar "
                "--sort=name, or use TrainStream, which joins them."
            )
            _raise_or_log(describe(url, key, cause), skip)
        elif sound:
            seen[key] = frozenset(contents)
            yield {"__key__": key, "__url__": url, **contents}


def _list_members(tar: TarWalk) -> Iterator[tuple[str, str, TarEntry]]:
    for entry in tar:
        if entry.kind not in ("folder", "special") and not why_ignored(entry.name):
            yield *split_name(entry.name, "first"), entry


def _why_unreadable(entry: TarEntry) -> str | None:
    if entry.kind in ("hardlink", "symlink"):
        return "is a link, which only an index can follow (use TrainStream)"
    if entry.kind == "sparse":
        return "is stored as a sparse file (repack without that option)"
    if entry.size > MAX_MEMBER_BYTES:
        return f"{entry.size:,} bytes is past the limit of {MAX_MEMBER_BYTES:,}"
    return None


def _raise_or_log(failure: str, skip: bool) -> None:
    if not skip:
        raise ShardpipeError(f'{failure} Use read_shards(on_error="skip") to go on past it.')
    log.warning(f"shardpipe skipped {failure}")
