"""Fitting an FP32 gradient into FP16, so that a backward GEMM can run on tensor cores."""

import torch
from torch import Tensor


def fp16_grad_scale(grad: Tensor, dim: int) -> Tensor:
    """FP16 flushes 1e-8 to zero. These powers of two bring the largest value along `dim` to about 2^14."""
    exponent = torch.frexp(grad.detach().abs().amax(dim, keepdim=True).float()).exponent
    return torch.exp2((14 - exponent).clamp(max=126).float())
