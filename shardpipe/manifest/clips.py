"""Whether a manifest knows its clips, or has them only as bytes."""

from shardpipe.codecs.table import is_clip
from shardpipe.manifest.read import Manifest


def clip_members(manifest: Manifest) -> list[str]:
    """The extensions of its clips, however they were indexed."""
    return sorted(filter(is_clip, manifest.fields))


def has_clips(manifest: Manifest) -> bool:
    """Whether it has clips that were indexed with `--video`."""
    return any(is_clip(name) and field.shape is not None for name, field in manifest.fields.items())
