"""Tables in host memory under `torch.compile`. Results and the cache's counts must be those of eager code."""

import copy
import gc
import itertools
from dataclasses import replace

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import halfwide as hw
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import BagCase
from halfwide.testing.embedding.verdicts import train
from tests.support.cache_machine import contents, same_bits

pytestmark = pytest.mark.usefixtures("stock_torch")

# The cache has another type than the tables, so the results show which rows it held. A batch overflows its one set.
CASE = BagCase(
    ((90, 8), (9, 8), (12, 8)), "adam", 4, 8, locations=("cached", "device", "host"), cache_dtype=torch.float16
)
ALL_ON_HOST = replace(CASE, locations="host", cache_dtype=None)
# Inductor takes a CPU long, and has more to get wrong on a GPU.
BACKENDS = pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "aot_eager"), *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in ("aot_eager", "inductor"))],
)
ON_GPU = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


def batches(device, count):
    return [cases.make_batch(CASE, device, seed)[:2] for seed in range(count)]


def sample_weights(batch):
    indices, _ = batch
    return torch.linspace(-1, 1, len(indices), device=indices.device, requires_grad=True)


def compiled(function, backend="aot_eager", **arguments):
    return torch.compile(function, backend=backend, fullgraph=True, **arguments)


def check_as_eager(script, function, device, backend="aot_eager", case=CASE, **arguments):
    """`script(run, bags)` gets the function or its compiled form, and returns tensors to compare."""
    results = []
    for run in (function, compiled(function, backend, **arguments)):
        bags = cases.make_bags(case, device)
        seen = script(run, bags)
        counts = [bags.cache_counters(), bags.cached_rows()] if case.cache else []
        results.append([*seen, *counts, *contents(bags)])
    assert same_bits(*results)
    return bags


def look_up(bags, *arguments):
    return bags(*arguments)


def pipelined(bags, batch, weights, coming):
    out = bags(*batch, weights) * 2
    bags.prefetch(*coming)
    return out


def train_in_pipeline(run, bags):
    seen = []
    for batch, coming in itertools.pairwise(batches(bags.weights.device, 6)):
        weights = sample_weights(batch)
        out = run(bags, batch, weights, coming)
        out.square().sum().backward()
        seen += [out.detach().clone(), weights.grad.clone()]
    return seen


@BACKENDS
@pytest.mark.parametrize("case", [CASE, ALL_ON_HOST], ids=["mixed", "host"])
def test_one_graph_trains_and_prefetches(case, routed, backend):
    counter = CompileCounterWithBackend(backend)
    bags = check_as_eager(train_in_pipeline, pipelined, routed, counter, case, dynamic=True)
    assert (int(bags.steps), counter.frame_count) == (5, 1)


@BACKENDS
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_call_is_dropped_merged_or_moved(mode, routed, backend):
    def function(bags, first, second):
        bags.prefetch(*first)
        bags(*first)
        bags.prefetch(*second)
        return bags(*second) + bags(*second)

    def script(run, bags):
        with mode():
            return [run(bags, *pair) for pair in itertools.pairwise(batches(routed, 3))]

    assert check_as_eager(script, function, routed, backend).cache_statistics().batches == 6


@BACKENDS
def test_all_lookups_of_a_pass_make_one_update(routed, backend):
    def function(bags, first, second):
        return bags(*first) + 2 * bags(*second)  # exact, so that a fused multiply-add changes no bit

    def script(run, bags):
        first, second, third = batches(routed, 3)
        (run(bags, first, first) + run(bags, second, third)).sum().backward()
        return [run(bags, first, first).detach()]

    assert int(check_as_eager(script, function, routed, backend).steps) == 1


