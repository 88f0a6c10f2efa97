"""Tables in host memory: their arguments, their size, their kernels, and what they cost a GPU."""

import copy
import gc
import mmap
import sys
import weakref
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest
import torch

import halfwide as hw
from halfwide.dispatch import plans
from halfwide.embedding.host import memory
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import BagCase
from halfwide.testing.embedding.verdicts import train
from tests.embedding.conftest import interpreting_only
from tests.support.bags import look_up, train_on_ones, train_steps
from tests.support.cache_machine import contents, same_bits
from tests.support.checks import no_waiting, runs_on
from tests.support.huge_bags import check_huge_tables, huge_case

TABLES = (90, 8), (9, 8), (12, 8), (70, 8)
CASE = BagCase(TABLES, "rowwise_adagrad", 4, 6, dtype=torch.float16, locations=("cached", "device", "host", "cached"))


def twins(device, case=CASE):
    return cases.make_bags(case, device), cases.make_bags(case.on_device, device)


def default_route(device):
    return "triton" if device == "cuda" else "torch"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"locations": "managed"}, ValueError, "managed"),
        ({"locations": ["host", "host"]}, ValueError, "locations"),
        ({"locations": ["host", "host", "host", None]}, (TypeError, ValueError), "None"),
        ({"locations": 1}, (TypeError, ValueError), "locations"),
        ({"locations": "host", "optimizer": None}, ValueError, "optimizer"),
        ({"locations": "host", "cache": hw.Cache()}, ValueError, "cached"),
        ({"cache": hw.Cache()}, ValueError, "cached"),
        ({"locations": "cached", "cache": 0.2}, TypeError, "cache"),
    ],
    ids=str,
)
def test_bad_placements_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        hw.nn.EmbeddingBags(TABLES, **arguments)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("load_factor", value) for value in (0, -1, float("nan"), float("inf"), "all")),
        *(("sets", value) for value in (0, -1, 1.5)),
        *(("max_bytes", value) for value in (-1, 0, "1G")),
        ("algorithm", "fifo"),
        ("dtype", torch.int8),
        ("dtype", torch.float64),
    ],
    ids=str,
)
def test_bad_cache_settings_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        hw.nn.EmbeddingBags(TABLES, locations="cached", cache=hw.Cache(**{name: value}))


def test_a_cache_of_too_many_lines_is_refused():
    with pytest.raises(ValueError, match=f"got {2**31} lines"):
        hw.nn.EmbeddingBags(TABLES, locations="cached", cache=hw.Cache(sets=2**26))


def test_the_settings_are_frozen():
    with pytest.raises(FrozenInstanceError):
        hw.Cache().sets = 3


@pytest.mark.parametrize("locations", ["device", "cached"])
@pytest.mark.parametrize(
    ("spoil", "error"),
    [
        (lambda indices, offsets: (indices.float(), offsets), TypeError),
        (lambda indices, offsets: (indices.tolist(), offsets), TypeError),
        (lambda indices, offsets: (indices[None], offsets), ValueError),
        (lambda indices, offsets: (indices, offsets[1:]), ValueError),
        (lambda indices, offsets: (indices.to("meta"), offsets), ValueError),
    ],
    ids=["floats", "a list", "a matrix", "too few offsets", "another device"],
)
def test_a_refused_batch_takes_no_place_in_the_queue(spoil, error, locations):
    bags, inputs = cases.make_bags(replace(CASE, locations=locations), "cpu"), cases.make_batch(CASE, "cpu")[:2]
    with pytest.raises(error):
        bags.prefetch(*spoil(*inputs))
    bags.prefetch(*inputs)
    bags(*inputs)
    assert locations == "device" or bags.cache_statistics().batches == 1


@pytest.mark.parametrize("locations", ["device", "host"])
def test_without_a_cache_its_calls_do_nothing(locations):
    bags = hw.nn.EmbeddingBags(TABLES, locations=locations)
    with hw.trace() as calls:
        for _ in range(101):
            bags.prefetch(*cases.make_batch(CASE, "cpu")[:2])
        bags.flush()
        bags.reset_cache_states()
    assert (calls, bags.cache_shape, bags.locations) == ([], None, (locations,) * 4)
    for read in (bags.cache_statistics, bags.cache_counters):
        with pytest.raises(RuntimeError, match="cache"):
            read()


