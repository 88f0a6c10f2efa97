"""Derivatives that the experts lack, mixed types under autocast, and tensors that are not what their memory holds."""

import functools
import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import halfwide as hw
from halfwide.dispatch import aliasing
from tests.support.experts import plain_grouped_mm, sizes_for
from tests.support.grouped_linear import (
    IN,
    OUT,
    SIZES,
    START,
    TOKENS,
    Batch,
    assert_exact,
    assert_step,
    integers,
    make,
    stack,
)

pytestmark = pytest.mark.usefixtures("stock_torch")

EXPERTS = len(SIZES)
KINDS = {"plain": {}, "fused": {"fused": True}, "delayed": {"delay_wgrad_compute": True}}
OURS = "halfwide's|has no second derivative|records no gradient"


def operands(device="cpu", dtype=torch.bfloat16):
    shapes = {"x": (TOKENS, IN), "weight": (EXPERTS, OUT, IN), "bias": (EXPERTS, OUT), "grad": (TOKENS, OUT)}
    return {name: integers(*shape, dtype=dtype, device=device) for name, shape in shapes.items()}


def wgrad_of(grad, x, sizes=SIZES):
    pairs = zip(grad.double().split([*sizes, 3]), x.double().split([*sizes, 3]), strict=True)
    return torch.stack([own.T @ rows for own, rows in pairs][:-1])


def with_dual(function, value):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(value, value.detach()))


def with_jvp(function, value):
    return torch.func.jvp(function, (value,), (value.detach(),))


@pytest.mark.parametrize("transform", [with_dual, with_jvp])
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("name", ["x", "weight", "bias"])
@pytest.mark.parametrize("listed", [False, True])
def test_grouped_mm_refuses_forward_mode(transform, trained, name, listed):
    given = {key: value.requires_grad_(trained) for key, value in operands().items()}

    def matmul(value):
        x, weight, bias, _ = (given | {name: value}).values()
        return hw.grouped_mm(x, list(weight) if listed else weight, SIZES, bias)

    with pytest.raises(NotImplementedError, match=OURS):
        transform(matmul, given[name])


