"""What trainers do to autograd: partial passes, shared heads, checkpoints, and derivatives that the head lacks."""

import contextlib
import functools
from dataclasses import replace

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import halfwide as hw
from halfwide.testing.head.cases import ALIGNED, EVERY, statistics
from halfwide.testing.head.operands import forward, make, run
from tests.support.logprobs import assert_same_bits, head_operands, own

pytestmark = pytest.mark.usefixtures("stock_torch")

LOADED = statistics(9, 130, ALIGNED, outputs=EVERY, temperature="each", bias=torch.float32, rank=4)


def compiled(function, **how):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **how)


def gradients_of(hidden, weight, targets):
    """That of hidden, and that of the weight in FP32, from one plain pass."""
    hidden, weight = (tensor.detach().requires_grad_() for tensor in (hidden, weight))
    main_grad = torch.zeros_like(weight, dtype=torch.float32)
    hw.cross_entropy(hidden, weight, targets, main_grad=main_grad).backward()
    assert main_grad.any()
    return hidden.grad, main_grad


def as_megatrons(weight, fill=0.0):
    weight.main_grad = torch.full_like(weight, fill, dtype=torch.float32)
    weight.grad_added_to_main_grad = False


def is_zero(grad):
    return not grad.to_dense().any()


@pytest.mark.parametrize("how", ["backward", "grad", "compiled"])
def test_a_pass_for_each_gradient_adds_to_main_grad_once(how, device):
    hidden, weight, targets = head_operands(device)
    grad_hidden, grad_weight = gradients_of(hidden, weight, targets)
    as_megatrons(weight)
    step = functools.partial(hw.cross_entropy, main_grad=True)
    loss = (compiled(step) if how == "compiled" else step)(hidden, weight, targets)
    ask = torch.autograd.grad if how == "grad" else torch.autograd.backward
    first = ask(loss, inputs=[hidden], retain_graph=True)
    assert not weight.main_grad.any()
    assert not weight.grad_added_to_main_grad
    second = ask(loss, inputs=[weight])
    assert torch.equal(first[0] if first else hidden.grad, grad_hidden)
    assert torch.equal(weight.main_grad, grad_weight)
    assert weight.grad_added_to_main_grad
    assert is_zero(second[0] if second else weight.grad)


@pytest.mark.parametrize("how", ["compiled autograd", "a compiled step"])
def test_compiled_backward_passes_add_to_main_grad_once(how):
    hidden, weight, targets = head_operands("cpu")
    wanted, weight.main_grad = gradients_of(hidden, weight, targets)[1], torch.zeros(weight.shape)
    loss = hw.cross_entropy(hidden, weight, targets, main_grad=True)

    def passes():
        loss.backward(inputs=[hidden], retain_graph=True)
        loss.backward(inputs=[weight])

    if how == "a compiled step":
        compiled(passes)()
    else:
        with torch._dynamo.compiled_autograd._enable(compiled):
            passes()
    assert torch.equal(weight.main_grad, wanted)


@pytest.mark.parametrize("fused", [False, True])
def test_the_two_passes_of_torchs_zero_bubble_schedules(fused):
    hidden, weight, targets = head_operands("cpu")
    grad_hidden, grad_weight = gradients_of(hidden, weight, targets)
    as_megatrons(weight)
    loss = hw.cross_entropy(hidden, weight, targets, main_grad=fused)
    (got,), groups = stage_backward_input([loss * 1], None, [hidden], iter([weight]))
    stage_backward_weight(iter([weight]), groups)
    assert torch.equal(got, grad_hidden)
    assert torch.equal(*((weight.main_grad, grad_weight) if fused else (weight.grad, grad_weight.bfloat16())))


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_two_uses_of_a_head_that_overwrites_main_grad_add_up(reentrant, device):
    hidden, weight, targets = head_operands(device)
    wanted = gradients_of(hidden, weight, targets)[1] + gradients_of(-hidden, weight, targets)[1]
    as_megatrons(weight, fill=7.0)
    weight.overwrite_main_grad = True

    def use(x):
        return hw.cross_entropy(x, weight, targets, main_grad=True)

    call = use if reentrant is None else functools.partial(checkpoint, use, use_reentrant=reentrant)
    for _ in range(2):  # the second microbatch overwrites the first
        (call(hidden) + call(-hidden)).backward()
        torch.testing.assert_close(weight.main_grad, wanted)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("flagged", [False, True])
