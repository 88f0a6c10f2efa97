import itertools

import pytest
import torch

import halfwide as hw
from halfwide.testing.judging import relative_error
from tests.support.checks import rand, runs_on
from tests.support.experts import plain_grouped_mm, sizes_for

SIZES, TOKENS, OUT, IN = [9, 0, 1, 20], 34, 24, 40
HALF = [torch.float16, torch.bfloat16]


def leaves(dtype, device, transposed=False, tokens=TOKENS):
    shapes = (tokens, IN), (len(SIZES), IN, OUT) if transposed else (len(SIZES), OUT, IN), (len(SIZES), OUT)
    return [rand(*shape, dtype=dtype, device=device).requires_grad_() for shape in shapes]


def doubled(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def assert_gradients(inputs, exact, bound):
    for got, want in zip(inputs, exact, strict=True):
        assert got.grad.dtype == got.dtype
        assert relative_error(got.grad, want.grad) < bound


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "transposed"),
    [
        (torch.bfloat16, None, False),
        (torch.bfloat16, torch.float32, True),
        (torch.float16, None, True),
        (torch.float16, torch.float32, False),
    ],
    ids=str,
)
def test_gradients(dtype, out_dtype, transposed, expert_runner):
    x, weight, bias = inputs = leaves(dtype, expert_runner.device, transposed)
    exact, sizes = doubled(inputs), sizes_for(expert_runner, SIZES)
    with runs_on(expert_runner.route) as calls:
        result = hw.grouped_mm(x, weight, sizes, bias, out_dtype=out_dtype, transposed=transposed)
        upstream = torch.randn_like(result)
        result.backward(upstream)
    plain_grouped_mm(*exact[:2], SIZES, exact[2], transposed).backward(upstream.double())
    assert sorted(call.op for call in calls) == ["grouped_mm"] * 2 + ["grouped_wgrad"] * 2
    assert_gradients(inputs, exact, torch.finfo(dtype).eps)  # two roundings of half that


@pytest.mark.parametrize("transposed", [False, True])
def test_each_member_of_a_list_gets_its_own_gradient_unless_it_is_frozen(transposed, expert_device):
    x, *stacked = leaves(torch.bfloat16, expert_device, transposed)
    weights, biases = ([member.detach().clone().requires_grad_() for member in tensor] for tensor in stacked)
    frozen = weights[0].requires_grad_(False), biases[2].requires_grad_(False)
    exact = doubled([x, *stacked])
    result = hw.grouped_mm(x, weights, SIZES, tuple(biases), transposed=transposed)
    result.backward(upstream := torch.randn_like(result))
    plain_grouped_mm(*exact[:2], SIZES, exact[2], transposed).backward(upstream.double())
    assert [member.grad for member in frozen] == [None, None]
    for got, want in zip([x, *weights, *biases], [exact[0].grad, *exact[1].grad, *exact[2].grad], strict=True):
        assert not got.requires_grad or relative_error(got.grad, want) < 2**-8


def test_experts_that_share_a_weight_add_their_gradients(expert_device):
    x, weight, _ = leaves(torch.bfloat16, expert_device)
    wanted = x.detach().double()[: sum(SIZES)].sum(0).expand(OUT, IN)
    for share in (lambda w: [w] * len(SIZES), lambda w: w.expand(len(SIZES), -1, -1)):
        one = weight[0].detach().requires_grad_()
        hw.grouped_mm(x.detach(), share(one), SIZES).sum().backward()
        assert relative_error(one.grad, wanted) < 2**-7


@pytest.mark.parametrize(("trained", "op"), [(0, "grouped_mm"), (1, "grouped_wgrad"), (2, "grouped_wgrad")])
def test_a_frozen_part_costs_no_gemm(trained, op):
    inputs = [leaf.requires_grad_(place == trained) for place, leaf in enumerate(leaves(torch.bfloat16, "cpu"))]
    exact = doubled(inputs)
    loss = hw.grouped_mm(*inputs[:2], SIZES, inputs[2]).sum()
    with runs_on("torch") as calls:
        loss.backward()
    plain_grouped_mm(*exact[:2], SIZES, exact[2]).sum().backward()
    assert [call.op for call in calls] == [op]
    assert relative_error(inputs[trained].grad, exact[trained].grad) < 2**-8


