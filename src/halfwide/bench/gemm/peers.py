"""The baselines of `mm`: how a 16-bit weight is applied without halfwide."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.gemm.blas import probe_out_dtype

NARROW, CAST, VENDOR = "16-bit logits", "FP32 cast", "torch.mm(out_dtype)"

Peer = Callable[[Tensor, Tensor], Tensor]


def available(device: torch.device, dtype: torch.dtype) -> dict[str, Peer]:
    """Each peer that runs on this device, as a function of (x, weight)."""
    peers: dict[str, Peer] = {NARROW: F.linear, CAST: lambda x, weight: F.linear(x.float(), weight.float())}
    if probe_out_dtype(device, dtype) is None:
        peers[VENDOR] = lambda x, weight: torch.mm(x, weight.t(), out_dtype=torch.float32)
    return peers
