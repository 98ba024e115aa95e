# mypy: disable-error-code="import-not-found, import-untyped"
"""DALI: its indexed webdataset reader, decoder and resize, all in one graph."""

from typing import Any

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, math, types
from torch.utils.dlpack import from_dlpack

from tools.benchmark.comparison.cropping import RATIO, SCALE
from tools.benchmark.comparison.fitting import Size, bucket_sizes
from tools.benchmark.comparison.job import Batch, Job
from tools.benchmark.contenders import Batches

# With buffers for ImageNet's largest images made ahead, as in DALI's own example for ResNet-50.
MIXED = {"device": "mixed", "preallocate_width_hint": 5980, "preallocate_height_hint": 6430}


def on_cpu(job: Job, threads: int) -> Batches:
    pipeline = Pipeline(batch_size=job.batch_size, num_threads=threads, device_id=None)
    with pipeline:
        data, names = _read(job)
        if job.resolution and job.random_crop:
            pipeline.set_outputs(*_crop(data, job.resolution), names)
        else:
            pipeline.set_outputs(_fit(data, job.resolution) if job.resolution else data, names)
    pipeline.build()
    while job.random_crop:
        images, *cuts, names = (output.as_array() for output in pipeline.run())
        images = torch.from_numpy(images).permute(0, 3, 1, 2)
        yield {"txt": names, "image": images, "cuts": np.column_stack(cuts)}
    if job.resolution:
        yield from _by_bucket(pipeline, job.batch_size)
    while True:
        data, names = pipeline.run()
        yield {"txt": names.as_array(), "bin": data.as_array()}  # copies, as DALI reuses its own


def mixed(job: Job, threads: int, device: str) -> Batches:
    """Random crops, decoded and resized on a GPU. With "cpu", the same graph runs without one."""
    gpu = None if device == "cpu" else torch.device(device).index or 0
    pipeline = Pipeline(batch_size=job.batch_size, num_threads=threads, device_id=gpu)
    with pipeline:
        data, names = _read(job)
        pipeline.set_outputs(*_crop(data, job.resolution or 0, on_gpu=gpu is not None), names)
    pipeline.build()
    while True:
        images, *rest = pipeline.run()
        *cuts, names = (output.as_array() for output in rest)
        images = from_dlpack(images.as_tensor()).permute(0, 3, 1, 2)
        yield {"txt": names, "image": images, "cuts": np.column_stack(cuts)}


def _read(job: Job) -> Any:
    return fn.readers.webdataset(
        paths=job.data.shards,
        index_paths=[f"{shard}.dali" for shard in job.data.shards],
        ext=["jpg" if job.resolution else "bin", "txt"],
        random_shuffle=True,
        initial_fill=job.shuffle_buffer,
    )


def _crop(jpeg: Any, side: int, on_gpu: bool = False) -> tuple[Any, ...]:
    """The picture and its cut. Only the box is decoded, as by `decoders.image_random_crop`."""
    corner, size = fn.random_crop_generator(
        fn.peek_image_shape(jpeg)[:2], random_area=SCALE, random_aspect_ratio=RATIO
    )
    flipped = fn.random.coin_flip()
    image = fn.decoders.image_slice(
        jpeg, corner, size, axis_names="HW", output_type=types.RGB, **(MIXED if on_gpu else {})
    )
    image = fn.resize_crop_mirror(
        image, size=(side, side), mirror=flipped, interp_type=types.INTERP_CUBIC, antialias=True
    )
    return image, corner, size, flipped


def _fit(jpeg: Any, resolution: int) -> Any:
    buckets = np.array(bucket_sizes(resolution), np.float32)
    log_ratios = np.log(buckets[:, 0] / buckets[:, 1])
    size = fn.peek_image_shape(jpeg, dtype=types.FLOAT)[:2]
    # The buckets go from tallest to widest, so the nearest is the number of borders passed.
    passed = math.log(size[0] / size[1]) < types.Constant((log_ratios[1:] + log_ratios[:-1]) / 2)
    nearest = fn.reductions.sum(fn.cast(passed, dtype=types.INT32))
    bucket = types.Constant(buckets)[nearest]
    cover = math.floor(size * fn.reductions.max(bucket / size) + 0.5)
    corner = math.floor((cover - bucket) / 2)
    return fn.resize(
        fn.decoders.image(jpeg, device="cpu", output_type=types.RGB),
        size=bucket,
        roi_start=corner / cover,
        roi_end=(corner + bucket) / cover,
        roi_relative=True,
        interp_type=types.INTERP_CUBIC,
        antialias=True,
    )


def _by_bucket(pipeline: Any, batch_size: int) -> Batches:
    """The reader cannot group by shape, so each picture is copied into its bucket's next batch.

    "fitted" gives DALI credit for the pictures that still wait in these queues.
    """
    queues: dict[Size, Batch] = {}
    fitted = 0
    while True:
        images, names = pipeline.run()
        for row in range(batch_size):
            image = np.asarray(images[row])
            bucket = image.shape[0], image.shape[1]
            if bucket not in queues:
                queues[bucket] = {"txt": [], "image": np.empty((batch_size, *bucket, 3), np.uint8)}
            queue = queues[bucket]
            queue["image"][len(queue["txt"])] = image
            queue["txt"].append(names.at(row).tobytes())
            fitted += 1
            if len(queue["txt"]) == batch_size:
                stacked = torch.from_numpy(queues.pop(bucket)["image"]).permute(0, 3, 1, 2)
                yield {"txt": queue["txt"], "image": stacked, "fitted": fitted}
                fitted = 0
