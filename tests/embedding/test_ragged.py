"""Bags of very different lengths, which a tile takes in turn and not side by side."""

import pytest

from tests.support.bags import check_ragged_bags


@pytest.mark.parametrize("training", [True, False])
def test_one_long_bag_among_short_ones(bag_backend, training):
    check_ragged_bags(bag_backend.device, bag_backend.route, training)
