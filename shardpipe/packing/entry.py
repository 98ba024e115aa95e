"""A picture in a folder, with the members that it is given while the folder is listed."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from shardpipe.manifest.format import NAME
from shardpipe.packing.files import extension_of
from shardpipe.packing.sample import Members
from shardpipe.storage.compression import MAX_MEMBER_BYTES

# A path from the root, the bytes themselves, or a function of the members that were read before.
Content = str | bytes | Callable[[Members], bytes]


class FoundFile(NamedTuple):
    """A picture's path from the root, and where each member of its sample will come from."""

    picture: str
    members: dict[str, Content]

    @classmethod
    def of(cls, picture: str) -> "FoundFile":
        return cls(picture, {extension_of(picture): picture})

    def read(self, root: Path) -> Members:
        members = {NAME: os.fsencode(self.picture).decode(errors="backslashreplace").encode()}
        for extension, content in self.members.items():
            if isinstance(content, str):
                content = read_file(root / content)
            members[extension] = content if isinstance(content, bytes) else content(members)
        return members


def read_file(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError(f"{path.name} is no regular file, or a link that leads nowhere")
    try:
        if (size := path.stat().st_size) > MAX_MEMBER_BYTES:
            raise ValueError(f"{size:,} bytes is past the limit of {MAX_MEMBER_BYTES:,}")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path.name}: {error.strerror}") from None
