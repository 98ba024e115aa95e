"""Files that `pack` does not read: what each is, and how its content can be packed after all."""

import posixpath
from typing import NamedTuple

from shardpipe.codecs.table import CLIP_SUFFIXES, CODECS, codec_for


class Format(NamedTuple):
    """A kind of file, in the singular and the plural, and what to do with it."""

    one: str
    many: str
    way_out: str


USE_TAR = "To keep all files as they are, put them in a tar and run `shardpipe index` on that."

TAR = Format(
    "a tar archive",
    "tar archives",
    "For tar shards, run `shardpipe index` and pack their manifest. Unpack any other tar first.",
)
TABLE = Format(
    "a table",
    "tables",
    "Captions and labels are read from a metadata.jsonl or metadata.csv in the folder of "
    "pictures, with a column file_name. For other names, pack that folder with --metadata and "
    "--picture-column.",
)
PICTURE = Format("a single picture", "pictures", "Give the folder that holds it.")
_PARQUET = Format(
    "a {} table",
    "{} tables",
    "Save the rows as metadata.jsonl, with a column file_name, and any pictures in them as files.",
)
_ARCHIVE = Format("a {} archive", "{} archives", "Unpack first, and pack the folder.")
_CLIP = Format("a video", "videos", "Pack the folder with --video.")
_VIDEO = Format(
    "a video in {} format",
    "videos in {} format",
    "Convert to MP4 first, which `ffmpeg -i IN -c copy OUT.mp4` mostly does with no loss.",
)
_FOREIGN = Format(
    "a picture in {} format", "pictures in {} format", "Convert to JPEG or PNG first."
)
_AUDIO = Format("an audio file", "audio files", USE_TAR)
_RECORDS = Format("a file in {} format", "files in {} format", "Save the pictures as files first.")

_FORMATS = {
    extension: Format(form.one.format(extension), form.many.format(extension), form.way_out)
    for form, extensions in {
        TAR: "tar tgz tbz2 txz",
        TABLE: "csv tsv jsonl ndjson xlsx xls ods",
        PICTURE: CODECS[codec_for("jpg")],
        _PARQUET: "parquet feather",
        _ARCHIVE: "zip 7z rar",
        _CLIP: " ".join(CLIP_SUFFIXES),
        _VIDEO: "avi mpg mpeg wmv flv",
        _AUDIO: "wav flac mp3 ogg opus m4a",
        _FOREIGN: "heic heif jxl jp2 svg psd exr hdr tga dcm nii dng cr2 cr3 nef arw raf orf rw2",
        _RECORDS: "arrow tfrecord tfrecords h5 hdf5 mdb lmdb mds rec beton",
    }.items()
    for extension in extensions.split()
}
_COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")


def format_of(name: str) -> Format | None:
    """By the extension, since a folder may hold millions and a URL cannot be looked into."""
    stem, extension = posixpath.splitext(name.lower())
    if extension in _COMPRESSIONS:
        inner = format_of(stem)
        return None if inner in (PICTURE, _CLIP) else inner
    return _FORMATS.get(extension[1:])
