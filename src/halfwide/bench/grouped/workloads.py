"""The expert layers that speed is measured on, from models that people train and serve."""

from dataclasses import dataclass, replace

import torch

from halfwide.dispatch.launcher import ceil_div


@dataclass(frozen=True)
class Workload:
    experts: int  # on this GPU
    tokens: int  # routed to them
    in_features: int
    out_features: int
    multiple: int = 8  # of every expert's rows, as the weight gradient of torch's grouped GEMM requires
    spread: float = 0.6  # of the logarithm of an expert's load


# Experts, tokens, input features, output features.
TRAINING = {
    "qwen3-30b up": Workload(128, 65536, 2048, 1536),
    "qwen3-30b down": Workload(128, 65536, 768, 2048),
    "deepseek-v3 up": Workload(32, 32768, 7168, 4096),
    "gpt-oss-20b up": Workload(32, 32768, 2880, 5760),
    "mixtral down": Workload(8, 16384, 14336, 4096),
}
DECODING = {
    "qwen3-30b up, 32 sequences": Workload(128, 256, 2048, 1536, multiple=1),
    "gpt-oss-20b up, 256 sequences": Workload(32, 1024, 2880, 5760, multiple=1),
    "mixtral down, 8 sequences": Workload(8, 16, 14336, 4096, multiple=1),
}


def shrunk(workload: Workload) -> Workload:
    widths = {name: ceil_div(getattr(workload, name), 256) * 8 for name in ("in_features", "out_features")}
    return replace(workload, experts=min(workload.experts, 16), tokens=min(workload.tokens, 512), **widths)


def uneven_sizes(workload: Workload) -> list[int]:
    """Log-normal loads, with every sixteenth expert idle."""
    loads = torch.exp(workload.spread * torch.randn(workload.experts, generator=torch.Generator().manual_seed(0)))
    loads[15::16] = 0
    units = torch.round(loads / loads.sum() * workload.tokens / workload.multiple)
    return [int(count) * workload.multiple for count in units]
