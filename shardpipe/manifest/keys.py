"""Finds samples by their keys in bulk, through a hash that NumPy works out for many at once.

`KeyIndex` holds the one rule for which samples a key names. Lists of keys, joined tars, tables and
`data[key]` all go through it. The hash decides the sides of `Dataset.split`, so it never changes.
"""

import os
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardpipe.arrays import CHUNK, Flags, Ints, ranges
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.manifest.read import Manifest
from shardpipe.manifest.records import read_file
from shardpipe.storage.address import Location, as_path, is_remote, parse_address, safe_repr
from shardpipe.storage.tar import split_name, why_ignored

Hashes = NDArray[np.uint64]
Text = NDArray[np.uint8]
Keys = Location | Iterable[str]  # a text file with one to a line, or the keys themselves

_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
_ROUNDS = np.array([(32, 0xD6E8FEB86659FD93), (29, 0xCF1BBCDCB7A56463)], np.uint64)
_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_DEEPEST = 16  # folders of a key that are compared with another's
_NUMBER = re.compile(r"(0|[1-9][0-9]*)(\.0)?")  # as a spreadsheet or a data frame writes a key


class Keyed(Protocol):
    """Numbered keys: a `Manifest`, or a `KeyList`."""

    def __len__(self) -> int: ...
    def keys(self, samples: Ints) -> list[str]: ...
    def key_bytes(self, start: int, stop: int) -> tuple[Text, Ints]: ...


class KeyList:
    """The keys of shards that have no manifest yet. Those of shard `n` begin at `starts[n]`."""

    def __init__(self, shards: Iterable[Sequence[str]]) -> None:
        parts = list(map(_concatenate, shards))
        self.starts = np.cumsum([0, *(len(ends) for _, ends in parts)])
        self._text = b"".join(text.data for text, _ in parts)
        self._edges = np.concatenate([[0], *(np.diff(e, prepend=0) for _, e in parts)]).cumsum()

    def __len__(self) -> int:
        return len(self._edges) - 1

    def keys(self, samples: Ints) -> list[str]:
        spans = zip(self._edges[samples].tolist(), self._edges[samples + 1].tolist(), strict=True)
        return [self._text[start:end].decode(errors="surrogateescape") for start, end in spans]

    def key_bytes(self, start: int, stop: int) -> tuple[Text, Ints]:
        edges = self._edges[start : stop + 1]
        return np.frombuffer(self._text, np.uint8)[edges[0] : edges[-1]], edges[1:] - edges[0]


