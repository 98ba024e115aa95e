"""Names for files that were taken for pictures, and are in no format that we read."""

import re

# The first signature that matches wins, and pictures are tried first.
_PICTURES = {
    rb"....ftyp(.{4}){0,16}(hei[cxms]|hev[cxms])": "HEIC",
    rb"....ftyp(mif[12]|msf1)": "HEIC or another kind of HEIF",
    rb"....ftypcrx |FUJIFILMCCD-RAW|IIR[OS]|MMOR|IIU\0|\0MRM|FOVb|II.{4}HEAP": "a raw photo",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL",
    rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ": "JPEG 2000",
    rb"II\xbc": "JPEG XR",
    rb"%PDF": "PDF",
    rb"%!|\xc5\xd0\xd3\xc6": "PostScript",
    rb"8BPS": "a Photoshop document (PSD)",
    rb"gimp xcf": "a GIMP document (XCF)",
    rb"v/1\x01": "OpenEXR",
    rb"#\?(RADIANCE|RGBE)": "Radiance HDR",
    rb"P7\s": "PAM",
    rb"PF\s": "a colour PFM",
    rb"qoif": "QOI",
    rb"DDS ": "a DDS texture",
    rb"\xabKTX": "a KTX texture",
    rb"\0\0[\x01\x02]\0[^\0]\0": "a Windows icon or cursor (ICO)",
    rb"icns": "an Apple icon (ICNS)",
    rb"\x8aMNG|\x8bJNG": "MNG or JNG",
    rb"BPG\xfb": "BPG",
    rb"AT&TFORM": "DjVu",
    rb"\x01\xda[\0\x01]": "an SGI picture",
    rb"\x59\xa6\x6a\x95": "a Sun raster",
    rb"\x0a[\0\x02-\x05]\x01[\x01\x02\x04\x08]": "PCX",
    rb"[\x28\x6c\x7c]\0\0\0.{8}\x01\0": "a BMP without its file header (DIB)",
    rb"BLP[12]": "a BLP texture",
    rb"....[\x11\x12]\xaf": "a FLIC animation",
    rb"/\* XPM|#define \w+_width": "XPM or XBM",
    rb"SDPX|XPDS": "DPX",
    rb"SIMPLE  =": "FITS",
    rb".{128}DICM": "DICOM",
    rb".{344}n[+i]1\0": "NIfTI",
    rb"\xd7\xcd\xc6\x9a|.{40} EMF": "a Windows metafile (WMF or EMF)",
    rb".(\0[\x02\x03\x0a\x0b]\0{4}|\x01[\x01\x09]\0\0..).{9}[\x08\x0f\x10\x18\x20]": (
        "probably Targa (TGA)"
    ),
}
_OTHERS = {
    rb"version https://git-lfs": "a Git LFS pointer: `git lfs pull` fetches the picture",
    rb"/annex/objects/": "a git-annex pointer: `git annex get` fetches the picture",
    rb"(\xef\xbb\xbf)?\s*<": "HTML, SVG or XML, perhaps the error of a failed download",
    rb"\s*(\{\s*\"|\[\s*[{\"])": "JSON, perhaps the error of a failed download",
    rb"data:image/|/9j/|iVBORw0K|R0lGOD|UklGR": "a picture in base64, which must be decoded first",
    rb"RIFF....WAVE|ID3|fLaC|....ftypM4A ": "audio",
    rb"....(ftyp|moov|mdat)": "a video (MP4 or QuickTime)",
    rb"\x1a\x45\xdf\xa3": "a video (WebM or Matroska)",
    rb"RIFF....AVI |FLV\x01|\0\0\x01[\xb3\xba]|\x30\x26\xb2\x75": "a video",
    rb"OggS": "audio or video (Ogg)",
    rb"\x1f\x8b": "gzip data: a member is unzipped if its name ends in .gz, and only once",
    rb"PK(\x03\x04|\x05\x06)": "a zip archive",
    rb".{257}ustar": "a tar archive",
    rb"Rar!|7z\xbc\xaf": "a RAR or 7z archive",
    rb"\x28\xb5\x2f\xfd": "zstd data",
    rb"\xfd7zXZ": "xz data",
    rb"BZh[1-9]": "bzip2 data",
    rb"\x93NUMPY": "a NumPy array, whose name should end in .npy",
    rb"\x89HDF": "HDF5",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"\0\x05\x16\x07": "an AppleDouble file, which holds only what macOS notes of a picture",
    rb"(\xef\xbf\xbd){2}|\xef\xbf\xbdPNG|\xc3\xbf\xc3\x98|\xc2\x89PNG": (
        "a picture that was ruined by being saved as text"
    ),
}


def what_else(data: bytes) -> str:
    if not data:
        return "it is empty"
    start = data[:512]
    if not start.strip(b"\0"):
        zeros = "is only zeros" if data.count(0) == len(data) else "has zeros for a header"
        return f"it {zeros}, as after an interrupted download or copy"
    for signatures, advice in (_PICTURES, ", which must be converted first"), (_OTHERS, ""):
        for signature, name in signatures.items():
            if re.match(signature, start, re.DOTALL):
                return f"it is {name}{advice}"
    if not re.search(rb"[\0-\x08\x0e-\x1f]", start) and start[:16].isascii():
        return f"it is text: {start[:40].decode(errors='replace')!r}"
    if inner := re.search(rb"\xff\xd8\xff[\xdb\xe0-\xef]|\x89PNG\r\n|GIF8[79]a", start):
        return f"it has {inner.start()} other byte(s) before a picture: {start[:16]!r}"
    return f"it is in no known format, or is damaged: it starts with {start[:16]!r}"
