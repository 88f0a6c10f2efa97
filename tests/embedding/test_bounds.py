"""Indices and offsets that are out of range, in each mode."""

import copy
import warnings

import pytest
import torch

import halfwide as hw
from halfwide.embedding.bounds import Alarm
from tests.support.bags import changed, column, counting_bags, look_up, rows, state_bits, train_on_ones


def train_and_check(bags, *lookups):
    """The CPU reports faults from the forward pass, and a GPU once it is asked."""
    output = train_on_ones(bags, *lookups)
    bags.check_bounds()
    return output


@pytest.mark.parametrize(
    ("indices", "offsets", "output", "trained", "faults"),
    [
        pytest.param([5, 2], [0, 1, 2], [1, 3], [0, 2, 2, 4, 5], 1, id="one past the end"),
        pytest.param([-2, 2**32 + 2], [0, 1, 2], [1, 1], [-1, 2, 3, 4, 5], 2, id="negative, and past 32 bits"),
        pytest.param([1, 2], [-3, 1, 2], [2, 3], [1, 1, 2, 4, 5], 1, id="a negative offset"),
        pytest.param([1, 2], [0, 9, 2], [5, 0], [1, 1, 2, 4, 5], 1, id="an offset past the end"),
        pytest.param([1, 2], [0, 1, 1], [2, 3], [1, 1, 2, 4, 5], 1, id="a short last offset"),
        pytest.param([1, 2], [1, 0, 2], [0, 3], [1, 2, 2, 4, 5], 1, id="falling offsets"),
    ],
)
@pytest.mark.parametrize("mode", ["warn", "ignore"])
def test_faults_are_repaired(mode, indices, offsets, output, trained, faults, bag_device):
    bags = counting_bags(bag_device, bounds=mode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", hw.BoundsWarning)
        assert column(train_and_check(bags, indices, offsets)) == output
    assert rows(bags) == trained
    assert sum(warning.category is hw.BoundsWarning for warning in caught) == (mode == "warn")
    assert bags.faults == (faults if mode == "warn" else 0)


@pytest.mark.filterwarnings("error::halfwide.BoundsWarning")
def test_a_fault_is_reported_once_and_counted_for_good(bag_device):
    bags = counting_bags(bag_device, bounds="warn")
    for total in (1, 2):
        with pytest.warns(hw.BoundsWarning):
            train_and_check(bags, [7, 1], [0, 1, 2])
        train_and_check(bags, [0, 1], [0, 1, 2])
        assert bags.faults == total


@pytest.mark.parametrize("mode", ["warn", "fatal", "ignore"])
def test_minus_one_is_skipped_and_is_no_fault(mode, bag_device):
    bags = counting_bags(bag_device, bounds=mode, pooling="mean")
    assert column(train_and_check(bags, [-1, 3, -1], [0, 2, 3])) == [2, 0]
    assert (rows(bags), bags.faults) == ([1, 2, 3, 3.5, 5], 0)


def test_a_skipped_lookup_takes_nothing_from_row_0_or_from_its_weight(bag_device):
    """Multiplying by zero in place of masking would let these NaNs through."""
    bags = counting_bags(bag_device)
    bags.table_weights()[0][0] = torch.nan
    weights = torch.tensor([torch.nan, 2], device=bag_device, requires_grad=True)
    assert column(train_and_check(bags, [-1, 3], [0, 2], weights)) == [8]
    assert weights.grad.tolist() == [0, 16]
    assert column(bags.table_weights()[0][1:]) == [2, 3, 2, 5]


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize(("indices", "offsets"), [([1, 5], [0, 1, 2]), ([1, 2], [0, 3, 2])], ids=["index", "offset"])
def test_fatal_raises_and_loses_no_weights(indices, offsets, accumulate, bag_device):
    bags, spared = (counting_bags(bag_device, hw.optim.Adam(), bounds="fatal", accumulate=accumulate) for _ in range(2))
    before = state_bits(bags)
    with pytest.raises(IndexError):
        train_and_check(bags, indices, offsets)
    assert changed(before, state_bits(bags)) == {"faults"}

    for module in (bags, spared):
        train_and_check(module, [1, 2], [0, 1, 2])
        if accumulate:
            module.step()
    assert bags.steps == 1
    assert changed(state_bits(spared), state_bits(bags)) == {"faults"}


READS = {
    "state_dict": lambda bags: bags.state_dict(),
    "table_weights": lambda bags: bags.table_weights(),
    "table_states": lambda bags: bags.table_states(),
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("read", READS)
def test_by_default_a_bad_index_names_its_table_before_the_state_is_read(read, bag_device):
    bags = hw.nn.EmbeddingBags([(99, 8), (5, 4)], features=[0, 0, 1], device=bag_device)
    before = state_bits(bags)
    with pytest.raises(IndexError, match=r"feature 2 .* table 1, which has 5 rows"):  # noqa: PT012 (the CPU is sooner)
        train_on_ones(bags, [77, 1, 77], [0, 1, 2, 3])
        READS[read](bags)
    assert changed(before, state_bits(bags)) == {"faults"}


def test_a_lookup_with_no_gradient_names_its_table_too(bag_device):
    bags = hw.nn.EmbeddingBags([(5, 8), (99, 4)], device=bag_device)
    with torch.no_grad(), pytest.raises(IndexError, match="table 0, which has 5 rows"):  # noqa: PT012
        look_up(bags, [77, 77], [0, 1, 2])
        bags.check_bounds()


@pytest.mark.parametrize("place", [None, 7, 4500])
def test_a_bad_offset_in_any_span_halts_the_batch_on_the_device(place, bag_device, monkeypatch):
    """The host doesn't look, as on a GPU that is behind it."""
    monkeypatch.setattr(Alarm, "report", lambda *arguments, **keywords: None)
    bags = counting_bags(bag_device, pooling="none")
    offsets = [0] * 5000 + [1]
    if place:
        offsets[place] = -1
    train_on_ones(bags, [1], offsets)
    assert (rows(bags), bags.steps) == (([1, 2, 3, 4, 5], 0) if place else ([1, 1, 3, 4, 5], 1))


@pytest.mark.gpu
def test_a_cuda_graph_s_replay_sets_off_the_alarm():
    bags, graph = counting_bags("cuda"), torch.cuda.CUDAGraph()
    indices, offsets = torch.tensor([1], device="cuda"), torch.tensor([0, 1], device="cuda")
    with torch.no_grad():
        bags(indices, offsets)
        with torch.cuda.graph(graph):
            bags(indices, offsets)
    indices.fill_(77)
    graph.replay()
    with pytest.raises(IndexError, match="table 0"):
        bags.state_dict()


@pytest.mark.gpu
def test_on_a_gpu_a_later_forward_pass_reports_the_fault():
    bags = counting_bags("cuda")
    look_up(bags, [5], [0, 1])
    torch.cuda.synchronize()
    with pytest.raises(IndexError):
        look_up(bags, [0], [0, 1])
    assert column(look_up(bags, [0], [0, 1])) == [1]


@pytest.mark.filterwarnings("ignore::halfwide.BoundsWarning")
@pytest.mark.parametrize("place", [8191, 8192, 16383])
def test_the_running_maximum_of_offsets_carries_across_spans(place, bag_device):
    """Without pooling there is no program for each bag, so the interpreter can afford this many."""
    bags = hw.nn.EmbeddingBags([(1, 4)] * 2, pooling="none", bounds="warn", device=bag_device)
    bags.weights.copy_(torch.tensor([1.0, 2.0]).repeat_interleave(4))
    offsets = [0] * 16400 + [3]
    offsets[place] = 2
    assert column(look_up(bags, [0, 0, 0], offsets)) == ([1, 1, 2] if place <= 8200 else [2, 2, 2])
    assert bags.faults == 16399 - place
