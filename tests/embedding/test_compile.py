"""Embedding bags under `torch.compile` and CUDA graphs, and what they cost the host."""

import contextlib
import copy
from collections import Counter

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import halfwide as hw
from halfwide.dispatch import plans
from halfwide.integrations import fbgemm
from tests.support.bags import changed, state_bits
from tests.support.checks import no_waiting, runs_on

pytestmark = pytest.mark.usefixtures("stock_torch")

TABLES = [(40, 8), (3, 8)]
ADAM = hw.optim.Adam(0.1)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch._dynamo.reset()


def twins(device, optimizer=ADAM, **arguments):
    bags = hw.nn.EmbeddingBags(TABLES, optimizer, dtype=torch.float16, device=device, **arguments)
    return bags, copy.deepcopy(bags)


def batch(device, size=6, length=5):
    indices = torch.cat([torch.randint(rows, (size * length,)) for rows, _ in TABLES])
    return indices.to(device), torch.arange(0, len(indices) + 1, length, device=device)


def default_route(device):
    return "triton" if device == "cuda" else "torch"


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_model_trains_as_the_eager_one(device, backend):
    eager, compiled = twins(device, pooling="mean", bounds="fatal")
    counter = CompileCounterWithBackend(backend)

    def loss(bags, *inputs):
        return (bags(*inputs) * 2).sum()

    fast = torch.compile(loss, backend=counter, fullgraph=True, dynamic=True)
    for step in range(4):
        indices, offsets = batch(device, 6 + step, 3 + step)
        weights = [torch.linspace(-1, 1, len(indices), device=device, requires_grad=True) for _ in range(2)]
        for bags, run, own in zip((eager, compiled), (loss, fast), weights, strict=True):
            bags.set_learning_rate(0.1 / (step + 1))
            with runs_on(default_route(device)) as calls:
                run(bags, indices, offsets, own).backward()
            assert [call.op for call in calls] == ["embedding_forward", "embedding_sample_grad", "embedding_update"]
        assert torch.equal(weights[0].grad, weights[1].grad)
    assert int(compiled.steps) == 4
    assert not changed(state_bits(eager), state_bits(compiled))
    assert counter.frame_count == 1


def test_two_compiled_forward_passes_make_one_update(device):
    eager, compiled = twins(device)
    batches = batch(device), batch(device)
    for run in (eager, torch.compile(compiled, backend="aot_eager", fullgraph=True)):
        with runs_on(default_route(device)):
            (run(*batches[0]) + 3 * run(*batches[1])).sum().backward()
    assert int(compiled.steps) == 1
    assert not changed(state_bits(eager), state_bits(compiled))


def test_one_graph_that_looks_up_twice_updates_in_the_eager_order(device):
    def loss(bags, first, second):
        return (bags(*first) + 3 * bags(*second)).sum()

    eager, compiled = twins(device)
    batches = batch(device), batch(device)
    loss(eager, *batches).backward()
    with runs_on(default_route(device)):
        torch.compile(loss, backend="aot_eager", fullgraph=True)(compiled, *batches).backward()
    assert not changed(state_bits(eager), state_bits(compiled))


@pytest.mark.parametrize(
    ("arguments", "whole"),
    [({"optimizer": None}, True), ({"optimizer": None, "sparse": True}, False), ({"accumulate": True}, True)],
    ids=["dense", "sparse", "accumulating"],
)
def test_other_gradients_compile(device, arguments, whole):
    modules, inputs, results = twins(device, **arguments), batch(device), []
    for bags, run in zip(
        modules, (modules[0], torch.compile(modules[1], backend="aot_eager", fullgraph=whole)), strict=True
    ):
        with runs_on(default_route(device)):
            run(*inputs).square().sum().backward()
            if bags.optimizer:
                bags.step()
                assert int(bags.steps) == 1
        results.append(bags.weights if bags.optimizer else bags.weights.grad.to_dense())
    assert torch.equal(*results)


def test_variable_batches_stop_recompiling(device):
    bags, _ = twins(device)
    counter = CompileCounterWithBackend("aot_eager")
    run = torch.compile(bags, backend=counter, fullgraph=True, dynamic=True)
    for sizes in ([[2, 5], [3, 4]], [[7, 2], [4, 3]], [[3, 2], [9, 6]], [[2, 4], [3, 8]]):
        count = sum(map(sum, sizes))
        inputs = torch.arange(2 * count, device=device) % 3, 2 * torch.arange(count + 1, device=device)
        with torch.no_grad(), runs_on(default_route(device)):
            assert torch.equal(run(*inputs, batch_sizes=sizes), bags(*inputs, batch_sizes=sizes))
    assert counter.frame_count == 1


@pytest.mark.parametrize("arguments", [{}, {"pooling": "mean", "bounds": "fatal"}, {"pooling": "none"}], ids=str)
def test_the_forward_operator_keeps_to_its_schema(device, arguments):
    bags, _ = twins(device, **arguments)
    inputs = bags.weights, bags._directory, *batch(device), None, bags.learning_rate, bags.faults, *bags._request()
    checks = "test_schema", "test_faketensor"
    operator = torch.ops.halfwide.embedding_forward_training.default
    assert set(torch.library.opcheck(operator, inputs, test_utils=checks).values()) == {"SUCCESS"}


