"""A Lightning that was installed without our extra may be one that miscounts steps on resume."""

import lightning
import pytest

import shardpipe as sp
from shardpipe.frameworks.lightning import DataModule


def test_a_resume_is_refused_only_on_such_a_release(manifest, monkeypatch):
    module = DataModule(sp.Loader(sp.TrainStream(manifest, batch_size=4, decode=False)))
    monkeypatch.setattr(lightning, "__version__", "2.10.0")
    module.load_state_dict(module.state_dict())
    monkeypatch.setattr(lightning, "__version__", "2.4.0")
    with pytest.raises(sp.ShardpipeError, match="one step too many"):
        module.load_state_dict(module.state_dict())
