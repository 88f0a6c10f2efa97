"""On ROCm, where a device assertion aborts with no message."""

import pytest
import torch

from tests.support.bags import counting_bags
from tests.support.checks import runs_on
from tests.support.deferred import as_on_rocm


def test_too_few_unique_rows_spoil_the_gradient_and_a_later_call_raises():
    bags = counting_bags("cpu", None, sparse=True)

    def gradient(unique_rows):
        out = bags(torch.tensor([4, 1, 4, 4, 1]), torch.tensor([0, 5]), unique_rows=unique_rows)
        return torch.autograd.grad(out.sum(), bags.weights)[0].to_dense()

    with as_on_rocm(), runs_on("torch"):
        assert not gradient(1).isfinite().all()
        with pytest.raises(ValueError, match="more rows than unique_rows=1"):
            gradient(2)
        assert gradient(2)[:, 0].tolist() == [0, 2, 0, 0, 3]
