"""The `triton` route's two backends: which one a GPU gets, and what each of them launches."""

import pytest
import torch

pytest.importorskip("triton")

import halfwide as hw
from halfwide.dispatch.options import BACKENDS_OF_OP
from halfwide.embedding import routes
from halfwide.testing.embedding import cases
from halfwide.testing.embedding.cases import BagCase
from tests.support.bags import check_bag_case, planned_as_large
from tests.support.stand_in import stand_in_gpu

OPS = routes.FORWARD, routes.UPDATE, routes.SAMPLE_GRAD, routes.PREFETCH, routes.FLUSH
CACHED = BagCase(((150, 8),), length=10, weighted=True, locations="cached")  # it runs every op


def explain(target, **options):
    bags = hw.nn.EmbeddingBags([(1000, 8)], device="meta")
    indices, offsets = (torch.empty(size, dtype=torch.int64, device="meta") for size in (2**17, 101))
    with hw.options(target=target, **options):
        return hw.explain(bags, indices, offsets)


@pytest.fixture
def _compiling(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def test_the_options_list_each_op_s_backends():
    for op in OPS:
        assert tuple(op.routes["triton"].backends) == BACKENDS_OF_OP[op.name]


@pytest.mark.usefixtures("_compiling")
@pytest.mark.parametrize(
    ("target", "forced", "backend", "sort"),
    [
        ("sm_80", (), "nvidia", "radix"),
        ("sm_90", (), "nvidia", "radix"),
        ("sm_90", "portable", "portable", "torch"),
        ("gfx942", (), "portable", "torch"),
    ],
)
def test_which_backend_and_sort_a_large_batch_gets(target, forced, backend, sort):
    call = explain(target, backend=forced)
    assert (call.route, call.backend, call.config.sort) == ("triton", backend, sort)


def test_the_nvidia_backend_refuses_an_amd_gpu():
    with pytest.raises(hw.RouteError, match="needs an NVIDIA GPU"):
        explain("gfx942", backend="nvidia")


@pytest.mark.compiler
@pytest.mark.parametrize(("forced", "backend"), [((), "nvidia"), ("portable", "portable")])
def test_only_the_nvidia_backend_runs_the_radix_sort_pdl_and_register_caps(forced, backend):
    with stand_in_gpu("sm_90") as gpu, hw.options(backend=forced), planned_as_large(), hw.trace() as calls:
        bags = cases.make_bags(CACHED, "cpu")
        ((batch, gradient),) = cases.make_passes(CACHED, "cpu")
        bags(batch.indices, batch.offsets, batch.per_sample_weights).backward(gradient)
        bags.flush()
    assert {call.op: call.backend for call in calls} == {op.name: backend for op in OPS}
    assert any(launch.kernel.__module__.endswith(".radix") for launch in gpu.launches) == (backend == "nvidia")
    for ptx in ("vote.sync.ballot", "griddepcontrol", ".maxnreg"):
        assert any(ptx in launch.assembly for launch in gpu.launches) == (backend == "nvidia"), ptx


@pytest.mark.gpu
@pytest.mark.parametrize("case", [CACHED, BagCase(((5000, 36),), bags=9000, length=8, repeats=(9000,))], ids=str)
def test_the_portable_backend_is_right_on_any_gpu(case):
    with hw.options(backend="portable"):
        assert {call.backend for call in check_bag_case(case, "cuda", "triton")} == {"portable"}
