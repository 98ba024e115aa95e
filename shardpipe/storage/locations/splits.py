"""The words that name a dataset's splits, and how to find them in the name of a file or folder."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.storage.locations.json_lists import TIMM_NAME, splits_listed_in

# Each spelling, and the split that it stands for.
SPLIT_WORDS = {
    spelling: split
    for split, spellings in {
        "train": "train training trn minitrain",
        "trainval": "trainval",
        "val": "val valid validation validate minival",
        "holdout": "holdout",
        "dev": "dev",
        "eval": "eval evaluation",
        "test": "test testing tst testdev minitest",
        "unlabeled": "unlabeled unlabelled",
    }.items()
    for spelling in spellings.split()
}
FOR_TRAINING = frozenset({"train", "trainval", "unlabeled"})  # the other splits are held out

_SPLIT = re.compile(f"({'|'.join(SPLIT_WORDS)})(?:sets?|data|dir|split|images?|imgs?)?")
# The first form is for `VOCtest`, whose last capital starts no word.
_WORD = re.compile(r"[A-Z]{2,}(?=train|val|test)|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|[^\W\d_]+")


@lru_cache(4096)
def words(name: str) -> tuple[str, ...]:
    """`JPEGImages_val2017` has the words jpeg, images, val and 2017."""
    name = re.sub(r"(?i)h[eo]ld[\W_]?out", " holdout", name)
    return tuple(word.lower() for word in _WORD.findall(name))


def spelling_in(word: str) -> str | None:
    """The key of `SPLIT_WORDS` that one of a name's `words` is: "valid" for `validset`."""
    match = _SPLIT.fullmatch(word)
    return match[1] if match else None


def splits_in(name: str) -> tuple[str, ...]:
    """The splits that a name or path speaks of: ("val",) for `ValidationSet/000.tar`."""
    spellings = filter(None, map(spelling_in, words(name)))
    return tuple(dict.fromkeys(SPLIT_WORDS[spelling] for spelling in spellings))


def refuse_several_splits(location: str, shards: Sequence[str]) -> None:
    """For the shards that one folder or glob stands for, on a disk or in a store."""
    if os.path.isdir(location) and len(splits := splits_listed_in(location)) > 1:
        how = abridge(splits)
        way_out = f"Name one, as '{os.path.join(location, TIMM_NAME)}#{splits[0]}'"
    elif others := _named_apart(shards):
        how = f"{len(others):,} of its {len(shards):,} shards are named like {others[0]}"
        way_out = "Give a pattern for one split, such as 'train-*.tar'"
    else:
        return
    raise ShardpipeError(
        printable(
            f"{location} holds more than one split, which would all end up in training: {how}. "
            f"{way_out}. To use them all, give a pattern in quotes for each, or run "
            "`shardpipe index --allow-splits` (allow_splits=True)."
        )
    )


def _named_apart(shards: Sequence[str]) -> list[str]:
    """The shards that are named for another split than the main one, below their common folder."""
    start = os.path.commonprefix(list(shards)).rfind("/") + 1  # noqa: RUF071 (these may be URLs)
    named = [set(splits_in(name[start:])) for name in shards]
    # With no "train" beside it, "dev" is more often part of a name than a split.
    plain = FOR_TRAINING if any(FOR_TRAINING & some for some in named) else {"dev"}
    labels = [frozenset(some - plain) for some in named]
    counts = Counter(labels)
    main = min(counts, key=lambda label: (len(label), -counts[label]))
    return [name[start:] for name, label in zip(shards, labels, strict=True) if label != main]
