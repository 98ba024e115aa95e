"""The old names of what `catalog` has, until their callers have switched."""

from typing import Any

from shardpipe.fields import Choices
from shardpipe.manifest.read import Manifest
from shardpipe.selection.catalog import catalog_of
from shardpipe.selection.catalog import has_latent_axes as has_latent_axes
from shardpipe.selection.layout import Layout


def stored_values(manifest: Manifest) -> dict[str, Choices]:
    return catalog_of(manifest).values


def aligned_values(manifest: Manifest) -> list[str]:
    return catalog_of(manifest).latents()


def lost_with_source(manifest: Manifest) -> list[str]:
    return catalog_of(manifest).lost_extensions()


def check_crop_and_flip(manifest: Manifest, members: Any, crop: object, flip: bool) -> None:
    catalog_of(manifest).check_crop_and_flip(Layout(members, (), True, True), crop, flip)
