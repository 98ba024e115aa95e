"""Which member is a sample's main image or video: the one that picks its bucket and its crop."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from shardpipe.arrays import Flags
from shardpipe.codecs.table import has_frames, image_precedence, is_spatial
from shardpipe.manifest.read import Manifest

Extensions = tuple[str, ...]  # of which a sample's first is taken


@dataclass(frozen=True)
class Presence:
    """Which members some samples have.

    `count(extension, others)` is the number of samples that have `extension` and none of `others`.
    """

    extensions: Collection[str]
    count: Callable[[str, Extensions], int]

    @classmethod
    def of_samples(cls, samples: Mapping[frozenset[str], int]) -> "Presence":
        """From the number of samples that have each set of extensions."""

        def count(extension: str, others: Extensions) -> int:
            found = (own for own in samples if extension in own and own.isdisjoint(others))
            return sum(samples[own] for own in found)

        return cls(set[str]().union(*samples), count)

    @classmethod
    def of_sample(cls, extensions: Iterable[str]) -> "Presence":
        return cls.of_samples({frozenset(extensions): 1})

    @classmethod
    def of_manifest(
        cls, manifest: Manifest, flags: Callable[[], Flags] | None = None
    ) -> "Presence":
        """Of all its samples, or of those that `flags` marks."""

        def count(extension: str, others: Extensions) -> int:
            if flags is None and not others:
                return len(manifest.fields[extension].size)
            found = having(manifest, (extension,)) & ~having(manifest, others)
            return int(np.count_nonzero(found if flags is None else found & flags()))

        return cls(manifest.fields.keys(), count)


def having(manifest: Manifest, extensions: Extensions) -> Flags:
    """[sample]: whether it has one of the extensions."""
    has = np.zeros(len(manifest), np.bool_)
    for extension in extensions:
        samples = manifest.fields[extension].sample
        has[slice(None) if samples is None else samples] = True
    return has


def main_members(presence: Presence, but: Collection[str] = ()) -> Extensions:
    """A sample's first of these is its video, or else its main image."""
    return main_clip(presence) + main_image(presence, but)


def main_image(presence: Presence, but: Collection[str] = ()) -> Extensions:
    """The formats of the main image. `but` are members that cannot be it, such as masks."""
    images = (e for e in presence.extensions if is_spatial(e) and e not in but)
    return one_member(presence, sorted(images, key=image_precedence))


def main_clip(presence: Presence) -> Extensions:
    clips = sorted(filter(has_frames, presence.extensions), key=lambda e: ("." in e, e))
    return one_member(presence, clips)


def one_member(presence: Presence, candidates: list[str]) -> Extensions:
    """The first of the candidates, with those that are the same member in another format.

    A `png` that mostly comes beside a `jpg` is a second image, and one that mostly comes alone is
    the same image. One with another name, such as `depth.png`, must always come alone. The
    commonest format comes first, and so is taken where a sample has two.
    """
    if len(candidates) < 2:
        return tuple(candidates)
    counts = {extension: presence.count(extension, ()) for extension in candidates}
    name = _name(next(filter(counts.get, candidates), candidates[0]))
    chosen: Extensions = ()
    for extension, count in counts.items():
        alone = presence.count(extension, chosen) if chosen else count
        if (2 * alone > count or not count) if _name(extension) == name else 0 < alone == count:
            chosen += (extension,)
    return tuple(sorted(chosen, key=lambda extension: -counts[extension]))


def clip_members(manifest: Manifest) -> list[str]:
    """The extensions of its videos, however they were indexed."""
    return sorted(filter(has_frames, manifest.fields))


def has_clips(manifest: Manifest) -> bool:
    """Whether it has videos whose sizes and lengths were recorded, which takes PyAV."""
    return any(
        has_frames(name) and field.shape is not None for name, field in manifest.fields.items()
    )


def _name(extension: str) -> str:
    return extension.removesuffix(".gz").rpartition(".")[0]
