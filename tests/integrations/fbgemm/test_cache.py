"""MANAGED and MANAGED_CACHING tables, and FBGEMM's statistics."""

import copy
import itertools
import logging
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from halfwide.integrations.fbgemm import (
    EmbeddingLocation,
    EmbOptimType,
    MultiPassPrefetchConfig,
    RecordCacheMetrics,
    SplitTableBatchedEmbeddingBagsCodegen,
    arguments,
)
from tests.integrations.fbgemm.support import (
    BATCH_SIZES,
    CACHED,
    FUSED,
    LARGE,
    MIXED,
    SHARED,
    assert_equal,
    batch,
    default_route,
    filled,
    noise,
    specs,
    split,
    state_of,
    train,
    trained,
)
from tests.support.checks import runs_on

ROWWISE = {"optimizer": "EXACT_ROWWISE_ADAGRAD"}
COUNTING = {"gather_uvm_cache_stats": True, "record_cache_metrics": RecordCacheMetrics(True, True)}


def cached(device="cpu", locations=CACHED, **settings):
    return split(device, LARGE, locations=locations, **{"cache_sets": 1} | settings)


def steps(module, device="cpu", seeds=range(4)):
    return [train(module, *batch(device, seed, LARGE)) for seed in seeds], state_of(module)


@pytest.mark.parametrize("optimizer", FUSED)
def test_where_a_table_lies_changes_no_number(optimizer):
    module = cached(locations=MIXED, optimizer=optimizer, weights_precision="FP16")
    with runs_on("torch"):
        assert_equal(steps(module), steps(split("cpu", LARGE, optimizer=optimizer, weights_precision="FP16")))
    assert module.locations == ("cached", "device", "host")
    assert module.cache_statistics().written_rows > 32


@pytest.mark.parametrize("batch_sizes", [None, BATCH_SIZES])
@pytest.mark.parametrize("algorithm", ["LRU", "LFU"])
def test_a_pipeline_of_prefetches_changes_no_number(algorithm, batch_sizes):
    settings = {"prefetch_pipeline": True, "multipass_prefetch_config": MultiPassPrefetchConfig(2, 1)}
    module = cached(cache_algorithm=algorithm, **settings)
    plain = split("cpu", LARGE)
    inputs = [batch("cpu", seed, LARGE, batch_sizes=batch_sizes) for seed in range(5)]
    sizes = {"batch_size_per_feature_per_rank": batch_sizes}
    with runs_on("torch") as calls:
        module.prefetch(*inputs[0], **sizes)
        for step, current in enumerate(inputs):
            if step < 4:
                module.prefetch(*inputs[step + 1], **sizes)
            assert_equal(train(module, *current, **sizes), train(plain, *current, **sizes))
    assert [call.op for call in calls].count("embedding_prefetch") == module.cache_statistics().batches == 5
    assert_equal(state_of(module), state_of(plain))


def test_no_method_of_a_step_flushes():
    module = trained(cached(**COUNTING, **ROWWISE), tables=LARGE)
    with runs_on("torch") as calls:
        for seed in range(2):
            module.prefetch(*batch("cpu", seed, LARGE))
            trained(module, seeds=[seed], tables=LARGE).set_learning_rate(0.1)
            module.update_hyper_parameters({"eps": 0.1})
            module.set_optimizer_step(3)
            module.get_learning_rate(), module.get_optimizer_state(), module.lxu_cache_weights
            module.get_uvm_cache_stats(), module.get_cache_miss_counter(), module.get_table_wise_cache_miss()
    assert "embedding_flush" not in {call.op for call in calls}


def test_reading_the_buffer_writes_the_lines_and_a_reset_forgets_them():
    module = cached(cache_sets=8)
    plain = split("cpu", LARGE)
    module.flush()
    start = module.weights_uvm.clone()
    trained(module, seeds=[1], tables=LARGE).reset_cache_states()
    module.flush()
    assert_equal(module.weights_uvm, start)
    trained(module, seeds=[1], tables=LARGE)
    assert_equal(module.weights_uvm.memory, start)
    first, _, last = state_of(trained(plain, seeds=[1], tables=LARGE))
    assert_equal(module.weights_uvm, torch.cat([first.flatten(), last.flatten()]))


def test_the_lines_name_their_rows_through_the_cached_tables():
    tables = [(5, 4), (9, 4), (7, 4)]
    module = split("cpu", tables, None, locations=("MANAGED_CACHING", "MANAGED", "MANAGED_CACHING"), cache_sets=1)
    module(torch.tensor([4, 8, 0, 6]), torch.tensor([0, 1, 2, 4]))
    assert sorted(module.lxu_cache_state[0].tolist()) == [-1] * 29 + [4, 5, 11]


