"""One backward pass makes one update, after every read of the old rows, and only if it was asked to."""

import contextlib
import copy
import functools
import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import halfwide as hw
from halfwide.integrations import fbgemm
from tests.support.bags import changed, column, one_lookup, ones_table, rows, state_bits

pytestmark = pytest.mark.usefixtures("stock_torch")

ADAM = hw.optim.Adam(0.5, eps=0)
LOCATIONS = pytest.mark.parametrize("locations", ["device", "cached"])


def compiled(function):
    return torch.compile(function, backend="aot_eager", fullgraph=True)


def weights_of_one(device):
    return torch.ones(1, device=device, requires_grad=True)


def is_near(found, wanted):
    return found == pytest.approx(wanted, abs=1e-6)


@pytest.mark.parametrize("how", ["eager", "cached", "one graph", "two graphs", "half compiled"])
def test_two_weighted_lookups_read_the_old_row_and_make_one_step(how, routed):
    bags, batch = ones_table(routed, ADAM, locations="cached" if how == "cached" else "device"), one_lookup(routed)
    first = compiled(bags) if how in ("two graphs", "half compiled") else bags
    second = first if how == "two graphs" else bags

    def loss(weights):
        return (first(*batch, weights[0]) + second(*batch, weights[1])).sum()

    weights = weights_of_one(routed), weights_of_one(routed)
    (compiled(loss) if how == "one graph" else loss)(weights).backward()
    assert [own.grad.item() for own in weights] == [4, 4]
    assert is_near(rows(bags), [1, 0.5, 1, 1, 1])
    assert is_near(column(bags.table_states()[0][0]), [0, 0.2, 0, 0, 0])
    assert bags.steps == 1


def test_a_graph_from_before_the_last_update_joins_the_pass(routed):
    bags, batch = ones_table(routed), one_lookup(routed)
    early, other = bags(*batch), bags(*batch)
    other.sum().backward()
    (early + bags(*batch)).sum().backward()
    assert (rows(bags), bags.steps) == ([1, -0.5, 1, 1, 1], 2)


def test_a_gathered_gradient_is_safe_from_nodes_that_write_to_theirs(routed):
    class Zeroing(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, gradient: gradient.zero_())

    bags, batch = ones_table(routed), one_lookup(routed)
    other = Zeroing.apply(torch.ones(1, 4, device=routed, requires_grad=True))
    (other + bags(*batch) + bags(*batch)).backward(torch.ones(1, 4, device=routed))
    assert rows(bags) == [1, 0, 1, 1, 1]


def save_everything(*arguments, **keywords):
    return CheckpointPolicy.PREFER_SAVE


CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "plain": functools.partial(checkpoint, use_reentrant=False),
    "selective": functools.partial(
        checkpoint,
        use_reentrant=False,
        context_fn=functools.partial(create_selective_checkpoint_contexts, save_everything),
    ),
    "nested": lambda f, x: checkpoint(lambda y: checkpoint(f, y, use_reentrant=True), x, use_reentrant=True),
    "compiled": lambda f, x: compiled(functools.partial(checkpoint, f, use_reentrant=False))(x),
    "around compiled": lambda f, x: checkpoint(compiled(f), x, use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("form", CHECKPOINTS)
def test_checkpoints_recompute_from_the_old_rows(form, routed):
    """The last lookup is outside the checkpoints, so its backward comes before any sign of them."""
    bags, batch = ones_table(routed, ADAM), one_lookup(routed)
    for step in (1, 2):
        old = rows(bags)[1]
        x = start = torch.ones(1, 4, device=routed, requires_grad=True)
        for _ in range(2):
            x = CHECKPOINTS[form](lambda x: x * bags(*batch), x)
        (x * bags(*batch)).sum().backward()
        assert is_near(column(start.grad), [old**3])
        assert bags.steps == step
    assert is_near(column(bags.table_states()[0][0])[1], 0.9 * 0.3 + 0.1 * 3 * 0.5**2)


@pytest.mark.parametrize("wrap", [lambda bags: bags, compiled], ids=["eager", "compiled"])
def test_only_a_pass_that_asks_for_the_tables_trains_them(wrap, routed):
    bags, weights = ones_table(routed, ADAM), weights_of_one(routed)
    before, run = state_bits(bags), wrap(bags)
    assert torch.autograd.grad(run(*one_lookup(routed), weights).sum(), weights)[0].item() == 4
    run(*one_lookup(routed), weights).sum().backward(inputs=[weights])
    with pytest.raises(RuntimeError, match="can't return the gradient of tables"):
        torch.autograd.grad(run(*one_lookup(routed), weights).sum(), list(bags.parameters()), allow_unused=True)
    assert not changed(before, state_bits(bags))
    run(*one_lookup(routed), weights).sum().backward(inputs=list(bags.parameters()))
    assert (weights.grad.item(), bags.steps) == (4, 1)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_output_that_is_in_no_loss_trains_nothing(backend, routed):
    bags, x = ones_table(routed, ADAM), weights_of_one(routed)
    run = torch.compile(lambda *batch: (bags(*batch) * 2, x * 2), backend=backend, fullgraph=True)
    run(*one_lookup(routed))[0].sum().backward()
    before = state_bits(bags)
    run(*one_lookup(routed))[1].sum().backward()
    assert not changed(before, state_bits(bags))
    assert bags.steps == 1


@pytest.mark.parametrize("accumulate", [False, True])
def test_compiled_autograd_updates_at_once_or_is_refused(accumulate, routed):
    bags = ones_table(routed, accumulate=accumulate)
    loss = bags(*one_lookup(routed)).sum()
    refusal = pytest.raises(NotImplementedError, match="compiled autograd") if accumulate else contextlib.nullcontext()
    with refusal, torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert rows(bags) == [1, 1 if accumulate else 0.5, 1, 1, 1]


@pytest.mark.parametrize("weighted", [False, True])
def test_compiled_autograd_takes_a_compiled_lookup_with_an_ordinary_gradient(weighted, routed):
    table = torch.arange(20.0, device=routed).view(5, 4)
    bag = hw.nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum", include_last_offset=True)
    weights = weights_of_one(routed) if weighted else None
    loss = compiled(bag)(*one_lookup(routed), weights).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert bag.weight.grad.tolist() == [[row == 1] * 4 for row in range(5)]
    assert not weighted or weights.grad.item() == table[1].sum().item()


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_looks_up_and_refuses_to_train(strict, routed):
    class Model(torch.nn.ModuleList):
        def forward(self, *batch):
            return self[0](*batch)

    batch = one_lookup(routed)
    out = torch.export.export(Model([ones_table(routed)]), batch, strict=strict).module()(*batch)
    assert column(out.detach()) == [1]
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize(("strict", "optimizer"), [(False, hw.optim.SGD()), (True, hw.optim.SGD()), (True, None)])
def test_a_saved_export_takes_another_batch(strict, optimizer, routed):
    bags, file = ones_table(routed, optimizer), io.BytesIO()
    example = torch.tensor([1, 2, 3], device=routed), torch.tensor([0, 1, 3], device=routed)
    sizes = {0: torch.export.Dim("lookups")}, {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(bags, example, dynamic_shapes=sizes, strict=strict), file)
    file.seek(0)
    other = torch.tensor([0, 1, 2, 3, 4], device=routed), torch.tensor([0, 3, 3, 4, 5], device=routed)
    assert column(torch.export.load(file).module()(*other).detach()) == [3, 0, 1, 1]


@pytest.mark.filterwarnings("ignore:`torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("optimizer", [hw.optim.SGD(), None], ids=["fused", "ordinary"])
def test_jit_trace_takes_only_a_lookup_that_needs_no_gradient(optimizer, routed):
    bags = ones_table(routed, optimizer)
    bags(*one_lookup(routed)).sum().mul(0).backward()  # from now on, a fused call first looks for a tape
    with pytest.raises(NotImplementedError, match=r"torch\.jit\.trace can't record .* needs a gradient"):
        torch.jit.trace(bags, one_lookup(routed))
    with torch.no_grad():
        traced = torch.jit.trace(bags, one_lookup(routed))
        other = torch.tensor([0, 1, 2, 3, 4], device=routed), torch.tensor([0, 3, 3, 4, 5], device=routed)
        assert column(traced(*other)) == [3, 0, 1, 1]


def test_a_pass_that_fails_leaves_nothing_for_the_next(routed):
    bags, batch = ones_table(routed), one_lookup(routed)
    x = weights_of_one(routed) * 1
    x.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError) as kept_traceback:
        checkpoint(lambda x: x * bags(*batch) * bags(*batch), x, use_reentrant=True).sum().backward()
    assert bags.steps == 0
    bags(*batch).sum().backward()
    assert (rows(bags), bags.steps) == ([1, 0.5, 1, 1, 1], 1)
    del kept_traceback


@pytest.mark.parametrize("reader", ["weights", "compiled weights", "checkpoint", "view"])
def test_what_needs_rows_that_have_been_updated_since_is_refused(reader, routed):
    bags, batch, x = ones_table(routed), one_lookup(routed), weights_of_one(routed)
    early = {
        "weights": lambda: bags(*batch, x),
        "compiled weights": lambda: compiled(bags)(*batch, x),
        "checkpoint": lambda: CHECKPOINTS["plain"](lambda x: x * bags(*batch), x),
        "view": lambda: x * bags.table_weights()[0],
    }[reader]()
    bags(*batch).sum().backward()
    with pytest.raises(RuntimeError, match=r"have changed since|modified by an inplace operation"):
        early.sum().backward()
    assert bags.steps == 1


def test_a_view_that_the_pass_reads_later_is_read_before_the_update(routed):
    bags, x = ones_table(routed), weights_of_one(routed)
    ((x * bags.table_weights()[0]).sum() + bags(*one_lookup(routed)).sum()).backward()
    assert (x.grad.item(), rows(bags)) == (20, [1, 0.5, 1, 1, 1])


@LOCATIONS
@pytest.mark.parametrize("change", ["cast", "assign"])
def test_an_update_lands_in_tables_that_were_replaced_after_the_forward_pass(change, locations, routed):
    bags = ones_table(routed, locations=locations)
    out = bags(*one_lookup(routed))
    bags.bfloat16() if change == "cast" else bags.load_state_dict(copy.deepcopy(bags.state_dict()), assign=True)
    out.sum().backward()
    assert (rows(bags), bags.steps) == ([1, 0.5, 1, 1, 1], 1)


def test_training_other_buffers_than_the_module_s_is_refused(routed):
    bags = ones_table(routed)
    out = torch.func.functional_call(bags, {"weights": bags.weights.clone()}, one_lookup(routed))
    with pytest.raises(RuntimeError, match="functional_call"):
        out.sum().backward()
    assert bags.steps == 0


def test_the_adapter_keeps_one_update_for_each_call(routed):
    home = ("DEVICE", "CUDA") if routed == "cuda" else ("HOST", "CPU")
    bags = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(5, 4, fbgemm.EmbeddingLocation[home[0]], fbgemm.ComputeDevice[home[1]])]
    )
    for run in (bags, compiled(bags)):
        (run(*one_lookup(routed)) + run(*one_lookup(routed))).sum().backward()
    assert bags.iter == 4


