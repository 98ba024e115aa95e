"""The codec of each extension. Nothing is unpickled: an unknown extension stays bytes."""

from functools import lru_cache
from importlib import import_module

from shardpipe.codecs import arrays, documents, picture
from shardpipe.codecs.base import Codec, Shape
from shardpipe.codecs.video import VideoCodec, pyav_version
from shardpipe.errors import ShardpipeError
from shardpipe.storage.compression import unzipped

# Where a sample has several pictures, the earliest extension is its main one.
CODECS: dict[Codec, str] = {
    picture.PictureCodec(): (
        "jpg jpeg jfif jpe webp avif png apng tif tiff bmp gif ppm pgm pbm pnm image img"
    ),
    documents.Text(): "txt text transcript caption",
    documents.Label(): "cls cls2 class count index inx id",
    documents.Json(): "json jsn",
    documents.MessagePack(): "mp msg msgpack",
    arrays.Array(): "npy",
    arrays.Npz(): "npz",
    arrays.Safetensors(): "safetensors",
    arrays.Tenbin(): "ten tb",
}
BYTES = Codec()
# These are indexed, but stay bytes unless a `Video` field says which of their frames it wants.
CLIP_SUFFIXES = ("mp4", "m4v", "mov", "mkv", "webm", "avi", "video")
CLIPS = VideoCodec()
_ANIMATIONS = VideoCodec(still=True)

_BY_SUFFIX = {suffix: codec for codec, suffixes in CODECS.items() for suffix in suffixes.split()}


@lru_cache(1024)
def codec_for(extension: str) -> Codec:
    """As in webdataset, the last part decides: `seg.png` is a picture, and `txt.gz` is text."""
    return _BY_SUFFIX.get(_suffix(extension), BYTES)


def is_clip(extension: str) -> bool:
    return _suffix(extension) in CLIP_SUFFIXES


def indexed_as(extension: str, video: bool = True) -> Codec:
    """The codec that finds a member's shape. Clips are opened with `video`, if there is PyAV."""
    opens = video and is_clip(extension) and pyav_version()
    return CLIPS if opens else codec_for(extension)


def as_video(extension: str) -> Codec:
    """The same, except that a picture which is animated is a clip."""
    return _ANIMATIONS if is_spatial(extension) else indexed_as(extension)


def kind_of(extension: str) -> str:
    return codec_for(extension).name


def is_spatial(extension: str) -> bool:
    return codec_for(extension).spatial


def shape_of(extension: str, data: bytes, video: bool = False) -> Shape:
    """With `video`, it is the shape that a `Video` field sees."""
    codec = as_video(extension) if video else codec_for(extension)
    try:
        return codec.probe(unzipped(extension, data))
    except ValueError:
        if codec.has_tensors:  # its damage is a fault only in a stream that reads it
            return ()
        raise


def indexed_shape(extension: str, data: bytes, video: bool) -> Shape:
    """What the index records. A bad clip has no shape, and is a fault only with `video`."""
    try:
        return shape_of(extension, data, video=True)
    except (ValueError, ShardpipeError):  # the latter if PyAV is there, and cannot be imported
        if video:
            raise
        return shape_of(extension, data)


def shaped_suffixes() -> list[str]:
    return [suffix for suffix in (*_BY_SUFFIX, *CLIP_SUFFIXES) if indexed_as(suffix).is_probed]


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
