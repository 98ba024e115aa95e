"""What a stream reads of a manifest that `precompute` wrote."""

import os
from collections.abc import Mapping, Sequence

import numpy as np

from shardpipe.arguments import replace
from shardpipe.codecs.table import is_clip, is_spatial
from shardpipe.errors import ShardpipeError
from shardpipe.fields import Choices, ParsedFields, Picture
from shardpipe.manifest.format import LATENT_AXES, PRECOMPUTED, SIZES, SIZES_COLUMN, VISIT_COLUMN
from shardpipe.manifest.read import Manifest
from shardpipe.selection.layout import FIT_RECORD, Layout, lay_out
from shardpipe.storage.address import is_remote


def stored_values(manifest: Manifest) -> dict[str, Choices]:
    """The extensions of each value. A saved view may have lost the last sample with one."""
    values = manifest.head.get(PRECOMPUTED, {}).get("values", {})
    return {name: tuple(e for e in own if e in manifest.fields) for name, own in values.items()}


def aligned_values(manifest: Manifest) -> list[str]:
    """The names of those that were made from an image and have a latent's axes."""
    if (names := manifest.head.get(PRECOMPUTED, {}).get("aligned")) is not None:
        return list(names)
    # Format 1 does not say. Where no image was read, no sample has size keys.
    if SIZES not in manifest.fields or manifest.fields[SIZES].size.max() <= len("{}"):
        return []

    def is_latent(extension: str) -> bool:
        shapes = manifest.fields[extension].shape
        used = [] if shapes is None else np.unique(shapes).tolist()
        return any(has_latent_axes(manifest.shape(number)) for number in used)

    return [name for name, own in stored_values(manifest).items() if any(map(is_latent, own))]


def has_latent_axes(shape: Sequence[int]) -> bool:
    return len(shape) >= LATENT_AXES and set(shape) != {1}


def reads_aligned(manifest: Manifest, members: Mapping[str, Choices]) -> bool:
    values, read = stored_values(manifest), {e for own in members.values() for e in own}
    return any(read.intersection(values.get(name, ())) for name in aligned_values(manifest))


def holds_scalars(manifest: Manifest, choices: Choices) -> bool:
    """Whether a field is a stored value with no axis, so that it is the same as its column."""
    is_value = choices in stored_values(manifest).values()
    return is_value and all(manifest.fields[extension].shape is None for extension in choices)


def is_picture_data(extension: str) -> bool:
    """Whether a member is one that stored values stand in for."""
    return is_spatial(extension) or is_clip(extension) or extension == FIT_RECORD


def lay_out_values(
    fields: ParsedFields | None,
    manifest: Manifest,
    decode: bool,
    picture: Choices,
    follow: bool = True,
) -> Layout:
    """Values go by their names, and pictures are read only where `fields` asks for them.

    With `follow`, those that are read beside a latent get the crop that it was made from.
    """
    values = stored_values(manifest)
    if fields is None:
        taken = {SIZES, *(extension for own in values.values() for extension in own)}
        others = [e for e in manifest.fields if e not in taken and not is_picture_data(e)]
        layout = lay_out(None, others, decode, picture)
        layout.members.update(values)
    else:
        by_name = {name.lower(): own for name, own in values.items() if own}
        resolved = dict(fields)
        for name, field in fields.items():
            if by_name.keys() & field.choices:
                found = (e for choice in field.choices for e in by_name.get(choice, (choice,)))
                resolved[name] = replace(field, extensions=";".join(found))
        layout = lay_out(resolved, manifest.fields, decode, picture)
    if decode and SIZES in manifest.fields:
        if follow and crops_any(fields or {}) and reads_aligned(manifest, layout.members):
            layout.members[VISIT_COLUMN] = (SIZES,)
        elif not layout.reads_picture:
            layout.members[SIZES_COLUMN] = (SIZES,)
    return layout if layout.reads_picture else layout._replace(picture=())


def crops_any(fields: ParsedFields) -> bool:
    return any(field.follows_crop or isinstance(field, Picture) for field in fields.values())


def lost_with_source(manifest: Manifest) -> list[str]:
    """The extensions that cannot be read because all of the source's shards were removed."""
    count = manifest.head.get(PRECOMPUTED, {}).get("source_shards", 0)
    if not count or any(is_remote(s.url) or os.path.exists(s.url) for s in manifest.shards[:count]):
        return []
    return [e for e, own in manifest.fields.items() if own.shard is None or own.shard.min() < count]


def bucket_advice(manifest: Manifest) -> str:
    """For a stream whose buckets need a picture, where stored values have taken its place."""
    values = stored_values(manifest).items()
    arrays = (n for n, own in values if any(manifest.fields[e].shape is not None for e in own))
    name = next((name for name in arrays if name not in manifest.extras.columns), "NAME")
    return (
        f"A stream of {manifest} reads precomputed values, and no picture to put in buckets. Group "
        f'by a value, as in buckets=Buckets.by("{name}") or, to a command, --by {name}. Or ask for '
        'the pictures, as in fields={"image": "jpg"} or --field image=jpg.'
    )


def check_crop_and_flip(
    manifest: Manifest, members: Mapping[str, Choices], crop: object, flip: bool
) -> None:
    """Refuse those that would do nothing, since stored values have taken the picture's place."""
    if PRECOMPUTED not in manifest.head or (crop == "center" and not flip):
        return
    if not any(is_picture_data(e) for choices in members.values() for e in choices):
        raise ShardpipeError(
            f"{'flip=True' if flip else f'crop={crop!r}'} needs a picture, and a stream of "
            f"{manifest} reads precomputed values, whose crop and flip are fixed. Give it to the "
            'stream that precompute gets, or ask for the pictures, as in fields={"image": "jpg"}.'
        )
