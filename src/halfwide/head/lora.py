"""A low-rank adapter on the head. It rides in the same products as the weight, as a few more steps of K."""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import library
from halfwide.dispatch.derivatives import first_order
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.gemm import ops
from halfwide.gemm.problem import Request
from halfwide.tiling.gradients import fp16_grad_scale

STEP = 64  # of K, in the widest kernel
_ROWS = 4096  # of the input, widened at a time


class LoRA(NamedTuple):
    """Adds `scaling * (input @ a.T) @ b.T` to a head's product. `input` is the hidden states unless it is given."""

    a: Tensor  # [rank, features]
    b: Tensor  # [vocabulary, rank]
    scaling: float = 1.0
    input: Tensor | None = None


def _split(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    high = values.to(dtype)
    return high, (values.float() - high.float()).to(dtype)


def padded(values: Tensor) -> Tensor:
    return F.pad(values, (0, -values.shape[1] % STEP)).contiguous()


def terms(low: Tensor, up: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Two 16-bit matrices whose product is `low @ up.T` to twice their own precision."""
    low_high, low_rest = _split(low, dtype)
    if up.dtype == dtype:
        return padded(torch.cat([low_high, low_rest], 1)), padded(torch.cat([up, up], 1))
    up_high, up_rest = _split(up, dtype)
    return padded(torch.cat([low_high, low_rest, low_high], 1)), padded(torch.cat([up_high, up_high, up_rest], 1))


def narrowed(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | float]:
    """A factor for the backward products, and the lift on its columns: `b` starts at zero, and stays small."""
    if dtype == torch.bfloat16 or not values.numel():
        return padded(values.to(dtype)), 1.0
    lift = fp16_grad_scale(values, 0)
    return padded((values * lift).to(dtype)), lift


def _down(x: Tensor, a: Tensor, batch_invariant: bool, options: str) -> Tensor:
    with _compat.autocast_off():  # autocast's `cat` refuses the other 16-bit type
        halves = torch.cat(_split(a, x.dtype))
    both = ops.run(x, halves, None, None, Request(torch.float32, True, False, batch_invariant, options))
    return both[:, : len(a)] + both[:, len(a) :]


# An operator of its own: Inductor drops a cast that is undone at once, which would leave the second term zero.
_lora_down = library.define(
    "lora_down(Tensor x, Tensor a, bool batch_invariant, str options) -> Tensor",
    _down,
    lambda x, a, *rest: x.new_empty(x.shape[0], a.shape[0], dtype=torch.float32),
)


def _masked_down(x: Tensor, a: Tensor, kept: Tensor, batch_invariant: bool, options: str) -> Tensor:
    low = (_down if library.unobserved(x, a) else _lora_down)(x, a, batch_invariant, options)
    return torch.where(kept[:, None], low, 0)


class _Down(ReverseOnly):
    """The gradients are small products, made in FP32."""

    op = "logprobs"

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, kept: Tensor, batch_invariant: bool, options: str) -> Tensor:
        ctx.save_for_backward(x, a, kept)
        return _masked_down(x, a, kept, batch_invariant, options)

    @staticmethod
    @first_order("halfwide's logprobs")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, a, kept = ctx.saved_tensors
        rows = max(len(x), 1) if torch.compiler.is_compiling() else _ROWS  # a loop would fix the count of tokens
        grad_x = grad_a = None
        with contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
            if ctx.needs_input_grad[0]:
                grad_x = torch.cat([(part @ a.float()).to(x.dtype) for part in grad.split(rows)])
            if ctx.needs_input_grad[1]:
                parts = zip(grad.split(rows), x.split(rows), kept[:, None].split(rows), strict=True)
                products = [part.t() @ torch.where(mask, own, 0).float() for part, own, mask in parts]
                grad_a = torch.stack(products).sum(0).to(a.dtype)
        return grad_x, grad_a, None, None, None


def down(x: Tensor, a: Tensor, kept: Tensor, batch_invariant: bool, options: str) -> Tensor:
    """`x @ a.T` in FP32, for 16-bit x. It is zero in the rows that are not `kept`."""
    if not (torch.is_grad_enabled() and (x.requires_grad or a.requires_grad)):
        return _masked_down(x, a, kept, batch_invariant, options)
    low: Tensor = _Down.apply(x, a, kept, batch_invariant, options)
    return low
