"""DeepGEMM's BF16 grouped GEMMs, as `sgl-deep-gemm` 0.1.4.post1 has them.

They need each expert's rows padded to a multiple of 128. That is done beforehand, and is not timed.
"""

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.bench import variants
from halfwide.dispatch.launcher import ceil_div

DEEPGEMM = "DeepGEMM"

_ROW_MULTIPLE = 128


class Padding(NamedTuple):
    counts: list[int]  # each expert's rows, padding included
    places: Tensor  # for each row, where it goes among the padded ones
    experts: Tensor  # for each padded row, its expert. It is -1 for padding, which lets DeepGEMM skip some work.

    def apply(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(len(self.experts), rows.shape[1]).index_copy_(0, self.places, rows)


def find(device: torch.device) -> ModuleType | None:
    return variants.find_package("deep_gemm", DEEPGEMM) if device.type == "cuda" else None


def padding(counts: list[int], device: torch.device) -> Padding:
    padded = [ceil_div(count, _ROW_MULTIPLE) * _ROW_MULTIPLE for count in counts]
    starts = itertools.accumulate(padded[:-1], initial=0)
    places = torch.cat([torch.arange(start, start + count) for start, count in zip(starts, counts, strict=True)])
    experts = torch.full((sum(padded),), -1, dtype=torch.int32)
    experts[places] = torch.repeat_interleave(torch.tensor(counts)).int()
    return Padding(padded, places.to(device), experts.to(device))


def grouped_mm(package: ModuleType, x: Tensor, weight: Tensor, pad: Padding, transposed: bool) -> Callable[[], Tensor]:
    """As `hw.grouped_mm`. The call returns padded rows."""
    gemm = package.m_grouped_bf16_gemm_nn_contiguous if transposed else package.m_grouped_bf16_gemm_nt_contiguous
    rows = pad.apply(x)
    out = rows.new_empty(len(rows), weight.shape[2 if transposed else 1])

    def run() -> Tensor:
        gemm(rows, weight, out, pad.experts)
        return out

    return run


def grouped_wgrad(package: ModuleType, grad: Tensor, x: Tensor, pad: Padding, out: Tensor) -> Callable[[], Tensor]:
    """As `hw.grouped_wgrad`, adding to an FP32 `out`. It takes the counts both on the host and on the device."""
    padded_grad, padded_x = map(pad.apply, (grad, x))
    sizes = torch.tensor(pad.counts, dtype=torch.int32, device=x.device)

    def run() -> Tensor:
        package.k_grouped_bf16_gemm_tn_contiguous(padded_grad, padded_x, out, pad.counts, sizes, out)
        return out

    return run
