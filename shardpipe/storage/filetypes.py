"""Names a file that is not what it was taken for, from its first bytes or else from its suffix."""

import codecs
import re
from typing import Literal, NamedTuple

import filetype

HEAD_BYTES = 512
SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".txz", ".tar.zst", ".tzst", ".tar.bz2")

Kind = Literal[
    "picture", "video", "audio", "tar", "archive", "table", "records", "document", "text"
]


class FileType(NamedTuple):
    """What a file is. Whoever met it chooses the advice, by its kind."""

    kind: Kind
    name: str  # such as "a Parquet file"


# The kind, the name, the suffixes, and how a file starts where `filetype` does not know that.
_TYPES: tuple[tuple[Kind, str, str, bytes], ...] = (
    ("tar", "a tar", "tar tgz tbz2 txz tzst", rb".{257}ustar[\0 ]"),
    ("archive", "a zip file", "zip", b""),
    ("archive", "a 7z archive", "7z", b""),
    ("archive", "a RAR archive", "rar", b""),
    ("archive", "a compressed file", "gz bz2 xz zst lz lzo br", b""),
    ("archive", "an lz4 file", "lz4", b""),
    ("table", "a table", "csv tsv jsonl ndjson xlsx xls ods", b""),
    ("table", "a Parquet file", "parquet", rb"PAR1"),
    ("table", "an Arrow file", "arrow feather", rb"ARROW1|\xff{4}..\0\0"),
    ("records", "a TFRecord file", "tfrecord tfrecords", b""),
    ("records", "an MDS shard", "mds", b""),
    ("records", "an FFCV file", "beton", b""),
    ("records", "an HDF5 file", "h5 hdf5", rb"\x89HDF\r\n"),
    ("records", "an LMDB database", "mdb lmdb", rb".{16}\xde\xc0\xef\xbe"),
    ("records", "an SQLite database", "sqlite", b""),
    ("records", "a RecordIO file", "rec", rb"\x0a\x23\xd7\xce"),
    ("document", "a NumPy array", "npy", rb"\x93NUMPY"),
    ("document", "a safetensors file", "safetensors", rb'....\0{4}\{"'),
    ("document", "a pickle", "pkl pickle", rb"\x80[\x02-\x05]"),
    ("document", "a PDF document", "pdf", rb"%PDF-"),
    ("picture", "a JPEG picture", "jpg jpeg", b""),
    ("picture", "a WebP picture", "webp", b""),
    ("picture", "a TIFF picture", "tif tiff", b""),
    ("picture", "a HEIC picture", "heic heif", rb"....ftyp(hei[cx]|hevc)"),
    ("picture", "a JPEG XL picture", "jxl", rb"\xff\x0a|\0\0\0\x0cJXL "),
    ("picture", "a JPEG 2000 picture", "jp2 jpx j2k", rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  "),
    ("picture", "an OpenEXR picture", "exr", rb"v/1\x01"),
    ("picture", "a Radiance HDR picture", "hdr", rb"#\?(RADIANCE|RGBE)"),
    ("picture", "an SVG picture", "svg", rb"(<\?xml[^<]*(<![^<]*)*)?<svg"),
    ("picture", "a Targa picture", "tga", b""),
    ("picture", "a DICOM picture", "dcm", b""),
    ("picture", "a NIfTI volume", "nii", rb".{344}n[+i]1\0"),
    ("picture", "a raw photo", "dng cr2 cr3 nef arw raf orf rw2", rb"....ftypcrx |FUJIFILM"),
    ("video", "a video", "mpeg", b""),
    ("audio", "an audio file", "opus", b""),
)
_BY_SUFFIX = {
    suffix: FileType(kind, name)
    for kind, name, suffixes, _ in _TYPES
    for suffix in suffixes.split()
}
_REFUSAL = re.compile(
    r'^(error\b|[45]\d\d\b)|<error>|^\{[^{]*"(errors?|detail)"\s*:|access ?denied|forbidden'
    r"|unauthori[sz]ed|not ?found|has expired|too many requests|bad gateway|is restricted"
    r"|invalid (credentials|username|token)"
)
_TO_SHARDS: dict[Kind, str] = {
    "picture": "`shardpipe pack` writes shards from a folder of them",
    "video": "`shardpipe pack --video` writes shards from a folder of them",
    "audio": "`shardpipe pack` writes shards from a folder of them",
    "archive": "unpack it, and store it as a tar, plain or with gzip, xz, zstd or bzip2",
    "table": "convert it to tar shards",
    "records": "convert it to tar shards",
}


def identify(start: bytes = b"", name: str = "") -> FileType | None:
    """By `start`, a file's first `HEAD_BYTES`. If those do not tell, by the suffix of `name`."""
    for kind, what, _, signature in _TYPES:
        if signature and re.match(signature, start, re.S):
            return FileType(kind, what)
    if text := _text_type(start):  # before `filetype`, to which "BMW" is a bitmap
        return FileType("text", text)
    suffix = re.sub(r"-\d+-of-\d+$", "", name.lower())  # as TensorFlow numbers its shards
    suffix = suffix.rpartition(".")[2] if "." in suffix else ""
    return _by_suffix(filetype.guess_extension(start) or "") or _by_suffix(suffix)


def with_advice(what: FileType) -> str:
    """A file's type, followed by the way from it to shards if there is one."""
    if what == _BY_SUFFIX["parquet"]:
        return f"{what.name} (`shardpipe pack` writes shards from the files that it embeds)"
    return f"{what.name} ({_TO_SHARDS[what.kind]})" if what.kind in _TO_SHARDS else what.name


def _by_suffix(suffix: str) -> FileType | None:
    if suffix in _BY_SUFFIX or not (known := filetype.get_type(ext=suffix)):
        return _BY_SUFFIX.get(suffix)
    match known.mime.partition("/")[0]:
        case "image":
            return FileType(
                "picture", f"{'an' if suffix[0] in 'aix' else 'a'} {suffix.upper()} picture"
            )
        case "video":
            return FileType("video", "a video")
        case "audio":
            return FileType("audio", "an audio file")
    return FileType("document", f"a file in {suffix.upper()} format")


def _text_type(start: bytes) -> str | None:
    try:  # incremental, since the last character may be cut
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(start).strip().lower()
    except UnicodeDecodeError:
        return None
    if not text or not "".join(text.split()).isprintable():
        return None
    if text.startswith("version https://git-lfs"):
        return "a Git LFS pointer (run git lfs pull)"
    if text.startswith("/annex/objects/"):
        return "a git-annex pointer (run git annex get)"
    if '"shardpipe-manifest"' in text:
        return "a manifest: name the tars themselves"
    if text.startswith("<"):
        page = re.match(r"<!doctype html|<html|<head", text) or _REFUSAL.search(text)
        return "an HTML or XML page" + ", probably the error of a failed download" * bool(page)
    what = "JSON" if re.match(r'\{\s*["}]|\[\s*[-\d"{[\]]', text) else "plain text"
    refusal = len(start) < HEAD_BYTES and _REFUSAL.search(text)
    return what + ", probably the error of a failed download" * bool(refusal)
