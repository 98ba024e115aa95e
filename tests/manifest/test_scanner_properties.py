"""The scanner reads what Python's tarfile reads, and notices every cut and every bad header."""

import io
import random
import tarfile
import zlib

import pytest
from support.reading import entry

from shardpipe.manifest.indexing.scan import scan
from shardpipe.manifest.indexing.shard_scan import ScanOptions
from shardpipe.storage.tar import TarWalk

FORMS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def random_tar(seed):
    """Files, folders and links, shuffled, with lengths around every edge of the format."""
    draw, file = random.Random(seed), io.BytesIO()
    form = FORMS[seed % 3]
    lengths = [1, 5, 20] if form == tarfile.USTAR_FORMAT else [1, 5, 94, 95, 96, 150, 507, 600]
    keys = set()
    for _ in range(draw.randrange(12)):
        letters = draw.choice(["ab", "ab =\n-", "aé写😀\udce9"])
        words = ("".join(draw.choices(letters, k=draw.choice(lengths))) for _ in range(2))
        keys.add(draw.choice(["{}", "{}/{}", "v1.2/{}/{}"]).format(*words))
    names = [f"{key}.{e}" for key in sorted(keys) for e in draw.sample(["bin", "a.b", "txt"], 2)]
    draw.shuffle(names)
    comment = {"comment": "as git archive writes"} if names and seed % 2 else {}
    with tarfile.open(None, "w", file, format=form, pax_headers=comment, encoding="utf-8") as tar:
        for number, name in enumerate(names):
            info, data = tarfile.TarInfo(name), b""
            info.mtime = draw.choice([0, 1.5])
            target = draw.choice(names[: number + 1])
            if target != name and len(target) < 25 and draw.random() < 0.5:
                info.type = draw.choice([tarfile.LNKTYPE, tarfile.SYMTYPE])
                info.linkname = "../" * name.count("/") * info.issym() + target
            else:
                data = draw.randbytes(draw.choice([0, 1, 511, 512, 513, 3000]))
                data = draw.choice([data, bytes(len(data)), entry("inner.txt", data)])
                info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
            if draw.random() < 0.2:
                folder = tarfile.TarInfo(f"folder.{number}")
                folder.type = tarfile.DIRTYPE
                tar.addfile(folder)
    return file.getvalue()


def scanned(path, data):
    """({name: bytes} by the scanner's offsets, its faults)."""
    path.unlink(missing_ok=True)  # overwriting would make some file systems flush
    path.write_bytes(data)
    part, found = scan(str(path), ScanOptions()), {}
    for member in part.members:
        content = data[int(member["offset"]) * 512 :][: member["size"]]
        assert zlib.crc32(content) == member["crc"]
        found[f"{part.keys[member['sample']]}.{part.fields[member['field']]}"] = content
    return found, part.faults


def test_random_tars_hold_what_tarfile_finds(tmp_path):
    for seed in range(150):
        data = random_tar(seed)
        with tarfile.open(fileobj=io.BytesIO(data), encoding="utf-8") as tar:
            expected = {i.name: tar.extractfile(i).read() for i in tar if not i.isdir()}
        assert scanned(tmp_path / "a.tar", data) == (expected, []), seed


@pytest.mark.parametrize("form", FORMS[1:])
def test_sizes_of_8_gib_and_more(form):
    first = next(iter(TarWalk(io.BytesIO(entry("a.bin", format=form, size=9 << 30)))))
    assert (first.name, first.size) == ("a.bin", 9 << 30)


@pytest.mark.parametrize("form", FORMS)
def test_a_tar_cut_at_any_byte_is_a_fault_and_gives_only_whole_samples(tmp_path, form):
    keys = "a", "folder/" * 20 + "b"
    files = {f"{key}.{e}": f"{e} of {key}".encode() for key in keys for e in ("bin", "txt")}
    data = b"".join(entry(name, content, form) for name, content in files.items()) + bytes(512)
    counts = set()
    for cut in range(len(data)):
        found, faults = scanned(tmp_path / "a.tar", data[:cut])
        assert [fault.key for fault in faults] == [None], cut
        assert found.items() <= files.items()
        counts.add(len(found))
    assert counts == {0, 2}
    assert scanned(tmp_path / "a.tar", data) == (files, [])


def test_random_tars_cut_at_a_block_are_faults(tmp_path):
    for seed in range(12):
        data = random_tar(seed)
        with tarfile.open(fileobj=io.BytesIO(data)) as tar:
            tar.getmembers()
            for cut in range(0, tar.offset + 1, 512):
                assert scanned(tmp_path / "a.tar", data[:cut])[1], (seed, cut)


def test_any_changed_byte_of_a_header_is_a_fault_or_changes_nothing(tmp_path):
    files, draw = {"a.txt": b"a", "b.txt": b"b"}, random.Random(0)
    data = b"".join(entry(*file) for file in files.items()) + bytes(1024)
    for at in range(1024, 1536):
        damaged = bytearray(data)
        damaged[at] ^= draw.randrange(1, 256)
        found, faults = scanned(tmp_path / "a.tar", bytes(damaged))
        assert faults or found == files, at
