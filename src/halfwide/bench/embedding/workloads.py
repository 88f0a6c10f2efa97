"""The tables and batches that embedding speed is measured on."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

BATCHES = 4  # steps rotate through them, so that no step finds its rows in L2
# The lookups in a bag of each feature of MLPerf's DLRM-DCNv2.
MULTI_HOT = 3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1


class Batch(NamedTuple):
    indices: Tensor
    offsets: Tensor


@dataclass(frozen=True)
class Workload:
    widths: tuple[int, ...]  # of each table
    rows: int  # of each table
    batch: int  # bags for each table
    bag: int  # lookups in each bag
    skew: float = 1.05  # the Zipf exponent of a row's popularity; 0 is uniform
    dtype: torch.dtype = torch.float16
    out_dtype: torch.dtype = torch.float32
    ragged: bool = False  # bags are cut at random, and `bag` is their mean length

    @property
    def lookups(self) -> int:
        return len(self.widths) * self.batch * self.bag

    @property
    def tables(self) -> list[tuple[int, int]]:
        return [(self.rows, width) for width in self.widths]


_FP32, _BF16 = torch.float32, torch.bfloat16
WORKLOADS = {
    "uniform fp32": Workload((128,) * 32, rows=1_000_000, batch=4096, bag=20, skew=0.0, dtype=_FP32),
    "uniform fp16/bf16": Workload((128,) * 32, rows=1_000_000, batch=4096, bag=20, skew=0.0, out_dtype=_BF16),
    "zipf fp16/bf16": Workload((128,) * 32, rows=1_000_000, batch=4096, bag=20, skew=1.15, out_dtype=_BF16),
    "zipf mixed dims": Workload((32, 64, 96, 160, 256, 320) * 5, rows=1_000_000, batch=4096, bag=20),
    "one-hot dlrm": Workload((128,) * 26, rows=2_000_000, batch=65536, bag=1, dtype=_FP32),
    "small batch": Workload((64,) * 8, rows=100_000, batch=512, bag=10),
    "ragged bags": Workload((128,) * 32, rows=1_000_000, batch=4096, bag=20, ragged=True),
}
HOSTED = Workload((128,) * 8, rows=4_000_000, batch=4096, bag=20)  # of `bench cache`
EAGER = "small batch"  # the host, and not the device, sets its pace
GROWN = "uniform fp16/bf16", "zipf fp16/bf16", "small batch"  # also run with ten times the batch, bag and rows


def shrunk(workload: Workload) -> Workload:
    return replace(workload, widths=workload.widths[:6], rows=workload.rows // 500, batch=workload.batch // 128)


def make_batches(workload: Workload, device: torch.device, count: int = BATCHES) -> list[Batch]:
    """Popular rows are scattered over their table, as hashed ids are."""
    generator = torch.Generator(device).manual_seed(0)
    chances = torch.arange(1, workload.rows + 1, dtype=torch.float64, device=device) ** -workload.skew
    thresholds = (chances.cumsum(0) / chances.sum())[:-1]
    scattered = torch.randperm(workload.rows, generator=generator, device=device)
    offsets = torch.arange(0, workload.lookups + 1, workload.bag, device=device)
    if workload.ragged:
        by_table = offsets[:-1].view(len(workload.widths), workload.batch)
        cuts = torch.randint(workload.batch * workload.bag, by_table[:, 1:].shape, generator=generator, device=device)
        by_table[:, 1:] = by_table[:, :1] + cuts.sort().values
    draws = torch.rand(count, workload.lookups, dtype=torch.float64, generator=generator, device=device)
    return [Batch(scattered[torch.searchsorted(thresholds, draw)], offsets) for draw in draws]