@BACKENDS
@pytest.mark.parametrize("trains", [True, False], ids=["trained", "frozen"])
def test_checkpoints_outlast_later_calls(trains, routed, backend):
    """A recomputed lookup is a batch of its own, and a compiler may make it in another order. So counts may differ."""

    def function(bags, scale, batch, coming):
        out = checkpoint(lambda: (bags(*batch) * scale).square(), use_reentrant=False)
        bags.prefetch(*coming)
        return out.sum()

    first, second, third = batches(routed, 3)
    case = replace(CASE, cache_dtype=None)
    modules = cases.make_bags(case, routed), cases.make_bags(case.on_device, routed)
    scales = [torch.ones((), device=routed, requires_grad=True) for _ in modules]
    for bags, scale, run in zip(modules, scales, (compiled(function, backend), function), strict=True):
        bags.requires_grad_(trains)
        for _ in range(2):
            (run(bags, scale, first, second) + run(bags, scale, second, third)).backward()
    assert same_bits(*map(contents, modules))
    torch.testing.assert_close(*(scale.grad for scale in scales))


def test_a_compiled_module_takes_variable_batches_and_accumulates(routed):
    case = replace(CASE, batch_sizes=((1, 2), (0, 3), (4, 0)), pooling="mean", weighted=True, accumulate=True)
    eager, module = (cases.make_bags(case, routed) for _ in range(2))
    module.compile(backend="aot_eager", fullgraph=True)
    outputs = [train(bags, cases.make_passes(case, routed)) for bags in (eager, module)]
    assert same_bits(*outputs)
    assert same_bits(contents(eager), contents(module))


def test_a_compiled_function_may_hold_whole_steps(routed):
    """`backward()` and `flush()` break the graph, and the compiler then looks at each frame that they run."""

    def step(bags, batch, coming):
        out = bags(*batch)
        bags.prefetch(*coming)
        out.square().sum().backward()
        bags.flush()

    modules = [cases.make_bags(CASE, routed) for _ in range(2)]
    for bags, run in zip(modules, (step, torch.compile(step, backend="aot_eager")), strict=True):
        for pair in itertools.pairwise(batches(routed, 3)):
            run(bags, *pair)
    assert int(bags.steps) == 2
    assert same_bits(*map(contents, modules))


def test_a_batch_keeps_its_lines_until_its_backward_pass_or_until_it_is_dropped(routed):
    def script(run, bags):
        first, second, third, fourth = batches(routed, 4)
        out = run(bags, *first)
        run(bags, *second)
        seen = [bags.cached_rows()]
        out.sum().backward(retain_graph=True)
        run(bags, *third)
        seen.append(bags.cached_rows())
        run(bags, *fourth)
        return seen

    check_as_eager(script, look_up, routed)


@pytest.mark.parametrize(
    "write",
    [
        lambda bags, batch: bags(*batch).sum().backward(),
        lambda bags, batch: bags.reset_parameters(),
        lambda bags, batch: bags.load_state_dict(copy.deepcopy(bags).state_dict(), assign=True),
    ],
    ids=["update", "reset", "load"],
)
def test_sample_weights_get_no_gradient_from_rows_that_changed(write, routed):
    bags, (batch,) = cases.make_bags(ALL_ON_HOST, routed), batches(routed, 1)
    out = compiled(look_up)(bags, *batch, sample_weights(batch))
    write(bags, batch)
    before = contents(bags)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()
    assert same_bits(before, contents(bags))


def test_sample_weights_get_no_gradient_from_tables_that_were_cast(routed):
    bags, (batch,) = cases.make_bags(CASE, routed), batches(routed, 1)
    out = compiled(look_up)(bags, *batch, sample_weights(batch))
    bags.half()
    with pytest.raises(ValueError, match="need host_weights whose"):
        out.sum().backward()
    assert int(bags.steps) == 0


