"""Completes batches on a device: nvImageCodec decodes their JPEGs, and `resize` fits them."""

import math
import os
from importlib import import_module
from typing import Any

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray

from shardpipe.codecs.base import Context
from shardpipe.codecs.picture.fit import fit_picture, fit_pixels
from shardpipe.codecs.picture.pixels import Decoded
from shardpipe.errors import ShardpipeError, describe, warn
from shardpipe.gpu.orders import CHECKED_IMAGES, Check, Decoding, DeviceColumn, Orders, Resizing
from shardpipe.gpu.resize import fill_padding, resize
from shardpipe.job import Sample
from shardpipe.machine import rank_cores

MAX_THREADS = 4  # of nvImageCodec, besides the one that calls it
MIN_PSNR = 30  # dB. Decoders differ in how they smooth colours, and a wrong image has under 20.

# Colours are smoothed as on the CPU. By default, a GPU with no engines would leave the Huffman
# codes of all but large images to the CPU, which is most of the work.
_OPTIONS = ":fancy_upsampling=1 nvjpeg_cuda_decoder:hybrid_huffman_threshold=0"
_WAY_OUT = "Check the driver and nvImageCodec, or leave device out of Decode."


def import_nvimgcodec() -> Any:
    """It prints errors for the JPEG 2000 and TIFF libraries that it lacks, and we do not need."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return import_module("nvidia.nvimgcodec")
    except ImportError as error:
        raise ShardpipeError(
            f"Decode(device=) needs nvImageCodec ({error}). Run: pip install 'shardpipe[gpu]'"
        ) from None
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


class JpegDecoder:
    """nvImageCodec, on the calling thread's CUDA stream, or on the CPU. One thread uses it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._library = device, (library := import_nvimgcodec())
        self._in_use: object = None  # what a decoding that is under way may still read
        if device.type == "cuda":
            # The engines get all that they can take. A share would make an image's pixels depend
            # on its place in the batch.
            number, kinds = device.index, [library.HW_GPU_ONLY, library.HYBRID_CPU_GPU]
        else:
            number, kinds = library.NVIMGCODEC_DEVICE_CPU_ONLY, [library.CPU_ONLY]
        threads = max(1, min(rank_cores() - 1, MAX_THREADS))
        try:
            self._decoder = library.Decoder(
                number, threads, list(map(library.Backend, kinds)), _OPTIONS
            )
        except RuntimeError as error:
            raise ShardpipeError(
                f'nvImageCodec cannot start on "{device}": {error} {_WAY_OUT}'
            ) from None

    def decode(self, jpegs: list[NDArray[np.uint8]], outs: list[torch.Tensor]) -> list[int]:
        """Decode whole images, since a region can crash an H100. Returns those that it refuses."""
        on_gpu = self._device.type == "cuda"
        stream = torch.cuda.current_stream(self._device).cuda_stream if on_gpu else 0
        images = self._library.as_images(outs if on_gpu else [o.numpy() for o in outs], stream)
        sources = list(map(self._library.CodeStream, jpegs))
        self.drain()  # the engines do not wait for the kernels that still read this memory
        self._in_use = jpegs, sources, images
        results = self._decoder.decode(sources, images=images, cuda_stream=stream)
        return [number for number, result in enumerate(results) if result is None]

    def close(self) -> None:
        """End its threads now. A forked child that collected it would wait for them for ever."""
        self.drain()
        self._decoder = None

    def drain(self) -> None:
        """Wait for the stream, asleep. `synchronize` would spin, and take a core."""
        if self._device.type == "cuda":
            done = torch.cuda.Event(blocking=True)
            torch.cuda.current_stream(self._device).record_event(done).synchronize()
        self._in_use = None


