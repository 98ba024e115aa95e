"""The words that name a dataset's splits, and how to find them in the name of a file or folder."""

import re
from functools import lru_cache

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
