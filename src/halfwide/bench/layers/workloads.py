"""The whole expert layers that speed is measured on, and their operands. Each is SwiGLU in BF16, with no biases."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import Parameter

from halfwide.bench.grouped import workloads as grouped
from halfwide.dispatch.launcher import ceil_div


@dataclass(frozen=True)
class Workload:
    tokens: int
    hidden: int
    inner: int
    experts: int
    top_k: int


LAYERS = {
    "qwen3-30b": Workload(tokens=8192, hidden=2048, inner=768, experts=128, top_k=8),
    "fine-grained 7b": Workload(tokens=24576, hidden=1536, inner=256, experts=128, top_k=8),
    "gpt-oss-20b": Workload(tokens=8192, hidden=2880, inner=2880, experts=32, top_k=4),
}
DECODE_TOKENS = 1, 8, 32, 256


class Layer(NamedTuple):
    x: Tensor  # [tokens, hidden]
    gate_up: Parameter  # [experts, 2 * inner, hidden]
    down: Parameter  # [experts, hidden, inner]
    ids: Tensor  # [tokens, k]
    weights: Tensor  # [tokens, k], the router's
    grad: Tensor  # [tokens, hidden], of the output

    def on_tokens(self, some: slice | Tensor) -> Self:
        """The same experts on some of the tokens, which take no gradient."""
        x = self.x.detach()[some]
        weights = self.weights.detach()[some]
        return self._replace(x=x, ids=self.ids[some], weights=weights, grad=self.grad[some])

    def sizes(self) -> Tensor:
        """Each expert's count of rows."""
        return self.ids.flatten().bincount(minlength=len(self.down))


def shrunk(workload: Workload) -> Workload:
    return Workload(
        tokens=max(DECODE_TOKENS),
        hidden=ceil_div(workload.hidden, 1024) * 32,
        inner=ceil_div(workload.inner, 1024) * 32,
        experts=min(workload.experts, 16),
        top_k=workload.top_k // 2,
    )


def routing(workload: Workload) -> tuple[Tensor, Tensor]:
    """Each token's distinct experts, drawn by the uneven loads of the `experts` suite, and their weights."""
    generator = torch.Generator().manual_seed(0)
    loads = grouped.uneven_sizes(grouped.Workload(workload.experts, 2**20, workload.hidden, workload.inner, multiple=1))
    chances = torch.tensor(loads, dtype=torch.float32).expand(workload.tokens, -1)
    ids = torch.multinomial(chances, workload.top_k, generator=generator)
    return ids, torch.randn(ids.shape, generator=generator).softmax(1).bfloat16()


def make_layer(workload: Workload, device: torch.device) -> Layer:
    """The weights are scaled so that each projection keeps the size of its input."""

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    ids, weights = routing(workload)
    return Layer(
        x=random(workload.tokens, workload.hidden).requires_grad_(),
        gate_up=Parameter(random(workload.experts, 2 * workload.inner, workload.hidden).mul_(workload.hidden**-0.5)),
        down=Parameter(random(workload.experts, workload.hidden, workload.inner).mul_(workload.inner**-0.5)),
        ids=ids.to(device),
        weights=weights.to(device).requires_grad_(),
        grad=random(workload.tokens, workload.hidden),
    )
