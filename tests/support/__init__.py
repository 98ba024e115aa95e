"""Real tars, real commands and real ranks for the tests."""

import io
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[2]
SHARED = Path(os.environ.get("SHARDPIPE_TEST_DATA", ROOT.parent / "shared" / "data"))
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"no public test files in {SHARED}")

SIZES = [(48, 48), (64, 48), (48, 64), (80, 40), (40, 80), (64, 48), (60, 45)]  # width, height


def picture(width, height, seed=0, format="JPEG", **options):
    """The bytes of a smooth picture that differs for every seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    file = io.BytesIO()
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    image.save(file, format, **options)
    return file.getvalue()


def write_tar(path, members, format=tarfile.PAX_FORMAT):
    """`members` is a dict, or a list of pairs, of name and bytes."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=format) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return str(path)


def sample(number, prefix=""):
    """The members of the sample with the key `prefix` + five digits."""
    key = f"{prefix}{number:05}"
    return {
        f"{key}.jpg": picture(*SIZES[number % len(SIZES)], seed=number),
        f"{key}.txt": f"caption {number}".encode(),
        f"{key}.cls": str(number % 10).encode(),
    }


def write_shards(folder, samples, shards, name="train", prefix="", make=sample):
    """Samples 0 to `samples` - 1, in order, in `name`-000.tar and so on."""
    return [
        write_tar(
            Path(folder, f"{name}-{shard:03}.tar"),
            {k: v for number in part for k, v in make(int(number), prefix).items()},
        )
        for shard, part in enumerate(np.array_split(np.arange(samples), shards))
    ]


def valid_keys(batches):
    return [k for b in batches for k, valid in zip(b["__key__"], b["valid"], strict=True) if valid]


def run(*command, status=0, env=None, **options):
    """Run a program to its end, and check its exit status unless that is None."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    done = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        env=environment | (env or {}),
        **options,
    )
    assert status in (None, done.returncode), done.stdout + done.stderr
    return done


def shardpipe(*arguments, **options):
    return run(sys.executable, "-m", "shardpipe", *arguments, **options)


def torchrun(ranks, *arguments, **options):
    """Ranks on this machine, which meet on a free port of the loopback interface."""
    launcher = sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    return run(*launcher, *meeting, *arguments, **options)


def examples(page, language="python"):
    """The code blocks of a page of the docs."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
