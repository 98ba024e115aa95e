"""A flag that cannot be parsed exits with 2, and one that does not suit the data with 1."""

import pytest
from support.commands import command, write_folder


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("--val=abc", 2), ("--val=150%", 2), ("--shard-size=500", 2), ("--val=9", 1), ("--val=1", 0)],
)
def test_pack(tmp_path, flag, expected):
    photos = write_folder(tmp_path / "photos", {"a.jpg": None, "b.jpg": None})
    status, _, errors = command("pack", photos, "-o", tmp_path / "out", flag)
    assert status == expected
    assert (f"argument {flag.partition('=')[0]}: must be a" in errors) == (expected == 2)