@LOCATIONS
def test_the_result_may_be_edited_in_place(locations, routed):
    bags = ones_table(routed, locations=locations)
    bags(*one_lookup(routed)).div_(2).sum().backward()
    assert rows(bags) == [1, 0.75, 1, 1, 1]


@LOCATIONS
@pytest.mark.parametrize("place", ["indices", "offsets", "weights", "gradient"])
@pytest.mark.parametrize("disguise", [AsyncCollectiveTensor, lambda x: torch._neg_view(-x)], ids=["subclass", "lazy"])
def test_a_subclass_or_a_lazy_view_is_read_for_what_it_holds(disguise, place, locations, routed):
    bags, (indices, offsets) = ones_table(routed, locations=locations), one_lookup(routed)
    weights, gradient = torch.full((1,), 2.0, device=routed), torch.ones(1, 4, device=routed)
    given = {"indices": indices, "offsets": offsets, "weights": weights, "gradient": gradient}
    *inputs, gradient = (given | {place: disguise(given[place])}).values()
    out = bags(*inputs)
    out.backward(gradient)
    assert (column(out.detach()), rows(bags)) == ([2], [1, 0, 1, 1, 1])


@pytest.mark.parametrize("arguments", [{}, {"locations": "host"}, {"optimizer": None}], ids=str)
def test_a_derivative_that_is_lacking_raises(arguments, routed):
    bags, batch = hw.nn.EmbeddingBags([(5, 4)], device=routed, **arguments), one_lookup(routed)
    weights = weights_of_one(routed)
    with pytest.raises(NotImplementedError, match="halfwide"):
        torch.func.jvp(lambda x: bags(*batch, x), (weights,), (weights,))
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        bags(*batch, forward_ad.make_dual(weights, weights))
    (first,) = torch.autograd.grad(bags(*batch, weights).square().sum(), weights, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.sum().backward()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_table_can_be_a_tied_head(sparse, routed):
    bags = hw.nn.EmbeddingBags([(5, 4), (2, 4)], None, sparse=sparse, device=routed)
    for table in bags.table_weights():
        table.fill_(1)
    pooled = bags(torch.tensor([1], device=routed), torch.tensor([0, 1, 1], device=routed))
    (pooled[:, :4] @ bags.table_weights()[0].t()).sum().backward()
    assert column(bags.weights.grad.to_dense().view(7, 4)) == [1, 6, 1, 1, 1, 0, 0]


def test_an_fp32_grad_dtype_gets_the_sum_unrounded(routed):
    bags = hw.nn.EmbeddingBags([(5, 4)], None, dtype=torch.bfloat16, device=routed)
    bags.weights.grad_dtype = torch.float32
    bags(*one_lookup(routed)).backward(torch.full((1, 4), 1 + 2**-20, device=routed))
    assert column(bags.weights.grad.view(5, 4)) == [0, 1 + 2**-20, 0, 0, 0]


@pytest.mark.gpu
def test_lookups_in_two_streams_are_gathered_in_order():
    bags, batch, side = ones_table("cuda"), one_lookup("cuda"), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        slow = bags(*batch) * 1
        slow.register_hook(lambda gradient: torch.cuda._sleep(10**8))
    torch.cuda.current_stream().wait_stream(side)
    (slow + bags(*batch)).sum().backward()
    assert column(bags.weights.clone().view(5, 4)) == [1, 0, 1, 1, 1]


@pytest.mark.gpu
def test_a_cuda_graph_holds_an_update_that_waits_for_the_end_of_its_pass():
    bags, batch = ones_table("cuda"), one_lookup("cuda")
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        (bags(*batch) + bags(*batch)).sum().backward()
    with torch.cuda.graph(graph, stream=stream):
        (bags(*batch) + bags(*batch)).sum().backward()
    graph.replay()
    graph.replay()
    assert (rows(bags), bags.steps) == ([1, -2, 1, 1, 1], 3)