def test_an_fp32_head_under_autocast_adds_to_main_grad(flagged, compiles, device):
    hidden, weight, targets = head_operands(device)
    wanted = gradients_of(hidden, weight, targets)[1]
    hidden, weight = (tensor.detach().float().requires_grad_() for tensor in (hidden, weight))
    as_megatrons(weight)
    if not flagged:
        del weight.grad_added_to_main_grad
    step = functools.partial(hw.cross_entropy, main_grad=True)
    with torch.autocast(device, torch.bfloat16):
        loss = (compiled(step) if compiles else step)(hidden, weight, targets)
    loss.backward(inputs=[hidden], retain_graph=True)
    loss.backward()
    assert torch.equal(weight.main_grad, wanted)
    assert (weight.grad_added_to_main_grad and is_zero(weight.grad)) if flagged else weight.grad is None


@pytest.mark.parametrize("main_grad", [False, True])
@pytest.mark.parametrize("grad_dtype", [torch.float32, None])
def test_gradients_take_their_leaves_grad_dtype(grad_dtype, main_grad):
    hidden, weight, targets = head_operands("cpu")
    grad_hidden, grad_weight = gradients_of(hidden, weight, targets)
    as_megatrons(weight)
    hidden.grad_dtype = weight.grad_dtype = grad_dtype
    for _ in range(2):
        hw.cross_entropy(hidden, weight, targets, main_grad=main_grad).backward()
    assert hidden.grad.dtype == weight.grad.dtype == (grad_dtype or torch.bfloat16)
    assert torch.equal(hidden.grad, 2 * grad_hidden.to(hidden.grad.dtype))
    torch.testing.assert_close(weight.main_grad + weight.grad.float(), 2 * grad_weight, rtol=2**-8, atol=0)


@pytest.mark.parametrize("name", ["hidden", "weight", "bias", "a", "b"])
def test_a_gradient_penalty_is_an_error(name):
    operands = make(LOADED, "cpu")
    leaves = list(operands.inputs.values())
    loss = forward(LOADED, operands)["logprob"].sum()
    (plain,) = torch.autograd.grad(loss, operands.inputs[name], retain_graph=True)
    (grad,) = torch.autograd.grad(loss, operands.inputs[name], create_graph=True)
    assert torch.equal(grad, plain)
    for leaf in leaves:
        with pytest.raises(NotImplementedError, match="halfwide's logprobs has no second derivative"):
            torch.autograd.grad(loss + grad.square().sum(), leaf, retain_graph=True)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", ["hidden", "weight", "bias", "a", "b", "temperature"])
def test_forward_mode_is_an_error(name, trains):
    operands = make(LOADED if trains else replace(LOADED, frozen=("hidden", "weight", "bias", "a", "b")), "cpu")
    primal = operands.inputs.get(name, operands.temperature)

    def logprob(value):
        changed = {"temperature": value} if name == "temperature" else {"inputs": operands.inputs | {name: value}}
        return forward(LOADED, operands._replace(**changed))["logprob"]

    with pytest.raises(NotImplementedError, match=r"halfwide's \w+ has no"):
        torch.func.jvp(logprob, (primal,), (torch.ones_like(primal),))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="has no forward-mode derivative"):
        logprob(forward_ad.make_dual(primal, torch.ones_like(primal)))


def test_vmap_and_export_run_forward_and_refuse_backward():
    hidden, weight, targets = head_operands("cpu", 6)
    frozen, lora = weight.detach(), (torch.randn(2, ALIGNED) / 8, torch.randn(len(weight), 2))

    class Score(torch.nn.Module):
        def forward(self, hidden, targets):
            return hw.logprobs(hidden, frozen, targets, lora=lora)

    mapped = torch.vmap(Score())(hidden.view(2, 3, -1), targets.view(2, 3)).view(6)
    exported = torch.export.export(Score(), (hidden, targets)).module()(hidden, targets)
    for result in (mapped, exported):
        torch.testing.assert_close(result, Score()(hidden, targets))
        with pytest.raises(NotImplementedError, match="no backward pass after vmap or"):
            result.sum().backward()
    with pytest.raises(NotImplementedError, match=r"inside a torch\.func transform"):
        torch.func.grad(lambda x: hw.cross_entropy(x, weight, targets))(hidden)
    with pytest.raises(NotImplementedError, match="takes no batch of gradients"):
        torch.autograd.grad(Score()(hidden, targets), hidden, torch.eye(6), is_grads_batched=True)


