import pytest

from halfwide.integrations.trl import restore_trl


@pytest.fixture(autouse=True)
def trl(stock_torch, monkeypatch):
    module = pytest.importorskip("trl", reason="run `make test-trl`")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    yield module
    restore_trl()


@pytest.fixture
def utils(trl):
    from trl.trainer import utils

    return utils


@pytest.fixture(params=[False, True], ids=["all-positions", "kept-positions"])
def either_packing(request, utils, monkeypatch):
    """On a GPU, TRL passes only the positions that have a label."""
    monkeypatch.setattr(utils, "_use_triton", lambda device: request.param)
