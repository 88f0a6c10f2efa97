"""What each schedule costs in GEMMs and in memory, and that the choice shows in nothing else."""

import itertools
from dataclasses import replace

import pytest
import torch

import halfwide as hw
from halfwide.head import blocking
from halfwide.head.launch import portable, sm90
from halfwide.head.passes import kept
from halfwide.testing.head.cases import GPU_SCHEDULED, SCHEDULED, compare, cross_entropy
from halfwide.testing.head.operands import forward, make, run
from halfwide.testing.head.oracle import expected
from tests.head.test_autograd import CHECKPOINTS, compiled
from tests.head.test_routing import meta_call
from tests.support.logprobs import assert_same_bits, check_logprob_case, fused_on, own

pytestmark = pytest.mark.usefixtures("stock_torch")

MIB = 2**20
_, KEEPS_SOME, _, KEEPS_IN_SCRATCH, EARLY_FROZEN, EARLY = SCHEDULED


def schedule_of(function, *arguments, **keywords):
    with hw.options(target="sm_90"):
        return hw.explain(function, *arguments, **keywords).schedule


@pytest.mark.parametrize(
    ("shape", "frozen", "keywords", "schedule"),
    [
        ((1024, 151936, 4096), False, {}, "keep all"),
        ((1024, 151936, 4096), False, {"recompute": True}, "recompute"),
        ((1024, 151936, 4096), False, {"softcap": 5.0}, "recompute"),
        ((8192, 151936, 4096), False, {"recompute": False}, "keep all"),
        ((8192, 151936, 4096), False, {"return_entropy": True}, "keep some"),
        ((8192, 151936, 4096), True, {"reduction": "none"}, "early"),
        ((8192, 151936, 4096), True, {"return_entropy": True}, "keep some"),
        ((32768, 151936, 2048), False, {}, "recompute"),
        ((32768, 151936, 2048), False, {"max_scratch": 2**31}, "early"),
        ((32768, 151936, 2048), False, {"max_scratch": 2**31, "reduction": "none"}, "keep some"),
    ],
    ids=str,
)
def test_the_rule(shape, frozen, keywords, schedule):
    hidden, weight, targets = meta_call(*shape)
    assert schedule_of(hw.cross_entropy, hidden, weight.requires_grad_(not frozen), targets, **keywords) == schedule
    with torch.no_grad():
        assert schedule_of(hw.cross_entropy, hidden, weight, targets, **keywords) == "forward only"


@pytest.mark.parametrize(("case", "schedule"), GPU_SCHEDULED.items(), ids=str)
def test_the_gpus_cases_take_their_schedules(case, schedule):
    assert schedule_of(forward, case, make(case, "cpu")) == schedule


@pytest.fixture
def logits_multiplied(monkeypatch):
    """Runs Hopper's schedules with no kernels. Gives a list of the logits that each GEMM would have covered."""
    stand_in = pytest.importorskip("tests.support.stand_in")
    covered = []

    def make_launcher(kernel, *unused):
        def launch(programs, *leading):
            given = dict(zip(kernel.arg_names, leading, strict=False))
            if kernel.__name__ == "pack_tokens":
                given["order"].zero_(), given["targets_valid"].fill_(1), given["temperatures_valid"].fill_(1)
            elif kernel.__name__ in ("logit_tiles", "gradient_gemm"):
                covered.append(given.get("tokens", len(leading[0])) * given["classes"])

        return launch

    for module in (portable, sm90):
        monkeypatch.setattr(module, "make_launcher", make_launcher)
    with stand_in.stand_in_gpu("sm_90"):
        yield covered


def peak_bytes(action):
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        action()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


