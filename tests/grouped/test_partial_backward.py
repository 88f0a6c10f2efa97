"""`main_grad` gets each contribution once, however the backward pass is cut up, repeated or recomputed."""

import copy
import functools

import pytest
import torch
from torch._dynamo import compiled_autograd
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import halfwide as hw
from tests.support.checks import runs_on
from tests.support.grouped_linear import (
    SIZES,
    START,
    Batch,
    assert_exact,
    assert_step,
    give_main_grads,
    make,
    parameters,
    stack,
)

pytestmark = pytest.mark.usefixtures("stock_torch")

LAYOUTS = pytest.mark.parametrize("stacked", [False, True], ids=["separate", "stacked"])
DELAYS = pytest.mark.parametrize("delayed", [False, True], ids=["at once", "delayed"])


def main_grads(layer):
    return stack(layer, "weight", "main_grad")


def finish(layer):
    for _ in range(4):
        layer.backward_dw()


def selective(policy):
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *args, **kwargs: policy)
    return lambda layer: functools.partial(checkpoint, layer, use_reentrant=False, context_fn=contexts)


def reentrant(layer):
    return functools.partial(checkpoint, layer, use_reentrant=True)


def non_reentrant(layer):
    return functools.partial(checkpoint, layer, use_reentrant=False)


def on_cpu(layer):
    def call(*args):
        with torch.autograd.graph.save_on_cpu():
            return layer(*args)

    return call


def compiled(layer):
    torch.compiler.reset()
    return torch.compile(layer, backend="aot_eager")


WRAPPERS = {
    "plain": lambda layer: layer,
    "reentrant": reentrant,
    "reentrant twice": lambda layer: reentrant(reentrant(layer)),
    "non-reentrant": non_reentrant,
    "selective, saved": selective(CheckpointPolicy.MUST_SAVE),
    "selective, recomputed": selective(CheckpointPolicy.PREFER_RECOMPUTE),
    "save_on_cpu": on_cpu,
}
COMPILED = {
    "compiled in a checkpoint": lambda layer: reentrant(compiled(layer)),
    "a checkpoint, compiled": lambda layer: compiled(lambda *args: checkpoint(layer, *args, use_reentrant=False)),
}


def by_inputs(batch, out):
    out.backward(batch.upstream, inputs=[batch.x], retain_graph=True)
    yield
    out.backward(batch.upstream, inputs=list(batch.layer.parameters()))


def by_grad(batch, out):
    (batch.x.grad,) = torch.autograd.grad(out, batch.x, batch.upstream, retain_graph=True)
    yield
    leaves = list(batch.layer.parameters())
    for leaf, gradient in zip(leaves, torch.autograd.grad(out, leaves, batch.upstream), strict=True):
        leaf.grad = gradient


def by_zero_bubble(batch, out):
    _, groups = stage_backward_input([out.clone()], [batch.upstream], [batch.x], batch.layer.parameters())
    yield
    stage_backward_weight(batch.layer.parameters(), groups)


@LAYOUTS
@DELAYS
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("split", [by_inputs, by_grad, by_zero_bubble])
def test_the_inputs_pass_then_the_weights_pass(device, split, fused, delayed, stacked):
    batch = Batch(layer := make(device, fused=fused, stacked=stacked, delay_wgrad_compute=delayed))
    out = layer(batch.x, SIZES)
    with runs_on("torch" if device == "cpu" else "triton") as calls:
        for _ in split(batch, out):
            finish(layer)
            assert [call.op for call in calls] == ["grouped_mm"]
        finish(layer)
    assert [call.op for call in calls] == ["grouped_mm", "grouped_wgrad", "grouped_wgrad"]
    assert_step(batch, out)


@LAYOUTS
@DELAYS
@pytest.mark.parametrize("marks", [(), ("grad_added_to_main_grad",), ("grad_added_to_main_grad", "zero_out_wgrad")])
def test_zero_bubble_microbatches_between_whole_ones(marks, delayed, stacked):
    batch = Batch(layer := make(fused=True, stacked=stacked, delay_wgrad_compute=delayed))
    for weight in parameters(layer, "weight"):
        vars(weight).update(dict.fromkeys(marks, True))
    for _ in range(2):
        for _ in range(2):
            list(by_zero_bubble(batch, layer(batch.x, SIZES)))
        batch.run()
        finish(layer)
    assert_exact(main_grads(layer), 6 * batch.answers().weight + START)
    assert not any(weight.grad.to_dense().any() for weight in parameters(layer, "weight"))


