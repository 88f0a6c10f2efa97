"""Faults that users met in other libraries, each with the literal right result."""

import pytest
import torch
import torch.nn.functional as F

import halfwide as hw
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import BagCase
from tests.support.bags import check_bag_case, column, counting_bags, look_up, rows, train_on_ones


def test_empty_bags_give_zeros_under_mean(bag_device):
    """pytorch#4169"""
    bags = counting_bags(bag_device, pooling="mean")
    assert column(train_on_ones(bags, [0, 1, 2], [0, 0, 1, 1, 3, 3])) == [0, 1, 0, 2.5, 0]
    assert rows(bags) == [0, 1.5, 2.5, 4, 5]


def test_short_offsets_are_an_error_before_any_launch(bag_runner):
    """FBGEMM#6318"""
    bags = counting_bags(bag_runner.device, features=[0, 0])
    with hw.trace() as calls, pytest.raises(ValueError, match="offsets"):
        look_up(bags, [0, 1, 2], [0, 1, 2, 3])
    assert not calls


def test_a_repeated_row_gets_one_update(bag_device):
    """pytorch#44792"""
    bags = counting_bags(bag_device, hw.optim.RowwiseAdagrad(lr=0.5, eps=0))
    train_on_ones(bags, [1, 1, 1], [0, 2, 3])
    assert bags.first_moment.tolist() == [0, 9, 0, 0, 0]
    assert rows(bags) == pytest.approx([1, 1.5, 3, 4, 5], abs=2**-21)  # a GPU approximates roots and quotients


def test_widths_of_1_and_over_2048_in_one_module(bag_device):
    """torchrec#1495 and #1125"""
    case = BagCase(tuple((5, width) for width in (1, 3, 6, 130, 2052)), bags=1)
    bags = cases.make_bags(case, bag_device)
    for table in bags.table_weights():
        table.mul_(16).round_()  # whole numbers add up to the same in any order
    tables = [table.clone().requires_grad_() for table in bags.table_weights()]
    indices = torch.tensor([[4, 0, 4]], device=bag_device)
    wanted = torch.cat([F.embedding_bag(indices, table, mode="sum") for table in tables], dim=1)
    wanted.sum().backward()
    bags.set_learning_rate(1)
    assert torch.equal(train_on_ones(bags, [4, 0, 4] * 5, range(0, 16, 3)), wanted)
    assert all(torch.equal(new, old - old.grad) for new, old in zip(bags.table_weights(), tables, strict=True))


@pytest.mark.parametrize(("accumulate", "row", "state"), [(False, -(0.5**0.5), 2), (True, 0, 4)])
def test_two_backward_passes_make_two_updates_unless_accumulating(accumulate, row, state, bag_device):
    """torchrec#2332"""
    bags = counting_bags(bag_device, hw.optim.RowwiseAdagrad(lr=1, eps=0), accumulate=accumulate)
    for _ in range(2):
        train_on_ones(bags, [0], [0, 1])
    if accumulate:
        assert rows(bags) == [1, 2, 3, 4, 5]
        bags.step()
    assert rows(bags) == pytest.approx([row, 2, 3, 4, 5], abs=2**-21)
    assert (bags.first_moment.tolist(), bags.steps) == ([state, 0, 0, 0, 0], 1 if accumulate else 2)


@pytest.mark.parametrize(("pooling", "gradient"), [("sum", [8, 12]), ("mean", [4, 6])])
def test_per_sample_weights_get_their_gradient(pooling, gradient, bag_device):
    """torchrec#4602"""
    weights = torch.tensor([2.0, 3.0], device=bag_device, requires_grad=True)
    train_on_ones(counting_bags(bag_device, pooling=pooling), [1, 2], [0, 2], weights)
    assert weights.grad.tolist() == gradient


@pytest.mark.parametrize("repeats", cases.AROUND_A_WAVE)
def test_a_row_that_repeats_about_as_often_as_a_wave_has_lanes(repeats, bag_runner):
    """FBGEMM#5696. Here the run starts the sorted lookups; in the shared cases such runs follow each other."""
    case = BagCase(((20, 36),), "rowwise_adagrad", length=1, repeats=(repeats,), steps=1)
    check_bag_case(case, bag_runner.device, bag_runner.route)
