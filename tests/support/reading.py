"""What comes out of shards, in a form that tests can compare."""

import io
import shutil
import tarfile

import numpy as np
import pytest

import shardpipe as sp


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def index(folder, *shards, **options):
    return sp.build_manifest(shards, folder / "index.json", **options)


def refusal(function, *arguments, **options):
    with pytest.raises(sp.ShardpipeError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def samples(source, **options):
    """Each valid sample as a dict, in stored order."""
    return [
        {name: column[0] for name, column in batch.items()}
        for batch in sp.ValStream(source, batch_size=1, **options)
        if batch["valid"][0]
    ]


def members(source, **options):
    """{"key.extension": bytes}, as the stream groups and reads them."""
    return {
        f"{sample['__key__']}.{name}": value
        for sample in samples(source, decode=False, **options)
        for name, value in sample.items()
        if isinstance(value, bytes)
    }


def entry(name, data=b"", format=tarfile.PAX_FORMAT, **attributes):
    """The blocks of one tar entry, which may claim whatever it likes."""
    info = tarfile.TarInfo(name)
    for attribute, value in {"size": len(data), **attributes}.items():
        setattr(info, attribute, value)
    return info.tobuf(format, "utf-8", "surrogateescape") + data + bytes(-len(data) % 512)


def link(name, target, hard=False):
    return entry(name, type=tarfile.LNKTYPE if hard else tarfile.SYMTYPE, linkname=target)


def write_entries(path, *entries):
    path.write_bytes(b"".join(entries) + bytes(1024))
    return path


def flip(path, needle):
    """Change one bit of a file where it holds `needle`, keeping its size."""
    with open(path, "r+b") as file:
        data = file.read()
        file.seek(at := data.index(needle))
        file.write(bytes([data[at] ^ 1]))


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def npy(array):
    return saved(np.save, array)


def encoded(image, format, **options):
    return saved(image.save, format, **options)
