"""From each token's coefficients to the gradients, in sweeps over blocks of tokens and chunks of the vocabulary.

dlogits is made for one block and chunk at a time, and multiplied into every gradient while it is in scratch memory:

    dgrad, dlogits @ b:    b is the weight for the gradient of hidden, and lora_b for that of lora_xa
    wgrad, dlogits.T @ b:  b is hidden for the weight's gradient, lora_xa for that of lora_b, and ones for the bias's

Making a `Sweeps` allocates, and running it writes. So running out of memory leaves `main_grad` and the kept
exponentials whole.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.head import blocking, fp16_scaling, lora
from halfwide.head.blocking import Sizes, align_up, slices
from halfwide.head.passes import kept
from halfwide.head.passes.blocks import Blocks
from halfwide.head.problem import ALIGN, Operands, Problem, Request
from halfwide.head.steps import Panel, Saved, Steps, Tokens, part

_FP32 = torch.float32


class Gradients(NamedTuple):
    """Where each goes, or None if it is not wanted. An FP32 `weight` is added to, and the rest are written."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    lora_xa: Tensor | None
    lora_b: Tensor | None


class Listed(NamedTuple):
    """Entries of dlogits that are known already, for each packed row. They replace what the coefficients give."""

    ids: Tensor  # [rows, K], int64: each at most once in a row, or -1
    dlogits: Tensor  # [rows, K], FP32
    are_all: bool  # every other entry is zero


class _Gemm(NamedTuple):
    """A gradient GEMM: out = inv_scale * dlogits @ b for a dgrad, and the same with dlogits.T for a wgrad.

    A wgrad's kernel applies its inv_scale. A dgrad's is applied later, when its sums are scattered.
    """

    b: Tensor | None  # None stands for each block's own operand: its chunk of the weight, or its hidden states
    out: Tensor
    inv_scale: Tensor | None  # in FP16: one for each packed row in a dgrad, and one in all in a wgrad


class _Padded(NamedTuple):
    """The gradient of a bias or of a LoRA's factor, whose GEMM has padded operands and an FP32 result to match."""

    gradient: Tensor
    sums: Tensor  # without their padding
    scale: Tensor | float  # of the GEMM's operand


