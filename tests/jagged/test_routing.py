"""Which calls the jagged kernels take, and that new sizes compile nothing."""

import pytest
import torch

import halfwide as hw
from halfwide.dispatch import plans
from halfwide.jagged import api
from tests.integrations.without_fbgemm.cases import OURS, cases
from tests.support import jagged
from tests.support.checks import runs_on

CASES = {str(case): case for case in cases()}


def test_the_cpu_takes_the_torch_route():
    with runs_on("torch") as calls:
        jagged.results_of(jagged.permute((3, 2), 5, [1, 0]))
    assert [call.op for call in calls] == ["jagged_permute"]
    assert "2-D int32 lengths" in str(calls[0])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("asynchronous_complete_cumsum-2d", "no 2-D lengths"),
        ("permute_1D_sparse_data-unsized", "the size of the result"),
        ("block_bucketize_sparse_features-300-ranks", "1 to 256 buckets"),
        ("block_bucketize_sparse_features-blocks", "one even block"),
        ("block_bucketize_sparse_features-uneven", "one even block"),
        ("block_bucketize_sparse_features-variable", "the same batch size"),
        ("block_bucketize_sparse_features-some-kept", "options for all features"),
    ],
)
def test_a_rare_form_says_why_it_takes_torch_and_gives_no_warning(name, words):
    with hw.options(target="gfx1100", strict=True), runs_on("torch") as calls:
        CASES[name].call(OURS)
    assert words in calls[0].why
    with hw.options(target="gfx1100", route="triton"), pytest.raises(hw.RouteError, match=words):
        CASES[name].call(OURS)


@pytest.mark.parametrize("limit", ["MOST_LENGTHS", "MOST_VALUES"])
@pytest.mark.parametrize("case", [jagged.permute((9, 9), 5, [1, 0]), jagged.bucketize((9, 9), 5, 2)], ids=str)
def test_a_batch_past_32_bits_is_refused(case, limit, monkeypatch):
    monkeypatch.setattr(api, limit, 15)
    with hw.options(target="gfx1100", route="triton"), pytest.raises(hw.RouteError, match="take at most"):
        case.call(OURS)


def test_bad_shapes_are_named_where_the_kernels_would_run():
    order, lengths, values, _, size = jagged.permute((9, 9), 5, [1, 0]).arguments
    with hw.options(target="gfx1100"):
        with pytest.raises(ValueError, match="number of weights"):
            OURS.permute_2D_sparse_data(order, lengths, values, torch.ones(3), size)
        with pytest.raises(ValueError, match="a batch for each block size"):
            OURS.block_bucketize_sparse_features(lengths, values, False, False, values[:3], 2)
        with pytest.raises(TypeError, match="permute must be int32 or int64"):
            OURS.permute_2D_sparse_data(order.float(), lengths, values, None, size)


@pytest.mark.compiler
def test_one_plan_and_one_binary_serve_every_size():
    pytest.importorskip("triton")
    from tests.support.stand_in import stand_in_gpu

    with stand_in_gpu("sm_90", forced=False) as gpu:
        for size in 1, 16, 37, 40_000:
            for case in (
                jagged.cumsum(2 * size),
                jagged.permute((3, 1), size, [1, 0]),
                jagged.bucketize((3, 1), size, 8),
                jagged.invert(size),
                jagged.columns(min(size, 99)),
            ):
                jagged.results_of(case)
    assert len(plans.cache) == 5
    assert len({launch.binary for launch in gpu.launches}) == len({launch.name for launch in gpu.launches}) == 8