@pytest.mark.parametrize("transform", [with_dual, with_jvp])
def test_nothing_is_written_in_forward_mode(transform):
    x, weight, _, grad = operands().values()
    main_grad, out = torch.ones(weight.shape), torch.ones_like(grad)
    for call in (
        lambda x: hw.grouped_wgrad(grad, x, SIZES, out=main_grad),
        lambda x: hw.grouped_mm(x, weight, SIZES, out=out),
        *(functools.partial(make(**arguments), m_splits=SIZES, out=out) for arguments in KINDS.values()),
    ):
        with pytest.raises(NotImplementedError, match=OURS):
            transform(call, x)
    assert main_grad.eq(1).all()
    assert out.eq(1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", ["fused", "delayed"])
def test_a_gradient_penalty_is_refused_where_it_would_be_lost(kind, dtype):
    batch = Batch(layer := make(dtype=dtype, **KINDS[kind]))
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(batch.x, SIZES)
    (grad,) = torch.autograd.grad(out, batch.x, batch.upstream.bfloat16(), create_graph=True)
    assert_exact(grad, batch.answers().x)
    with pytest.raises(NotImplementedError, match="has no second derivative"):
        grad.square().sum().backward()
    assert kind != "fused" or stack(layer, "weight", "main_grad").eq(START).all()


def test_vmap_gives_values_and_no_gradient_of_zero():
    x, weight, bias, _ = operands().values()
    samples, mapped = torch.stack([x, -x]), torch.vmap(lambda x: hw.grouped_mm(x, weight, SIZES, bias))
    assert_exact(mapped(samples), torch.stack([plain_grouped_mm(x, weight, SIZES, bias) for x in samples]))
    with pytest.raises(NotImplementedError, match=OURS):
        mapped(samples.clone().requires_grad_()).sum().backward()
    weight.requires_grad_()
    with pytest.raises(NotImplementedError, match=OURS):
        mapped(samples).sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_an_exported_layer_gives_values_and_no_gradient_of_zero(kind, dtype):
    batch = Batch(layer := make(dtype=dtype, stacked=True, **KINDS[kind]))
    exported = torch.export.export(layer, (batch.x, SIZES), strict=False).module()
    out = exported(batch.x, SIZES)
    assert_exact(out, batch.answers().out)
    if dtype == torch.float32:  # torch's own ops, with ordinary gradients
        out.backward(batch.upstream)
        assert_exact(batch.x.grad, batch.answers().x)
        assert_exact(layer.weight.grad, batch.answers().weight)
    else:
        with pytest.raises(NotImplementedError, match=OURS):
            out.backward(batch.upstream)


TYPES = torch.float16, torch.bfloat16, torch.float32


@pytest.mark.parametrize("cast", TYPES[:2], ids=str)
@pytest.mark.parametrize("weights", [(dtype,) * EXPERTS for dtype in TYPES] + [(*TYPES, torch.float16)], ids=str)
def test_lists_of_any_types_under_autocast_to_the_second_derivative(device, cast, weights):
    def derivatives(matmul, x, members, biases):
        leaves = [leaf.detach().requires_grad_() for leaf in (x, *members, *biases)]
        out = matmul(leaves[0], leaves[1 : EXPERTS + 1], SIZES, leaves[EXPERTS + 1 :])
        first = torch.autograd.grad(out, leaves, given["grad"].to(out.dtype), create_graph=True)
        second = torch.autograd.grad(sum(grad.float().sum() for grad in first[1 : EXPERTS + 1]), leaves[0])
        return out, *first, *second

    given = operands(device)
    lists = [[one.to(dtype) for one, dtype in zip(given[name], weights, strict=True)] for name in ("weight", "bias")]
    want = derivatives(plain_grouped_mm, *(given[name].double() for name in ("x", "weight", "bias")))
    for dtype in TYPES:
        with torch.autocast(device, cast):
            got = derivatives(hw.grouped_mm, given["x"].to(dtype), *lists)
        for ours, theirs in zip(got, want, strict=True):
            assert_exact(ours, theirs)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("cast", "dtype"), list(itertools.product(TYPES[:2], TYPES)), ids=str)
def test_a_whole_step_inside_an_autocast_block(device, cast, dtype, kind):
    batch = Batch(layer := make(device, dtype, **KINDS[kind]), dtype=torch.float32)
    layer.weight0.requires_grad_(False)
    with torch.autocast(device, cast):
        out = batch.run()
        layer.backward_dw()
        make(device, dtype, stacked=True).load_state_dict(layer.state_dict())
    want = batch.answers()
    assert_exact(out, want.out)
    assert_exact(batch.x.grad, want.x)
    assert_exact(layer.weight2.main_grad - START if kind == "fused" else layer.weight2.grad, want.weight[2])


def test_an_autocast_block_around_backward_leaves_an_fp32_layer_in_fp32():
    batch = Batch(layer := make(dtype=torch.float32, fused=True))
    batch.upstream *= 1025
    out = layer(batch.x, SIZES)
    with torch.autocast("cpu", torch.bfloat16):
        out.backward(batch.upstream)
    assert_step(batch, out)


def negated(tensor):
    return torch._neg_view(-tensor)


def lazy_zero(tensor):
    return torch._efficientzerotensor(tensor.zero_().shape, dtype=tensor.dtype, device=tensor.device)


DISGUISES = pytest.mark.parametrize("disguise", [AsyncCollectiveTensor, negated, lazy_zero])