class KeyIndex:
    """Samples by key, in eight bytes a sample.

    A leading "./", which `tar -C folder .` writes, is no part of a key on either side. A key that
    no sample has as it is spelt names the one that differs only by leading zeros, which
    spreadsheets drop, or by how its accents are composed, which macOS changes.
    """

    def __init__(self, samples: Keyed) -> None:
        self._samples = samples
        # The low bits of each hash make way for the sample's number, so one sort orders both.
        self._low = np.uint64((1 << len(samples).bit_length()) - 1)
        self._entries = np.empty(len(samples), np.uint64)
        self._widths: set[int] = set()  # of the keys that begin with a zero
        for start in range(0, len(samples), CHUNK):
            text, ends = samples.key_bytes(start, start + CHUNK)
            lengths, padded = np.diff(ends, prepend=0), np.append(text, np.zeros(2, np.uint8))
            dot, slash = (padded[ends - lengths + n] == byte for n, byte in enumerate(b"./"))
            lengths -= 2 * (dot & slash & (lengths > 1))
            self._widths.update(np.unique(lengths[padded[ends - lengths] == ord("0")]).tolist())
            numbers = np.arange(start, start + len(ends), dtype=np.uint64)
            hashes = _hash_text(text, ends, lengths)
            self._entries[start : start + CHUNK] = hashes & ~self._low | numbers
        self._entries.sort()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def example(self) -> str:
        """A key to show in a message."""
        return printable("".join(self._samples.keys(np.arange(min(1, len(self._samples))))))

    @cached_property
    def repeated(self) -> str | None:
        """A key that several samples have."""
        for start in range(0, len(self._entries), CHUNK):
            some = self._entries[start : start + CHUNK + 1]
            seen = set()
            tied = np.flatnonzero(some[1:] ^ some[:-1] <= self._low)
            for key in self._keys_of(some[np.union1d(tied, tied + 1)]):
                if key in seen:
                    return key
                seen.add(key)
        return None

    def find(self, keys: Sequence[str], within: range | None = None) -> tuple[Ints, Ints]:
        """Every match, as an index into `keys` and a sample, of all or of those `within`."""
        keys = [key.removeprefix("./") for key in keys]
        within = range(len(self._samples)) if within is None else within
        indexes, samples = self._find_exactly(keys, within)
        left = np.flatnonzero(np.bincount(indexes, minlength=len(keys)) == 0).tolist()
        others = [(index, other) for index in left for other in self._respell(keys[index])]
        if not others:
            return indexes, samples
        hits, more = self._find_exactly([other for _, other in others], within)
        free = ~np.isin(more, samples)  # a list with both "7" and "007" tells them apart
        meant: dict[int, str] = {}
        for index, other in (others[hit] for hit in hits[free].tolist()):
            if meant.setdefault(index, other) != other:
                either = f'The key "{keys[index]}" may be "{meant[index]}" or "{other}"'
                raise ShardpipeError(printable(f"{either}. Spell it as its sample does."))
        owners = np.array([index for index, _ in others])[hits[free]]
        return np.append(indexes, owners), np.append(samples, more[free])

    def find_misspelt(self, keys: Sequence[str], taken: Flags) -> tuple[str, str] | None:
        """One of some keys that match nothing, and the key of a sample that it may be meant for.

        They differ by folders, capitals, quotes, an extension or further cells on the line.
        Samples that are `taken` do not count.
        """
        wholes = {form: key for key in keys for form in _plain_forms(key)}
        tails = {tail: key for form, key in wholes.items() for tail in _tails(form)}
        names = np.sort(hash_keys([tail for tail in tails if "/" not in tail]))
        for start in range(0, len(self), CHUNK):
            text, ends = self._samples.key_bytes(start, start + CHUNK)
            slashes = np.append(-1, np.flatnonzero(text == ord("/")))
            lengths = ends - 1 - slashes[slashes.searchsorted(ends) - 1]
            lower = np.frombuffer(text.tobytes().lower(), np.uint8)
            hashes = _hash_text(lower, ends, np.minimum(lengths, np.diff(ends, prepend=0)))
            alike = np.flatnonzero(_is_among(hashes, names) & ~taken[start : start + CHUNK])
            for own in self._samples.keys(start + alike):
                forms = _tails(own.removeprefix("./").translate(_LOWER))
                if key := tails.get(forms[0]) or next(filter(None, map(wholes.get, forms)), None):
                    return key, own
        return None

    def _find_exactly(self, keys: Sequence[str], within: range) -> tuple[Ints, Ints]:
        hashes = hash_keys(keys) & ~self._low
        firsts = self._entries.searchsorted(hashes | np.uint64(within.start))
        counts = self._entries.searchsorted(hashes | np.uint64(within.stop)) - firsts
        indexes = np.repeat(np.arange(len(keys)), counts)
        entries = self._entries[ranges(firsts, counts)]
        pairs = zip(indexes.tolist(), self._keys_of(entries), strict=True)
        same = np.array([keys[index] == key for index, key in pairs], np.bool_)
        return indexes[same], (entries[same] & self._low).astype(np.int64)

    def _keys_of(self, entries: Hashes) -> Iterator[str]:
        for start in range(0, len(entries), CHUNK):
            samples = (entries[start : start + CHUNK] & self._low).astype(np.int64)
            yield from (key.removeprefix("./") for key in self._samples.keys(samples))

    def _respell(self, key: str) -> list[str]:
        if number := _NUMBER.fullmatch(key):
            others = {number[1].zfill(width) for width in (0, *self._widths)}
        else:
            others = {unicodedata.normalize("NFC", key), unicodedata.normalize("NFD", key)}
        return sorted(others - {key})


class KeyFilter(NamedTuple):
    """The keys that a manifest or a view is to hold, as `keep` and `exclude` give them."""

    keep: set[str] | None
    exclude: set[str]
    missing_ok: bool = False

    def wants(self, index: KeyIndex) -> Flags:
        """[sample]: whether it stays."""
        return self._replace(missing_ok=True).choose(index)[0]

    def choose(self, index: KeyIndex) -> tuple[Flags, list[str]]:
        """The same, with warnings. A list that cannot be meant as it is spelt is refused."""
        warnings = []

        def mark(keys: set[str]) -> Flags:
            given, flags = sorted(keys), np.zeros(len(index), np.bool_)
            found, samples = index.find(given)
            flags[samples] = True
            unseen = [given[n] for n in np.setdiff1d(np.arange(len(given)), found).tolist()]
            if unseen and not self.missing_ok:
                warnings.append(_check_unseen(index, unseen, flags))
            return flags

        kept = ~mark(self.exclude)
        return kept if self.keep is None else kept & mark(self.keep), warnings


