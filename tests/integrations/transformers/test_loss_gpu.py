"""`use_fused_loss` on the kernels. Unlike the rest of its tests, these need neither PEFT nor accelerate."""

import pytest
import torch

from tests.support.fp32_head import assert_matches, batch, pair

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("stock_torch")]


def test_a_tied_head_with_a_soft_cap():
    models = (model.cuda() for model in pair("gemma2", final_logit_softcapping=3.0))
    assert_matches(*models, batch("cuda"), route="triton")


def test_fp32_weights_and_a_bias_under_autocast():
    models = (model.cuda() for model in pair("phi", torch.float32))
    assert_matches(*models, batch("cuda") | {"num_items_in_batch": 40}, route="triton", autocast=True)
