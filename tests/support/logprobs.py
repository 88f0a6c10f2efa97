"""What the tests of the head's fused ops share."""

import contextlib
from dataclasses import replace

import torch

import halfwide as hw
from halfwide.head.problem import DEFAULT_SCRATCH
from halfwide.testing.head import cases
from halfwide.testing.head.operands import IGNORE, forward, make
from halfwide.testing.head.sampling import SampleCase
from halfwide.testing.judging import bits, relative_error


def own(calls):
    """Without the GEMMs of a LoRA's first factor."""
    return [call for call in calls if call.op == cases.OP]


@contextlib.contextmanager
def fused_on(route):
    """Fail unless the block calls the fused op, and only on `route`."""
    with hw.trace() as calls:
        yield calls
    assert {call.route for call in own(calls)} == {route}


def check_operands(case, operands, route):
    """Run a case on these operands against float64, and return the fused op's calls."""
    with fused_on(route):
        verdict = cases.judge(case, operands)
    assert verdict.fault is None, verdict.fault
    trains = any(tensor.requires_grad for tensor in operands.inputs.values())
    assert [call.problem.backward for call in own(verdict.calls)] == ([False, True] if trains else [False])
    return own(verdict.calls)


def check_logprob_case(case, device, route, seed=0):
    if not isinstance(case, SampleCase):
        return check_operands(case, make(case, device, seed), route)
    with fused_on(route) as calls:
        verdict = cases.verify(case, device, seed)
    assert verdict.fault is None, verdict.fault
    return own(calls)


def assert_same_bits(got, want):
    """For results by name."""
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(bits(got[name]), bits(want[name]))] == []


def some_tokens(operands, tokens):
    """The operands of a smaller batch."""
    inputs = {name: t.detach()[tokens] if name in ("hidden", "input") else t for name, t in operands.inputs.items()}
    temperature = operands.temperature
    if torch.is_tensor(temperature) and temperature.dim():
        temperature = temperature[tokens]
    lists = {
        name: getattr(operands, name)[tokens] for name in ("ids", "support") if getattr(operands, name) is not None
    }
    return operands._replace(inputs=inputs, targets=operands.targets[tokens], temperature=temperature, **lists)


def check_invariance(case, device, batches):
    """Each token keeps the bits that it has in the whole batch: in slices of it, and with others ignored."""
    case = replace(case, batch_invariant=True)
    operands = make(case, device)
    with torch.set_grad_enabled(case.scratch == DEFAULT_SCRATCH):  # a small bound may leave no room for backward
        whole = forward(case, operands)
        for tokens in batches:
            wanted = {name: output[tokens] for name, output in whole.items()}
            with torch.no_grad():
                assert_same_bits(forward(case, some_tokens(operands, tokens)), wanted)
        targets = torch.full_like(operands.targets, IGNORE)
        targets[1::3] = operands.targets[1::3]
        thinned = forward(case, operands._replace(targets=targets))
    assert_same_bits(*({name: output[1::3] for name, output in outputs.items()} for outputs in (thinned, whole)))
    return operands, whole


def head_operands(device, tokens=9):
    """hidden, weight and targets of a small call that trains."""
    operands = make(cases.logprobs(tokens, 257, cases.ALIGNED), device)
    return operands.inputs["hidden"], operands.inputs["weight"], operands.targets


def check_gathered_tokens(rank, gather, **keywords):
    """Each of two ranks holds half of the tokens, which `gather` joins, and half of the classes."""
    hidden, weight, a, b = (torch.randn(shape).div(2).bfloat16() for shape in ((6, 8), (10, 8), (2, 8), (10, 2)))
    tokens, classes, targets = slice(3 * rank, 3 * rank + 3), slice(5 * rank, 5 * rank + 5), torch.arange(6)
    keywords = {"group": torch.distributed.group.WORLD, **keywords}
    for adapted in (False, True):
        wide = x, wide_a = hidden.double().requires_grad_(), a.double().requires_grad_()
        logits = x @ (weight.double() + adapted * b.double() @ wide_a).T
        wanted = torch.autograd.grad(torch.nn.functional.cross_entropy(logits, targets), wide)
        own, own_a = hidden[tokens].clone().requires_grad_(), a.clone().requires_grad_()
        lora = (own_a, b[classes]) if adapted else None
        hw.cross_entropy(gather(own), weight[classes], targets, lora=lora, **keywords).backward()
        assert relative_error(own.grad, wanted[0][tokens]) < 2**-6
        if adapted:
            assert relative_error(own_a.grad, wanted[1]) < 2**-6
        else:
            loss = torch.nn.functional.cross_entropy(hw.logits(gather(own), weight[classes], **keywords), targets)
            assert relative_error(torch.autograd.grad(loss, own)[0], wanted[0][tokens]) < 2**-6
