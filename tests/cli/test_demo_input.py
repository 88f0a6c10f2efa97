"""`halfwide demo --load` of a file that is not a head."""

import pytest
import torch

from tests.support.checks import rand
from tests.support.commands import run

MALFORMED = {
    "a list": ({"weight": [1.0]}, "weight must be a dense tensor"),
    "sparse": ({"weight": rand(8, 16).to_sparse()}, "weight must be a dense tensor"),
    "meta": ({"hidden": rand(4, 16, device="meta")}, "hidden must be a dense tensor"),
    "a vector": ({"hidden": rand(16)}, "hidden must be a matrix"),
    "no tokens": ({"hidden": rand(0, 16)}, "hidden must be a matrix"),
    "FP32": ({"hidden": torch.ones(4, 16)}, "hidden must be float16 or bfloat16"),
    "NaN": ({"weight": rand(8, 16) * torch.nan}, "weight holds an infinity or NaN"),
    "other features": ({"weight": rand(8, 12)}, "must agree in features"),
    "two types": ({"weight": rand(8, 16).half()}, "must agree in features and dtype"),
    "a tensor for a version": ({"version": torch.ones(2)}, "has format version"),
    "too large": ({"weight": rand(1, 16).expand(2**55, 16)}, "too large for this device's memory"),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_head_gets_a_message(name, tmp_path):
    fields, message = MALFORMED[name]
    torch.save({"version": 1, "hidden": rand(4, 16), "weight": rand(8, 16)} | fields, tmp_path / "head.pt")
    assert message in run("demo", "--load", tmp_path / "head.pt", status=2).stderr
