"""What only a real GPU can show of an expert layer. The shapes are those of `GPU_CASES`, to reuse their kernels."""

import gc
from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide import hardware
from halfwide.moe.problem import routing_length
from halfwide.testing.moe.cases import GPU_CASES, INPUTS
from halfwide.testing.moe.operands import forward, make, step
from tests.grouped.test_gpu import capture
from tests.support.checks import no_waiting, runs_on
from tests.support.layers import assert_same_bits, layer_routes

pytestmark = pytest.mark.gpu

ROUTED = replace(GPU_CASES[0], infected=())
SORTED = replace(next(case for case in GPU_CASES if case.sizes), infected=())
BOTH = pytest.mark.parametrize("case", [ROUTED, SORTED], ids=["moe", "grouped_mlp"])


@pytest.fixture(params=["sm90", "portable"])
def _each_backend(request):
    if request.param == "sm90" and not hardware.from_device(torch.device("cuda", 0)).has_wgmma:
        pytest.skip("needs a Hopper GPU")
    with hw.options(backend=request.param), runs_on("triton") as calls:
        yield
    assert {call.backend for call in calls} == {request.param}


each_backend = pytest.mark.usefixtures("_each_backend")


def fresh_step(case, operands):
    """Every result, with each `main_grad` started from zero."""
    for buffers in operands.main_grads.values():
        for buffer in buffers:
            buffer.zero_()
    return list(step(case, operands).values())


def check_no_wait(case):
    """Not even when the routing and the addresses are new."""
    warm, fresh = make(case, "cuda"), make(case, "cuda", seed=1)
    for _ in range(2):  # the second time the host runs ahead, so that the allocators get all their memory
        torch.cuda._sleep(100_000_000)
        step(case, warm)
    torch.cuda.synchronize()
    with no_waiting():
        torch.cuda._sleep(400_000_000)
        step(case, fresh)
        assert not torch.cuda.current_stream().query()


@each_backend
@BOTH
def test_nothing_waits_for_the_gpu(case):
    check_no_wait(case)


@BOTH
@pytest.mark.parametrize("as_function", [False, True])
def test_the_composed_route_does_not_wait_either(as_function, case):
    with hw.options(route="composed"), hw.trace() as calls:
        check_no_wait(replace(case, as_function=as_function))
    assert layer_routes(calls) == {"composed"}


@each_backend
@BOTH
def test_bits_repeat(case):
    operands = make(case, "cuda")
    first = fresh_step(case, operands)
    for _ in range(10):
        assert_same_bits(fresh_step(case, operands), first)


@each_backend
@pytest.mark.parametrize("case", [ROUTED, replace(SORTED, given="int64")], ids=["moe", "grouped_mlp"])
def test_a_graph_is_replayed_with_other_choices(case):
    operands = make(case, "cuda")
    for tensor in (operands.x, operands.weights, operands.upstream):
        tensor.detach().normal_()  # in place of the NaNs, which other choices would reach
    replay = capture(lambda: fresh_step(case, operands))
    drawn = operands.choices.clone()
    for choices in (drawn.flip(0), torch.zeros_like(drawn), torch.full_like(drawn, -1), drawn):
        operands.choices.copy_(choices)
        operands.x.detach().normal_()
        replayed = [tensor.clone() for tensor in replay()]
        assert_same_bits(replayed, fresh_step(case, operands))


@each_backend
def test_a_token_has_the_same_bits_in_any_batch_and_with_or_without_gradients():
    operands = make(ROUTED, "cuda")
    whole = forward(ROUTED, operands)
    for tokens in (torch.tensor([1234]), torch.randperm(ROUTED.tokens)[:100], torch.randperm(ROUTED.tokens)):
        with torch.no_grad():
            part = {name: getattr(operands, name)[tokens] for name in ("x", "choices", "weights")}
            assert_same_bits([forward(ROUTED, operands._replace(**part))], [whole[tokens]])


@each_backend
@pytest.mark.parametrize("frozen", [(), INPUTS], ids=["training", "inference"])
def test_the_forward_pass_leaves_only_its_output_and_what_backward_needs(frozen):
    def requested():
        return torch.cuda.memory_stats()["requested_bytes.all.current"]

    case = replace(ROUTED, frozen=frozen)
    operands = make(case, "cuda")
    forward(case, operands)
    gc.collect()
    before = requested()
    out = forward(case, operands)
    slots = case.tokens * case.top_k
    kept = 0 if frozen else 2 * slots * 2 * case.inner + 4 * routing_length(slots, case.experts)
    assert requested() - before == out.nbytes + kept
