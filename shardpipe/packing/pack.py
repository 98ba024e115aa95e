"""`pack`, for Python and for the command: its arguments, their defaults and their checks."""

import functools
import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, ParamSpec

from shardpipe.codecs.video.codec import import_pyav
from shardpipe.errors import ShardpipeError, byte_count, one_of, warn, whole_number
from shardpipe.packing.arguments import (
    name_arguments,
    parse_buckets,
    parse_count_or_share,
    parse_names,
    parse_path,
    parse_text,
)
from shardpipe.packing.collection import SourceOptions, parse_members
from shardpipe.packing.job import run_job
from shardpipe.packing.order import PackSettings
from shardpipe.packing.source import collect
from shardpipe.packing.spool import spool_errors
from shardpipe.plan.buckets import Buckets, as_buckets
from shardpipe.ranks.launch import find_ranks
from shardpipe.storage.address import Location, as_path

DEFAULT_QUALITY = 90

_Arguments = ParamSpec("_Arguments")
_Result = dict[str, Any]


def _for_python(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Messages name arguments in place of flags, and what the command would advise is a warning."""
    parameters = inspect.signature(function).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}

    @functools.wraps(function)
    def call(*places: _Arguments.args, **flags: _Arguments.kwargs) -> _Result:
        given = [value for value in flags.values() if isinstance(value, str)]
        reword = functools.partial(name_arguments, defaults=defaults, given=given)
        try:
            result = function(*places, **flags)
        except ShardpipeError as error:
            error.args = (reword(str(error)),)
            raise
        result["ignored"] = {reword(why): note for why, note in result["ignored"].items()}
        result["advice"] = list(map(reword, result["advice"]))
        result["left_out"] = faults = list(map(reword, result["left_out"]))
        for line in result["advice"]:
            warn(line)
        if faults:
            warn(f"{len(faults):,} sample(s) were left out. The first is {faults[0]}")
        return result

    return call


@_for_python
def pack(
    source: Location,
    output: Location,
    *,
    shard_size: int | str = "500MB",
    shuffle: bool = True,
    seed: int = 0,
    skip_bad: bool = False,
    overwrite: bool = False,
    distributed: bool = False,
    val: int | float | str = 0,
    where: str | None = None,
    video: bool = False,
    unpaired: bool = False,
    split: Location | None = None,
    allow_splits: bool = False,
    without: str | Sequence[str] = (),
    metadata: Location | None = None,
    picture_column: str | None = None,
    caption_column: str | None = None,
    yolo: bool = False,
    images: Location | None = None,
    crowds: Literal["apart", "objects"] | None = None,
    boxes_on: Literal["upright", "stored"] | None = None,
    mask: str | Sequence[str] = (),
    pair: str | Sequence[str] = (),
    resize: int | str | list[int] | list[str] | Buckets | None = None,
    copy: str | Sequence[str] = (),
    quality: int | None = None,
) -> dict[str, Any]:
    """Write WebDataset shards and their manifest, as the command `shardpipe pack` does.

    ```python
    sp.pack("photos", "shards", val="2%", resize=512)
    data = sp.Dataset("shards/manifest.json")
    ```

    Each flag of the command is an argument, with `_` for `-`, and `shardpipe pack --help` describes
    them all. One that can be repeated takes a name or a list.

    Args:
        source: A folder, a COCO file, Parquet files or a manifest.
        output: A folder on a disk.
        shard_size: The largest size of a shard, in bytes or as `"500MB"`.
        distributed: Share the work among the ranks of `torchrun`, `srun` or `mpirun`, which must
            all reach `output`. All return when the whole is done, and the files are the same for
            any number of ranks. If one dies, the others do its share.
        val: How many images to set aside in `val.json`: a count, or a share as `0.02` or `"2%"`.
        resize: The buckets to fit the images to, as a stream takes them.

    Returns:
        What `--json` prints. `["splits"]["train"]["manifest"]` is the manifest's path, and
            `["read_with"]` the `fields=` that reads the shards. Its `advice`, and samples that
            were `left_out`, are also warnings.

    If a run is killed, the same call goes on from what was finished, on any number of ranks.
    """
    for name, value in dict(locals()).items():
        if isinstance(_DEFAULTS.get(name), bool):
            one_of(name, value, True, False)
    one_of("crowds", crowds, "apart", "objects", None)
    one_of("boxes_on", boxes_on, "upright", "stored", None)
    if quality is not None and not (resize and 1 <= whole_number("quality", quality) <= 100):
        raise ShardpipeError("--quality is a number from 1 to 100, and needs --resize.")
    if (copied := parse_members(parse_names("--copy", copy))) and not resize:
        raise ShardpipeError("--copy needs --resize. Without it, all bytes are copied as they are.")
    if "://" in (output := as_path("output", output, "a folder")):
        raise ShardpipeError("The output is a local folder, not a URL. Copy it there afterwards.")
    if split is not None and allow_splits:
        raise ShardpipeError("Pass either --split or --allow-splits, not both.")
    settings = PackSettings(
        shard_size=byte_count("--shard-size", shard_size),
        shuffle=bool(shuffle),
        seed=whole_number("seed", seed),
        val=parse_count_or_share("--val", val),
        skip_bad=bool(skip_bad),
        buckets=_parse_resize(resize),
        quality=int(quality or DEFAULT_QUALITY),
        copied=tuple(sorted(copied)),
        reading=SourceOptions(
            split=parse_text("--split", split),
            allow_splits=bool(allow_splits),
            unpaired=bool(unpaired),
            crowds=crowds,
            boxes_on=boxes_on,
            video=bool(video),
            yolo=bool(yolo),
            images=parse_path("--images", images),
            mask=parse_names("--mask", mask),
            pair=parse_names("--pair", pair),
            metadata=parse_path("--metadata", metadata),
            picture_column=parse_text("--picture-column", picture_column),
            caption_column=parse_text("--caption-column", caption_column),
            where=parse_text("--where", where),
            without=parse_names("--without", without),
        ),
    )
    ranks = find_ranks(distributed=True) if distributed else None
    folder = Path(os.path.expanduser(output))
    with spool_errors():
        collection = collect(as_path("source", source), folder, settings.reading)
        if collection.video:
            import_pyav()
        return run_job(collection, folder, settings, ranks, bool(overwrite))


_DEFAULTS = inspect.unwrap(pack).__kwdefaults__


def _parse_resize(resize: object) -> Buckets | None:
    if resize is None:
        return None
    try:
        buckets = parse_buckets(resize)[0] if isinstance(resize, str) else as_buckets(resize)
    except ShardpipeError as error:
        raise ShardpipeError(f"--resize: {error}") from None
    if not buckets.sizes:
        raise ShardpipeError(f"--resize needs buckets that have sizes, not {buckets}.")
    return buckets
