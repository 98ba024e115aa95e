"""A column of JPEGs decoded by nvJPEG and fitted by torch, on the current CUDA stream."""

from collections.abc import Iterator, Sequence
from importlib import import_module

import torch
from torch.nn.functional import interpolate

from shardpipe.codecs.picture.encoded import Encoded, EncodedColumn
from shardpipe.geometry import Geometry, Size

MAX_PIXELS = 1 << 27  # that are decoded in one call, which bounds their memory to 400 MB


class Undecodable(Exception):
    """The GPU has refused some JPEG of a batch. It does not say which."""


def decode_column(column: EncodedColumn, device: torch.device) -> torch.Tensor:
    """`uint8[B, 3, H, W]` or `[B, views, 3, H, W]`, with the channels last in memory."""
    *views, _, height, width = column.rows[0].shape
    shape = len(column.rows), *views, height, width, 3
    pictures = torch.empty(shape, dtype=torch.uint8, device=device).movedim(-1, -3)
    encoded = []
    for row, out in zip(column.rows, pictures, strict=True):
        if isinstance(row, Encoded):
            encoded.append((row, out))
        else:
            out.copy_(row)
    for group in _groups(encoded):
        decoded = decode_jpegs([row.data for row, _ in group], device)
        for (row, out), pixels in zip(group, decoded, strict=True):
            if pixels.shape[1:] != row.size:  # it has read damaged EXIF in another way
                raise Undecodable(f"a picture of {row.size} was decoded to {pixels.shape[1:]}")
            floats = pixels[None].float()
            for geometry, view in zip(row.geometries, out if views else [out], strict=True):
                _fit(floats, geometry, view)
    return pictures


def decode_jpegs(jpegs: list[bytes], device: torch.device) -> list[torch.Tensor]:
    """Each as upright `uint8[3, H, W]`."""
    decode_jpeg = import_module("torchcodec.decoders").decode_jpeg
    # The hardware decoder does not wait for its stream, and may be given memory that kernels in
    # that stream's queue have yet to read.
    torch.cuda.current_stream(device).synchronize()
    try:
        return list(decode_jpeg(jpegs, device=device))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Undecodable(str(error)) from None


def _groups(
    rows: Sequence[tuple[Encoded, torch.Tensor]],
) -> Iterator[Sequence[tuple[Encoded, torch.Tensor]]]:
    start = pixels = 0
    for stop, (row, _) in enumerate(rows, 1):
        pixels += row.size[0] * row.size[1]
        if pixels >= MAX_PIXELS or stop == len(rows):
            yield rows[start:stop]
            start, pixels = stop, 0


def _fit(picture: torch.Tensor, geometry: Geometry, out: torch.Tensor) -> None:
    """From `float32[1, 3, H, W]`, as `fit.fit_pixels` does it on the CPU."""
    unflipped = geometry._replace(flipped=False)
    if geometry.is_padded:
        for channel, fill in zip(out, geometry.fill, strict=True):
            channel.fill_(fill)
        out = out[(..., *geometry.paste)]
    if geometry.cuts_first:
        box = unflipped.source_at((picture.shape[2], picture.shape[3]))
        fitted = _scale(picture[(..., *box)], (out.shape[1], out.shape[2]))
    else:
        fitted = _scale(picture, geometry.scaled)[(..., *unflipped.cut)]
    out.copy_(fitted.flip(-1) if geometry.flipped else fitted)


def _scale(picture: torch.Tensor, size: Size) -> torch.Tensor:
    if picture.shape[2:] == size:
        return picture[0]
    return interpolate(picture, size, mode="bicubic", antialias=True)[0].clamp_(0, 255).round_()
