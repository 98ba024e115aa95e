"""The codec of each extension. Nothing is unpickled: an unknown extension stays bytes."""

from functools import lru_cache
from importlib import import_module

from shardpipe.codecs import archives, array, documents, picture, text, video
from shardpipe.codecs.base import Codec, Shape
from shardpipe.formats.limits import unzipped

# Where a sample has several pictures, the earliest extension is its main one.
CODECS: dict[Codec, str] = {
    picture.PictureCodec(): (
        "jpg jpeg jfif jpe webp avif png apng tif tiff bmp gif ppm pgm pbm pnm image img"
    ),
    text.Text(): "txt text transcript caption",
    text.Label(): "cls cls2 class count index inx id",
    documents.Json(): "json jsn",
    documents.MessagePack(): "mp msg msgpack",
    array.Array(): "npy",
    archives.Npz(): "npz",
    archives.Safetensors(): "safetensors",
    archives.Tenbin(): "ten tb",
}
BYTES = Codec()
# These stay bytes, unless a `Video` field or `index --video` asks for more.
CLIP_SUFFIXES = ("mp4", "m4v", "mov", "mkv", "webm", "video")
CLIPS = video.VideoCodec()

_BY_SUFFIX = {suffix: codec for codec, suffixes in CODECS.items() for suffix in suffixes.split()}


@lru_cache(1024)
def codec_for(extension: str) -> Codec:
    """As in webdataset, the last part decides: `seg.png` is a picture, and `txt.gz` is text."""
    return _BY_SUFFIX.get(_suffix(extension), BYTES)


def is_clip(extension: str) -> bool:
    return _suffix(extension) in CLIP_SUFFIXES


def indexed_as(extension: str, video: bool) -> Codec:
    """The codec that finds a member's shape. Clips are opened only with `video`."""
    return CLIPS if video and is_clip(extension) else codec_for(extension)


def kind_of(extension: str) -> str:
    return codec_for(extension).name


def is_spatial(extension: str) -> bool:
    return codec_for(extension).spatial


def shape_of(extension: str, data: bytes, video: bool = False) -> Shape:
    codec = indexed_as(extension, video)
    try:
        return codec.probe(unzipped(extension, data))
    except ValueError:
        if codec.has_tensors:  # its damage is a fault only in a stream that reads it
            return ()
        raise


def shaped_suffixes() -> list[str]:
    return [suffix for suffix, codec in _BY_SUFFIX.items() if codec.is_probed]


def preference(extension: str) -> tuple[bool, int, str]:
    """Sorts the likeliest main picture first: `jpg` before `png`, and both before `depth.png`."""
    name, _, suffix = extension.removesuffix(".gz").rpartition(".")
    return bool(name), list(_BY_SUFFIX).index(suffix), name


def import_decoders() -> None:
    """A child that is forked while another thread imports a module would inherit its lock."""
    for codec in CODECS:
        for module in codec.imports:
            import_module(module)


def _suffix(extension: str) -> str:
    return extension.removesuffix(".gz").rpartition(".")[2]
