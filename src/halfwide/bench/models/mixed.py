"""Mixed-precision training as Megatron does it: 16-bit weights, with FP32 gradients and an FP32 copy to update."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def _add_to_main_grad(weight: Any) -> None:
    if weight.grad is not None:  # halfwide's experts have added theirs already
        weight.main_grad.add_(weight.grad)
        weight.grad = None


def make_masters(model: torch.nn.Module) -> list[Tensor]:
    """The FP32 copies. Each one's `grad` is its weight's `main_grad`, where a hook adds each backward pass's."""
    masters = []
    weight: Any
    for weight in model.parameters():
        masters.append(weight.detach().to(torch.float32, copy=True))
        masters[-1].grad = weight.main_grad = torch.zeros_like(masters[-1])
        weight.register_post_accumulate_grad_hook(_add_to_main_grad)
    return masters


def accumulate(model: torch.nn.Module, microbatches: Tensor) -> Tensor:
    """Add up the gradient of the mean loss, and return that loss."""
    losses = []
    for tokens in microbatches:
        loss = model(tokens, labels=tokens).loss / len(microbatches)
        loss.backward()
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def step(model: torch.nn.Module, optimizer: torch.optim.Optimizer, microbatches: Tensor) -> Tensor:
    optimizer.zero_grad(set_to_none=False)
    loss = accumulate(model, microbatches)
    optimizer.step()
    masters: Iterable[Tensor] = optimizer.param_groups[0]["params"]
    for weight, master in zip(model.parameters(), masters, strict=True):
        weight.detach().copy_(master)
    return loss
