"""The jagged kernels, through the provided operators, against the torch route and FBGEMM's CPU build."""

import functools

import pytest
import torch

import halfwide as hw
from tests.integrations.without_fbgemm.cases import OURS, assert_same, with_gradients
from tests.support import jagged
from tests.support.checks import no_waiting, runs_on
from tests.support.jagged import INT32, INT64, bucketize, columns, cumsum, invert, permute

pytestmark = pytest.mark.usefixtures("one_thread")

SEVERAL_SPANS = [
    cumsum(20_000, INT64),
    permute((3, 0, 9), 1500, length_type=INT64, weight_type=torch.float32),
    bucketize((3, 0, 40, 1, 2), 300, 8, everything=True),
]
CASES = [
    *SEVERAL_SPANS,
    *(cumsum(count) for count in (0, 1, 4095, 4096, 2**16 + 1)),
    permute((1, 0, 300, 2), 70, [2, 0, 3, 1], weight_type=torch.float64),
    permute((2, 1), 4100, [1, 1, 0], INT64, INT32),
    permute((9000, 0, 9000), 5, [2, 1, 0], value_type=torch.bfloat16),
    permute((2,) * 1100, 1, list(range(1099, 0, -50)), value_type=torch.float32),
    permute((0, 0), 3, [1, 0]),
    permute((9000, 0), 3, value_type=torch.float32),
    bucketize((1, 1, 1), 700, 1),
    bucketize((3000, 2, 0), 2, 3, INT64, INT32, everything=True),
    bucketize((2, 2, 2, 2), 9, 2, keeps_indices=True),
    bucketize((9, 9, 9), 20, 256),
    bucketize((0, 0), 600, 5, everything=True),
    invert(1),
    invert(1100, INT64),
    columns(1),
    columns(35, torch.bfloat16),
]
LARGE = {
    "cumsum": functools.partial(cumsum, 13_000_001),
    "features": functools.partial(permute, (1, 200, 0, 6), 65536, [3, 1, 0, 1, 2], weight_type=torch.float32),
    "bags": functools.partial(permute, (1, 20, 0), 800_000),
    "buckets": functools.partial(bucketize, (1, 200, 0, 6), 65536, 8, everything=True),
    "one long bag": functools.partial(bucketize, (3_000_000,), 1, 64),
    "columns": functools.partial(columns, 30_001),
}


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    """Where the kernels run. No route is forced."""
    with hw.options(target="sm_90" if request.param == "cpu" else None):
        yield request.param


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_results_are_the_torch_routes(case, device):
    jagged.check(case, device)


@pytest.mark.parametrize("case", SEVERAL_SPANS, ids=str)
def test_spans_of_many_tiles(case, device):
    with jagged.planned_as_large():
        jagged.check(case, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE)
def test_large_batches_need_no_wait(name):
    case = LARGE[name]()
    jagged.check(case, "cuda")
    if case.op != jagged.COLUMNS:  # whose constructor uploads the order
        on_gpu = case.to("cuda")
        with no_waiting():
            on_gpu.call(OURS)


@pytest.mark.fbgemm
@pytest.mark.interpreter
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_results_are_fbgemms(case):
    pytest.importorskip("fbgemm_gpu", reason="FBGEMM level: run make test-fbgemm")
    from fbgemm_gpu.permute_pooled_embedding_modules_split import PermutePooledEmbeddingsSplit

    with hw.options(target="sm_90"):
        found = jagged.by_kernels(case, "cpu")
    assert_same(found, jagged.results_of(case, torch.ops.fbgemm, PermutePooledEmbeddingsSplit))


def test_views_with_gaps_and_odd_addresses(device):
    def with_gaps(tensor):
        return torch.stack([tensor, tensor], -1)[..., 1]

    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    for case in cumsum(9), permute((3, 2), 5, [1, 0], weight_type=torch.float32), bucketize((3, 2), 5, 2), invert(5):
        for view in torch.clone, with_gaps, shifted:
            views = [view(own.to(device)) if isinstance(own, torch.Tensor) else own for own in case.arguments]
            assert_same(jagged.by_kernels(case._replace(arguments=tuple(views)), device), jagged.by_torch(case))


def test_weights_keep_their_gradient(device):
    for case in permute((3, 2), 5, [1, 0, 1], weight_type=torch.float32), bucketize((3, 2), 5, 2, everything=True):
        with runs_on("torch") as calls:
            results, (gradient,) = with_gradients(case.to(device), jagged.results_of)
        assert calls[0].why == "the kernels give no gradient for weights"
        assert gradient.any()
        assert_same([own if own is None else own.cpu() for own in results], jagged.by_kernels(case, device))