def test_a_copy_trains_its_own_tables_and_a_module_that_is_gone_says_so(routed):
    bags, (batch,) = cases.make_bags(CASE, routed), batches(routed, 1)
    run, weights = compiled(look_up), sample_weights(batch)
    untrained = run(bags, *batch, weights).detach()
    twin = copy.deepcopy(bags)
    run(twin, *batch, weights).sum().backward()
    assert (int(bags.steps), int(twin.steps)) == (0, 1)
    assert torch.equal(run(bags, *batch, weights), untrained)
    out = run(twin, *batch, weights)
    assert not torch.equal(out, untrained)
    del twin
    gc.collect()
    with pytest.raises(RuntimeError, match="a module that is gone"):
        out.sum().backward()


@pytest.mark.parametrize("case", [CASE, ALL_ON_HOST], ids=["mixed", "host"])
def test_a_functional_call_reads_the_tables_that_it_is_given(case, routed):
    def function(bags, tables, batch):
        return torch.func.functional_call(bags, {"host_weights": tables}, batch)

    modules, (batch,) = [cases.make_bags(case, routed) for _ in range(3)], batches(routed, 1)
    tables = modules[0].host_weights * 2
    with torch.no_grad():
        own, expected = modules[0](*batch), function(modules[1], tables, batch)
        assert torch.equal(torch.compile(function, backend="aot_eager")(modules[2], tables, batch), expected)
    assert not torch.equal(own, expected)


def test_one_graph_outlasts_loads_and_writes_through_views(routed):
    def script(run, bags):
        seen = []
        for batch, coming in itertools.pairwise(batches(routed, 4)):
            out = run(bags, batch, None, coming)
            out.sum().backward()
            bags.load_state_dict(copy.deepcopy(bags).state_dict())
            bags.table_weights()[0].mul_(2)
            seen.append(out.detach())
        return seen

    counter = CompileCounterWithBackend("aot_eager")
    check_as_eager(script, pipelined, routed, counter, dynamic=True)
    assert counter.frame_count == 1


def test_no_graph_holds_the_hosts_tables_or_the_cache(routed):
    given = []

    def backend(graph, inputs):
        given.extend(tensor.data_ptr() for tensor in inputs if torch.is_tensor(tensor))
        return graph

    bags = check_as_eager(train_in_pipeline, pipelined, routed, backend)
    hidden = *bags._host_buffers.values(), bags._cache.tensors.lines
    assert bags.weights.data_ptr() in given
    assert not {tensor.data_ptr() for tensor in hidden} & set(given)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("case", [CASE, ALL_ON_HOST], ids=["mixed", "host"])
def test_export_is_refused(case, strict, device):
    with pytest.raises(RuntimeError, match="an exported graph can't hold tables in host memory"):
        torch.export.export(cases.make_bags(case, device), *batches(device, 1), strict=strict)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_jit_trace_is_refused(device):
    with torch.no_grad(), pytest.raises(NotImplementedError, match="trace can't record tables in host memory"):
        torch.jit.trace(cases.make_bags(CASE, device), *batches(device, 1))


@ON_GPU
def test_the_compilers_own_graphs_leave_the_lookups_out(routed):
    def function(bags, batch, weights, coming):
        (indices, offsets), (next_indices, next_offsets) = batch, coming
        return pipelined(bags, (indices.abs(), offsets), weights, (next_indices.abs(), next_offsets)) + 1

    def script(run, bags):
        def step(*arguments):
            torch.compiler.cudagraph_mark_step_begin()
            return run(*arguments)

        return train_in_pipeline(step, bags)

    assert int(check_as_eager(script, function, routed, "inductor", mode="reduce-overhead").steps) == 5


@ON_GPU
def test_a_compiled_step_copies_no_table(routed):
    bags = hw.nn.EmbeddingBags([(2**21, 8)] * 3, hw.optim.Adam(), locations=CASE.locations, device=routed)
    run, (batch,) = compiled(pipelined, "inductor"), batches(routed, 1)
    run(bags, batch, sample_weights(batch), batch).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    run(bags, batch, sample_weights(batch), batch).sum().backward()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < bags.weights.nbytes // 16