@pytest.mark.parametrize("recompute", [True, False])
def test_every_result_can_be_edited_in_place(recompute, head_device):
    case = replace(LOADED, recompute=recompute, rank=0)
    operands = make(case, head_device)
    wanted, outputs = run(case, operands), forward(case, operands)
    outputs.pop("is_top").logical_not_()
    total = sum(output.mul_(operands.upstream[name]).sum() for name, output in outputs.items())
    got = torch.autograd.grad(total, operands.inputs.values())
    assert all(map(torch.equal, got, (wanted[f"grad_{name}"] for name in operands.inputs)))


def selective(saves):
    def policy(ctx, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if saves(op) else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)


def offloaded(function, *tensors):
    with torch.autograd.graph.save_on_cpu():
        return function(*tensors)


CHECKPOINTS = {
    "reentrant": functools.partial(checkpoint, use_reentrant=True),
    "non-reentrant": functools.partial(checkpoint, use_reentrant=False),
    "offloaded": offloaded,
    "saving nothing": selective(lambda op: False),
    "saving ours": selective(lambda op: op.namespace == "halfwide"),
    "saving all": selective(lambda op: True),
}


def check_checkpointed(form, case, device, wrap=lambda step: step):
    operands = make(case, device)
    wanted = run(case, operands._replace(main_grad=operands.main_grad.zero_().clone() if case.main_grad else None))

    def loss(*tensors):
        outputs = forward(case, operands._replace(inputs=dict(zip(operands.inputs, tensors, strict=True))))
        return sum((outputs[name] * upstream).sum() for name, upstream in operands.upstream.items())

    total = wrap(lambda *tensors: CHECKPOINTS[form](loss, *tensors))(*operands.inputs.values())
    for again in [False] if form.startswith("saving") else [True, False]:  # torch lets a selective one run just once
        for tensor in operands.inputs.values():
            tensor.grad = None
        total.backward(retain_graph=again)
        got = {f"grad_{name}": tensor.grad for name, tensor in operands.inputs.items() if tensor.grad is not None}
        if case.main_grad:
            got["main_grad"] = operands.main_grad.clone()
            operands.main_grad.zero_()
        assert_same_bits(got, {name: value for name, value in wanted.items() if "grad" in name})


@pytest.mark.parametrize("settings", [{}, {"recompute": False, "main_grad": True}], ids=str)
@pytest.mark.parametrize("form", CHECKPOINTS)
def test_every_checkpoint_gives_the_same_bits(form, settings, device):
    check_checkpointed(form, replace(LOADED, **settings), device)


@pytest.mark.parametrize("form", ["non-reentrant", "saving ours"])
def test_a_compiled_checkpoint_gives_the_same_bits(form):
    with torch._functorch.config.patch(donated_buffer=False):  # or torch refuses to retain the graph
        check_checkpointed(form, replace(LOADED, recompute=False), "cpu", functools.partial(compiled, fullgraph=True))


def test_a_policy_that_saves_the_op_spares_its_second_run():
    hidden, weight, targets = head_operands("cpu")
    with hw.trace() as calls:
        CHECKPOINTS["saving ours"](hw.cross_entropy, hidden, weight, targets).backward()
    assert [call.problem.backward for call in own(calls)] == [False, True]


@pytest.mark.parametrize(("dtype", "other"), [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
@pytest.mark.parametrize("fp32_lora", [False, True])
def test_autocast_to_the_other_16_bit_type_changes_nothing(dtype, other, fp32_lora, head_device):
    """Backward runs inside the block too."""
    case = replace(LOADED, dtype=dtype, fp32_lora=fp32_lora, dropout=True, recompute=fp32_lora)
    operands, results = make(case, head_device), []
    for context in (contextlib.nullcontext(), torch.autocast(head_device, other)):
        with context:
            results.append(run(case, operands))
    assert_same_bits(*results)