def read_keys(argument: str, keys: Keys) -> set[str]:
    """The keys of a `keep` or `exclude` argument, whose name is for messages."""
    if isinstance(keys, Iterable) and not isinstance(keys, str | bytes | bytearray | os.PathLike):
        return set(map(_check_key, keys))
    path = as_path(argument, keys, "a list of keys, or a text file with one to a line")
    path = parse_address(path) if is_remote(path) else os.path.expanduser(path)
    try:
        text = read_file("list of keys", path).decode("utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ShardpipeError(
            printable(f"The list of keys {path} is not UTF-8. Save it as such, one key a line.")
        )
    # Files that were joined with `cat` have a byte order mark inside.
    return {line.strip() for line in re.split("[\r\n\ufeff]", text)} - {""}


def hash_keys(keys: Sequence[str]) -> Hashes:
    text, ends = _concatenate(keys)
    return _hash_text(text, ends, np.diff(ends, prepend=0))


def key_hashes(manifest: Manifest) -> Iterator[Hashes]:
    """Those of all samples, `CHUNK` at a time."""
    for start in range(0, len(manifest), CHUNK):
        text, ends = manifest.key_bytes(start, start + CHUNK)
        yield _hash_text(text, ends, np.diff(ends, prepend=0))


def hash_mix(hashes: Hashes, words: Ints | int) -> Hashes:
    """The hashes with one more number taken into each."""
    x: Hashes = hashes ^ np.asarray(words).astype(np.uint64)
    for shift, factor in _ROUNDS:
        x ^= x >> shift
        x *= factor
    x ^= x >> np.uint64(32)
    return x


def _check_unseen(index: KeyIndex, unseen: list[str], found: Flags) -> str:
    """A list may be for a larger dataset. But a sample that is to go must not stay by a slip."""
    count = f"{len(unseen):,} listed key(s) match no sample"
    if alike := index.find_misspelt(unseen, found):
        fault = printable('{}, but "{}" resembles the key "{}".'.format(count, *alike))
    elif not found.any():
        fault = f"No listed key matches a sample: {abridge(unseen)}."
    else:
        return f"{count}: {abridge(unseen)}."
    raise ShardpipeError(
        f'{fault} A key is a member\'s path without its extension, such as "{index.example}". If '
        "the list is right, and names samples that are not here, pass missing_ok=True "
        "(--missing-ok)."
    )


def _check_key(key: object) -> str:
    if not isinstance(key, str):
        raise ShardpipeError(f'Keys are strings, such as "000123", not {safe_repr(key)}.')
    return key


def _is_among(hashes: Hashes, wanted: Hashes) -> Flags:
    """Whether each hash is one of `wanted`, which are sorted."""
    if not len(wanted):
        return np.zeros(len(hashes), np.bool_)
    found: Flags = wanted.take(wanted.searchsorted(hashes), mode="clip") == hashes
    return found


def _plain_forms(key: str) -> list[str]:
    line = key.translate(_LOWER).replace("\\", "/")
    cells = {line, *re.split(r"[,;\t|]", line)[:1], *line.split()[:1]}
    paths = [cell.strip(" \t\r\n\"',[]").removeprefix("./") for cell in sorted(cells)]
    named = [path for path in paths if not why_ignored(path)]
    return [*paths, *(split_name(path, dot)[0] for path in named for dot in ("first", "last"))]


def _tails(path: str) -> list[str]:
    """The path, and what is left as its folders go one by one."""
    parts = path.split("/")[-_DEEPEST:]
    return [path, *("/".join(parts[n:]) for n in range(len(parts)))]


def _concatenate(keys: Sequence[str]) -> tuple[Text, Ints]:
    try:
        encoded = [key.encode(errors="surrogateescape") for key in keys]
    except UnicodeEncodeError:  # half a surrogate pair, which JSON can spell and no tar can
        keys = [re.sub("[\ud800-\udc7f\udd00-\udfff]", "?", key) for key in keys]
        return _concatenate(keys)
    ends = np.cumsum(list(map(len, encoded)), dtype=np.int64)
    return np.frombuffer(b"".join(encoded), np.uint8), ends


def _hash_text(text: Text, ends: Ints, lengths: Ints) -> Hashes:
    """Of the keys that end at some places of a text, eight bytes at a time."""
    padded = np.concatenate([text, np.zeros(8, np.uint8)])
    words: Hashes = np.ndarray(len(text) + 1, "<u8", padded, strides=(1,))  # one at every byte
    hashes, starts = hash_mix(np.zeros(len(ends), np.uint64), lengths), ends - lengths
    for done in range(0, int(lengths.max(initial=0)), 8):
        rows = slice(None) if lengths.min() > done else np.flatnonzero(lengths > done)
        masks = _MASKS[np.minimum(lengths[rows] - done, 8)]
        hashes[rows] = hash_mix(hashes[rows], words[starts[rows] + done] & masks)
    return hashes
