"""What the tests of grouped GEMMs share."""

import torch

from halfwide.testing.grouped import cases, oracle
from tests.support.checks import moved, runs_on


def check_operands(case, operands, route):
    """Run a case on these operands against float64, as one call on `route`."""
    with runs_on(route):
        verdict = oracle.judge(case, operands)
    assert verdict.fault is None, verdict.fault
    (call,) = verdict.calls
    assert call.op == case.op_name
    return call


def check_expert_case(case, device, route, seed=0):
    with runs_on(route):
        verdict = cases.verify_on(route, case, device, seed)
    assert verdict.fault is None, verdict.fault
    (call,) = verdict.calls
    assert call.op == case.op_name
    return call


def sizes_for(runner, sizes):
    """A tensor on the device, but for the vendor's calls on a GPU, which need a list."""
    needs_list = runner.device == "cuda" and runner.route == "blas"
    return list(sizes) if needs_list else torch.tensor(sizes, device=runner.device)


def plain_grouped_mm(x, weight, sizes, bias=None, transposed=False):
    """In the operands' own type, and with torch's own gradients."""
    *groups, tail = x.split([*sizes, len(x) - sum(sizes)])
    parts = [rows @ (w if transposed else w.T) for rows, w in zip(groups, weight, strict=True)]
    if bias is not None:
        parts = [part + b for part, b in zip(parts, bias, strict=True)]
    return torch.cat([*parts, x.new_zeros(len(tail), parts[0].shape[1])])


def in_large_storages(operands):
    """The same values, each tensor starting 2 GiB into a storage of its own."""

    def far(value):
        if isinstance(value, list):
            return [far(member) for member in value]
        return None if value is None else moved(value, value.stride(), 2**31 // value.element_size())

    return operands._replace(**{name: far(getattr(operands, name)) for name in ("x", "y", "matrices", "bias")})
