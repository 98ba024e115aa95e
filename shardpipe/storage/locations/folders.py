"""The shards that a folder or a glob on a disk stands for, and what looks like one but is not."""

import glob
import os
import re
from collections import Counter
from collections.abc import Sequence

from shardpipe.errors import ShardpipeError, abridge, printable, warn
from shardpipe.storage.compression import STREAM_ERRORS, unpacking
from shardpipe.storage.filetypes import HEAD_BYTES, identify, with_advice
from shardpipe.storage.filetypes import SHARD_SUFFIXES as SHARD_SUFFIXES
from shardpipe.storage.locations.json_lists import TIMM_NAME, splits_listed_in

MAX_VAIN_LOOKS = 20  # into files with one suffix: a folder may hold a million loose pictures

_UNFINISHED = re.compile(r"\.t(ar|gz)\b.*\.(part|partial|crdownload|download|incomplete|tmp)$")
_PIECE = re.compile(r"\.t(ar|gz)\b.*[._-](part[._-]?)?(a[a-z]|\d+)$")
_ARCHIVE = re.compile(r"\.(zip|7z|rar|tar\.(lz4|lz|lzma|lzo|br|z))$")
# Whatever tars these hold are copies, or were thrown away.
_SYSTEM_FOLDER = re.compile(r"\.git|\.snapshots?|\.zfs|\.Trash.*|lost\+found")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:mini)?(train|val|eval|test|dev|hold|held)"
    r"(?:ing|id|idation|idate|uation|[-_]?out)?(?:set|data|split)?s?(?![a-z])"
)


def found_on_disk(path: str) -> list[str]:
    if os.path.isdir(path):
        search = _Search(path)
        found, passed = search.shards, search.passed
        if not found:
            raise ShardpipeError(printable(f"The folder {path} holds no tar file. {search.hint()}"))
    elif glob.has_magic(path) and not os.path.exists(path):
        matches = sorted(glob.glob(path, recursive=True))
        found = list(filter(os.path.isfile, matches))
        passed = [f"{name} (a broken link)" for name in matches if not os.path.exists(name)]
        if "**" not in path:  # which matches what is in the folders too
            passed += [f"{name} (a folder of tars)" for name in matches if _holds_shards(name)]
        if not found:
            hint = f" Passed over: {abridge(passed)}." if passed else ""
            raise ShardpipeError(f"No file matches {printable(path)}.{hint}")
    else:
        found, passed = [path], []
    if passed:
        warn(
            f"Passed over in {printable(path)}: {abridge(passed)}. Only the other "
            f"{len(found):,} shard(s) are used. A tar that is named by its path is read whatever "
            "its suffix."
        )
    return sorted(map(os.path.abspath, found))


def warn_of_splits(path: str, found: Sequence[str]) -> None:
    """For a folder or glob, on a disk or in a store, whose shards belong to different splits."""
    if os.path.isdir(path) and len(splits := splits_listed_in(path)) > 1:
        how = abridge(splits)
        way_out = f"name one, as '{os.path.join(path, TIMM_NAME)}#{splits[0]}'"
    elif others := _named_apart(found):
        how = f"{len(others):,} of its {len(found):,} shards are named like {others[0]}"
        way_out = "give a pattern or a manifest for each"
    else:
        return
    message = f"{path} seems to hold more than one split: {how}. All are used. To keep them apart,"
    warn(printable(f"{message} {way_out}."))


def _named_apart(found: Sequence[str]) -> list[str]:
    """The shards that are named for another split than the main one, below their common folder."""
    start = os.path.commonprefix(list(found)).rfind("/") + 1  # noqa: RUF071 (these may be URLs)
    words = [_SPLIT_WORD.findall(_spaced(name[start:])) for name in found]
    # With no "train" beside it, "dev" is more often part of a name than a split.
    plain = ("train",) if any("train" in some for some in words) else ("train", "dev")
    labels = [tuple(word for word in some if word not in plain) for some in words]
    counts = Counter(labels)
    main = min(counts, key=lambda label: (len(label), -counts[label]))
    return [name[start:] for name, label in zip(found, labels, strict=True) if label != main]


def _spaced(name: str) -> str:
    """In lower case, with the words of camelCase parted."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


class _Search:
    """A walk through a folder. It follows links, but not in circles."""

    def __init__(self, root: str) -> None:
        self.shards: list[str] = []
        self.passed: list[str] = []  # each as "name (why)"
        self._root = root
        self._others: Counter[str] = Counter()  # files that are no shards, by suffix
        self._walk(root, frozenset())

    def hint(self) -> str:
        """For a folder with no shard: what it holds instead."""
        if self.passed:
            return f"Passed over: {abridge(self.passed)}."
        for suffix, count in self._others.most_common():
            if what := identify(name=suffix):
                if what.kind == "picture":
                    break
                return f"It holds {count:,} *{suffix}, each {with_advice(what)}."
        return "`shardpipe pack` writes shards from loose pictures."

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
                self._pass_over(folder, f"a folder that cannot be listed: {error.strerror}")
            return
        for entry in entries:
            name = entry.name.lower()
            hidden, named = name.startswith("."), name.endswith(SHARD_SUFFIXES)
            if entry.is_symlink() and not os.path.exists(entry):
                if named or "." not in name:  # the second may be a folder that is not mounted
                    self._pass_over(entry.path, "a broken link")
            elif entry.is_dir():
                if not hidden:
                    self._walk(entry.path, above | {real})
                elif not _SYSTEM_FOLDER.fullmatch(entry.name) and _holds_shards(entry.path):
                    self._pass_over(entry.path, "a hidden folder")
            elif not entry.is_file():
                if named:
                    self._pass_over(entry.path, "not a regular file")
            elif named and not hidden:
                self.shards.append(entry.path)
            elif not name.startswith("._"):  # macOS writes one beside every file
                self._look_at(entry.path, name)

    def _look_at(self, path: str, name: str) -> None:
        suffix = re.sub(r"-\d+-of-\d+$", "", os.path.splitext(name)[1])
        if _UNFINISHED.search(name):
            self._pass_over(path, "an unfinished download")
        elif _ARCHIVE.search(name):
            self._pass_over(path, "an archive of another kind")
        elif (not suffix or self._others[suffix] < MAX_VAIN_LOOKS) and _is_tar(path):
            why = "hidden" if name.startswith(".") else "a tar without a tar's suffix"
            self._pass_over(path, why)
        elif _PIECE.search(name):
            self._pass_over(path, "a piece of a tar")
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
            what = identify(unpacking(file)[0].read(HEAD_BYTES))
            return what is not None and what.kind == "tar"
    except STREAM_ERRORS:
        return False
