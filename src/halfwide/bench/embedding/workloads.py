"""The tables and batches that embedding speed is measured on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

BATCHES = 4  # steps rotate through them, so that no step finds its rows in L2


@dataclass(frozen=True)
class Workload:
    widths: tuple[int, ...]  # of each table
    rows: int
    batch: int
    bag: int
    skew: float  # the Zipf exponent of a row's popularity; 0 is uniform
    dtype: torch.dtype
    out_dtype: torch.dtype
    ragged: bool = False  # bags are cut at random, and `bag` is their mean length

    @property
    def lookups(self) -> int:
        return len(self.widths) * self.batch * self.bag

    @property
    def tables(self) -> list[tuple[int, int]]:
        return [(self.rows, width) for width in self.widths]


_FP32, _FP16, _BF16 = torch.float32, torch.float16, torch.bfloat16
WORKLOADS = {
    "uniform fp32": Workload((128,) * 32, 1_000_000, 4096, 20, 0.0, _FP32, _FP32),
    "uniform fp16/bf16": Workload((128,) * 32, 1_000_000, 4096, 20, 0.0, _FP16, _BF16),
    "zipf fp16/bf16": Workload((128,) * 32, 1_000_000, 4096, 20, 1.15, _FP16, _BF16),
    "zipf mixed dims": Workload((32, 64, 96, 160, 256, 320) * 5, 1_000_000, 4096, 20, 1.05, _FP16, _FP32),
    "one-hot dlrm": Workload((128,) * 26, 2_000_000, 65536, 1, 1.05, _FP32, _FP32),
    "small batch": Workload((64,) * 8, 100_000, 512, 10, 1.05, _FP16, _FP32),
    "ragged bags": Workload((128,) * 32, 1_000_000, 4096, 20, 1.05, _FP16, _FP32, ragged=True),
}
HOSTED = Workload((128,) * 8, 4_000_000, 4096, 20, 1.05, _FP16, _FP32)  # of `bench cache`
EAGER = "small batch"  # the host, and not the device, sets its pace
GROWN = "uniform fp16/bf16", "zipf fp16/bf16", "small batch"  # also run with ten times the batch, bag and rows


def shrunk(workload: Workload) -> Workload:
    return replace(workload, widths=workload.widths[:6], rows=workload.rows // 500, batch=workload.batch // 128)


def make_batches(workload: Workload, device: torch.device, count: int = BATCHES) -> list[tuple[Tensor, Tensor]]:
    """Indices and offsets. Popular rows are scattered over their table, as hashed ids are."""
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
    return [(scattered[torch.searchsorted(thresholds, draw)], offsets) for draw in draws]
