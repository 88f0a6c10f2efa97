"""Faults that users met in other libraries' grouped GEMMs, each with its right value."""

import pytest
import torch

import halfwide as hw
from tests.support.checks import rand
from tests.support.experts import sizes_for


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(("accumulate", "wanted"), [(False, [3, 0, 5]), (True, [10, 7, 12])])
def test_an_idle_expert_keeps_no_stale_gradient(accumulate, wanted, listed, expert_runner, expert_device):
    """TransformerEngine#2499."""
    ones = torch.ones(8, 16, dtype=torch.bfloat16, device=expert_device)
    main_grad, sizes = torch.full((3, 16, 16), 7.0, device=expert_device), sizes_for(expert_runner, [3, 0, 5])
    hw.grouped_wgrad(ones, ones, sizes, out=list(main_grad) if listed else main_grad, accumulate=accumulate)
    assert [expert.unique().item() for expert in main_grad] == wanted


def test_rows_past_the_last_group_give_no_nan(expert_runner, expert_device):
    """pytorch#193633."""
    x, upstream = rand(2, 20, 16, device=expert_device)
    x[13:] = upstream[13:] = torch.nan
    leaves = [
        tensor.requires_grad_() for tensor in (x, *(rand(3, *s, device=expert_device) for s in ((16, 16), (16,))))
    ]
    result = hw.grouped_mm(x, leaves[1], sizes_for(expert_runner, [5, 0, 8]), leaves[2])
    grads = torch.autograd.grad(result, leaves, upstream)
    assert all(tensor.isfinite().all() for tensor in (result, *grads))
    assert not result[13:].any()
    assert not grads[0][13:].any()
    assert [[bool(expert.any()) for expert in grad] for grad in grads[1:]] == [[True, False, True]] * 2


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("listed", [False, True])
def test_a_stacked_weight_gets_its_gradient(listed, transposed, expert_runner, expert_device):
    """TransformerEngine#3234."""
    x, sizes = torch.ones(8, 16, dtype=torch.bfloat16, device=expert_device), sizes_for(expert_runner, [4, 4])
    weight = x.new_ones((2, 16, 24) if transposed else (2, 24, 16), requires_grad=True)
    for _ in range(2):
        hw.grouped_mm(x, weight.unbind() if listed else weight, sizes, transposed=transposed).sum().backward()
    assert weight.grad.unique().tolist() == [8]