class Sweeps:
    """One backward pass. `tokens` hold their coefficients. With `in_place`, dlogits may replace the exponentials."""

    def __init__(
        self,
        problem: Problem,
        steps: Steps,
        operands: Operands,
        request: Request,
        saved: Saved,
        tokens: Tokens,
        gradients: Gradients,
        in_place: bool = False,
        listed: Listed | None = None,
    ) -> None:
        self.steps, self.operands, self.request, self.tokens, self.listed = steps, operands, request, tokens, listed
        self._list_gemms(gradients)

        hidden, sizes = operands.hidden, Sizes.of(operands, request)
        self.rounds_wgrad = gradients.weight is not None and gradients.weight.dtype != _FP32
        held, units = blocking.held_bytes(sizes.tokens, request), problem.hardware.compute_units
        self.block_rows, width = blocking.backward_blocks(sizes, request.max_scratch, held, self.rounds_wgrad, units)
        height = self.block_rows[0].stop
        self.in_place = in_place and bool(request.saves_exp or request.kept_classes) and len(self.block_rows) == 1
        needs_buffer = not (self.in_place and request.saves_exp)
        if request.kept_classes:
            self.chunks = kept.chunks(problem, sizes, request, saved, self.in_place)
        else:
            self.chunks = [kept.Chunk(own) for own in slices(sizes.classes, width if needs_buffer else sizes.classes)]
        # A listed id that is not in the chunk is written to a spare column.
        self.dlogits = hidden.new_empty(height, width + (ALIGN if listed else 0)) if needs_buffer else saved.exp
        self.dgrad_sums = [tokens.row_params.new_empty(height, gemm.out.shape[1]) for gemm in self.dgrads]
        self.blocks = Blocks(steps, operands, request, tokens, height, saved)
        self.scaled_hidden = None if self.hidden_scales is None else torch.empty_like(self.blocks.hidden)
        self.workspace = tokens.row_params.new_empty(steps.workspace_size if self.dgrads else 0)

    def _list_gemms(self, gradients: Gradients) -> None:
        """The GEMMs that dlogits enters."""
        hidden, weight, _, lora_xa, lora_b, _ = self.operands
        tokens, coefficients = self.tokens, self.tokens.row_params
        inv_scales = fp16_scaling.InvScales()
        if hidden.dtype == torch.float16:
            inv_scales = fp16_scaling.scale_coefficients(coefficients, self.listed.dlogits if self.listed else None)
        self.dgrads = [] if gradients.hidden is None else [_Gemm(None, gradients.hidden, inv_scales.by_row)]
        self.wgrads: list[_Gemm] = []
        self.padded: list[_Padded] = []
        if gradients.bias is not None:
            ones, sums = hidden.new_ones(len(hidden), lora.PAD), coefficients.new_zeros(len(weight), lora.PAD)
            self.wgrads.append(_Gemm(ones, sums, fp16_scaling.for_ones(inv_scales, ones)))
            self.padded.append(_Padded(gradients.bias, sums[:, 0], 1.0))
        if gradients.lora_xa is not None and lora_b is not None:
            b, b_scale = lora.gemm_operand(lora_b[: self.request.classes], hidden.dtype)
            sums = coefficients.new_zeros(len(hidden), b.shape[1])
            self.dgrads.append(_Gemm(b, sums, inv_scales.by_row))
            self.padded.append(_Padded(gradients.lora_xa, sums[:, : lora_b.shape[1]], b_scale))
        if gradients.lora_b is not None and lora_xa is not None:
            self.steps.gather(lora_xa, tokens, inv_scales.relative, packed := lora_xa.new_empty(lora_xa.shape))
            xa, xa_scale = lora.gemm_operand(packed, hidden.dtype)
            sums = coefficients.new_zeros(len(weight), xa.shape[1])
            self.wgrads.append(_Gemm(xa, sums, inv_scales.largest))
            self.padded.append(_Padded(gradients.lora_b, sums[:, : lora_xa.shape[1]], xa_scale))
        self.hidden_scales = None
        if gradients.weight is not None:
            self.hidden_scales, inv_scale = fp16_scaling.for_hidden(inv_scales, hidden, tokens.order)
            self.wgrads.append(_Gemm(None, gradients.weight, inv_scale))

    def _load(self, rows: slice, cleared: Tensor | None = None) -> tuple[Tokens, Panel, Tensor]:
        """A block, and its hidden states as the weight's wgrad takes them."""
        tokens, block = self.blocks.load(rows, cleared)
        if self.hidden_scales is None or self.scaled_hidden is None:
            return tokens, block, block.hidden
        scaled = part(self.scaled_hidden, slice(0, rows.stop - rows.start))
        self.steps.gather(self.operands.hidden, tokens, part(self.hidden_scales, rows), scaled)
        return tokens, block, scaled

    def _make_dlogits(self, tokens: Tokens, panel: Panel, rows: slice, buffer: Tensor) -> Tensor:
        classes, buffer = panel.weight.shape[0], part(buffer, slice(0, rows.stop - rows.start))
        dlogits = buffer if buffer.shape[1] == align_up(classes) else buffer[:, : align_up(classes)]
        if self.listed and self.listed.are_all:
            dlogits.zero_()
        else:
            self.steps.logit_gradient(tokens, panel, self.request, dlogits)
        if self.listed:
            columns = self.listed.ids[rows] - panel.vocab_start
            columns.masked_fill_((columns < 0) | (columns >= classes), buffer.shape[1] - 1)
            # As integers, since for a 16-bit float the CPU would make an FP32 copy of the whole buffer.
            buffer.view(torch.int16).scatter_(1, columns, self.listed.dlogits[rows].to(buffer.dtype).view(torch.int16))
        return dlogits

    def _sweep(self, swept: list[slice], wgrads: list[_Gemm]) -> None:
        """Through all chunks of these blocks. The wgrads sum over them all; the dgrads are for the first alone."""
        steps, first = self.steps, swept[0]
        height = slice(0, first.stop - first.start)
        dgrad_sums = [part(sums, height) for sums in self.dgrad_sums]
        # A lone block is loaded once, for all chunks. That launch also clears the sums of hidden's gradient.
        cleared = dgrad_sums[0] if len(swept) == 1 and self.dgrads and self.dgrads[0].b is None else None
        only_block = self._load(first, cleared) if len(swept) == 1 else None
        for acc in dgrad_sums:
            if acc is not cleared:
                acc.zero_()
        for chunk in self.chunks:
            outs = [part(gemm.out, chunk.classes) for gemm in wgrads]
            # A 16-bit result is written once, so over several blocks it is summed in FP32 beside it.
            sums = [out if only_block or out.dtype == _FP32 else torch.zeros_like(out, dtype=_FP32) for out in outs]
            for rows in swept:
                tokens, block, hidden = only_block or self._load(rows)
                panel = chunk.of(block, rows)
                dlogits = self._make_dlogits(
                    tokens, panel, rows, self.dlogits if chunk.dlogits is None else chunk.dlogits
                )
                if rows == first:
                    for gemm, acc in zip(self.dgrads, dgrad_sums, strict=True):
                        b = panel.weight if gemm.b is None else part(gemm.b, chunk.classes)
                        steps.dgrad(dlogits, b, acc, tokens.live_count, self.workspace)
                for gemm, acc in zip(wgrads, sums, strict=True):
                    b = hidden if gemm.b is None else part(gemm.b, rows)
                    steps.wgrad(dlogits, b, acc, tokens.live_count, gemm.inv_scale)
            for out, acc in zip(outs, sums, strict=True):
                if acc is not out:
                    out.copy_(acc)
            del sums, acc  # or two chunks' FP32 sums would be alive at once
        for gemm, acc in zip(self.dgrads, dgrad_sums, strict=True):
            scales = None if gemm.inv_scale is None else part(gemm.inv_scale, first)
            steps.scatter(acc, part(self.tokens.order, first), scales, gemm.out, part(self.blocks.hidden, height))

    def run(self) -> None:
        """One sweep for each block, and usually there is one block.

        With more, a 16-bit weight gradient must still be rounded only once, and its FP32 sums fit only a chunk at a
        time. So a sweep over all blocks makes it, and the later blocks' dlogits are made again for their dgrads.
        """
        block_rows, wgrads = self.block_rows, self.wgrads
        if self.rounds_wgrad and len(block_rows) > 1:
            self._sweep(block_rows, wgrads)
            block_rows, wgrads = block_rows[1:], []
        for rows in block_rows if self.dgrads or wgrads else ():
            self._sweep([rows], wgrads)
        for gradient, sums, scale in self.padded:
            gradient.copy_(sums.div_(scale))
