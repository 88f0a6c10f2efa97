"""The cache on a GPU: streams, memory, and FBGEMM's CUDA build. All use one layout, to compile few kernels."""

import pytest
import torch
from torch.testing import assert_close

from halfwide.integrations import fbgemm
from tests.integrations.fbgemm.support import (
    CACHED,
    LARGE,
    SHARED,
    assert_equal,
    batch,
    noise,
    specs,
    split,
    state_of,
    train,
    trained,
)
from tests.support.checks import no_waiting, runs_on

pytestmark = pytest.mark.gpu

SETTINGS = {"optimizer": "EXACT_ROWWISE_ADAGRAD", "uvm_host_mapped": True}


def cached(**settings):
    return split("cuda", LARGE, locations=CACHED, **SETTINGS | {"cache_sets": 1} | settings)


@pytest.fixture
def real():
    library = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    if not torch._C._dispatch_has_kernel_for_dispatch_key("fbgemm::lru_cache_populate", "CUDA"):
        pytest.skip("this build of FBGEMM has no GPU kernels")
    return library


def test_a_pipeline_on_two_streams_waits_for_nothing_and_changes_no_number():
    metrics = fbgemm.RecordCacheMetrics(True, True)
    module = cached(prefetch_pipeline=True, gather_uvm_cache_stats=True, record_cache_metrics=metrics)
    plain = split("cuda", LARGE, **SETTINGS)
    inputs = [batch("cuda", seed, LARGE) for seed in range(8)]
    wanted = [train(plain, *each) for each in inputs]
    gradient = noise(wanted[0])
    outputs = [train(module, *inputs[0])]
    main = torch.cuda.current_stream()
    side = torch.cuda.Stream()
    side.wait_stream(main)
    with runs_on("triton") as calls, no_waiting():
        for step in range(1, 9):
            if step < 8:
                with torch.cuda.stream(side):
                    module.prefetch(*inputs[step], forward_stream=main)
            if step > 1:
                outputs.append(module(*inputs[step - 1]))
                outputs[-1].backward(gradient)
                module.set_learning_rate(module.get_learning_rate())
        statistics = module.get_uvm_cache_stats(), module.get_cache_miss_counter(), module.get_table_wise_cache_miss()
    assert "embedding_flush" not in {call.op for call in calls}
    assert_equal(outputs, wanted)
    assert_equal(state_of(module), state_of(plain))
    stats, misses, by_feature = statistics
    assert stats[0] == 8
    assert stats[3] == misses[1] == by_feature.sum() > 32


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize("assign", [False, True])
def test_loading_puts_no_host_table_on_the_gpu(assign):
    tables = [(2**19, 8), (40, 4), (2**18, 12)]  # 28 MiB
    saved = split("cpu", tables, optimizer="EXACT_ROWWISE_ADAGRAD", seed=1).state_dict()
    saved["weights_host"] = saved["weights_host"].half()
    if assign:  # this takes the checkpoint's device
        saved |= {name: saved[name].cuda() for name in ("weights_dev", "momentum1_dev")}
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        specs(tables, "cuda", locations=CACHED), SHARED, cache_sets=1, optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    module.load_state_dict(saved, assign=assign)
    assert torch.cuda.max_memory_allocated() - before < 2**23  # the momentum takes 3 MiB
    assert module.weights_dev.is_cuda
    assert module.weights_uvm.is_cuda
    assert module.state_dict()["weights_uvm"].is_cpu
    assert_equal(torch.cat([table.flatten() for table in state_of(module)[:3]]), saved["weights_host"].float())


@pytest.mark.parametrize("sets", [1, 64])
def test_beside_fbgemm(real, sets):
    """With 64 sets nothing is evicted. With one the two keep other rows, but the first batch still counts alike."""

    def run(library):
        settings = SETTINGS | {"cache_sets": sets, "gather_uvm_cache_stats": True}
        module = split("cuda", LARGE, library=library, locations=["MANAGED_CACHING"] * 3, **settings)
        outputs, counts = [], []
        for seed in range(6):
            outputs.append(train(module, *batch("cuda", seed, LARGE)))
            counts.append(module.get_uvm_cache_stats(use_local_cache=True).clone())
        total = module.get_uvm_cache_stats().clone()
        module.flush()
        return (outputs, state_of(module)), torch.stack(counts), total

    with runs_on("triton"):
        results, counts, total = run(fbgemm)
    their_results, their_counts, their_total = run(real)
    assert_close(results, their_results)
    if sets == 64:
        assert_equal((counts, total), (their_counts, their_total))
        assert 0 < total[3] < total[2]
    else:
        assert_equal((counts[:, :3], counts[0, :5]), (their_counts[:, :3], their_counts[0, :5]))


def test_miss_counters_and_pruning_beside_fbgemm(real):
    def run(library):
        settings = SETTINGS | {"cache_sets": 64, "record_cache_metrics": library.RecordCacheMetrics(True, True)}
        module = split("cuda", LARGE, [0, 1, 2], library=library, locations=["MANAGED_CACHING"] * 3, **settings)
        for seed in (0, 1, 1):
            train(module, *batch("cuda", seed, LARGE, [0, 1, 2]))
        ids = torch.tensor([2, 0], dtype=torch.int32), torch.tensor([0, 1], dtype=torch.int32)
        module.reset_embedding_weight_momentum(torch.arange(100), torch.tensor([0, 60, 100]), *ids)
        module.flush()
        return module.get_cache_miss_counter(), module.get_table_wise_cache_miss(), state_of(module)

    with runs_on("triton"):
        ours = run(fbgemm)
    assert_close(ours, run(real))


def test_training_moves_from_fbgemms_unflushed_cache_and_back(real):
    first = trained(cached(library=real), "cuda", (0, 1, 2), LARGE)
    second, third = cached(seed=1), cached(library=real, seed=2)
    second.load_state_dict(first.state_dict(), strict=True)
    with runs_on("triton"):
        trained(second, "cuda", (3, 4), LARGE)
    third.load_state_dict(second.state_dict(), strict=False)
    trained(first, "cuda", (3, 4, 5), LARGE).flush()
    trained(third, "cuda", (5,), LARGE).flush()
    assert_close(state_of(third), state_of(first))
