"""A stream loads the workers, the devices and the pixel cache only if it uses them."""

import sys

from support import run

SCRIPT = """
import sys, shardpipe as sp

def loaded():
    parts = "runtime.workers", "runtime.transfer", "pixelcache"
    return [part for part in parts if f"shardpipe.{part}" in sys.modules]

def first_batch(decode, **options):
    stream = sp.TrainStream(sys.argv[1], batch_size=2, buckets=64, decode=decode)
    with sp.Loader(stream, **options) as loader:
        next(iter(loader)), loader.stats()

first_batch(True, num_workers=0)
assert loaded() == [], loaded()
first_batch(sp.Decode(cache=True), num_workers=1, device="meta")
assert len(loaded()) == 3, loaded()
"""


def test_optional_parts_load_on_first_use(manifest, tmp_path):
    run(sys.executable, "-c", SCRIPT, manifest, env={"SHARDPIPE_CACHE": str(tmp_path)})
