"""Arrays in the formats that rasters and volumes are stored in, and streams of them."""

import io

import numpy as np
from PIL import Image

import shardpipe as sp
from support import write_tar


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def png(array, **options):
    Image.fromarray(array).save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def tiff(array, **options):
    import tifffile

    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def noise(shape, dtype="uint16", seed=0):
    top = 2 if np.dtype(dtype).kind == "b" else 100 if np.dtype(dtype).itemsize == 1 else 30_000
    return np.random.default_rng(seed).integers(0, top, shape).astype(dtype)


def manifest_of(folder, samples):
    """`samples` are dicts of each extension's bytes. Their keys are their numbers."""
    members = {f"{n}.{e}": data for n, sample in enumerate(samples) for e, data in sample.items()}
    sp.build_manifest([write_tar(folder / "data.tar", members)], folder / "data.json")
    return str(folder / "data.json")


def rows_of(stream, count=None):
    """The valid rows of a pass or of some batches, each as a dict."""
    for _, batch in zip(range(count or 1 << 30), stream, strict=False):
        for row in np.flatnonzero(batch["valid"]):
            yield {name: column[row] for name, column in batch.items()}


def block_of(array, row, fill=0):
    """What a patch or a tile of an array with its channels first must hold."""
    size = row["target_size"].tolist()
    starts = row["crop_start"].tolist()
    part = array[(..., *(slice(at, at + side) for at, side in zip(starts, size, strict=True)))]
    padding = [(0, side - own) for side, own in zip(size, part.shape[-len(size) :], strict=True)]
    part = np.pad(part, [(0, 0)] * (part.ndim - len(size)) + padding, constant_values=fill)
    return part[..., ::-1] if row.get("flipped") else part