@DISGUISES
@pytest.mark.parametrize("name", ["x", "weight", "member", "sizes", "bias", "grad"])
def test_a_subclass_or_lazy_view_as_any_input(expert_runner, expert_device, disguise, name):
    given = operands(expert_device)
    given |= {"member": given["weight"][2], "sizes": torch.tensor(SIZES, device=expert_device)}
    if isinstance(sizes_for(expert_runner, SIZES), list):
        given["sizes"] = given["sizes"].cpu()
    x, weight, bias, grad, member, sizes = (given | {name: disguise(given[name])}).values()
    weight = [*weight[:2], member, weight[3]] if name == "member" else weight
    out = hw.grouped_mm(x, weight, sizes, bias)
    main_grad = hw.grouped_wgrad(grad, x, sizes, out=torch.zeros(EXPERTS, OUT, IN, device=expert_device))
    x, weight, bias, grad = (given[name].double() for name in ("x", "weight", "bias", "grad"))
    assert_exact(out, plain_grouped_mm(x, weight, given["sizes"].tolist(), bias))
    assert_exact(main_grad, wgrad_of(grad, x) * given["sizes"].any().item())


@pytest.mark.parametrize("disguise", [AsyncCollectiveTensor, negated])
def test_a_subclass_or_lazy_view_as_an_output(expert_device, disguise):
    x, weight, _, grad = operands(expert_device).values()
    out, stacked = disguise(torch.ones_like(grad)), disguise(torch.ones_like(weight, dtype=torch.float32))
    members = [torch.ones(OUT, IN, device=expert_device) for _ in SIZES]
    members[2] = disguise(members[2])
    hw.grouped_mm(x, weight, SIZES, out=out)
    assert_exact(out, plain_grouped_mm(x.double(), weight.double(), SIZES))
    for main_grad in (stacked, members):
        hw.grouped_wgrad(grad, x, SIZES, out=main_grad)
        assert_exact(torch.stack([member.clone() for member in main_grad]), wgrad_of(grad, x) + 1)


@pytest.mark.parametrize("disguise", [AsyncCollectiveTensor, negated])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_between_collectives(device, kind, dtype, disguise):
    batch = Batch(layer := make(device, dtype, **KINDS[kind]))
    x = disguise(batch.x.detach()).requires_grad_()
    out = layer(x, disguise(torch.tensor(SIZES, device=device)), dgrad_out=torch.empty_like(batch.x))
    out.backward(disguise(batch.upstream))
    layer.backward_dw()
    batch.x.grad = x.grad + torch.zeros_like(batch.x)
    assert_step(batch, out)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [(torch.Tensor.to_sparse, TypeError, "must be a dense tensor"), (lambda w: w.to("meta"), ValueError, "is meta")],
)
def test_a_cached_plan_does_not_hide_a_member_without_memory(change, error, message):
    x, weight, _, _ = operands().values()
    hw.grouped_mm(x, list(weight), SIZES)
    with pytest.raises(error, match=rf"weight\[3\] {message}"):
        hw.grouped_mm(x, [*weight[:3], change(weight[3])], SIZES)


def test_column_slices_are_checked_in_linear_time(monkeypatch):
    experts, compared, interleave = 512, [], aliasing._interleave
    monkeypatch.setattr(aliasing, "_interleave", lambda *args: compared.append(args) or interleave(*args))
    aliasing._extents.cache_clear()
    whole, rows = torch.zeros(2, 2 * experts), torch.ones(experts, 2, dtype=torch.bfloat16)
    hw.grouped_wgrad(rows, rows, [1] * experts, out=whole.split(2, 1))
    assert whole.eq(1).all()
    assert experts <= len(compared) <= 2 * experts


def test_blocks_of_one_tensor_are_refused_exactly_when_two_meet():
    whole, refused = torch.zeros(9, 12), 0
    for _ in range(400):
        corners = torch.stack([torch.randint(7, (4,)), torch.randint(11, (4,))], 1).tolist()
        blocks = [whole.zero_()[row : row + 3, column : column + 2] for row, column in corners]
        for block in blocks:
            block += 1
        if whole.max() > 1:
            refused += 1
            with pytest.raises(ValueError, match="shares memory"):
                aliasing.check_no_alias("out", blocks, {})
        else:
            aliasing.check_no_alias("out", blocks, {})
    assert 100 < refused < 300
