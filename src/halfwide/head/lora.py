"""A low-rank adapter on the head. Its second factor joins the GEMM of the logits, as a few more steps of K."""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import library
from halfwide.dispatch.derivatives import first_order
from halfwide.dispatch.options import active
from halfwide.dispatch.transforms import ReverseOnly
from halfwide.gemm import ops
from halfwide.gemm.problem import Request as GemmRequest
from halfwide.head import sharding
from halfwide.tiling.gradients import fp16_grad_scale

PAD = 64  # ranks are padded to a multiple of this, the largest BLOCK_K of the logits
_ROWS = 4096  # of the input, widened at a time


class LoRA(NamedTuple):
    """A low-rank adapter, which adds `scaling * (input @ a.T) @ b.T` to a head's `hidden @ weight.T`.

    Attributes:
        a: [rank, features], in FP32 or a 16-bit type.
        b: [vocabulary, rank], likewise.
        scaling: Usually alpha / rank.
        input: In the shape of the hidden states, which it is by default. Give it to apply dropout.
    """

    a: Tensor
    b: Tensor
    scaling: float = 1.0
    input: Tensor | None = None


def _split(values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The rounded values, and what the rounding left out."""
    high = values.to(dtype)
    return high, (values.float() - high.float()).to(dtype)


def _padded(values: Tensor) -> Tensor:
    return F.pad(values, (0, -values.shape[1] % PAD)).contiguous()


def split_factors(xa: Tensor, b: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Two 16-bit matrices whose GEMM is `xa @ b.T` to twice their own precision."""
    xa_high, xa_low = _split(xa, dtype)
    if b.dtype == dtype:
        return _padded(torch.cat([xa_high, xa_low], 1)), _padded(torch.cat([b, b], 1))
    b_high, b_low = _split(b, dtype)
    return _padded(torch.cat([xa_high, xa_low, xa_high], 1)), _padded(torch.cat([b_high, b_high, b_low], 1))


def gemm_operand(factor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | float]:
    """A factor in 16 bits for a gradient GEMM, and the scale on its columns. FP16 needs one, since `b` stays small."""
    if dtype == torch.bfloat16 or not factor.numel():
        return _padded(factor.to(dtype)), 1.0
    scale = fp16_grad_scale(factor, 0)
    return _padded((factor * scale).to(dtype)), scale


def _down(x: Tensor, a: Tensor, batch_invariant: bool, options_key: str) -> Tensor:
    with _compat.autocast_off():  # autocast's `cat` refuses the other 16-bit type
        halves = torch.cat(_split(a, x.dtype))
    request = GemmRequest(torch.float32, True, precise=False, batch_invariant=batch_invariant, options=options_key)
    both = ops.run(x, halves, None, None, request)
    return both[:, : len(a)] + both[:, len(a) :]


# An operator of its own: Inductor drops a cast that is undone at once, which would leave the second term zero.
_lora_down = library.define(
    "lora_down(Tensor x, Tensor a, bool batch_invariant, str options) -> Tensor",
    _down,
    lambda x, a, *rest: x.new_empty(x.shape[0], a.shape[0], dtype=torch.float32),
)


def _masked_down(x: Tensor, a: Tensor, is_live: Tensor, batch_invariant: bool, options_key: str) -> Tensor:
    """`x @ a.T` in FP32, for 16-bit x. It is zero in the rows that are not `is_live`."""
    xa = (_down if library.unobserved(x, a) else _lora_down)(x, a, batch_invariant, options_key)
    return torch.where(is_live[:, None], xa, 0)


class _Down(ReverseOnly):
    """The gradients are small GEMMs, made in FP32."""

    op = "logprobs"

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, is_live: Tensor, batch_invariant: bool, options_key: str) -> Tensor:
        ctx.save_for_backward(x, a, is_live)
        return _masked_down(x, a, is_live, batch_invariant, options_key)

    @staticmethod
    @first_order("halfwide's logprobs")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, a, is_live = ctx.saved_tensors
        needs_x, needs_a, *_ = ctx.needs_input_grad
        rows = max(len(x), 1) if torch.compiler.is_compiling() else _ROWS  # a loop would fix the count of tokens
        with contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False):
            grad_x = torch.cat([(block @ a.float()).to(x.dtype) for block in grad.split(rows)]) if needs_x else None
            if not needs_a:
                return grad_x, None, None, None, None
            blocks = zip(grad.split(rows), x.split(rows), is_live[:, None].split(rows), strict=True)
            sums = [block.t() @ torch.where(mask, x_block, 0).float() for block, x_block, mask in blocks]
            return grad_x, torch.stack(sums).sum(0).to(a.dtype), None, None, None


def project_down(
    lora: LoRA, hidden: Tensor, is_live: Tensor, batch_invariant: bool, group: Any, reduce: bool | None
) -> Tensor:
    """`lora_xa`, [tokens, rank] in FP32. Where the caller sums the input's gradient over `group`, we sum only a's."""
    x = hidden if lora.input is None else lora.input.reshape(hidden.shape).to(hidden.dtype)
    reduces = group is not None and sharding.reduces(x, group, reduce)
    a = lora.a if group is None or reduces else sharding.replicate(lora.a, group, reduce=True)
    down = _Down.apply if torch.is_grad_enabled() and (x.requires_grad or a.requires_grad) else _masked_down
    xa: Tensor = down(x, a, is_live, batch_invariant, active.key) * lora.scaling
    return sharding.replicate(xa, group, reduce=True) if reduces else xa
