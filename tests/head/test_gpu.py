"""What only a real GPU can show of the head's fused ops."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide.testing.head import sampling
from halfwide.testing.head.cases import ALIGNED, ODD, SCHEDULED, TOP, compare, features, listing, logprobs
from halfwide.testing.head.operands import IGNORE, make, run
from halfwide.testing.head.oracle import expected
from tests.grouped.test_gpu import capture
from tests.support.checks import no_waiting
from tests.support.logprobs import assert_same_bits, fused_on, some_tokens

pytestmark = pytest.mark.gpu

MIB = 2**20

# Shapes of the shared cases, whose kernels are compiled anyway.
SKIPPING = [case for case in features(150, 601, ALIGNED) if case.ignored] + features(140, 389, ODD)[4:6]


@pytest.fixture(autouse=True)
def _memory_goes_back():
    """Other workers share the card."""
    yield
    torch.cuda.empty_cache()


def from_zero(action, operands):
    if operands.main_grad is not None:
        operands.main_grad.zero_()
    return {name: result.clone() for name, result in action().items()}


@pytest.mark.parametrize("case", SKIPPING, ids=str)
def test_nothing_waits_and_a_graph_is_replayed_with_other_targets(case):
    with fused_on("triton"):
        operands = make(case, "cuda")
        given = operands.targets.clone()
        replay = capture(lambda: run(case, operands))
        with no_waiting():
            run(case, operands)
        live = (given != IGNORE).nonzero()[:, 0]
        for count in (len(live), 1, 0, len(live) // 2):
            operands.targets.fill_(IGNORE)[live[:count]] = given[live.flip(0)[:count]]
            assert_same_bits(from_zero(replay, operands), from_zero(lambda: run(case, operands), operands))


@pytest.mark.parametrize("case", [*SCHEDULED, TOP, *listing(140, 601, ALIGNED)], ids=str)
def test_no_schedule_and_no_list_of_ids_waits(case):
    operands = make(case, "cuda")
    with fused_on("triton"):
        replay = capture(lambda: run(case, operands))
        with no_waiting():
            wanted = from_zero(lambda: run(case, operands), operands)
        assert_same_bits(from_zero(replay, operands), wanted)


def test_a_graph_samples_anew_at_each_position():
    operands = hidden, weight, bias, keywords = sampling.make(
        sampling.SampleCase(19, 50257, 72, own_seeds=True), "cuda"
    )
    with fused_on("triton") as calls:
        replay = capture(lambda: hw.sample(hidden, weight, bias, **keywords))
        with no_waiting():
            first = hw.sample(hidden, weight, bias, **keywords)
    keywords["position"] += 1
    assert not torch.equal(replay().token, first.token)
    assert sampling.judge(replay(), operands, calls).fault is None


@pytest.mark.parametrize("case", features(1100, 9001, 520, scratch=2**23)[3:7], ids=str)
def test_bits_repeat(case):
    operands = make(case, "cuda")
    with fused_on("triton"):
        first = from_zero(lambda: run(case, operands), operands)
        for _ in range(10):
            assert_same_bits(from_zero(lambda: run(case, operands), operands), first)


def extra_memory(case):
    """At the peak of both passes, beyond the gradients."""
    hidden, weight = (
        torch.randn(rows, case.features, dtype=case.dtype, device="cuda").div_(8).requires_grad_()
        for rows in (case.tokens, case.vocabulary)
    )
    targets = torch.randint(case.vocabulary, (case.tokens,), device="cuda")
    weight.main_grad = torch.zeros_like(weight, dtype=torch.float32) if case.main_grad else None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    hw.cross_entropy(hidden, weight, targets, main_grad=weight.main_grad, recompute=case.recompute).backward()
    gradients = hidden.grad.nbytes + (0 if case.main_grad else weight.grad.nbytes)
    return torch.cuda.max_memory_allocated() - before - gradients


@pytest.mark.parametrize(
    "case",
    [
        logprobs(8192, 151936, 4096),
        logprobs(8192, 151936, 4096, recompute=None),
        logprobs(32768, 32000, 1024, recompute=None),
        logprobs(81920, 32000, 4096),
        logprobs(81920, 151936, 256, main_grad=True),
        logprobs(4096, 151936, 1024, recompute=False),
    ],
    ids=str,
)
def test_a_step_takes_its_gradients_and_512_mib(case):
    exponentials = 2 * case.tokens * case.vocabulary if case.recompute is False else 0
    with fused_on("triton"):
        assert extra_memory(case) <= exponentials + 512 * MIB


def test_more_than_2_to_the_31_saved_exponentials():
    """Only the first and last tokens have a gradient, so that float64 can judge all of the weight's."""
    case = logprobs(33000, 66000, 64, recompute=False)
    operands = make(case, "cuda")
    ends = torch.cat([torch.arange(64), torch.arange(case.tokens - 64, case.tokens)]).cuda()
    operands.upstream["logprob"][64:-64] = 0
    few = some_tokens(operands, ends)._replace(upstream={"logprob": operands.upstream["logprob"][ends]})
    few.inputs["hidden"].requires_grad_()
    with fused_on("triton"):
        results = run(case, operands)
    assert not results["grad_hidden"][64:-64].any()
    results |= {name: results[name][ends] for name in ("logprob", "grad_hidden")}
    assert compare(results, expected(replace(case, tokens=len(ends)), few), few)[1] is None


BAD_CALL = """
import torch, halfwide as hw
hidden, weight = (torch.ones(rows, 72, dtype=torch.bfloat16, device="cuda") for rows in (150, 601))
targets, temperature = torch.zeros(150, dtype=torch.int64, device="cuda"), torch.ones(150, device="cuda")
hw.logprobs(hidden, weight, targets, temperature=temperature).cpu()
print("the sound call passed", flush=True)
{}
hw.logprobs(hidden, weight, targets, temperature=temperature).cpu()
"""


@pytest.mark.skipif(bool(torch.version.hip), reason="on ROCm the assertion is deferred")
@pytest.mark.parametrize("mistake", ["targets[149] = 601", "targets[3] = 5 - 2**32", "temperature[77] = 0"])
def test_bad_values_trip_an_assertion_on_the_device(mistake):
    """It ends the context, so each takes a process."""
    done = subprocess.run([sys.executable, "-c", BAD_CALL.format(mistake)], capture_output=True, text=True, timeout=300)
    assert "the sound call passed" in done.stdout, done.stderr
    assert done.returncode != 0
    assert "assert" in done.stderr.lower()
    assert "illegal memory access" not in done.stderr