@pytest.mark.parametrize("shape", [(), (OUT,), (TOKENS, 1)], ids=str)
def test_an_upstream_gradient_with_strides_of_zero(shape, expert_device):
    inputs = leaves(torch.bfloat16, expert_device)
    exact, upstream = doubled(inputs), rand(*shape, device=expert_device).expand(TOKENS, OUT)
    hw.grouped_mm(*inputs[:2], SIZES, inputs[2]).backward(upstream)
    plain_grouped_mm(*exact[:2], SIZES, exact[2]).backward(upstream.double())
    assert_gradients(inputs, exact, 2**-8)


@pytest.mark.parametrize(("upstream", "operand"), [(1e-9, 2.0**14), (1e7, 2.0**-14)])
def test_fp16_gradients_outside_fp16s_range(upstream, operand, expert_device):
    x, weight = (torch.full(s, operand, dtype=torch.float16, device=expert_device) for s in ((16, 16), (2, 16, 16)))
    bias = torch.zeros(2, 16, device=expert_device)
    inputs = [tensor.requires_grad_() for tensor in (x, weight, bias)]
    result = hw.grouped_mm(x, weight, [8, 8], bias, out_dtype=torch.float32)
    grads = torch.autograd.grad(result, inputs, torch.full_like(result, upstream))
    for grad, wanted in zip(grads, (16 * upstream * operand, 8 * upstream * operand, 8 * upstream), strict=True):
        assert grad.unique().tolist() == pytest.approx([wanted], rel=1e-3, abs=0)


@pytest.mark.parametrize(
    ("place", "stray"), [*itertools.product(["the tail", "another expert"], [torch.nan, torch.inf]), ("the tail", 1e30)]
)
def test_rescaling_for_fp16_takes_no_notice_of_other_rows(place, stray, expert_runner, expert_device):
    x, weight = (torch.full(s, 2.0**14, dtype=torch.float16, device=expert_device) for s in ((16, 16), (2, 16, 16)))
    sizes = sizes_for(expert_runner, [8, 0 if place == "the tail" else 8])
    result = hw.grouped_mm(x.requires_grad_(), weight.requires_grad_(), sizes, out_dtype=torch.float32)
    upstream = torch.full_like(result, 1e-9)
    upstream[8:] = stray
    result.backward(upstream)
    assert x.grad[:8].unique().tolist() == pytest.approx([16e-9 * 2**14], rel=1e-3, abs=0)
    assert weight.grad[0].unique().tolist() == pytest.approx([8e-9 * 2**14], rel=1e-3, abs=0)


