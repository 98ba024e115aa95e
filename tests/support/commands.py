"""Commands run in the test's own process, which has torch loaded already, and what they leave."""

import io
import json
import tarfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from shardpipe.cli import main
from support import SIZES, picture


def command(*arguments):
    """The exit status, the output and the errors."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
    return status, out.getvalue(), err.getvalue()


def printed(*arguments):
    status, out, err = command(*arguments)
    assert status == 0, err
    return out


def result(*arguments):
    return json.loads(printed(*arguments, "--json"))


def refusal(*arguments):
    """The one line of a command that must fail."""
    status, out, err = command(*arguments)
    assert status in (1, 2) and not out
    assert err.startswith("error: ") and err.count("\n") == 1, err
    return err


def write_folder(folder, files):
    """`files` maps a name to bytes, to text, or to None for a picture."""
    for number, (name, data) in enumerate(files.items()):
        if data is None:
            data = picture(*SIZES[number % len(SIZES)], seed=number)
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return Path(folder)


def unpacked(folder, split="train"):
    """{key: {extension: bytes}} in stored order, as the standard library reads the shards."""
    samples = {}
    for shard in sorted(Path(folder).glob(f"{split}-*.tar")):
        with tarfile.open(shard) as tar:
            for entry in tar:
                parent, slash, name = entry.name.rpartition("/")
                stem, _, extension = name.partition(".")
                members = samples.setdefault(parent + slash + stem, {})
                assert extension not in members
                members[extension] = tar.extractfile(entry).read()
    return samples


def by_name(folder, extension):
    """One member of each sample, as text, in order of the pictures' original names."""
    return {
        members["name.txt"].decode(): members[extension].decode() if extension in members else None
        for members in sorted(unpacked(folder).values(), key=lambda own: own["name.txt"])
    }