def test_the_stores_are_laid_out_as_fbgemms():
    module = SplitTableBatchedEmbeddingBagsCodegen(
        specs(LARGE, "cuda", locations=MIXED), SHARED, device="cpu", optimizer=EmbOptimType.PARTIAL_ROWWISE_ADAM
    )
    steps(filled(module, 0))
    tables = [module.split_embedding_weights(), *zip(*module.split_optimizer_states(), strict=True)]
    wanted = {
        "weights": (["MANAGED_CACHING", "DEVICE", "MANAGED"], [0, 0, 1200]),
        "momentum1": (["MANAGED", "DEVICE", "MANAGED"], [0, 0, 1200]),
        "momentum2": (["DEVICE"] * 3, [0, 150, 190]),
    }
    for (state, (names, offsets)), views in zip(wanted.items(), tables, strict=True):
        assert getattr(module, f"{state}_physical_placements") == [EmbeddingLocation[name] for name in names]
        assert getattr(module, f"{state}_physical_offsets") == offsets
        assert getattr(module, f"{state}_offsets").tolist() == [offsets[table] for table in SHARED]
        assert getattr(module, f"{state}_host").numel() == 0
        for name, offset, view in zip(names, offsets, views, strict=True):
            store = getattr(module, f"{state}_{'dev' if name == 'DEVICE' else 'uvm'}")
            assert store[offset:].data_ptr() == view.data_ptr()
    assert (module.total_cache_hash_size, module.max_D_cache, module.momentum2_uvm.numel()) == (150, 8, 0)


@pytest.mark.filterwarnings("ignore::halfwide.FallbackWarning")
@pytest.mark.parametrize(
    ("settings", "lines", "dtype"),
    [
        ({}, 64, torch.float32),
        ({"cache_load_factor": 0.5, "weights_precision": "BF16"}, 160, torch.bfloat16),
        ({"cache_load_factor": 2.0}, 544, torch.float32),
        ({"cache_sets": 3, "cache_load_factor": 0.0, "cache_precision": "FP16"}, 96, torch.float16),
        ({"weights_precision": "FP16", "cache_precision": "FP32"}, 64, torch.float32),
        ({"weights_precision": "NFP8"}, 64, torch.float16),
        ({"weights_precision": "NFP8", "cache_precision": "NFP8"}, 64, torch.float16),
    ],
)
def test_the_size_and_type_of_the_lines(settings, lines, dtype):
    module = trained(split("cpu", LARGE, locations=CACHED, **settings), tables=LARGE)
    real = module._cache.tensors.lines
    shown = module.lxu_cache_weights
    assert (real.shape, real.dtype) == (shown.shape, shown.dtype) == ((lines, 12), dtype)


@pytest.mark.parametrize(("algorithm", "missed"), [("LRU", 1), ("LFU", 0)])
def test_the_algorithm_decides_who_stays(algorithm, missed):
    module = split("cpu", [(99, 4)], [0], locations=["MANAGED_CACHING"], cache_sets=1, cache_algorithm=algorithm)
    with torch.no_grad():
        for rows in ([0, 0, 0], range(1, 33), [0]):
            module.cache_statistics(reset=True)
            module(torch.tensor(rows), torch.tensor([0, len(rows)]))
    assert module.cache_statistics().missed_rows == missed


def test_reserved_memory_shrinks_the_cache(monkeypatch):
    """The tables on the GPU take 40 * 4 * 4 bytes and the momentum 310 * 4. A set takes 32 * 12 * 4."""
    room = arguments.room_for_cache
    gpu = torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=20_000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1000)
    monkeypatch.setattr(arguments, "room_for_cache", lambda device, *sizes: room(gpu, *sizes))
    spare = 20_000 - 1000 - 640 - 1240
    for reserved, sets in [(0, 9), (spare - 3 * 1536, 3), (spare - 3 * 1536 + 1, 2)]:
        module = cached(cache_sets=0, cache_load_factor=1.0, cache_reserved_memory=reserved, **ROWWISE)
        assert module.cache_shape == (sets, 32)
    assert cached(cache_sets=20, cache_reserved_memory=spare).cache_shape == (20, 32)
    with pytest.raises(ValueError, match=f"no room for a cache: {spare} bytes are free"):
        cached(cache_sets=0, cache_reserved_memory=spare, **ROWWISE)


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"cache_sets": 0, "cache_load_factor": 0.0}, ValueError, "cache_load_factor must be positive"),
        ({"cache_precision": "INT8"}, NotImplementedError, "cache_precision=SparseType.INT8"),
        ({"optimizer": "NONE"}, ValueError, "need a fused optimizer"),
        ({"record_cache_metrics": True}, TypeError, "must be a RecordCacheMetrics"),
        ({"optimizer": "ADAM", "uvm_non_rowwise_momentum": True}, NotImplementedError, "^uvm_non_rowwise_momentum"),
    ],
)
def test_bad_arguments_are_named(settings, error, words):
    with pytest.raises(error, match=words):
        cached(**settings)


