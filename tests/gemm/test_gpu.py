"""What only a real GPU can show."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.dispatch import descriptors
from halfwide.gemm import configs
from halfwide.gemm.launch.route import TRITON
from halfwide.gemm.problem import Request
from halfwide.testing.gemm import cases
from halfwide.testing.gemm.cases import Case
from halfwide.testing.judging import relative_error
from halfwide.tiling import configs as tiles
from tests.support.checks import check_case, rand, runs_on

pytestmark = pytest.mark.gpu

ROUTES = ["triton", "blas", "widen"]
SHAPES = [(4, 20000, 256), (300, 512, 256), (40, 64, 4096)]  # on Hopper: the portable kernel, Gluon's, a split


def cuda_rand(*shape, **kwargs):
    return rand(*shape, device="cuda", **kwargs)


@pytest.mark.parametrize("tile", configs.SM90_TILES, ids=str)
def test_every_sm90_tile_gives_the_portable_kernels_bits(tile):
    if hardware.from_device(hardware.default_device()).family != "hopper":
        pytest.skip("needs a Hopper GPU")
    # Ragged in every dimension, with several tiles for each program and several turns of the pipeline.
    a, b, bias, _ = cases.make(Case(1100, 5208, 2200, bias=torch.bfloat16), "cuda")
    problem, request = hw.explain(hw.mm, a, b, bias=bias).problem, Request(torch.float32)
    forms = [{}, {"k_chunk": 1024, "split_k": True}]
    if tile.block_m * tile.block_n <= tiles.MAX_PROMOTED_TILE:
        forms.append({"k_chunk": 1024})
    for form in forms:
        portable = replace(tiles.SAFE_TILE, k_chunk=form.get("k_chunk", 0))
        got, want = (TRITON.build(problem, c)(a, b, bias, None, request) for c in (replace(tile, **form), portable))
        assert torch.equal(got, want)
    assert relative_error(got, a.double() @ b.double() + bias) < cases.FP32_ACCURACY


@pytest.mark.parametrize(
    ("n", "k", "dtype", "precise"),
    [
        (32000, 2048, torch.bfloat16, False),
        (50257, 768, torch.float16, False),
        (2560, 6144, torch.bfloat16, True),
        (320, 10240, torch.float16, False),
    ],
)
def test_a_row_has_the_same_bits_from_1_to_4096_tokens(n, k, dtype, precise):
    x, weight = cuda_rand(4096, k, dtype=dtype), cuda_rand(n, k, dtype=dtype)
    with runs_on("triton") as calls:
        whole = hw.logits(x, weight, precise=precise, batch_invariant=True)
        for rows in (1, 2, 16, 17, 32, 33, 64, 65, 128, 256, 384, 512, 1024, 2048):
            assert torch.equal(hw.logits(x[-rows:], weight, precise=precise, batch_invariant=True), whole[-rows:])
    assert len({call.config for call in calls}) > 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_precise_at_k_131072_without_a_split(dtype):
    assert not check_case(Case(1024, 1024, 131072, dtype, precise=True), "cuda", "triton").config.split_k


def test_an_output_past_2_to_the_31_elements():
    x, weight = cuda_rand(8200, 64), cuda_rand(262208, 64)
    with runs_on("triton"):
        tail = hw.logits(x, weight, batch_invariant=True)[-8:]
    assert relative_error(tail, x[-8:].double() @ weight.double().T) < 1e-6


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_cuda_graph_replays_forward_and_backward(m, n, k, route):
    x, weight = (cuda_rand(rows, k, dtype=torch.float16).requires_grad_() for rows in (m, n))

    def step():
        logits = hw.logits(x, weight)
        return logits.detach(), *torch.autograd.grad(logits.logsumexp(1).mean(), (x, weight))

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with hw.options(route=route), runs_on(route):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            step()
        with torch.cuda.graph(graph, stream=side):  # capture also fails on any host synchronisation
            captured = step()
        x.data.normal_()
        graph.replay()
        for got, want in zip(captured, step(), strict=True):
            assert torch.equal(got, want)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_a_side_stream_keeps_its_order(m, n, k, route):
    x, weight, fresh = cuda_rand(m, k), cuda_rand(n, k), cuda_rand(m, k)
    with hw.options(route=route), runs_on(route):
        want = hw.linear(fresh, weight)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # a launch on the wrong stream would now read the old x
            got = hw.linear(x.copy_(fresh), weight)
        torch.cuda.synchronize()
    assert torch.equal(got, want)


@pytest.mark.parametrize("n", [8192, 10240])  # on Hopper the second has an edge
def test_cached_launches_follow_their_tensors_to_new_addresses(n, monkeypatch):
    monkeypatch.setattr(descriptors, "MAX_ENCODINGS", 5)
    pairs = [(cuda_rand(256, 128), cuda_rand(n, 128)) for _ in range(4)]
    with hw.options(route="triton"), runs_on("triton"):
        for x, weight in [*pairs, *reversed(pairs)]:
            assert relative_error(hw.linear(x.normal_(), weight), x.double() @ weight.double().T) < 1e-6


def test_a_new_threads_first_call_is_a_cached_launch():
    x, weight = cuda_rand(300, 256), cuda_rand(512, 256)
    out = torch.empty(300, 512, device="cuda")
    with hw.options(route="triton"), runs_on("triton"), ThreadPoolExecutor(1) as pool:
        want = hw.mm(x, weight.T, out=out).clone()
        out.zero_()
        assert torch.equal(pool.submit(hw.mm, x.clone(), weight.T, out=out).result(), want)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("route", ROUTES)
def test_two_gpus_in_one_process(route):
    with hw.options(route=route):
        for device in ("cuda:0", "cuda:1") * 2:
            for shape in SHAPES:
                check_case(Case(*shape), device, route)


@pytest.mark.usefixtures("stock_torch")
@pytest.mark.parametrize("tokens", [1, 64, 512])
@pytest.mark.parametrize("arguments", [{}, {"softcap": 30.0, "scale": 0.5}, {"precise": True}])
def test_the_head_takes_no_memory_beyond_its_output(tokens, arguments):
    x, weight = cuda_rand(tokens, 2048), cuda_rand(32000, 2048)
    hw.logits(x, weight, **arguments)  # the vendor's library keeps a workspace from its first call on
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    hw.logits(x, weight, **arguments)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


def test_kernels_for_another_gpu_are_refused():
    other = "gfx908" if torch.version.hip is None else "sm_90"
    with hw.options(target=other, route="triton"), pytest.raises(hw.RouteError, match="drop the target option"):
        hw.mm(cuda_rand(4, 4), cuda_rand(4, 4))