@pytest.mark.parametrize(
    "case",
    [
        replace(CASE, tables=((0, 8), (9, 8), (0, 8), (0, 8)), faulty=True),
        replace(CASE, bags=0),
        replace(CASE, length=0),
        BagCase(((0, 8),), faulty=True, locations="cached"),
    ],
    ids=["no host rows", "no bags", "no lookups", "no rows"],
)
def test_empty_sizes(case, bag_device):
    assert cases.verify(replace(case, steps=1), bag_device).fault is None


def test_running_out_of_host_memory_names_the_amount(device):
    rows, width = 2**38, 4096
    with pytest.raises(torch.OutOfMemoryError, match=f"{rows * width * 4:,}|{rows * width * 4}"):
        hw.nn.EmbeddingBags([(rows, width)], locations="host", device=device)
    assert look_up(hw.nn.EmbeddingBags([(3, 8)], locations="host", device=device), [1], [0, 1]).isfinite().all()


@interpreting_only(1, "locations", ["cached", "host"])
def test_rows_past_element_2_to_the_31(locations, bag_runner):
    case = replace(huge_case(2048, "rowwise_adagrad", torch.float16), locations=locations)
    check_huge_tables(case, bag_runner.device, bag_runner.route)


@interpreting_only(1, "algorithm", ["lfu", "lru"])
def test_keys_past_2_to_the_31(algorithm, bag_device):
    """The first table is never touched, and so takes no memory on a CPU."""
    arguments = {"locations": ["device", "cached"], "cache": hw.Cache(sets=1, algorithm=algorithm), "pooling": "none"}
    bags = hw.nn.EmbeddingBags([(2**31, 1), (200, 1)], hw.optim.SGD(1), dtype=torch.float16, device="meta", **arguments)
    bags.to_empty(device=bag_device).table_weights()[1].copy_(torch.arange(200)[:, None])
    for start in (0, 100, 0):
        output = train_on_ones(bags, range(start, start + 100), [0, 0, 100])
    assert output.flatten().tolist() == list(range(-1, 99))
    assert bags.table_weights()[1].flatten().tolist() == [*range(-2, 98), *range(99, 199)]
    assert bags._cache.tensors.tags.min() >= 2**31


def test_explain_plans_for_a_gpu_that_is_not_here():
    pytest.importorskip("triton")
    indices, offsets = (torch.empty(size, dtype=torch.int64, device="meta") for size in (4000, 101))
    with hw.options(target="gfx942"):
        cache = hw.Cache(0.05, dtype=torch.float32)
        bags = hw.nn.EmbeddingBags([(10**9, 160)], dtype=torch.float16, locations="cached", cache=cache, device="meta")
        call = hw.explain(bags, indices, offsets)
    assert (call.op, call.route, bags.cache_shape) == ("embedding_forward", "triton", (781_250, 64))


def test_explaining_touches_no_line():
    bags, _ = twins("cpu")
    assert hw.explain(bags, *cases.make_batch(CASE, "cpu")[:2]).op == "embedding_forward"
    assert bags.cache_statistics().batches == 0


@pytest.mark.compiler
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_changing_batches_and_holds_compile_nothing_new(target):
    pytest.importorskip("triton")
    from tests.support.stand_in import stand_in_gpu

    binaries, outputs = [], []
    with stand_in_gpu(target) as gpu, runs_on("triton"):
        bags = cases.make_bags(CASE, "cpu")
        for step in range(40):
            batch = cases.make_batch(replace(CASE, bags=1 + step, length=3 + step % 4), "cpu")
            bags.prefetch(*batch[:2])
            outputs.append(bags(*batch[:2]))
            if step % 3 == 0:
                outputs.pop().sum().backward()
                bags.flush()
            binaries.append(len({launch.binary for launch in gpu.launches}))
    assert binaries == binaries[:1] * 40
    assert len(plans.cache) <= 8


def test_a_module_is_freed_without_the_cycle_collector(device):
    """Pinned memory is scarce, and the collector doesn't know its size."""
    bags, _ = twins(device)
    train_steps(bags, CASE, range(2))
    bags.prefetch(*cases.make_batch(CASE, device)[:2])
    kept = [weakref.ref(owner) for owner in (bags, bags.host_weights, bags._cache.tensors.lines)]
    gc.disable()
    try:
        del bags
        assert [reference() for reference in kept] == [None] * 3
    finally:
        gc.enable()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE if sys.platform == "linux" else 0


