"""A Lightning that was installed without our extra may be one that miscounts steps on resume."""

import lightning
import pytest

import shardpipe as sp
from shardpipe.frameworks.lightning import DataModule


@pytest.mark.parametrize(("version", "warned"), [("2.4.0", True), ("2.10.0", False)])
def test_a_resume_warns_only_on_such_a_release(manifest, monkeypatch, recwarn, version, warned):
    module = DataModule(sp.Loader(sp.TrainStream(manifest, batch_size=4, decode=False)))
    monkeypatch.setattr(lightning, "__version__", version)
    module.load_state_dict(module.state_dict())
    assert any("one step too many" in str(warning.message) for warning in recwarn) == warned
