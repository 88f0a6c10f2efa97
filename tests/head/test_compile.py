"""The head's fused ops under `torch.compile(fullgraph=True)`, and the other tools that trace operators."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import halfwide as hw
from halfwide.testing.head import operands as logprob_operands
from halfwide.testing.head.cases import ALIGNED, EVERY, features, logprobs, statistics
from halfwide.testing.head.operands import forward, make, run
from tests.support.logprobs import assert_same_bits, check_operands, fused_on, head_operands

pytestmark = pytest.mark.usefixtures("stock_torch")

FEATURES = features(150, 601, ALIGNED)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def check_compiled(case, device, monkeypatch, **how):
    monkeypatch.setattr(logprob_operands, "forward", torch.compile(forward, **how))
    check_operands(case, make(case, device), "torch" if device == "cpu" else "triton")


@pytest.mark.parametrize(
    ("case", "backend"),
    [(FEATURES[3], "inductor"), *((FEATURES[index], "aot_eager") for index in (1, 2, 5, 8))],
    ids=str,
)
def test_one_graph_is_right_both_ways(case, backend, device, monkeypatch):
    check_compiled(case, device, monkeypatch, fullgraph=True, backend=backend)


def test_main_grad_survives_compilation(device, monkeypatch):
    """A compiler deletes a write that it is not told of."""
    check_compiled(FEATURES[4], device, monkeypatch, backend="aot_eager")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_trainer_has_an_eager_samplers_bits(backend, device):
    hidden, weight, targets = head_operands(device, 150)
    keywords = {"temperature": 0.7, "batch_invariant": True, "return_entropy": True}
    trained = torch.compile(hw.logprobs, fullgraph=True, backend=backend)(hidden, weight, targets, **keywords)
    with torch.no_grad():
        sampled = hw.logprobs(hidden[:50], weight, targets[:50], **keywords)
    torch.testing.assert_close([output[:50] for output in trained], sampled, rtol=0, atol=0)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_batch(monkeypatch):
    compiled = torch.compile(forward, backend="aot_eager", fullgraph=True, dynamic=True)
    settings = {"outputs": EVERY, "temperature": "each", "ignored": "scattered", "rank": 4, "recompute": False}
    for tokens in (9, 2, 130, 300):
        case = statistics(tokens, 257, ALIGNED, **settings)
        operands = make(case, "cpu")
        wanted = run(case, operands)
        with monkeypatch.context() as patch:
            patch.setattr(logprob_operands, "forward", compiled)
            assert_same_bits(run(case, operands), wanted)


@pytest.mark.parametrize("settings", [{}, {"label_smoothing": 0.1, "z_loss": 0.01}], ids=str)
def test_a_loss_takes_symbolic_numbers(settings):
    """`dynamic=True` makes even the defaults symbolic, and torch 2.11 can't multiply by a comparison of those."""
    operands = head_operands("cpu")
    compiled = torch.compile(hw.cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True)
    with fused_on("torch"):
        found, wanted = (loss(*operands, **settings) for loss in (compiled, hw.cross_entropy))
        torch.testing.assert_close(*(torch.autograd.grad(loss, operands[:2]) for loss in (found, wanted)))


def test_a_compiled_call_still_checks_targets_and_follows_options():
    hidden, weight, targets = head_operands("cpu")
    compiled = torch.compile(hw.cross_entropy, backend="aot_eager", fullgraph=True)
    with fused_on("torch"):
        compiled(hidden, weight, targets)
    with pytest.raises(ValueError, match="targets must be in"):
        compiled(hidden, weight, targets + 1)
    with hw.options(route="triton"), pytest.raises(hw.RouteError, match="GPU"):
        compiled(hidden, weight, targets)


@pytest.mark.parametrize(
    "case", [logprobs(9, 130, 16), logprobs(9, 130, 16, bias=torch.float32, rank=4, recompute=False)], ids=str
)
def test_operators_declare_what_they_do(case):
    operands, checked = make(case, "cpu"), []

    def step(inputs):
        return torch.autograd.grad(forward(case, operands._replace(inputs=inputs))["logprob"].sum(), inputs.values())

    class Checking(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "halfwide" and "logprobs" in target.name():
                torch.library.opcheck(target, args, kwargs)
                checked.append(target.name())
            return super().call_function(target, args, kwargs)

    inputs = {name: tensor.detach().clone() for name, tensor in operands.inputs.items()}
    graph = make_fx(step)({name: tensor.clone().requires_grad_() for name, tensor in inputs.items()})
    Checking(graph).run(inputs)
    assert checked == ["halfwide::logprobs", "halfwide::logprobs_backward"]