class BatchDecoder:
    """Carries out `Orders` whose tensors are on the device already. One thread uses it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._jpegs = device, JpegDecoder(device)
        self._pixels = self._allocate(0)  # the images of one decoding, at their own size
        self._unchecked, self._has_warned = CHECKED_IMAGES, False

    def complete(self, orders: Orders) -> tuple[Sample, list[torch.Tensor]]:
        """The batch, and the memory of the tensors that were made for it."""
        slots = [self._add_output(orders.batch, output) for output in orders.outputs]
        for decoding in orders.decodings:
            for stack, images in zip(decoding, self._decode(orders, decoding), strict=True):
                for resizing in stack.resizings:
                    slots[resizing.output][resizing.slots] = _fit(images, resizing)
            del images  # or a larger decoding would find this memory still in use
        for check in orders.checks[: self._unchecked]:
            self._unchecked -= _compare(orders, check, slots[check.output][check.slot])
        return orders.batch, slots

    def release(self) -> None:
        """Give the device's memory back to torch."""
        self._jpegs.drain()
        self._pixels = self._allocate(0)

    def close(self) -> None:
        self.release()
        self._jpegs.close()

    def _allocate(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.uint8, device=self._device)

    def _add_output(self, batch: Sample, output: DeviceColumn) -> torch.Tensor:
        """Put it in the batch, with the channels last in memory. Returns it as [slot, H, W, 3]."""
        *leading, channels, height, width = output.shape
        memory = self._allocate(*leading, height, width, channels)
        tensor = memory.movedim(-1, -3)
        for row, pixels in output.decoded.items():
            tensor[row] = pixels
        *outer, last = output.name, *output.place
        holder: Any = batch
        for key in outer:
            holder = holder[key]
        holder[last] = tensor
        return memory.view(-1, height, width, channels)

    def _decode(self, orders: Orders, decoding: Decoding) -> list[torch.Tensor]:
        """The images of each stack, each in the top left corner of its padded size."""
        sizes = [math.prod(stack.shape) for stack in decoding]
        if len(self._pixels) < sum(sizes):
            self.release()
            self._pixels = self._allocate(1 << (sum(sizes) - 1).bit_length())
        pixels, start, stacks = self._pixels, 0, []
        jpegs, outs, rows = [], [], []
        for (shape, files, _), size in zip(decoding, sizes, strict=True):
            stacks.append(pixels[start : start + size].view(shape))
            step, *strides = stacks[-1].stride()
            for first, stop, height, width, row in files.tolist():
                jpegs.append(orders.jpegs[first:stop])
                outs.append(pixels.as_strided((height, width, 3), strides, start))
                rows.append(row)
                start += step
        if refused := self._jpegs.decode(jpegs, outs):
            self._report_refusal(orders, rows[refused[0]], len(refused) == len(jpegs))
        for number in refused:  # the CPU cannot fail on them, as `jpeg` explains
            outs[number].copy_(torch.from_numpy(fit_picture(jpegs[number].tobytes(), Context())))
        return stacks

    def _report_refusal(self, orders: Orders, row: int, refused_all: bool) -> None:
        refusal = f'nvImageCodec refused this JPEG on "{self._device}"'
        if refused_all and self._unchecked == CHECKED_IMAGES <= len(orders.checks):
            cause = f"{refusal}, and all others of the first batch. {_WAY_OUT}"
            raise ShardpipeError(_describe_row(orders, row, cause))
        if not self._has_warned:
            self._has_warned = True
            warn(_describe_row(orders, row, f"{refusal}. The CPU decodes those, which is slower."))


def _fit(images: torch.Tensor, resizing: Resizing) -> torch.Tensor:
    fitted = resize(images[resizing.images], resizing.windows, resizing.size, resizing.taps)
    if resizing.fill is not None:
        fitted = fill_padding(fitted, resizing.windows, resizing.fill)
    return fitted.transpose(1, 2) if resizing.is_turned else fitted


def _compare(orders: Orders, check: Check, made: torch.Tensor) -> bool:
    """Refuse a view that is not like the CPU's. False if the image is no test of that."""
    start, stop, _, _, row = check.file.tolist()
    try:
        pixels = simplejpeg.decode_jpeg(orders.jpegs[start:stop])
    except ValueError:  # each decoder reads past a blemish in its own way
        return False
    expected = np.empty(made.shape, np.uint8)
    fit_pixels(Decoded(pixels, 1), check.header, check.geometry, expected)
    error = np.mean((made.cpu().numpy().astype(np.float32) - expected) ** 2)
    if error > 255**2 / 10 ** (MIN_PSNR / 10):
        cause = (
            f'its image on "{made.device}" is not the one that the CPU makes: their PSNR is '
            f"{10 * math.log10(255**2 / error):.0f} dB, and must be {MIN_PSNR}. {_WAY_OUT}"
        )
        raise ShardpipeError(_describe_row(orders, row, cause))
    return True


def _describe_row(orders: Orders, row: int, cause: str) -> str:
    return describe(orders.batch["__url__"][row], orders.batch["__key__"][row], cause)
