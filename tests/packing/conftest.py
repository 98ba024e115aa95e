import pytest
from support.commands import result, write_folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def pack_files(tmp_path, out, monkeypatch):
    """Writes files to a new working folder, and packs `source` there into `out`."""
    (tmp_path / "in").mkdir()
    monkeypatch.chdir(tmp_path / "in")

    def pack_files(files, *flags, source=".", run=result):
        write_folder(".", files)
        return run("pack", source, "-o", out, "--overwrite", "--no-shuffle", *flags)

    return pack_files