def test_uvm_non_rowwise_momentum_is_accepted_where_it_holds_anyway():
    assert cached(uvm_non_rowwise_momentum=True, **ROWWISE).momentum1_uvm.numel() == 0
    module = cached(
        locations=["MANAGED", "MANAGED_CACHING", "MANAGED"], optimizer="ADAM", uvm_non_rowwise_momentum=True
    )
    assert module.momentum1_uvm.numel() == module.momentum2_uvm.numel() == 2800


def test_a_cached_table_may_have_no_rows():
    module = split("cpu", [(0, 4), (3, 4)], [0, 1], locations=["MANAGED_CACHING", None], **COUNTING)
    train(module, torch.tensor([2]), torch.tensor([0, 0, 1]))
    twin = split("cpu", [(0, 4), (3, 4)], [0, 1], locations=["MANAGED_CACHING", "MANAGED"], seed=1)
    twin.load_state_dict(module.state_dict())
    assert_equal(state_of(twin), state_of(module))


def looked_up(*bags):
    """One bag for each of the six features."""
    lengths = torch.tensor([0, *map(len, bags)])
    return torch.tensor([row for bag in bags for row in bag], dtype=torch.int64), lengths.cumsum(0)


FIRST = looked_up([1, 2, 2], [2, 3], [7], [8], [], [1])  # 6 lookups of 4 cached rows
CROWD = looked_up([1], [], [], [], [*range(10, 50)] * 2, [])  # one hit, and 40 new rows for the other 31 lines


@pytest.mark.parametrize("prefetched", [False, True])
def test_the_statistics(prefetched):
    module = cached(**COUNTING)

    def step(inputs):
        if prefetched:
            module.prefetch(*inputs)
        train(module, *inputs)
        return module.get_uvm_cache_stats(use_local_cache=True)

    assert_equal(step(FIRST), torch.tensor([1, 6, 4, 4, 0, 0], dtype=torch.int32))
    assert step(FIRST).tolist() == [1, 6, 4, 0, 0, 0]
    assert module.get_uvm_cache_print_state() == [2, 12, 8, 4, 0, 0]
    assert step(CROWD).tolist() == module._get_uvm_cache_print_state() == [1, 81, 41, 40, 9, 18]
    assert_equal(module.get_uvm_cache_stats(), torch.tensor([3, 93, 49, 44, 9, 18]))

    module.reset_uvm_cache_stats()
    assert module.get_uvm_cache_stats().tolist() == module.get_uvm_cache_stats(True).tolist() == [0] * 6
    assert_equal([module.get_cache_miss_counter(), module.cache_miss_counter], [torch.tensor([2, 44])] * 2)
    by_feature = torch.tensor([3, 0, 0, 0, 41, 0])
    assert_equal([module.get_table_wise_cache_miss(), module.state_dict()["table_wise_cache_miss"]], [by_feature] * 2)
    module.reset_cache_states()
    assert step(FIRST).tolist() == module.uvm_cache_stats.tolist() == module.get_uvm_cache_print_state()
    assert module.uvm_cache_stats.tolist() == [1, 6, 4, 4, 0, 0]


@pytest.mark.parametrize(
    "restart",
    [
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: module.half(),
        lambda module: module.to("cpu"),
        lambda module: (module.cache_statistics(reset=True), module)[1],
        lambda module: (module.load_state_dict(module.state_dict(), assign=True), module)[1],
    ],
)
def test_a_reset_of_the_statistics_holds_whatever_restarts_the_counters(restart):
    module = trained(cached(**COUNTING), tables=LARGE)
    module.reset_uvm_cache_stats()
    module.prefetch(*FIRST)
    module.reset_uvm_cache_stats()
    module = restart(module)
    module.reset_cache_states()
    train(module, *FIRST)
    assert module.get_uvm_cache_stats().tolist() == module.get_uvm_cache_stats(True).tolist() == [1, 6, 4, 4, 0, 0]


def test_printing_logs_the_means_since_the_last_print(caplog):
    module = cached(**COUNTING)
    train(module, *FIRST), train(module, *FIRST)
    with caplog.at_level(logging.INFO):
        module.print_uvm_cache_stats(), module.print_uvm_cache_stats()
    assert "'N_called': 2, 'requested_indices': 6.0, 'unique_indices': 4.0, 'unique_misses': 2.0" in caplog.messages[0]
    assert "'N_called': 0" in caplog.messages[1]


