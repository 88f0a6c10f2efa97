"""An output, and so a gradient, of more than 2^31 elements."""

import pytest
import torch

import halfwide as hw
from tests.support.checks import runs_on


@pytest.mark.gpu
@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_the_last_bag_is_read_and_trained(pooling):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("it takes 10 GiB of device memory")
    count = 2**31 // 512 + 3
    half = {"dtype": torch.float16, "out_dtype": torch.float16}
    bags = hw.nn.EmbeddingBags([(2, 512)], hw.optim.SGD(lr=1), pooling=pooling, device="cuda", **half)
    bags.table_weights()[0].copy_(torch.tensor([[1.0], [5.0]]))
    indices = torch.zeros(count, dtype=torch.int32, device="cuda")
    indices[-1] = 1
    with runs_on("triton"):
        out = bags(indices, torch.arange(count + 1, device="cuda"))
        gradient = torch.zeros_like(out)
        gradient[-2], gradient[-1] = 0.25, 2
        out.backward(gradient)
    assert [float(value) for value in (*out.detach()[:-1].aminmax(), *out.detach()[-1].aminmax())] == [1, 1, 5, 5]
    assert [row.unique().tolist() for row in bags.table_weights()[0]] == [[0.75], [3]]
