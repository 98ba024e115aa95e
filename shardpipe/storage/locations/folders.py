"""The shards that a folder or a glob stands for, on a disk or in a store, and what is missing."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatch
from itertools import filterfalse
from typing import NamedTuple
from urllib.parse import urlsplit

from shardpipe.errors import ShardpipeError, abridge, printable, warn
from shardpipe.storage.address import Address
from shardpipe.storage.compression import STREAM_ERRORS, decompress_shard
from shardpipe.storage.filetypes import HEAD_BYTES, SHARD_SUFFIXES, identify, with_advice
from shardpipe.storage.sequential import look_up_all

MAX_VAIN_LOOKS = 20  # into files with one suffix: a folder may hold a million loose images
UNWRITTEN = ".unwritten"  # after the name of a tar that stands for all that a Writer still owes

_TAR = f"(?P<tar>[^./][^/]*({'|'.join(map(re.escape, SHARD_SUFFIXES))}))"
# What stands in the place of a tar that is not there, by the names that tools give it.
_STAND_INS = {
    "an unfinished download": re.compile(
        rf"{_TAR}(_?(\..*)?\.(part|partial|filepart|crdownload|download|incomplete|tmp|gstmp)"
        r"|\.[0-9a-f]{8})",
        re.I,
    ),
    "an unfinished copy": re.compile(rf"\.{_TAR}\.\w{{6}}", re.I),  # rsync's
    "the mark of a Writer that has not finished": re.compile(_TAR + re.escape(UNWRITTEN)),
    "a piece of a tar": re.compile(rf"{_TAR}[._-](part[._-]?)?(a[a-z]|\d+)", re.I),
    "in a compression that is not read": re.compile(rf"{_TAR}\.(lz4|lz|lzma|lzo|br|z)", re.I),
}
# Whatever tars these hold are copies, or were thrown away.
_SYSTEM_FOLDER = re.compile(r"\.git|\.snapshots?|\.zfs|\.Trash.*|lost\+found")
_WILDCARDS = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_HUB_KINDS = ("datasets", "models", "spaces", "buckets")


class FoundShards(NamedTuple):
    """What one location stands for."""

    shards: list[str]
    missing: dict[str, str]  # what evidently belongs with them and cannot be read, and what it is


def find_on_disk(path: str) -> FoundShards:
    if os.path.isdir(path):
        search = _FolderSearch(path)
        found, missing, passed = search.shards, search.missing, search.passed
        missing |= _find_stand_ins(search.doubtful, found, lambda _: True)
        nothing = f"The folder {path} holds no tar file."
    elif glob.has_magic(path) and not os.path.exists(path):
        search, matches = None, sorted(glob.glob(path, recursive=True))
        found, passed = list(filter(os.path.isfile, matches)), []
        missing = {name: "a broken link" for name in matches if not os.path.exists(name)}
        if "**" not in path:  # which matches what is in the folders too
            passed = [f"{name} (a folder of tars)" for name in matches if _holds_shards(name)]
        folder, pattern = os.path.split(path)
        near = (os.path.join(folder, f"{dot}{pattern}?*") for dot in ("", "."))
        others = {name for wider in near for name in glob.glob(wider, recursive=True)} - {*found}
        missing |= _find_stand_ins(
            others, found, lambda tar: fnmatch(os.path.basename(tar), pattern)
        )
        nothing = f"No file matches {path}."
    else:
        return FoundShards([os.path.abspath(path)], {})
    if not found:
        passed += [f"{name} ({what})" for name, what in missing.items()]
        hint = f" Passed over: {abridge(passed)}." if passed else search.hint() if search else ""
        raise ShardpipeError(printable(nothing + hint))
    if passed:
        warn(
            f"Left out of {printable(path)}: {abridge(passed)}. Only the other {len(found):,} "
            "shard(s) are used. A tar that is named by its path is read whatever its suffix."
        )
    missing = {os.path.abspath(name): what for name, what in missing.items()}
    return FoundShards(sorted(map(os.path.abspath, found)), missing)


def find_in_store(url: Address, suffixes: tuple[str, ...], alone: bool) -> FoundShards:
    """A name with no shard's suffix may be a folder, which is worth a request if it is `alone`."""
    is_glob = "*" in urlsplit(url).path if url.is_web else glob.has_magic(url.key)
    if url.scheme == "pipe" or (url.is_web and not is_glob and not url.endswith("/")):
        return FoundShards([url], {})
    if is_glob:
        folder = re.split(r"[*?[]", url)[0].rpartition("/")[0]
        pattern = re.compile(re.sub(r"\*\*/?|\[!?[^]]+\]|.", _translate, url, flags=re.S))
        if (found := _among(_below(folder, url), pattern.fullmatch)).shards:
            return found
        raise ShardpipeError(f"No object matches {printable(url)}.")
    last = url.key.rpartition("/")[2]
    repository = url.scheme == "hf" and url.key.count("/") <= (url.root in _HUB_KINDS)
    blob = None
    if last and not repository:
        if last.lower().endswith(suffixes) or not alone:
            return FoundShards([url], {})
        if (blob := look_up_all([url])[0]) and blob[0]:  # an empty one may stand for a folder
            return FoundShards([url], {})
    if (found := _among(_below(url, url), lambda name: name.lower().endswith(suffixes))).shards:
        return found
    if blob:
        return FoundShards([url], {})
    raise ShardpipeError(f"{printable(url)} is no shard, and no folder that holds a tar file.")


