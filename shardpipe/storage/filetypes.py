"""Names a file that is not what it was taken for, from its first bytes or else from its suffix."""

import codecs
import re
import struct

HEAD_BYTES = 512

_PACK = "`shardpipe pack` writes shards from a folder of them"
_REPACK = "unpack it, and store it as a tar, plain or with gzip, xz, zstd or bzip2"
_CONVERT = "convert it to tar shards"

# What it is, how it starts, its suffixes, and the way to shards.
_TYPES = (
    ("a tar", rb".{257}ustar[\0 ]", "", ""),
    ("a Parquet file", rb"PAR1", ".parquet", _CONVERT),
    ("an Arrow file", rb"ARROW1|\xff{4}..\0\0", ".arrow .feather", _CONVERT),
    ("a TFRecord file", None, ".tfrecord .tfrecords", _CONVERT),
    ("an MDS shard", None, ".mds", _CONVERT),
    ("an HDF5 file", rb"\x89HDF\r\n", ".h5 .hdf5", _CONVERT),
    ("an LMDB database", rb".{16}\xde\xc0\xef\xbe", ".mdb", _CONVERT),
    ("an SQLite database", rb"SQLite format 3", ".sqlite", _CONVERT),
    ("a RecordIO file", rb"\x0a\x23\xd7\xce", ".rec", _CONVERT),
    ("a NumPy array", rb"\x93NUMPY", ".npy", _CONVERT),
    ("a safetensors file", rb'....\0{4}\{"', ".safetensors", _CONVERT),
    ("a pickle", rb"\x80[\x02-\x05]", ".pkl .pickle", _CONVERT),
    ("a PDF document", rb"%PDF-", ".pdf", _CONVERT),
    ("a zip file", rb"PK\x03\x04|PK\x05\x06", ".zip", _REPACK),
    ("a 7z archive", rb"7z\xbc\xaf\x27\x1c", ".7z", _REPACK),
    ("a RAR archive", rb"Rar!\x1a\x07", ".rar", _REPACK),
    ("an lz4 file", rb"\x04\x22\x4d\x18|\x02\x21\x4c\x18", ".lz4", _REPACK),
    ("an lzip file", rb"LZIP", ".lz", _REPACK),
    ("a gzip file", rb"\x1f\x8b\x08", "", _REPACK),
    ("a JPEG picture", rb"\xff\xd8\xff", ".jpg .jpeg", _PACK),
    ("a PNG picture", rb"\x89PNG", ".png", _PACK),
    ("a WebP picture", rb"RIFF....WEBP", ".webp", _PACK),
    ("a GIF picture", rb"GIF8[79]a", ".gif", _PACK),
    ("a TIFF picture", rb"II[*+]\0|MM\0[*+]", ".tif .tiff", _PACK),
    ("a BMP picture", rb"BM....\0{4}", ".bmp", _PACK),
    ("an AVIF or HEIC picture", rb"....ftyp(avi[fs]|hei[cx]|mif1)", ".avif", _PACK),
    ("an audio file", rb"RIFF....WAVE|fLaC|OggS|ID3[\2-\4]|....ftypM4A", ".wav .mp3", _CONVERT),
    ("a video", rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ", ".mp4 .mkv .webm .mov .avi", _CONVERT),
)
_WAYS = {what: way for what, _, _, way in _TYPES if way}
_REFUSAL = re.compile(
    r'^(error\b|[45]\d\d\b)|<error>|^\{[^{]*"(errors?|detail)"\s*:|access ?denied|forbidden'
    r"|unauthori[sz]ed|not ?found|has expired|too many requests|bad gateway|is restricted"
    r"|invalid (credentials|username|token)"
)


def file_type(start: bytes, name: str = "") -> str | None:
    """Such as "a Parquet file". `start` is the first `HEAD_BYTES` of the file."""
    if not start:
        return None
    for what, magic, _, _ in _TYPES:
        if magic and re.match(magic, start, re.S):
            return what
    if _is_tfrecord(start):
        return "a TFRecord file"
    if _is_mds(start):
        return "an MDS shard"
    return _text_type(start) or type_by_name(name)


def type_by_name(name: str) -> str | None:
    name = re.sub(r"-\d+-of-\d+$", "", name.lower())  # as TensorFlow numbers its shards
    named = (what for what, _, suffixes, _ in _TYPES if name.endswith(tuple(suffixes.split())))
    return next(named, None)


def with_advice(what: str) -> str:
    """A file's type, followed by the way from it to shards if there is one."""
    return f"{what} ({_WAYS[what]})" if what in _WAYS else what


def is_picture(name: str) -> bool:
    return _WAYS.get(type_by_name(name) or "") == _PACK


def _text_type(start: bytes) -> str | None:
    try:  # incremental, since the last character may be cut
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(start).strip().lower()
    except UnicodeDecodeError:
        return None
    if not text or not "".join(text.split()).isprintable():
        return None
    if text.startswith("version https://git-lfs"):
        return "a Git LFS pointer (run git lfs pull)"
    if '"shardpipe-manifest"' in text:
        return "a manifest: name the tars themselves"
    if text.startswith("<"):
        page = re.match(r"<!doctype html|<html|<head", text) or _REFUSAL.search(text)
        return "an HTML or XML page" + ", probably the error of a failed download" * bool(page)
    what = "JSON" if re.match(r'\{\s*["}]|\[\s*[-\d"{[\]]', text) else "plain text"
    refusal = len(start) < HEAD_BYTES and _REFUSAL.search(text)
    return what + ", probably the error of a failed download" * bool(refusal)


def _is_tfrecord(start: bytes) -> bool:
    """A record opens with its length in 8 bytes, then their masked CRC-32C."""
    crc = 0xFFFFFFFF
    for byte in start[:8]:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return start[8:12] == struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _is_mds(start: bytes) -> bool:
    """A count of samples and their offsets. The first lies just past those and a little JSON."""
    count, first, second = struct.unpack_from("<3I", start.ljust(12, b"\0"))
    return bool(0 < count < 1 << 24 and 0 < first - 4 * (count + 2) < 1 << 14 and first < second)