@pytest.mark.parametrize("out_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_an_empty_batch_gives_zero_gradients(dtype, out_dtype, expert_device):
    x, weight, bias = leaves(dtype, expert_device, tokens=0)
    hw.grouped_mm(x, weight, [0] * len(SIZES), bias, out_dtype=out_dtype).sum().backward()
    assert x.grad.shape == (0, IN)
    assert not weight.grad.any()
    assert not bias.grad.any()


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize("out_dtype", [None, torch.float32], ids=str)
@pytest.mark.parametrize("dtype", HALF, ids=str)
def test_second_derivatives(dtype, out_dtype, listed):
    def penalty_gradients(matmul, inputs):
        x, weight, bias = inputs
        result = matmul(x, weight.unbind() if listed else weight, SIZES, bias.unbind() if listed else bias)
        slopes = torch.autograd.grad((result / 16).square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(slope.double().square().sum() for slope in slopes), inputs)

    inputs = leaves(dtype, "cpu")
    ours = penalty_gradients(lambda *args: hw.grouped_mm(*args, out_dtype=out_dtype), inputs)
    for got, want in zip(ours, penalty_gradients(plain_grouped_mm, doubled(inputs)), strict=True):
        assert relative_error(got, want) < 2 * torch.finfo(dtype).eps


@pytest.mark.parametrize("listed", [False, True])
def test_fp32_master_weights_under_autocast(listed, device):
    x, weight, bias = inputs = leaves(torch.float32, device)
    exact = doubled([x.bfloat16(), weight.bfloat16(), bias])
    with torch.autocast(device, torch.bfloat16):
        result = hw.grouped_mm(x, list(weight) if listed else weight, SIZES, bias)
        wide = hw.grouped_mm(x, weight, SIZES, bias, out_dtype=torch.float32)
        result.sum().backward()
    (wanted := plain_grouped_mm(*exact[:2], SIZES, exact[2])).sum().backward()
    assert result.dtype == torch.bfloat16
    assert relative_error(wide, wanted) < 1e-6
    assert_gradients(inputs, exact, 2**-8)


def test_autocast_does_not_round_a_weight_gradient(expert_device):
    grad, x = (rand(TOKENS, width, device=expert_device) for width in (OUT, IN))
    out = torch.zeros(1, OUT, IN, device=expert_device)
    with torch.autocast(expert_device, torch.bfloat16):
        hw.grouped_wgrad(grad, x, [TOKENS], out=out)
    assert relative_error(out[0], grad.double().T @ x.double()) < 1e-6


def test_the_result_may_be_changed_in_place():
    inputs = leaves(torch.bfloat16, "cpu")
    exact = doubled(inputs)
    hw.grouped_mm(*inputs[:2], SIZES, inputs[2]).div_(2).sum().backward()
    plain_grouped_mm(*exact[:2], SIZES, exact[2]).div(2).sum().backward()
    assert_gradients(inputs, exact, 2**-8)


def test_backward_uses_the_sizes_of_its_forward_or_raises():
    x, weight, _ = leaves(torch.bfloat16, "cpu")
    listed, tensor = list(SIZES), torch.tensor(SIZES)
    from_list, from_tensor = (hw.grouped_mm(x, weight, sizes).sum() for sizes in (listed, tensor))
    listed.reverse()
    tensor.zero_()
    from_list.backward()
    assert [bool(grad.any()) for grad in weight.grad] == [size > 0 for size in SIZES]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        from_tensor.backward()


@pytest.mark.parametrize("listed", [False, True])
def test_autograd_learns_that_out_was_written(listed, expert_device):
    x, weight, _ = (leaf.detach() for leaf in leaves(torch.bfloat16, expert_device))
    y = rand(TOKENS, OUT, device=expert_device)
    grads = [torch.zeros(OUT, IN, device=expert_device) for _ in SIZES]
    written = [y, *(grads if listed else [torch.stack(grads)])]
    before = [tensor._version for tensor in written]
    hw.grouped_mm(x, weight, SIZES, out=y)
    hw.grouped_wgrad(y, x, SIZES, out=written[1:] if listed else written[1], accumulate=False)
    assert all(tensor._version > version for tensor, version in zip(written, before, strict=True))


def test_inference_mode(expert_device):
    with torch.inference_mode():
        x, weight = rand(TOKENS, IN, device=expert_device), rand(len(SIZES), OUT, IN, device=expert_device)
        y = hw.grouped_mm(x, list(weight), SIZES, out=x.new_empty(TOKENS, OUT))
        hw.grouped_wgrad(y, x, SIZES, out=list(weight.float()))
    # Whatever those calls have cached must serve a call that autograd records.
    trained = weight.clone().requires_grad_()
    again = hw.grouped_mm(x.clone(), list(trained), SIZES)
    again.sum().backward()
    assert torch.equal(again, y)
    assert trained.grad.isfinite().all()
