"""One rank on NCCL: tables on the GPU, in host memory and behind the cache, against stock FBGEMM's GPU kernels."""

import importlib

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.integrations.torchrec.models import (
    CACHED,
    TRAINING_OPS,
    Setup,
    Table,
    assert_close,
    build,
    moments,
    only_halfwide,
    tables_of,
    train,
    train_in_pipeline,
    weights,
)
from tests.support.ranks import joined

pytestmark = [pytest.mark.torchrec, pytest.mark.usefixtures("stock_torch")]

STEPS = range(6)
# One set, for batches of about 54 cached lookups: rows hit, miss, and find no line.
SETUP = Setup((Table("a", 90, 16, 0, CACHED, features=3), Table("b", 31, 16, 0, "fused_uvm"), Table("c", 40, 16)))
SETUP = SETUP.given(cache_sets=1, uvm_host_mapped=True)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def setup(request, tmp_path_factory):
    """The CPU runs the same steps, so that a fault in the test shows without a GPU."""
    on_gpu = request.param != "cpu"
    # Before `torch.empty` is wrapped. `pytest -m gpu` comes here too, on machines without TorchRec.
    (pytest.importorskip if on_gpu else importlib.import_module)("torchrec")
    if on_gpu and not torch._C._dispatch_has_kernel_for_dispatch_key("fbgemm::permute_2D_sparse_data", "CUDA"):
        pytest.skip("TorchRec on a GPU needs FBGEMM's GPU build")
    with joined(tmp_path_factory.mktemp("rank"), backend="nccl" if on_gpu else "gloo"):
        yield SETUP._replace(device=request.param)


def route(setup):
    return "torch" if setup.device == "cpu" else "triton"


def test_three_locations_train_save_and_load_as_stock(setup, tmp_path):
    ours, stock = build(setup), build(setup, False)
    (tables,) = tables_of(ours)
    assert tables.locations == ("cached", "host", "device")
    with only_halfwide(*TRAINING_OPS, "embedding_prefetch", route=route(setup)):
        outputs = train(ours, setup, STEPS)
    assert_close(outputs, train(stock, setup, STEPS))

    ours.load_state_dict({}, strict=False)  # loads nothing, and must lose nothing
    saved = weights(ours)
    assert_close((saved, moments(ours)), (weights(stock), moments(stock)))
    dcp.save(ours.state_dict(), checkpoint_id=tmp_path)
    assert_close(train(ours, setup, [6, 7]), train(stock, setup, [6, 7]))
    for model in (ours, stock):
        state = model.state_dict()
        dcp.load(state, checkpoint_id=tmp_path)
        model.load_state_dict(state)
    torch.testing.assert_close(weights(ours), saved, rtol=0, atol=0)
    assert_close(train(ours, setup, [6, 7]), train(stock, setup, [6, 7]))


def test_the_prefetch_pipeline_trains_as_stock(setup):
    ours, stock = build(setup.given(prefetch_pipeline=True)), build(setup, False)
    with only_halfwide(*TRAINING_OPS, "embedding_prefetch", route=route(setup)):
        outputs = train_in_pipeline(ours, setup, STEPS)
    assert_close(outputs, train(stock, setup, STEPS))
    assert_close((weights(ours), moments(ours)), (weights(stock), moments(stock)))
    (counts,) = [tables.cache_statistics() for tables in tables_of(ours) if tables.cache_shape]
    assert counts.batches == len(STEPS)
    assert 0 < counts.missed_rows < counts.rows


def test_adam_resumes_from_its_count_of_steps(setup, tmp_path):
    setup = setup._replace(optimizer="ADAM")
    first, second = build(setup), build(setup)
    with only_halfwide(*TRAINING_OPS, route=route(setup)):
        train(first, setup, STEPS)
    dcp.save(first.fused_optimizer.state_dict(), checkpoint_id=tmp_path)
    state = second.fused_optimizer.state_dict()
    dcp.load(state, checkpoint_id=tmp_path)
    second.fused_optimizer.load_state_dict(state)
    assert [int(tables.steps) for tables in tables_of(second)] == [len(STEPS)]
    assert_close(moments(second), moments(first))
