"""The oracle passes a right result, and catches each kind of fault."""

from dataclasses import replace

import pytest
import torch

from halfwide.testing.grouped import cases, oracle
from halfwide.testing.grouped.cases import add_wgrad, forward, wgrad
from halfwide.testing.grouped.operands import make, run

FORWARD = forward((5, 0, 8), 24, 40, 20, fp32=True, bias=torch.float32, infected=(1,))
GRADIENT = add_wgrad((5, 0, 3000), 24, 40, 3010, storage="reversed")


def after_the_end(matrix):
    return matrix.as_strided((1,), (1,), matrix.storage_offset() + matrix.numel())


def lose_a_token(o):
    o.matrices[2].sub_(o.y[2000, :, None].float() * o.x[2000].float() / 32)


FAULTS = {
    "rounded to 16 bits": (FORWARD, lambda o: o.y.copy_(o.y.half()), "where float64 gives"),
    "another expert's bias": (FORWARD, lambda o: o.y[5].add_(o.bias[0] - o.bias[2]), "expert 2 [0, "),
    "a leaked NaN": (FORWARD, lambda o: o.y[4, 3:4].add_(0 * o.bias[1, 0]), "expert 0 [4, 3] is nan"),
    "a swallowed NaN": (replace(FORWARD, infected=(0,)), lambda o: o.y.nan_to_num_(), "is finite where"),
    "an unwritten tail": (FORWARD, lambda o: o.y[-1].fill_(torch.nan), "past the last group"),
    "a write past the end": (FORWARD, lambda o: after_the_end(o.y).zero_(), "other than its output"),
    "a write to an input": (FORWARD, lambda o: o.x[-1].zero_(), "other than its output"),
    "a write to the sizes": (FORWARD, lambda o: o.sizes.cumsum_(0), "other than its output"),
    "zero added past the end": (GRADIENT, lambda o: after_the_end(o.matrices[1]).add_(0.0), "other than its output"),
    "zero added to an idle expert": (GRADIENT, lambda o: o.matrices[1].add_(0.0), "idle expert 1 changed"),
    "a stale idle expert": (wgrad((5, 0), 8, 8), lambda o: o.matrices[1].fill_(7), "idle expert 1 is not zero"),
    "part of one token in thousands": (GRADIENT, lose_a_token, "L2 error"),
}


@pytest.mark.parametrize(("case", "fault", "finding"), FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found(case, fault, finding, monkeypatch):
    assert cases.verify(case, "cpu").fault is None
    monkeypatch.setattr(oracle, "run", lambda case, operands: (run(case, operands), fault(operands))[0])
    assert finding in cases.verify(case, "cpu").fault


def test_bad_sizes_are_clamped_as_documented():
    case = forward((3, -2, 2**63 - 1, 4), 8, 8, 10)
    assert [(rows.start, rows.stop) for rows in case.groups] == [(0, 3), (3, 3), (3, 10), (10, 10)]


def test_layouts_are_what_their_names_say():
    members = make(add_wgrad((1, 2, 3), 8, 16, storage="reversed", layouts=("rows", "shifted")), "cpu").matrices
    assert [member.data_ptr() % 16 for member in members] == [0, 4, 0]
    assert members[0].data_ptr() > members[1].data_ptr() > members[2].data_ptr()
    stacked = make(forward((1, 2, 3), 8, 16), "cpu").matrices
    assert (stacked.is_contiguous(), stacked.data_ptr() % 16) == (True, 0)
