"""Gathering the operands of a block of packed tokens."""

from collections.abc import Iterator

import torch
from torch import Tensor

from halfwide.head import blocking, lora
from halfwide.head.problem import Operands, Request
from halfwide.head.steps import Panel, Saved, Steps, Stored, Tokens, part


class Blocks:
    """Gathers one block of up to `height` packed tokens at a time, into buffers that all blocks share.

    If the tokens are `in_order`, all are live and none has moved, so dense hidden states need no gathering.
    """

    def __init__(
        self,
        steps: Steps,
        operands: Operands,
        request: Request,
        tokens: Tokens,
        height: int,
        saved: Saved | None = None,
        in_order: bool = False,
    ) -> None:
        hidden, weight, bias, lora_xa, lora_b, _ = operands
        if lora_xa is not None and lora_b is not None:
            lora_xa, lora_b = lora.split_factors(lora_xa, lora_b, hidden.dtype)
        if bias is not None:
            bias = bias.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        exp_and_max = (saved.exp, saved.max) if saved and request.saves_exp else (None, None)
        # Its hidden and lora_xa are still in the caller's order.
        self.whole = Panel(hidden, weight, bias, lora_xa, lora_b, request.vocab_start, *exp_and_max)
        self.steps, self.tokens = steps, tokens
        count, features = hidden.shape
        self.gathers_hidden = not (in_order and hidden.stride() == (features, 1) and hidden.data_ptr() % 16 == 0)
        self.hidden = hidden.new_empty(height, features) if self.gathers_hidden else hidden
        self.lora_xa = None if lora_xa is None else lora_xa.new_empty(height, lora_xa.shape[1])
        self.live_count = torch.empty_like(tokens.live_count) if height < count else None

    def load(self, rows: slice, cleared: Tensor | None = None) -> tuple[Tokens, Panel]:
        """These rows by all rows of the weight, padding included. `cleared` is that of `Steps.gather`."""
        tokens, hidden, lora_xa = self.tokens, self.hidden, self.lora_xa
        if self.live_count is not None:
            height = rows.stop - rows.start
            live_count = torch.sub(tokens.live_count, rows.start, out=self.live_count).clamp_(0, height)
            tokens = Tokens(tokens.order[rows], tokens.targets[rows], tokens.row_params[rows], live_count)
            hidden = hidden[:height] if self.gathers_hidden else hidden[rows]
            lora_xa = None if lora_xa is None else lora_xa[:height]
        if self.gathers_hidden:
            self.steps.gather(self.whole.hidden, tokens, None, hidden, cleared)
        if self.whole.lora_xa is not None and lora_xa is not None:
            self.steps.gather(self.whole.lora_xa, tokens, None, lora_xa)
        return tokens, self.whole.with_rows(rows, hidden, lora_xa)


def stored_logits(
    steps: Steps,
    operands: Operands,
    request: Request,
    tokens: Tokens,
    block_rows: list[slice],
    sums: Tensor,
) -> Iterator[tuple[slice, Stored]]:
    """For live tokens alone: each block's rows, and their logits, which the next overwrites. It writes `sums`."""
    height = block_rows[0].stop
    blocks = Blocks(steps, operands, request, tokens, height, in_order=True)
    buffer = sums.new_empty(height, blocking.stored_width(request.classes))
    for rows in block_rows:
        block_tokens, block = blocks.load(rows)
        logits = part(buffer, slice(0, rows.stop - rows.start))
        yield rows, steps.store_logits(block_tokens, block.cut(slice(0, request.classes)), request, sums, logits)
