"""What a manifest offers to a stream: its members or, if `precompute` wrote it, its values.

Streams and commands ask a `Catalog`, and so need not know which kind of manifest they have.
"""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from shardpipe.arguments import replace
from shardpipe.codecs.table import has_pixels
from shardpipe.errors import ShardpipeError, abridge, printable
from shardpipe.fields import Choices, ParsedFields, has_audio
from shardpipe.job import SIZES_COLUMN, VISIT_COLUMN, ColumnSpec
from shardpipe.manifest.format import PRECOMPUTED
from shardpipe.manifest.main_image import Presence, main_clip
from shardpipe.manifest.read import Manifest
from shardpipe.selection.layout import FIT_RECORD, Layout, lay_out
from shardpipe.storage.address import is_remote

SIZES = "precompute.json"  # the member with the size keys of the image that was encoded
LATENT_AXES = 2  # a value with this many axes or more is taken to lie over its image


def catalog_of(manifest: Manifest) -> "Catalog":
    return PrecomputedCatalog(manifest) if PRECOMPUTED in manifest.head else Catalog(manifest)


class Catalog:
    """That of an ordinary manifest, which has members and no stored values."""

    reads_image_by_default = True  # in a stream with no `fields`
    optional_shards = 0  # so many of the first may be gone, and a stream can still be read

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    @cached_property
    def values(self) -> dict[str, Choices]:
        """The extensions of each stored value, by its name."""
        return {}

    @property
    def value_extensions(self) -> set[str]:
        return {extension for choices in self.values.values() for extension in choices}

    def latents(self) -> list[str]:
        """The names of the values that were made from an image, and lie over it."""
        return []

    def reads_latent(self, layout: Layout) -> bool:
        return any(layout.extensions.intersection(self.values.get(n, ())) for n in self.latents())

    def is_also_column(self, choices: Choices) -> bool:
        """Whether a member is a stored value with no axis, and so the same as its column."""
        is_value = choices in self.values.values()
        return is_value and all(self.manifest.fields[e].shape is None for e in choices)

    def lay_out(
        self, fields: ParsedFields | None, decode: bool, picture: Choices, first_rules: bool
    ) -> Layout:
        """What a stream reads. `picture` is the main image, unless `fields` has another."""
        return lay_out(fields, self.manifest.fields, decode, picture)

    def check_crop_and_flip(self, layout: Layout, crop: object, flip: bool) -> None:
        """Refuse those that would do nothing in this kind of manifest."""

    def explain_no_picture(self, for_buckets: bool) -> str:
        """For a stream that reads no image, and whose buckets or boxes need one."""
        purpose = "to put in buckets" if for_buckets else "for the boxes to follow"
        members = abridge(sorted(self.manifest.fields))
        message = f"There is no picture {purpose}: the samples have {members}."
        if formats := ";".join(main_clip(Presence.of_manifest(self.manifest))):
            message += (
                f' For clips, pass fields={{"video": Video("{printable(formats)}")}} and buckets '
                "with frames=, or to a command --frames 17,33."
            )
        return message

    def lost_extensions(self) -> list[str]:
        """Those that cannot be read because all of the optional shards were removed."""
        count, manifest = self.optional_shards, self.manifest
        if not count or any(
            is_remote(s.url) or os.path.exists(s.url) for s in manifest.shards[:count]
        ):
            return []
        return [
            extension
            for extension, own in manifest.fields.items()
            if own.shard is None or ((own.shard < count) & ~own.are_held(slice(None))).any()
        ]

    def entries_for_copy(self) -> dict[str, Any]:
        """What the manifest of these samples needs, once they are packed into new shards."""
        return {}