@pytest.mark.gpu
@pytest.mark.usefixtures("stock_torch")
def test_host_tables_take_no_gpu_memory_and_go_with_their_module():
    size = 2**29
    case = BagCase(((size // 512, 128),), "adagrad", locations="cached")
    small = replace(case, tables=((9, 128),))
    train_steps(cases.make_bags(small, "cuda"), small, [0])  # the libraries load here
    torch.cuda.reset_peak_memory_stats()
    on_gpu, on_host = torch.cuda.memory_allocated(), resident_bytes()
    bags = hw.nn.EmbeddingBags(case.tables, hw.optim.Adagrad(), locations="cached", cache=hw.Cache(0.01), device="cuda")
    assert bags.host_weights.is_cuda
    train_steps(bags, case, [0])
    other = copy.deepcopy(bags).half()
    other.load_state_dict(bags.state_dict())
    assert torch.cuda.max_memory_allocated() - on_gpu < size // 2
    blocks = [weakref.ref(memory._blocks[own.host_weights.data_ptr()]) for own in (bags, other)]
    del bags, other
    assert [block() for block in blocks] == [None, None]
    assert resident_bytes() - on_host < size


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton", "torch"])
def test_nothing_waits_for_the_device(route):
    bags, _ = twins("cuda")
    steps = [cases.make_passes(CASE, "cuda", step) for step in range(3)]
    with hw.options(route=route), runs_on(route), no_waiting():
        for passes in steps[:2]:
            bags.prefetch(*passes[0][0][:2])
        for passes in steps:
            train(bags, passes)
        bags.cache_counters()
        bags.table_weights()
        train(bags, steps[0])
        bags.flush()
        bags.reset_cache_states()


@pytest.mark.gpu
@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize("prefetches", [False, True])
def test_a_graph_replays_a_whole_step_between_eager_ones(prefetches):
    graphed, twin = twins("cuda")
    passes = cases.make_passes(CASE, "cuda")
    graph, stream, (indices, offsets) = torch.cuda.CUDAGraph(), torch.cuda.Stream(), passes[0][0][:2]

    def step(bags):
        if prefetches:
            bags.prefetch(indices, offsets)
        return train(bags, passes)

    with runs_on("triton"):
        step(twin)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step(graphed)
        with torch.cuda.graph(graph, stream=stream):
            output = step(graphed)
        for number in range(1, 12):
            indices.copy_(cases.make_batch(CASE, "cuda", number).indices)
            if number % 4:
                graph.replay()
                assert same_bits(output, step(twin))
            else:
                assert same_bits(step(graphed), step(twin))
            if number % 5 == 0:
                assert same_bits(contents(graphed), contents(twin))
    assert graphed.cache_statistics().batches == 12
    assert same_bits(contents(graphed), contents(twin))


@pytest.mark.gpu
@pytest.mark.usefixtures("stock_torch")
def test_a_prefetch_that_outlives_its_module_writes_to_no_other_tensor():
    bags, _ = twins("cuda")
    train_steps(bags, CASE, [0])
    side, inputs, state = torch.cuda.Stream(), cases.make_batch(CASE, "cuda", 5)[:2], bags.state_dict()
    shapes = [(tensor.shape, tensor.dtype) for tensor in bags._cache.tensors if tensor is not None]
    for stall in (0, 10**9):  # the first compiles
        with torch.cuda.stream(side):
            torch.cuda._sleep(stall)
        bags.reset_cache_states()
        bags.prefetch(*inputs, stream=side)
    del bags
    heirs = [torch.zeros(shape, dtype=dtype, device="cuda") for shape, dtype in shapes for _ in range(50)]
    torch.cuda.synchronize()
    assert not any(tensor.any() for tensor in heirs)
    assert state["host_weights"].isfinite().all()


@pytest.mark.gpu
def test_mixed_precisions_repeat_bit_for_bit():
    """Their numbers show which rows got a line, so that must not depend on which program comes first."""
    case = BagCase(((300_000, 36),), "sgd", 9000, 8, locations="cached", sets=1000, cache_dtype=torch.bfloat16)
    modules = [cases.make_bags(case, "cuda") for _ in range(2)]
    with runs_on("triton"):
        assert same_bits(*([train_steps(bags, case, range(6)), *contents(bags)] for bags in modules))
    assert modules[0].cache_statistics() == modules[1].cache_statistics()
    assert modules[0].cache_statistics().unplaced_rows
