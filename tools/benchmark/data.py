"""Pictures, and the tars that hold them."""

import io
import random
import tarfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image

from tools.benchmark.launch import ROOT, Failure

PHOTOS = ROOT.parent / "shared" / "data" / "photos"


@dataclass(frozen=True)
class Dataset:
    """Shards that each hold all the originals once, so that no worker is dealt a heavier share."""

    folder: Path
    originals: tuple[Path, ...]  # a sample's name is its place here, in six digits
    reencoded: bool = False

    @property
    def shards(self) -> list[str]:
        return sorted(map(str, self.folder.glob("*.tar")))

    @property
    def manifest(self) -> Path:
        return self.folder / "manifest.json"


def find_jpegs(folder: Path, baseline_only: bool = False) -> list[Path]:
    """Those that every contender reads alike: grey or RGB, and stored upright."""
    found = []
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".jpg", ".jpeg") and path.is_file():
            with Image.open(path) as image:
                plain = image.format == "JPEG" and image.mode in ("L", "RGB")
                upright = image.getexif().get(ExifTags.Base.Orientation, 1) <= 1
                if plain and upright and not (baseline_only and "progressive" in image.info):
                    found.append(path.resolve())
    if not found:
        raise Failure(f"{folder} is missing, or holds no JPEG to use. Name another with --photos.")
    return found


def write_tar(path: Path, samples: Iterable[tuple[str, dict[str, bytes]]]) -> None:
    """Each sample is a key, and its members by extension."""
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for key, members in samples:
            for extension, data in members.items():
                info = tarfile.TarInfo(f"{key}.{extension}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))


def write_shards(folder: Path, originals: list[Path], extension: str, shards: int = 4) -> Dataset:
    folder.mkdir()
    for shard in range(shards):
        order = random.Random(shard).sample(range(len(originals)), len(originals))
        samples = (
            (f"{shard:03}-{n:06}", {extension: originals[n].read_bytes(), "txt": b"%06d" % n})
            for n in order
        )
        write_tar(folder / f"{shard:03}.tar", samples)
    return Dataset(folder, tuple(originals))