class PrecomputedCatalog(Catalog):
    """That of a result of `precompute`, whose values take the place of its source's images."""

    reads_image_by_default = False

    def __init__(self, manifest: Manifest) -> None:
        super().__init__(manifest)
        self._entry = manifest.head[PRECOMPUTED]
        self.optional_shards = self._entry["source_shards"]

    @cached_property
    def values(self) -> dict[str, Choices]:
        """A saved view may have lost the last sample with one of a value's extensions."""
        present = self.manifest.fields
        return {
            n: tuple(e for e in own if e in present) for n, own in self._entry["values"].items()
        }

    def latents(self) -> list[str]:
        manifest = self.manifest
        if (names := self._entry.get("aligned")) is not None:
            return list(names)
        # Format 1 does not say. Where no image was read, no sample has size keys.
        if SIZES not in manifest.fields or manifest.fields[SIZES].size.max() <= len("{}"):
            return []

        def is_latent(extension: str) -> bool:
            shapes = manifest.fields[extension].shape
            used = [] if shapes is None else np.unique(shapes).tolist()
            return any(has_latent_axes(manifest.shape(number)) for number in used)

        return [name for name, own in self.values.items() if any(map(is_latent, own))]

    def lay_out(
        self, fields: ParsedFields | None, decode: bool, picture: Choices, first_rules: bool
    ) -> Layout:
        """Values go by their names, and images are read only where `fields` asks for them.

        One that is read beside a latent gets the crop that the latent was made from, and sound
        gets its stretch of time.
        """
        extensions = self.manifest.fields
        if fields is None:
            # Masks and boxes go with their image: alone, they would not have its crop and flip.
            taken = {SIZES, *self.value_extensions, *(self.manifest.roles if decode else ())}
            others = [e for e in extensions if e not in taken and not is_picture_data(e)]
            layout = lay_out(None, others, decode, picture)
            layout.columns.update({ColumnSpec(name): own for name, own in self.values.items()})
        else:
            layout = lay_out(self._resolve_values(fields), extensions, decode, picture)
        if decode and SIZES in extensions:
            follows = crops_any(fields or {}) or has_audio(fields or {})
            if not first_rules and follows and self.reads_latent(layout):
                layout.columns[VISIT_COLUMN] = (SIZES,)
            elif not layout.reads_picture:
                layout.columns[SIZES_COLUMN] = (SIZES,)
        return layout if layout.reads_picture else layout._replace(picture=())

    def check_crop_and_flip(self, layout: Layout, crop: object, flip: bool) -> None:
        reads_image = layout.array or any(map(is_picture_data, layout.extensions))
        if (flip or crop != "center") and not reads_image:
            raise ShardpipeError(
                f"{'flip=True' if flip else f'crop={crop!r}'} needs a picture, and a stream of "
                f"{self.manifest} reads precomputed values, whose crop and flip are fixed. Give it "
                "to the stream that precompute gets, or ask for the pictures, as in "
                'fields={"image": "jpg"}.'
            )

    def explain_no_picture(self, for_buckets: bool) -> str:
        if not for_buckets:
            return super().explain_no_picture(for_buckets)
        manifest, values = self.manifest, self.values.items()
        arrays = (n for n, own in values if any(manifest.fields[e].shape is not None for e in own))
        name = next((name for name in arrays if name not in manifest.extras.columns), "NAME")
        return (
            f"A stream of {manifest} reads precomputed values, and no picture to put in buckets. "
            f'Group by a value, as in buckets=Buckets.by("{name}") or, to a command, --by {name}. '
            'Or ask for the pictures, as in fields={"image": "jpg"} or --field image=jpg.'
        )

    def entries_for_copy(self) -> dict[str, Any]:
        """Without the job, so that `precompute` never adds to the copy."""
        entry = {name: value for name, value in self._entry.items() if name != "job"}
        return {PRECOMPUTED: entry | {"source_shards": 0}}

    def _resolve_values(self, fields: ParsedFields) -> ParsedFields:
        """Put each value's extensions where a field has the value's name."""
        by_name = {name.lower(): own for name, own in self.values.items() if own}
        resolved = dict(fields)
        for name, field in fields.items():
            if by_name.keys() & field.choices:
                found = (e for choice in field.choices for e in by_name.get(choice, (choice,)))
                resolved[name] = replace(field, extensions=";".join(found))
        return resolved


def has_latent_axes(shape: Sequence[int]) -> bool:
    return len(shape) >= LATENT_AXES and set(shape) != {1}


def is_picture_data(extension: str) -> bool:
    """Whether a member is one that stored values stand in for."""
    return has_pixels(extension) or extension == FIT_RECORD


def crops_any(fields: ParsedFields) -> bool:
    return any(field.follows_crop or field.own_crop for field in fields.values())