def test_statistics_that_were_not_asked_for():
    module = trained(cached(), tables=LARGE)
    assert (module.get_cache_miss_counter().tolist(), module.get_table_wise_cache_miss().tolist()) == ([0, 0], [])
    for method in ("get_uvm_cache_stats", "reset_uvm_cache_stats", "print_uvm_cache_stats"):
        with pytest.raises(RuntimeError, match=f"{method} needs gather_uvm_cache_stats=True"):
            getattr(module, method)()
    uncached = trained(split(**COUNTING))
    assert uncached.get_uvm_cache_stats().tolist() == uncached.get_table_wise_cache_miss().tolist() == [0] * 6


# Rows 1 and 2 of the first table, 7 of the second, and 1 and 2 of the third.
PRUNED = torch.tensor([7, 1, 2, 99]), torch.tensor([0, 1, 3, 4]), torch.tensor([1, 2, 5]), torch.tensor([1, 0, 1])


def test_pruned_rows_start_again_from_zero(device):
    module = cached(device, **ROWWISE)
    plain = split(device, LARGE, **ROWWISE)
    inputs = [tensor.to(device) for tensor in FIRST]
    with default_route(device):
        train(module, *inputs), train(plain, *inputs)
        module.reset_embedding_weight_momentum(*PRUNED)
        for table, rows in enumerate([[1, 2], [7], [1, 2]]):
            plain.split_embedding_weights()[table][rows] = plain.split_optimizer_states()[table][0][rows] = 0
        assert_equal(train(module, *inputs), train(plain, *inputs))
    assert_equal(state_of(module), state_of(plain))


def test_other_optimizers_prune_nothing_and_see_what_torchrec_then_writes():
    module = cached(optimizer="ADAM")
    plain = split("cpu", LARGE, optimizer="ADAM")
    views = [each.split_embedding_weights()[0] for each in (module, plain)]
    train(module, *FIRST), train(plain, *FIRST)
    module.reset_embedding_weight_momentum(*PRUNED)
    for view in views:
        view[2] = noise(view[2])
    assert_equal(train(module, *FIRST), train(plain, *FIRST))


@pytest.mark.parametrize(
    ("position", "value", "error", "words"),
    [
        (0, torch.tensor([40, 1, 2, 99]), IndexError, "row 40, and table 1 has 40"),
        (0, torch.tensor([-1, 1, 2, 99]), IndexError, "row -1"),
        (0, torch.zeros(4), TypeError, "pruned_indices must be"),
        (1, torch.tensor([0, 1, 5]), IndexError, "span 1"),
        (2, torch.tensor([1, 2, 6]), IndexError, "feature 6"),
        (3, torch.tensor([1, 0, 3]), IndexError, "span 3"),
        (3, torch.tensor([1]), ValueError, "buffer_ids 1"),
    ],
)
def test_bad_pruning_writes_nothing(position, value, error, words):
    module = cached(**ROWWISE)
    with pytest.raises(error, match=words):
        module.reset_embedding_weight_momentum(*PRUNED[:position], value, *PRUNED[position + 1 :])
    assert_equal(state_of(module), state_of(cached(**ROWWISE)))


def test_a_meta_module_becomes_a_real_one_that_starts_at_zero():
    settings = {"optimizer": EmbOptimType.ADAM} | COUNTING
    module = SplitTableBatchedEmbeddingBagsCodegen(
        specs(LARGE, "cpu", locations=MIXED), SHARED, device="meta", **settings
    )
    assert all(tensor.is_meta for tensor in module.state_dict().values())
    module.to_empty(device="cpu").reset_parameters()
    assert_equal(steps(filled(module, 0)), steps(split("cpu", LARGE, optimizer="ADAM")))
    trained(module, tables=LARGE).reset_parameters()
    assert not any(tensor.any() for tensor in state_of(module))


@pytest.mark.usefixtures("stock_torch")
def test_one_full_graph_prefetches_trains_and_counts_as_eager_does(device):
    def step(module, current, coming):
        output = module(*current)
        module.prefetch(*coming)
        return output

    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    inputs = [batch(device, seed, LARGE) for seed in range(5)]
    results = []
    for run in (step, torch.compile(step, backend=counter, fullgraph=True, dynamic=True)):
        module, seen = cached(device, MIXED, **COUNTING), []
        with default_route(device):
            for pair in itertools.pairwise(inputs):
                output = run(module, *pair)
                output.backward(noise(output))
                seen += [output.detach(), module.get_uvm_cache_stats(True), module.get_uvm_cache_stats()]
        results.append([seen, state_of(module)])
    assert_equal(*results)
    assert module.get_uvm_cache_stats(use_local_cache=True)[0] == 1
    assert counter.frame_count == 1
