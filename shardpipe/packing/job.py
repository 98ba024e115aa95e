"""One call of `pack` on one rank: parts, shards and manifests, each shared among the ranks."""

import hashlib
import json
from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

from shardpipe.arrays import Ints
from shardpipe.errors import ShardpipeError
from shardpipe.manifest.indexing.scanners import ProgressBar
from shardpipe.manifest.indexing.shard_scan import SCAN_VERSION, fault_conditions, pillow_settings
from shardpipe.packing.collection import Collection, LooseSample
from shardpipe.packing.order import PackSettings, cut, split_listed
from shardpipe.packing.output import MANIFESTS, check_free, keep_what_lasts
from shardpipe.packing.parts import SAMPLES, PartWriter, check_faults, hopeless
from shardpipe.packing.shards import Shards
from shardpipe.packing.summary import Summary
from shardpipe.packing.workspace import Workspace
from shardpipe.ranks.launch import Ranks

PARTS_VERSION = 1  # raise it whenever the same source and flags would give other parts
RESIZED_PART_BYTES = 32_000_000  # of the source. Resizing is slow, so many ranks should get some

_Numbered = Iterable[tuple[int, LooseSample]]


def run_job(
    collection: Collection,
    output: Path,
    settings: PackSettings,
    ranks: Ranks | None,
    overwrite: bool,
) -> dict[str, Any]:
    """Write the shards and manifests, and say what is in them."""
    with ProgressBar(
        unit=" samples", leave=False, disable=(ranks and ranks.rank > 0) or None
    ) as bar:
        bar.total = collection.count // (ranks or Ranks()).world_size
        job = _Job(collection, output, settings, ranks, bar.update)
        try:
            check_free(output, overwrite, collection.needed)
            with job.space.entered():
                if not job.space.is_ready():
                    job.make_ready()
        except (OSError, ShardpipeError):
            if not job.space.is_ready():  # or else this is its own output, and it has moved
                raise
    result = job.space.publish()
    result["box_classes"] = {int(number): name for number, name in result["box_classes"].items()}
    for name, totals in result["splits"].items():
        result["splits"][name] = {"manifest": str(output / MANIFESTS[name]), **totals}
    return result


class _Job:
    """What is to be done, which is the same on every rank."""

    def __init__(
        self,
        collection: Collection,
        output: Path,
        settings: PackSettings,
        ranks: Ranks | None,
        tick: Callable[[], object],
    ) -> None:
        self._collection, self._output, self._settings = collection, output, settings
        self._writer = PartWriter(collection, settings, tick)
        check_faults(collection.faults, settings)
        version, sizes = collection.measure()
        self.space = Workspace(output, _digest(collection, version, settings), ranks)
        self._listed = None if collection.parts else split_listed(collection, settings)
        self._readers = self._plan_parts(sizes)
        self._parts = [self.space.folder / f"part-{n:06}" for n in range(len(self._readers))]

    def make_ready(self) -> None:
        collection, space = self._collection, self.space
        space.share(self._parts, lambda n, draft: self._writer.write(self._readers[n](), draft))
        with hopeless():
            shards = Shards(self._parts, self._listed, collection, self._settings)
        space.share(
            [shard.folder for shard in shards.all],
            lambda n, draft: shards.copy_together(shards.all[n], draft),
            lambda n: shards.free_parts_of(shards.all[n]),
        )
        space.share([space.ready], lambda _, draft: self._conclude(shards, draft))

    def _plan_parts(self, sizes: Ints) -> list[Callable[[], _Numbered]]:
        """Samples that can be read in any order are cut as the shards will likely be."""
        parts, sample = self._collection.parts, self._collection.sample

        def read_in_a_row(part: int, first: int) -> _Numbered:
            return enumerate(parts[part].read(), first)

        def read_each(numbers: Ints) -> _Numbered:
            return ((number, sample(number)) for number in numbers.tolist())

        if self._listed is None:
            firsts = accumulate((part.count for part in parts[:-1]), initial=0)
            return [partial(read_in_a_row, *pair) for pair in enumerate(firsts)]
        limit = self._settings.shard_size
        limit = min(limit, RESIZED_PART_BYTES) if self._settings.buckets else limit
        groups = [own for order in self._listed.values() for own in cut(order, sizes, limit)]
        return [partial(read_each, numbers) for numbers in groups or self._listed.values()]

    def _conclude(self, shards: Shards, draft: Path) -> None:
        result = Summary(self._collection, self._parts, shards).write(draft)
        keep_what_lasts(self._output, draft)
        tars = {shard.name: shard.folder / SAMPLES for shard in shards.all}
        self.space.write_receipt(draft, tars, result)


def _digest(collection: Collection, version: str, settings: PackSettings) -> str:
    """Of all that the output depends on. `version` stands for the bytes of the source."""
    code = PARTS_VERSION, SCAN_VERSION, fault_conditions(), pillow_settings()
    listing = collection.classes, collection.box_classes, collection.roles, collection.faults
    facts = code, settings, version, listing, [part.count for part in collection.parts]
    digest = hashlib.sha256(json.dumps(facts, default=repr, sort_keys=True).encode())
    for key in collection.keys:
        digest.update(key.encode(errors="surrogatepass") + b"\0")
    return digest.hexdigest()[:32]