@pytest.mark.parametrize(
    ("case", "gemms"),
    [
        (cross_entropy(1024, 151936, 4096), 3),
        (cross_entropy(8192, 151936, 4096, outputs=("entropy",)), 3.42),
        (cross_entropy(8192, 256000, 2304, outputs=("entropy",)), 3.66),
        (cross_entropy(2048, 151936, 4096, torch.float16), 3),
        (cross_entropy(8192, 151936, 4096, frozen=("weight",)), 2),
        (cross_entropy(8192, 256000, 2304, frozen=("weight",)), 2),
        (cross_entropy(32768, 32000, 1024, scratch=512 * MIB), 3),
        (cross_entropy(4096, 151936, 1024, reduction="none", main_grad=True, scratch=1024 * MIB), 3.3),
    ],
    ids=str,
)
def test_gemms_and_memory(case, gemms, logits_multiplied):
    """The operands are never touched, so they take no memory here."""
    hidden, weight = (torch.empty(rows, case.features, dtype=case.dtype) for rows in (case.tokens, case.vocabulary))
    trained = [hidden.requires_grad_(), weight.requires_grad_(not case.frozen)][: 1 if case.frozen else 2]
    main_grad = torch.empty(weight.shape) if case.main_grad else None
    keywords = {"reduction": case.reduction, "main_grad": main_grad, "max_scratch": case.scratch}

    def step():
        targets = torch.zeros(case.tokens, dtype=torch.int64)
        found = hw.cross_entropy(hidden, weight, targets, return_entropy=bool(case.outputs), **keywords)
        (found[0] if case.outputs else found).sum().backward()

    peak = peak_bytes(step) - sum(tensor.grad.nbytes for tensor in trained if tensor.grad is not None)
    assert case.scratch / 4 < peak <= case.scratch + 33 * MIB + 200 * case.tokens
    assert len(trained) + 1 <= sum(logits_multiplied) / (case.tokens * case.vocabulary) <= gemms


@pytest.mark.parametrize(("k", "schedule"), [(None, "scanned logits"), (64, "scanned logits"), (300, "stored logits")])
def test_many_ids_take_one_gemm_within_the_bound(k, schedule, logits_multiplied):
    tokens, classes, scratch = 1000, 151936, 32 * MIB
    hidden, weight = (torch.empty(rows, 256, dtype=torch.bfloat16) for rows in (tokens, classes))
    ids = torch.zeros(tokens, 64, dtype=torch.int64)
    call, listed = (hw.logprobs_at, ids) if k is None else (hw.top_logprobs, k)
    with hw.trace() as calls:
        peak = peak_bytes(lambda: call(hidden, weight, listed, max_scratch=scratch))
    assert [own.schedule for own in calls] == [schedule]
    assert scratch / 2 < peak <= scratch + 16 * tokens * (k or 64)
    assert sum(logits_multiplied) == tokens * classes


@pytest.mark.parametrize("case", [KEEPS_SOME, EARLY_FROZEN], ids=str)
def test_forward_bits_do_not_follow_the_schedule(case, head_runner, head_device):
    case = replace(case, reduction="none", batch_invariant=head_runner.route == "torch")
    operands = make(case, head_device)
    with hw.trace() as calls:
        first, *others = (forward(replace(case, recompute=told), operands) for told in (None, True, False))
    assert len({call.schedule for call in own(calls)}) == 3
    for other in others:
        assert_same_bits(other, first)


def test_kept_chunks_turn_into_dlogits_in_place_and_free_their_scratch(head_runner, head_device, monkeypatch):
    laid_out, lay_out = [], kept.chunks
    monkeypatch.setattr(blocking, "_NARROWEST_CHUNK", 256)
    monkeypatch.setattr(blocking, "grows_chunks", lambda hardware: True)
    monkeypatch.setattr(kept, "chunks", lambda *given: laid_out.append(lay_out(*given)) or laid_out[-1])
    case = cross_entropy(32, 3300, 16, outputs=("entropy",), recompute=None, ignored="scattered", scratch=82_000)
    check_logprob_case(case, head_device, head_runner.route)
    forward_chunks, _ = laid_out
    kinds = [(chunk.exp is not None, chunk.dlogits is not None) for chunk in forward_chunks]
    assert list(dict.fromkeys(kinds)) == [(True, False), (True, True), (False, True)]