@pytest.mark.parametrize("wrap", [compiled, non_reentrant])
def test_split_passes_through_a_wrapper(wrap):
    batch = Batch(layer := make(fused=True))
    out = wrap(layer)(batch.x, SIZES)
    list(by_inputs(batch, out))
    assert_step(batch, out)


def test_split_passes_inside_a_compiled_function():
    def step():
        out = layer(batch.x, SIZES)
        out.backward(batch.upstream, inputs=[batch.x], retain_graph=True)
        out.backward(batch.upstream, inputs=[layer.weight, layer.bias])
        return out

    batch = Batch(layer := make(fused=True, stacked=True))
    assert_step(batch, compiled(step)())


def test_split_passes_under_compiled_autograd():
    torch.compiler.reset()
    batch = Batch(layer := make(fused=True, stacked=True, bias=False))
    out = layer(batch.x, SIZES)
    with compiled_autograd._enable(torch.compile(backend="eager")):
        list(by_inputs(batch, out))
    assert_step(batch, out)


def test_a_copy_leaves_delayed_gradients_to_the_original():
    batch = Batch(layer := make(delay_wgrad_compute=True))
    out = batch.run(through=lambda x, sizes: layer(x * 1, sizes))
    twin = copy.deepcopy(layer)
    twin.backward_dw()
    layer.backward_dw()
    assert twin.weight0.grad is None
    assert_step(batch, out)


def test_one_experts_gradient_leaves_the_others_alone(device):
    batch = Batch(layer := make(device, fused=True))
    out = layer(batch.x, torch.tensor(SIZES, device=device), is_first_microbatch=True)
    out.backward(batch.upstream, inputs=[layer.weight2], retain_graph=True)
    assert main_grads(layer)[[0, 1, 3]].eq(START).all()
    out.backward(batch.upstream, inputs=[layer.weight0, layer.weight1, layer.weight3])
    assert_exact(main_grads(layer), batch.answers().weight)


def check_uses_add_up(layer, through, how):
    """Two steps, in which a layer is used twice. What the first step left must go, and nothing else."""
    firsts = {"overwrite_main_grad": (None, None), "both first": (True, True), "only one first": (True, False)}[how]
    for weight in parameters(layer, "weight"):
        weight.overwrite_main_grad = how == "overwrite_main_grad"
    for _ in range(2):
        batches = Batch(layer), Batch(layer)
        outs = [through(batch.x, SIZES, first) for batch, first in zip(batches, firsts, strict=True)]
        torch.autograd.backward(outs, [batch.upstream for batch in batches])
        finish(layer)
        assert_exact(main_grads(layer), sum(batch.answers().weight for batch in batches))


