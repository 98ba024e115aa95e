"""The codec of each extension. Nothing is unpickled: an unknown extension stays bytes."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib import import_module

from shardpipe.codecs import arrays, documents
from shardpipe.codecs.base import Codec, Context, Shape
from shardpipe.codecs.picture.codec import PictureCodec
from shardpipe.codecs.sound.codec import SoundCodec
from shardpipe.codecs.video.codec import VideoCodec
from shardpipe.codecs.window import WINDOW, Window
from shardpipe.errors import ShardpipeError
from shardpipe.storage.compression import unzip_member

# Where a sample has several images, the earliest extension is its main one.
CODECS: dict[Codec, str] = {
    PictureCodec(): (
        "jpg jpeg jfif jpe webp avif png apng tif tiff bmp gif ppm pgm pbm pnm image img"
    ),
    documents.Text(): "txt text transcript caption",
    documents.Label(): "cls cls2 class count index inx id",
    documents.Json(): "json jsn",
    documents.MessagePack(): "mp msg msgpack",
    arrays.Npy(): "npy",
    arrays.Npz(): "npz",
    arrays.Safetensors(): "safetensors",
    arrays.Tenbin(): "ten tb",
    VideoCodec(): "mp4 m4v mov mkv webm avi video",
    SoundCodec(): "wav flac mp3 m4a ogg opus",
}
BYTES = Codec()

_BY_SUFFIX = {suffix: codec for codec, suffixes in CODECS.items() for suffix in suffixes.split()}
SUFFIXES = tuple(_BY_SUFFIX)
_ANIMATIONS = VideoCodec(still=True)
_WINDOW_ITEM = documents.Json()


@lru_cache(1024)
def listed_codec(extension: str) -> Codec:
    """The table's entry.

    As in webdataset, the last part decides: `seg.png` is an image, and `txt.gz` is text.
    """
    return _BY_SUFFIX.get(extension.removesuffix(".gz").rpartition(".")[2], BYTES)


@lru_cache(1024)
def codec_for(extension: str) -> Codec:
    """The codec that a stream decodes a member with, unless its field names another."""
    codec = _WINDOW_ITEM if extension == WINDOW else listed_codec(extension)
    return BYTES if codec.needs_field else codec


def outside_windows(codec: Codec) -> Codec:
    """For a sample that is no window. A `.window` in its tar is of an unknown kind, and no JSON."""
    return BYTES if codec is _WINDOW_ITEM else codec


def indexed_as(extension: str) -> Codec:
    """The codec that `index` and `verify` open a member with. To them, an image may be animated."""
    codec = listed_codec(extension)
    if isinstance(codec, PictureCodec):
        return _ANIMATIONS
    return codec if codec.is_installed else BYTES


def kind_of(extension: str) -> str:
    return codec_for(extension).name


def is_spatial(extension: str) -> bool:
    """Whether it is an image."""
    return codec_for(extension).spatial


def has_frames(extension: str) -> bool:
    """Whether it is a video."""
    return listed_codec(extension).has_frames


def has_pixels(extension: str) -> bool:
    """Whether it is either."""
    return listed_codec(extension).spatial


def is_recording(extension: str) -> bool:
    """Whether it is sound alone."""
    return listed_codec(extension).has_sound


def shape_of(extension: str, data: bytes) -> Shape:
    """The shape that a plain field sees."""
    return _probe(extension, data, codec_for(extension))


def indexed_shape(extension: str, data: bytes, strict: bool) -> Shape:
    """The shape that the index records, which for a video or an animation has its frames too.

    Unless `strict`, one whose frames cannot be read gets the shape that a plain field sees.
    """
    return _probe(extension, data, indexed_as(extension), None if strict else codec_for(extension))


def window_member(window: Window, read: Callable[[], bytes]) -> bytes:
    """The JSON that describes a window. `read` gives the bytes at that member's extent."""
    if isinstance(window.item, bytes):
        return window.item
    if window.item is None:
        bounds = window.tile or window
        return json.dumps({"start": bounds.start, "end": bounds.end}).encode()
    extension, path, number = window.item
    whole = codec_for(extension).decode(unzip_member(extension, read()), Context())
    items = documents.value_at(whole, path) if path else whole
    return json.dumps(items[number], default=repr).encode()


def shaped_suffixes() -> list[str]:
    return [suffix for suffix in SUFFIXES if indexed_as(suffix).is_probed]


def image_precedence(extension: str) -> tuple[bool, int, str]:
    """Sorts the likeliest main image first: `jpg` before `png`, and both before `depth.png`."""
    name, _, suffix = extension.removesuffix(".gz").rpartition(".")
    return bool(name), SUFFIXES.index(suffix), name


def import_decoders() -> None:
    """A child that is forked while another thread imports a module would inherit its lock."""
    for codec in CODECS:
        for module in () if codec.needs_field else codec.imports:  # its field imports those
            import_module(module)


def _probe(extension: str, data: bytes, codec: Codec, fallback: Codec | None = None) -> Shape:
    try:
        content = unzip_member(extension, data)
        if fallback is None or fallback is codec:
            return codec.probe(content)
        with suppress(ValueError, ShardpipeError):  # the latter if PyAV cannot be imported
            return codec.probe(content)
        return fallback.probe(content)
    except ValueError:
        if codec.has_tensors or codec.has_sound:  # its damage is an error only where it is read
            return ()
        raise
