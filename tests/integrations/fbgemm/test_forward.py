"""Forward's arguments, in eager and compiled code."""

import contextlib
import itertools
import warnings

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import halfwide as hw
from tests.integrations.fbgemm.support import (
    BATCH_SIZES,
    SAME_WIDTH,
    SHARED,
    TABLES,
    assert_equal,
    batch,
    default_route,
    dense,
    noise,
    split,
    state_of,
    train,
)
from tests.support.checks import no_waiting, runs_on
from tests.support.deferred import as_on_rocm

WIDTHS = [TABLES[table][1] for table in SHARED]
WANTED = [1, 0, 0, 1, 0, 1]


@pytest.mark.parametrize("make", [split, dense])
@pytest.mark.parametrize("pooling", ["SUM", "MEAN"])
def test_odd_widths_and_unsorted_features_match_embedding_bag(make, pooling, device):
    tables, features = [(9, 1), (4, 3), (6, 130)], [2, 0, 1, 0]
    module = make(device, tables, features, pooling_mode=pooling)
    exact = [table.double().requires_grad_() for table in state_of(module)]
    indices, offsets = batch(device, 0, tables, features)
    with default_route(device):
        output = train(module, indices, offsets.int())
    bags = indices.cpu().tensor_split(offsets[1:-1].tolist())
    pooled = [
        exact[features[n // 4]][bag].sum(0) / (max(len(bag), 1) if pooling == "MEAN" else 1)
        for n, bag in enumerate(bags)
    ]
    want = torch.stack([torch.cat(pooled[sample::4]) for sample in range(4)])
    want.backward(noise(output).cpu().double())
    assert_close(output.cpu(), want.float())
    if make is dense:
        assert_close(module.weights.grad.cpu(), torch.cat([table.grad.flatten() for table in exact]).float())
    else:
        assert_close(state_of(module), [(table - 0.01 * table.grad).float() for table in exact])


@pytest.mark.parametrize("bounded", [False, True])
def test_no_optimizer_gives_a_sparse_gradient(bounded, device):
    module = split(device, SAME_WIDTH, optimizer="NONE")
    twin = dense(device, SAME_WIDTH)
    indices, offsets = batch(device)
    with default_route(device):
        train(module, indices, offsets, total_unique_indices=23 if bounded else None)
        train(twin, indices, offsets)
    weights = module.get_parameter("weights_host" if device == "cpu" else "weights_dev")
    assert weights.grad.is_sparse
    assert weights.grad._nnz() <= (23 if bounded else len(indices))
    assert_close(weights.grad.to_dense(), twin.weights.grad.view(23, 8))
    assert_equal(weights.detach().flatten(), twin.weights.detach())


@pytest.mark.parametrize("make", [split, dense])
@pytest.mark.parametrize("batch_sizes", [None, BATCH_SIZES, [*BATCH_SIZES[:-1], [0, 0]]])
@pytest.mark.parametrize("spoiled", [False, True])
@pytest.mark.filterwarnings("ignore::halfwide.BoundsWarning")
def test_feature_requires_grad_zeroes_only_the_sample_gradient(make, batch_sizes, spoiled, device):
    indices, offsets = batch(device, batch_sizes=batch_sizes)
    if spoiled:
        offsets[2], offsets[-1] = offsets[9], offsets[-1] - 2
    masked, whole = make(device), make(device)
    some, every = (noise(indices).requires_grad_() for _ in range(2))
    wanted = [*WANTED[:-2], 1, 0]
    with default_route(device):
        train(masked, indices, offsets, some, torch.tensor(wanted, dtype=torch.int32, device=device), batch_sizes)
        train(whole, indices, offsets, every, None, batch_sizes)
    repaired = [*itertools.accumulate(offsets[:-1].tolist(), max), len(indices)]
    bags = [4] * 6 if batch_sizes is None else [sum(sizes) for sizes in batch_sizes]
    counts = torch.tensor([repaired[bag] for bag in itertools.accumulate(bags, initial=0)]).diff()
    assert_equal(some.grad, every.grad * torch.tensor(wanted).repeat_interleave(counts).to(device))
    assert_equal(state_of(masked), state_of(whole))


def test_feature_requires_grad_with_an_empty_batch(device):
    weights = torch.zeros(0, device=device, requires_grad=True)
    nothing = torch.zeros(1, device=device).long()
    with default_route(device):
        output = train(split(device), nothing[:0], nothing, weights, torch.tensor(WANTED, device=device))
    assert (output.shape, weights.grad.shape) == ((0, 48), (0,))


@pytest.mark.parametrize(("wanted", "error"), [(WANTED, TypeError), (torch.ones(5), ValueError)])
def test_a_bad_feature_requires_grad_is_named(wanted, error):
    indices, offsets = batch()
    with pytest.raises(error, match="feature_requires_grad"):
        split()(indices, offsets, noise(indices), wanted)


def merged_layout(device, modules=2):
    """Each module's block lengths and starts, when all share one buffer in order of rank, module and feature."""
    lengths = torch.tensor(BATCH_SIZES).T * torch.tensor(WIDTHS)
    every = lengths[:, None].expand(-1, modules, -1)
    starts = (every.flatten().cumsum(0) - every.flatten()).view(every.shape)
    return lengths, [starts[:, module].to(device) for module in range(modules)]


def chained(modules, batches, starts, size):
    buffer = torch.full((size,), 7.0, device=starts[0].device)
    for module, inputs, of_module in zip(modules, batches, starts, strict=True):
        buffer = module(
            *inputs, batch_size_per_feature_per_rank=BATCH_SIZES, vbe_output=buffer, vbe_output_offsets=of_module
        )
    return buffer


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize("compiled", [False, True])
def test_modules_chain_through_one_vbe_output(compiled, device):
    def pair():
        return [split(device, optimizer="ADAM", seed=1), split(device, optimizer="EXACT_ROWWISE_ADAGRAD", seed=2)]

    together, apart = pair(), pair()
    batches = [batch(device, seed, batch_sizes=BATCH_SIZES) for seed in (1, 2)]
    lengths, starts = merged_layout(device)
    torch.compiler.reset()
    run = torch.compile(chained, fullgraph=True, backend="aot_eager") if compiled else chained
    with default_route(device):
        got = run(together, batches, starts, 2 * int(lengths.sum()) + 3)
        got.backward(noise(got))
        outputs = [m(*b, batch_size_per_feature_per_rank=BATCH_SIZES) for m, b in zip(apart, batches, strict=True)]
        by_rank = zip(*(output.split(lengths.sum(1).tolist()) for output in outputs), strict=True)
        want = torch.cat([*itertools.chain(*by_rank), torch.full((3,), 7.0, device=device)])
        want.backward(noise(want))
    assert_equal(got, want)
    assert_equal([state_of(module) for module in together], [state_of(module) for module in apart])
    assert [int(module.iter) for module in together] == [1, 1]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda buffer, starts: {"vbe_output": None}, ValueError, "must both be tensors"),
        (lambda buffer, starts: {"vbe_output_offsets": None}, ValueError, "must both be tensors"),
        (lambda buffer, starts: {"vbe_output": buffer.half()}, TypeError, "the output's dtype"),
        (lambda buffer, starts: {"vbe_output": buffer[None]}, ValueError, "must be flat"),
        (lambda buffer, starts: {"vbe_output": buffer[1:]}, ValueError, "at least"),
        (lambda buffer, starts: {"vbe_output_offsets": starts.T}, ValueError, "2 ranks, 6 features"),
        (lambda buffer, starts: {"vbe_output_offsets": starts.float()}, TypeError, "int32 or int64"),
        (lambda buffer, starts: {"vbe_output_offsets": starts.to("meta")}, ValueError, "must be on cpu"),
        (lambda buffer, starts: {"vbe_output_offsets": starts + 1}, ValueError, "outside"),
        (lambda buffer, starts: {"vbe_output_offsets": starts - 1}, ValueError, "at -1"),
        (lambda buffer, starts: {"vbe_output_offsets": starts // 2}, ValueError, "over another"),
    ],
)
def test_a_bad_vbe_output_is_refused_unwritten(change, error, words):
    lengths, (starts,) = merged_layout("cpu", modules=1)
    buffer = torch.zeros(int(lengths.sum()))
    arguments = {"vbe_output": buffer, "vbe_output_offsets": starts} | change(buffer, starts)
    with pytest.raises(error, match=words):
        split()(*batch(batch_sizes=BATCH_SIZES), batch_size_per_feature_per_rank=BATCH_SIZES, **arguments)
    assert not buffer.any()


@pytest.mark.parametrize("shift", [-1, 1])
def test_on_rocm_a_block_outside_vbe_output_spoils_it_and_a_later_call_raises(shift):
    lengths, (starts,) = merged_layout("cpu", modules=1)
    module, inputs = split(), batch(batch_sizes=BATCH_SIZES)
    want = module(*inputs, batch_size_per_feature_per_rank=BATCH_SIZES).detach()

    def written(starts):
        return chained([module], [inputs], [starts], int(lengths.sum()))

    with as_on_rocm(), runs_on("torch"):
        assert not written(starts + shift).isfinite().any()
        with pytest.raises(ValueError, match="vbe_output_offsets puts a block outside"):
            written(starts)
        got = written(starts)
        got.sum().backward()
    assert_equal(got, want)


@pytest.mark.parametrize("mode", ["WARNING", "V2_WARNING", "IGNORE", "V2_IGNORE", "NONE"])
def test_row_zero_stands_in_for_a_bad_index(mode, device):
    module, twin = split(device, bounds_check_mode=mode), split(device)
    counts = []
    warns = mode.endswith("WARNING")
    with default_route(device), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for bad in (3, 1, 0):
            (indices, offsets), (repaired, _) = batch(device), batch(device)
            indices[:bad], repaired[:bad] = 99, 0
            output = module(indices, offsets)
            output.backward(noise(output))
            assert_equal(output, train(twin, repaired, offsets))
            assert (indices[:bad] == 99).all()
            assert_equal(module.state_dict()["bounds_check_warning"], module.bounds_check_warning)
            counts += module.bounds_check_warning.tolist()
        module.check_bounds()
    assert counts == ([3, 1, 0] if warns else [0, 0, 0])
    assert any(warning.category is hw.BoundsWarning for warning in caught) == warns


@pytest.mark.parametrize("mode", ["FATAL", "V2_FATAL"])
def test_fatal_raises_and_trains_nothing(mode, device):
    module = split(device, bounds_check_mode=mode)
    indices, offsets = batch(device)
    indices[0] = 99
    with pytest.raises(IndexError, match="out of bounds"):  # noqa: PT012 (a GPU raises only once it is waited for)
        train(module, indices, offsets)
        module.check_bounds()
    assert_equal(state_of(module), state_of(split(device)))


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize("batch_sizes", [None, BATCH_SIZES])
@pytest.mark.parametrize("make", [split, dense])
@pytest.mark.filterwarnings("ignore::halfwide.BoundsWarning")
def test_one_full_graph_trains_as_eager_does(make, batch_sizes, device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    eager, module = (make(device, **({"optimizer": "ADAM"} if make is split else {})) for _ in range(2))
    compiled = torch.compile(module, fullgraph=True, backend=counter)
    indices, offsets = batch(device, batch_sizes=batch_sizes)
    wanted = torch.tensor(WANTED, dtype=torch.int32, device=device)
    for bad in (2, 1, 0):
        spoiled = torch.cat([indices[:bad] + 99, indices[bad:]])
        results = []
        for run in (eager, compiled):
            weights = noise(indices).requires_grad_()
            if make is split:
                run.set_learning_rate(0.1 + bad)
            with default_route(device):
                results.append([train(run, spoiled, offsets, weights, wanted, batch_sizes), weights.grad])
            results[-1].append(dict(getattr(run, "_orig_mod", run).state_dict()))
        assert_equal(*results)
    assert counter.frame_count == 1


@pytest.mark.gpu
def test_a_step_never_waits_for_the_gpu():
    module = split("cuda", optimizer="ADAM")
    indices, offsets = batch("cuda", batch_sizes=BATCH_SIZES)
    lengths, (starts,) = merged_layout("cuda", modules=1)
    weights = noise(indices).requires_grad_()
    wanted = torch.tensor(WANTED, device="cuda")
    for watching in (contextlib.nullcontext(), no_waiting()):
        with default_route("cuda"), watching:
            module.set_learning_rate(module.get_learning_rate() / 2)
            buffer = torch.zeros(int(lengths.sum()), device="cuda")
            output = module(
                indices, offsets, weights, wanted, BATCH_SIZES, vbe_output=buffer, vbe_output_offsets=starts
            )
            output.sum().backward()
    assert int(module.iter) == 2


@pytest.mark.interpreter
@pytest.mark.filterwarnings("ignore::halfwide.BoundsWarning")
@pytest.mark.parametrize("target", ["gfx942", "gfx1100"])
def test_the_kernels_agree_with_the_torch_route(target):
    def step(route):
        module = split(optimizer="PARTIAL_ROWWISE_ADAM")
        indices, offsets = batch(batch_sizes=BATCH_SIZES)
        indices[:2], weights = 99, noise(indices).requires_grad_()
        with hw.options(route=route, target=target), runs_on(route):
            output = train(module, indices, offsets, weights, torch.tensor(WANTED), BATCH_SIZES)
        assert module.bounds_check_warning.tolist() == [2]
        return output, weights.grad, dict(module.state_dict())

    assert_close(step("triton"), step("torch"))
