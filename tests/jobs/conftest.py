import pytest


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    """The pages name their data by relative paths."""
    monkeypatch.chdir(tmp_path)