@DELAYS
@pytest.mark.parametrize("how", ["overwrite_main_grad", "both first", "only one first"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_two_uses_in_a_microbatch_that_overwrites_add_up(device, wrapper, how, delayed):
    layer = make(device, fused=True, bias=False, delay_wgrad_compute=delayed)
    check_uses_add_up(layer, WRAPPERS[wrapper](layer), how)


@pytest.mark.parametrize("wrapper", COMPILED)
def test_two_compiled_uses_add_up(wrapper):
    layer = make(fused=True, stacked=True, bias=False)
    check_uses_add_up(layer, COMPILED[wrapper](layer), "only one first")


@pytest.mark.parametrize("wrapper", ["plain", "reentrant", "non-reentrant"])
def test_only_a_steps_first_write_overwrites_in_any_order(wrapper):
    layer, twin = make(fused=True, stacked=True, bias=False), make(fused=True, stacked=True, bias=False)
    twin.weight = layer.weight
    batches = [Batch(layer) for _ in range(3)]
    uses = zip((layer, twin, layer), batches, (True, True, False), strict=True)
    outs = [WRAPPERS[wrapper](own)(batch.x, SIZES, first) for own, batch, first in uses]
    for index in (2, 0, 1):
        outs[index].backward(batches[index].upstream)
        with torch.no_grad():  # an evaluation starts no step
            layer(batches[0].x, SIZES, is_first_microbatch=True)
    assert_exact(main_grads(layer), sum(batch.answers().weight for batch in batches))


def test_a_late_gradient_of_the_last_step_does_not_start_the_next():
    layer = make(fused=True, delay_wgrad_compute=True)
    old, new = Batch(layer), Batch(layer)
    old.run()
    out = layer(new.x, SIZES, is_first_microbatch=True)
    layer.backward_dw()
    assert_exact(main_grads(layer), old.answers().weight + START)
    out.backward(new.upstream)
    layer.backward_dw()
    assert_exact(main_grads(layer), new.answers().weight)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_step_under_each_form_of_checkpointing(device, wrapper, fused, dtype):
    batch = Batch(layer := make(device, dtype, fused))
    assert_step(batch, batch.run(torch.tensor(SIZES, device=device), WRAPPERS[wrapper](layer)))


def test_a_selective_checkpoint_compiles_to_one_graph():
    batch = Batch(layer := make(stacked=True))
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.halfwide.grouped_mm.default])
    through = torch.compile(
        lambda *args: checkpoint(layer, *args, use_reentrant=False, context_fn=contexts),
        backend="aot_eager",
        fullgraph=True,
    )
    assert_step(batch, batch.run(torch.tensor(SIZES), through))


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("shape", [(34, 24), (2, 17, 24)], ids=str)
@pytest.mark.parametrize("into", [False, True])
def test_the_result_may_be_changed_in_place(fused, shape, into):
    batch = Batch(layer := make(fused=fused))
    out = layer(batch.x.view(shape), SIZES, out=torch.empty_like(batch.upstream) if into else None)
    out.neg_().backward(-batch.upstream.view_as(out))
    assert_step(batch, -out.view_as(batch.upstream))


@LAYOUTS
@DELAYS
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_a_wide_grad_dtype_is_never_rounded_to_16_bits(device, fused, delayed, stacked):
    layer = make(device, fused=fused, stacked=stacked, delay_wgrad_compute=delayed)
    give_main_grads(layer, flag=True)
    for parameter in layer.parameters():
        parameter.grad_dtype = torch.float32
    batch = Batch(layer)
    batch.x.detach().mul_(63).add_(1)
    batch.run()
    layer.backward_dw()
    want = batch.answers().weight
    assert not torch.equal(want.bfloat16().double(), want)
    assert_exact(main_grads(layer) - START if fused else stack(layer, "weight", "grad"), want)
    assert {parameter.grad.dtype for parameter in layer.parameters()} == {torch.float32}


@pytest.mark.parametrize("as_module", [False, True], ids=["function", "module"])
def test_a_separate_expert_follows_its_own_grad_dtype(as_module):
    layer = hw.nn.GroupedLinear(2, 8, 8, bias=True, params_dtype=torch.bfloat16, device="cpu")
    layer.weight1.grad_dtype = layer.bias1.grad_dtype = torch.float32
    sizes = [257, 257]  # which BF16 rounds to 256
    x = torch.ones(sum(sizes), 8, dtype=torch.bfloat16)
    weights, biases = [layer.weight0, layer.weight1], [layer.bias0, layer.bias1]
    (layer(x, sizes) if as_module else hw.grouped_mm(x, weights, sizes, biases)).sum().backward()
    for narrow, wide in (weights, biases):
        assert (narrow.grad.unique().item(), wide.grad.unique().item()) == (256, 257)


def test_delayed_gradients_of_computed_weights_are_refused():
    batch = Batch(layer := make(delay_wgrad_compute=True))
    torch.nn.utils.parametrize.register_parametrization(layer, "weight2", torch.nn.Tanh())
    with hw.trace() as calls, pytest.raises(RuntimeError, match="computed from other tensors"):
        batch.run()
    assert not calls
