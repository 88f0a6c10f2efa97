import pytest

from halfwide.integrations.trl import restore_trl


@pytest.fixture(autouse=True)
def trl(stock_torch, monkeypatch):
    module = pytest.importorskip("trl", reason="run `make test-trl`")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    yield module
    restore_trl()