@pytest.mark.compiler
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_changing_batches_and_learning_rates_compile_only_another_forward_tile(target):
    pytest.importorskip("triton")
    from tests.support.stand_in import stand_in_gpu

    bags = hw.nn.EmbeddingBags(TABLES)
    with stand_in_gpu(target) as gpu, runs_on("triton"):
        for step in range(50):
            bags.set_learning_rate(1 / (step + 1))
            bags(*batch("cpu", size=1 + 3 * step, length=3 + step % 14)).sum().backward()
    binaries = Counter({launch.binary: launch.name for launch in gpu.launches}.values())
    assert binaries.pop("pool_bags") == 2  # for bags of up to 6 lookups, and of up to 48
    assert list(binaries.values()) == [1] * 6
    assert len(plans.cache) <= 8


def test_a_second_backward_pass_needs_a_retained_graph(device):
    bags, _ = twins(device)
    with runs_on(default_route(device)):
        loss = bags(*batch(device)).sum()
        loss.backward(retain_graph=True)
        loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    assert int(bags.steps) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["triton", "torch"])
@pytest.mark.parametrize(
    "arguments", [{"bounds": "fatal"}, {"accumulate": True}, {"optimizer": None, "sparse": True}], ids=str
)
def test_nothing_waits_for_the_device(route, arguments):
    bags, _ = twins("cuda", **arguments)
    indices, offsets = batch("cuda")
    weights = torch.rand(len(indices), device="cuda", requires_grad=True)
    with hw.options(route=route), runs_on(route), no_waiting():
        for sizes in (None, [[2, 4], [5, 1]]):
            bags.set_learning_rate(0.5)
            bags(indices, offsets, weights, batch_sizes=sizes).sum().backward()
            if "accumulate" in arguments:
                bags.step()


def drop_in_twins():
    place = fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA
    bags = fbgemm.SplitTableBatchedEmbeddingBagsCodegen([(*table, *place) for table in TABLES])
    return bags, copy.deepcopy(bags)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "size", "route", "arguments"),
    [
        (lambda: twins("cuda"), 6, "triton", {}),
        (lambda: twins("cuda"), 8000, "triton", {}),
        (lambda: twins("cuda", bounds="fatal"), 6, "triton", {"batch_sizes": [[2, 4], [5, 1]]}),
        (lambda: twins("cuda"), 6, "torch", {}),
        (drop_in_twins, 6, "triton", {}),
    ],
    ids=["small", "large", "variable", "torch", "drop-in"],
)
def test_a_graph_replays_with_new_indices_and_learning_rates(make, size, route, arguments):
    eager, graphed = make()
    indices, offsets = batch("cuda", size)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step(bags):
        out = bags(indices, offsets, **arguments)
        out.backward(torch.ones_like(out))

    with hw.options(route=route), runs_on(route):
        step(eager)
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step(graphed)
        with torch.cuda.graph(graph, stream=stream):
            step(graphed)
        for number in range(3):
            indices.copy_(batch("cuda", size)[0])
            for bags in (eager, graphed):
                bags.set_learning_rate(0.5**number)
            step(eager)
            graph.replay()
    assert int(graphed.steps) == 4
    assert not changed(state_bits(eager), state_bits(graphed))


@pytest.mark.gpu
def test_the_compilers_own_graphs_update_the_tables_in_place():
    eager, compiled = twins("cuda")
    run = torch.compile(compiled, mode="reduce-overhead", fullgraph=True)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for number in range(5):
        inputs = batch("cuda")
        for bags, call in ((eager, eager), (compiled, run)):
            bags.set_learning_rate(0.5**number)
            with runs_on("triton") if number == 0 else contextlib.nullcontext():  # a replay runs no Python
                call(*inputs).sum().backward()
    assert not changed(state_bits(eager), state_bits(compiled))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.gpu
def test_a_compiled_step_copies_no_table():
    bags = hw.nn.EmbeddingBags([(2**21, 8), (3, 8)], ADAM, dtype=torch.float16, device="cuda")
    run, inputs = torch.compile(bags, fullgraph=True), batch("cuda")
    run(*inputs).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    with runs_on("triton"):
        run(*inputs).sum().backward()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < bags.weights.nbytes // 16


@pytest.mark.parametrize("moment", [torch.zeros(3), torch.zeros(43 * 8).half(), None], ids=["short", "FP16", "absent"])
def test_a_replaced_moment_is_refused_though_a_plan_is_cached(device, moment):
    bags, _ = twins(device)
    bags(*batch(device)).sum().backward()
    bags.first_moment = moment if moment is None else moment.to(device)
    before = state_bits(bags)
    with pytest.raises(ValueError, match="adam needs a first_moment"):
        bags(*batch(device)).sum().backward()
    assert not changed(before, state_bits(bags))
