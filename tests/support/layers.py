"""What the tests of expert layers share."""

import torch
import torch.nn.functional as F

from halfwide.testing.judging import bits, relative_error
from halfwide.testing.moe import verdicts
from halfwide.testing.moe.operands import make
from tests.support.checks import rand

TOKENS, HIDDEN, INNER, EXPERTS = 10, 24, 16, 3
TOLERANCE = 0.015  # relative L2, after up to six roundings to BF16


def swiglu(pre):
    gate, up = pre.chunk(2, -1)
    return F.silu(gate) * up


def plain_moe(x, gate_up, down, ids, weights, activation=swiglu):
    """In the operands' own type, and with torch's own gradients."""
    shares = [(weights * (ids == expert)).sum(1, keepdim=True) for expert in range(len(down))]
    return sum(share * (activation(x @ a.T) @ b.T) for share, a, b in zip(shares, gate_up, down, strict=True))


def layer_operands(device="cpu", tokens=TOKENS, dtype=torch.bfloat16):
    """x, gate_up, down, ids and weights. All but the ids, some of which are foreign, require a gradient."""
    x = rand(tokens, HIDDEN, dtype=dtype, device=device)
    gate_up = rand(EXPERTS, 2 * INNER, HIDDEN, dtype=dtype, device=device) / 4
    down = rand(EXPERTS, HIDDEN, INNER, dtype=dtype, device=device) / 4
    ids = torch.randint(EXPERTS + 1, (tokens, 2)).to(device)
    weights = rand(tokens, 2, dtype=torch.float32, device=device)
    return x.requires_grad_(), gate_up.requires_grad_(), down.requires_grad_(), ids, weights.requires_grad_()


def leaves_of(operands):
    return [tensor for tensor in operands if torch.is_tensor(tensor) and tensor.requires_grad]


def with_gradients(function, operands, **settings):
    """The output, and the gradient of its sum for each operand that requires one."""
    out = function(*operands, **settings)
    return out.detach(), *torch.autograd.grad(out.sum(), leaves_of(operands))


def in_float64(operands):
    return [t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in operands]


def assert_near(found, exact):
    errors = [relative_error(own, wanted) for own, wanted in zip(found, exact, strict=True)]
    assert all(error < TOLERANCE for error in errors), errors


def assert_same_bits(found, wanted):
    assert all(torch.equal(bits(own), bits(other)) for own, other in zip(found, wanted, strict=True))


def layer_routes(calls):
    return {call.route for call in calls if call.op == "moe"}


def check_layer_case(case, device, route):
    """Run a case against float64, and return the layer's own calls, which all take `route`."""
    verdict = verdicts.judge(case, make(case, device))
    assert verdict.fault is None, verdict.fault
    assert layer_routes(verdict.calls) == {route}
    return [call for call in verdict.calls if call.op == "moe"]
