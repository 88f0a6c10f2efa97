"""Bags of very different lengths, which a tile takes in turn, and rows that it takes in several parts."""

import pytest
import torch

from halfwide.testing.embedding.cases import BagCase
from tests.support.bags import check_bag_case, check_ragged_bags


@pytest.mark.parametrize("training", [True, False])
def test_one_long_bag_among_short_ones(bag_runner, training):
    check_ragged_bags(bag_runner.device, bag_runner.route, training)


@pytest.mark.parametrize("longest", [130, 500])
@pytest.mark.parametrize(
    ("width", "tail", "slices"), [(168, True, 1), (320, True, 1), (392, False, 1), (520, False, 3)]
)
def test_a_row_in_several_parts_is_summed_whole_and_its_fault_counted_once(kernel_runner, width, tail, slices, longest):
    (call,) = check_ragged_bags(kernel_runner.device, "triton", False, width, longest)
    (tile,) = call.config.groups[0].tiles
    assert (bool(tile.tail), tile.slices) == (tail, slices)


def test_tables_that_share_a_tile_may_end_in_any_of_its_parts(kernel_runner):
    tables = tuple((5, width) for width in (136, 160, 264, 320, 520, 776, 1032))
    case = BagCase(tables, batch_sizes=((1, 2),) * 7, length=5, dtype=torch.float16, weighted=True, steps=1)
    forward, *_ = check_bag_case(case, kernel_runner.device, "triton")
    parts = [(bool(tile.tail), tile.slices) for group in forward.config.groups for tile in group.tiles]
    assert parts == [(True, 1), (True, 1), (False, 4), (False, 5)]