def _find_stand_ins(
    others: Iterable[str], shards: Iterable[str], is_wanted: Callable[[str], object]
) -> dict[str, str]:
    """Those of the other paths or URLs that stand in the place of a tar which would be a shard."""
    missing: dict[str, str] = {}
    present = set(shards)
    for other in sorted(others):
        folder, slash, name = other.rpartition("/")
        for what, pattern in _STAND_INS.items():
            tar = folder + slash + match["tar"] if (match := pattern.fullmatch(name)) else None
            if tar and tar not in present and is_wanted(tar):
                missing.setdefault(other, what)
    return missing


class _FolderSearch:
    """A walk through a folder. It follows links, but not in circles."""

    def __init__(self, root: str) -> None:
        self.shards: list[str] = []
        self.missing: dict[str, str] = {}  # as in `FoundShards`
        self.doubtful: list[str] = []  # named like what stands in a tar's place
        self.passed: list[str] = []  # what may have been put aside on purpose, as "name (why)"
        self._root = root
        self._others: Counter[str] = Counter()  # files that are no shards, by suffix
        self._walk(root, frozenset())

    def hint(self) -> str:
        """For a folder with no shard: what it holds instead."""
        for suffix, count in self._others.most_common():
            if what := identify(name=suffix):
                if what.kind == "picture":
                    break
                return f" It holds {count:,} *{suffix}, each {with_advice(what)}."
        return " `shardpipe pack` writes shards from loose pictures."

    def _walk(self, folder: str, above: frozenset[str]) -> None:
        if (real := os.path.realpath(folder)) in above:
            return
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            if not above:
                cause = f"Cannot list the folder {folder}: {error.strerror}."
                raise ShardpipeError(printable(cause)) from None
            if not _SYSTEM_FOLDER.fullmatch(os.path.basename(folder)):
                self.missing[folder] = f"a folder that cannot be listed: {error.strerror}"
            return
        for entry in entries:
            name = entry.name.lower()
            hidden, named = name.startswith("."), name.endswith(SHARD_SUFFIXES)
            if entry.is_symlink() and not os.path.exists(entry):
                if not hidden and (named or "." not in name):  # as to a folder that is not mounted
                    self.missing[entry.path] = "a broken link"
            elif not named and any(pattern.fullmatch(name) for pattern in _STAND_INS.values()):
                self.doubtful.append(entry.path)
            elif entry.is_dir():
                if not hidden:
                    self._walk(entry.path, above | {real})
                elif not _SYSTEM_FOLDER.fullmatch(entry.name) and _holds_shards(entry.path):
                    self._pass_over(entry.path, "a hidden folder")
            elif not entry.is_file():
                if named:
                    self.missing[entry.path] = "not a regular file"
            elif named and not hidden:
                self.shards.append(entry.path)
            elif not name.startswith("._"):  # macOS writes one beside every file
                self._look_at(entry.path, name)

    def _look_at(self, path: str, name: str) -> None:
        suffix = re.sub(r"-\d+-of-\d+$", "", os.path.splitext(name)[1])
        if suffix in (".zip", ".7z", ".rar"):
            self._pass_over(path, "an archive of another kind")
        elif (not suffix or self._others[suffix] < MAX_VAIN_LOOKS) and _is_tar(path):
            why = "hidden" if name.startswith(".") else "a tar without a tar's suffix"
            self._pass_over(path, why)
        else:
            self._others[suffix] += 1

    def _pass_over(self, path: str, why: str) -> None:
        self.passed.append(f"{os.path.relpath(path, self._root)} ({why})")


def _holds_shards(folder: str) -> bool:
    names = (name for _, _, names in os.walk(folder) for name in names)
    return any(name.lower().endswith(SHARD_SUFFIXES) for name in names)


def _is_tar(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            what = identify(decompress_shard(file)[0].read(HEAD_BYTES))
            return what is not None and what.kind == "tar"
    except STREAM_ERRORS:
        return False


def _among(names: list[str], is_wanted: Callable[[str], object]) -> FoundShards:
    shards = list(filter(is_wanted, names))
    return FoundShards(shards, _find_stand_ins(filterfalse(is_wanted, names), shards, is_wanted))


def _below(folder: str, url: Address) -> list[str]:
    from shardpipe.storage.remote.requests import keys_below

    keys = keys_below(Address.of(folder.rstrip("/") + "/", url.secret))
    return [
        Address.of(f"{url.scheme}://{url.root}/{key}", url.secret)
        for key in sorted(keys)
        # Neither a folder's marker nor, as on a disk, a hidden file such as macOS's ._x.tar.
        if key.rpartition("/")[2][:1] not in ("", ".")
    ]


def _translate(token: re.Match[str]) -> str:
    text = token[0]
    if len(text) > 2 and text.startswith("["):
        return text.replace("[!", "[^", 1)
    return _WILDCARDS.get(text, re.escape(text))