def test_the_weights_gradient_is_the_memory_that_held_the_exponentials():
    operands = make(KEEPS_SOME, "cpu")
    weight, loss = operands.inputs["weight"], forward(KEEPS_SOME, operands)["loss"]
    (held,) = {tensor.data_ptr() for tensor in loss.grad_fn.saved_tensors[6:] if tensor.shape == weight.shape}
    loss.backward()
    assert weight.grad.data_ptr() == held


@pytest.mark.parametrize("case", [KEEPS_SOME, KEEPS_IN_SCRATCH, EARLY_FROZEN, EARLY], ids=str)
def test_a_retained_graph_gives_the_same_bits_again(case):
    operands = make(case, "cpu")
    if case.main_grad:
        operands.main_grad.zero_()
    outputs = forward(case, operands)
    trained = [tensor for tensor in operands.inputs.values() if tensor.requires_grad]

    def gradients(inputs, retain):
        found = torch.autograd.grad(list(outputs.values()), inputs, list(operands.upstream.values()), retain)
        return dict(enumerate(gradient.to_dense() for gradient in found))

    only_hidden, first, last = gradients(trained[:1], True), gradients(trained, True), gradients(trained, False)
    assert_same_bits(last, first)
    assert torch.equal(only_hidden[0], first[0])


def test_an_early_forward_pass_leaves_main_grad_alone():
    case = replace(EARLY, tokens=1100, main_grad=True, scratch=980_000)
    operands = make(case, "cpu")
    wanted, before = expected(case, operands), operands.main_grad.clone()
    with fused_on("torch") as calls:
        forward(case, operands)
        assert torch.equal(operands.main_grad, before)
        assert compare(run(case, operands), wanted, operands).fault is None
    assert {call.schedule for call in own(calls)} == {"early"}


@pytest.mark.parametrize(
    ("case", "wrap", "schedule"),
    [
        (EARLY, lambda step: compiled(step, fullgraph=True, dynamic=True), "early"),
        (KEEPS_SOME, lambda step: compiled(step, fullgraph=True), "recompute"),
        (KEEPS_IN_SCRATCH, lambda step: lambda: CHECKPOINTS["saving ours"](step), "keep some"),
        (KEEPS_SOME, lambda step: lambda: CHECKPOINTS["offloaded"](step), "keep some"),
        (EARLY, lambda step: lambda: CHECKPOINTS["non-reentrant"](step), "recompute"),
    ],
    ids=["compiled early", "compiled", "selective", "offloaded", "checkpointed"],
)
def test_a_compiler_or_hooks_narrow_the_choice(case, wrap, schedule, monkeypatch):
    operands = make(case, "cpu")
    wanted, step = expected(case, operands), wrap(lambda: forward(case, operands))
    monkeypatch.setattr("halfwide.testing.head.operands.forward", lambda *unused: step())
    with fused_on("torch") as calls:
        assert compare(run(case, operands), wanted, operands).fault is None
    assert {call.schedule for call in own(calls)} == {schedule}


@pytest.mark.parametrize("function", ["cross_entropy", "logprobs_at", "sample"])
def test_a_bound_that_is_too_small_names_the_least(function):
    hidden, weight = (torch.ones(rows, 16, dtype=torch.bfloat16, requires_grad=True) for rows in (200, 3000))
    ids = torch.zeros(200, 1, dtype=torch.int64)
    arguments = {"cross_entropy": {"targets": ids[:, 0]}, "logprobs_at": {"ids": ids}, "sample": {"seed": 0}}[function]
    with pytest.raises(ValueError, match=r"max_scratch must be at least \d+ bytes for this call, got 1000") as refusal:
        getattr(hw, function)(hidden, weight, **arguments, max_scratch=1000)
    least = int(str(refusal.value).split()[5])
    with fused_on("torch"):
        getattr(hw, function)(hidden, weight, **arguments, max_scratch=least)
    with pytest.raises(ValueError, match="max_scratch must be at least"):
        getattr(hw, function)(hidden, weight, **arguments, max_scratch=least - 1)
