"""The examples of docs/guides/remote.md run as they are written."""

import shutil

from support import examples, run


def test_the_examples_run(server, originals, tmp_path, monkeypatch):
    (server.folder / "bucket").symlink_to(".")
    (server.folder / "train.json").unlink()
    shutil.copytree(originals.parent, tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "dummy")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
    run("sh", "-c", examples("docs/guides/remote.md", "sh")[0])
    names = {}
    for example in examples("docs/guides/remote.md"):
        exec(example, names)
    assert names["images"].shape[:2] == (8, 3) and names["batch"]["valid"].all()
    assert list(tmp_path.glob("cache/ranges/*/*.range"))
