"""The head's algorithm: both passes, over blocks of tokens and chunks of the vocabulary. A route supplies the steps.

Forward reduces each block's logits to a few sums for each token. Backward makes dlogits for one block and chunk at a
time, and multiplies it into every gradient while it is in scratch memory:

    dgrad, dlogits @ b:    b is the weight for the gradient of hidden, and lora_b for that of lora_xa
    wgrad, dlogits.T @ b:  b is hidden for the weight's gradient, lora_xa for that of lora_b, and ones for the bias's

Backward allocates before it writes, so that running out of memory leaves `main_grad` and the saved exponentials whole.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from halfwide.head import blocking, fp16_scaling, lora, statistics
from halfwide.head.problem import ALIGN, Operands, Problem, Request
from halfwide.head.steps import Panel, Saved, Steps, Tokens

_FP32 = torch.float32


class Wanted(NamedTuple):
    """Which gradients a backward pass makes."""

    hidden: bool
    weight: bool
    bias: bool
    lora_xa: bool
    lora_b: bool


class _Gemm(NamedTuple):
    """A gradient GEMM: out = inv_scale * dlogits @ b for a dgrad, and the same with dlogits.T for a wgrad.

    A wgrad's kernel applies its inv_scale. A dgrad's is applied later, when its sums are scattered.
    """

    b: Tensor | None  # None stands for each block's own operand: its chunk of the weight, or its hidden states
    out: Tensor
    inv_scale: Tensor | None  # in FP16: one for each packed row in a dgrad, and one in all in a wgrad


def new_saved(hidden: Tensor, temperatures: Tensor, request: Request) -> Saved:
    tokens = hidden.shape[0]
    width = blocking.align_up(request.classes) if request.saves_exp else 0
    sums = hidden.new_empty(tokens, len(statistics.Sums._fields), dtype=_FP32)
    saved_max = hidden.new_empty(tokens, width // ALIGN, dtype=_FP32)
    return Saved(temperatures, sums, hidden.new_empty(tokens, width), saved_max)


def new_gradients(operands: Operands, wanted: Wanted) -> list[Tensor]:
    """One for each field of Wanted, unwritten. One that is not wanted has no elements."""
    return [
        tensor.new_empty(tensor.shape) if wants and tensor is not None else operands.hidden.new_empty(0)
        for tensor, wants in zip(operands, wanted, strict=False)
    ]


class _Blocks:
    """Gathers one block of up to `height` packed tokens at a time, into buffers that all blocks share."""

    def __init__(
        self, steps: Steps, operands: Operands, request: Request, saved: Saved, tokens: Tokens, height: int
    ) -> None:
        hidden, weight, bias, lora_xa, lora_b, _ = operands
        if lora_xa is not None and lora_b is not None:
            lora_xa, lora_b = lora.split_factors(lora_xa, lora_b, hidden.dtype)
        if bias is not None:
            bias = bias.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        exp_and_max = (saved.exp, saved.max) if request.saves_exp else (None, None)
        # Its hidden and lora_xa are still in the caller's order.
        self.whole = Panel(hidden, weight, bias, lora_xa, lora_b, request.vocab_start, *exp_and_max)
        self.steps, self.tokens = steps, tokens
        self.hidden = hidden.new_empty(height, hidden.shape[1])
        self.lora_xa = None if lora_xa is None else lora_xa.new_empty(height, lora_xa.shape[1])
        self.live_count = torch.empty_like(tokens.live_count)

    def load(self, rows: slice) -> tuple[Tokens, Panel]:
        """These rows by all rows of the weight, padding included."""
        tokens, hidden, lora_xa = self.tokens, self.hidden, self.lora_xa
        if (height := rows.stop - rows.start) < tokens.order.numel():
            live_count = torch.sub(tokens.live_count, rows.start, out=self.live_count).clamp_(0, height)
            tokens = Tokens(tokens.order[rows], tokens.targets[rows], tokens.row_params[rows], live_count)
            hidden, lora_xa = hidden[:height], None if lora_xa is None else lora_xa[:height]
        self.steps.gather(self.whole.hidden, tokens, None, hidden)
        if self.whole.lora_xa is not None and lora_xa is not None:
            self.steps.gather(self.whole.lora_xa, tokens, None, lora_xa)
        return tokens, self.whole.with_rows(rows, hidden, lora_xa)


def forward(problem: Problem, steps: Steps, operands: Operands, request: Request, temperatures: Tensor) -> list[Tensor]:
    """The sums over this rank's classes, the saved exponentials and maxima, and the outputs if it is the only rank."""
    tokens = steps.pack(operands.targets, temperatures, request, check=True)
    saved = new_saved(operands.hidden, temperatures, request)
    if (count := operands.targets.numel()) and request.classes:
        block_rows = blocking.forward_blocks(problem, count)
        blocks = _Blocks(steps, operands, request, saved, tokens, height=block_rows[0].stop)
        for rows in block_rows:
            block_tokens, block = blocks.load(rows)
            steps.logit_sums(block_tokens, block.cut(slice(0, request.classes)), request, saved.sums)
    else:
        saved.sums.copy_(statistics.sums_of_nothing(count, problem.device))
    return [saved.sums, saved.exp, saved.max, *steps.outputs(saved.sums, operands.targets, temperatures, request)]


@contextlib.contextmanager
def _writing(main_grad: Tensor | None, overwrite: bool) -> Iterator[None]:
    """With a `main_grad`, only the `torch` route allocates in here: temporaries, and most for its first chunk."""
    if main_grad is not None:
        torch.autograd.graph.increment_version(main_grad)  # autograd can't see a kernel's writes
        if overwrite:
            main_grad.zero_()
    try:
        yield
    except torch.OutOfMemoryError as error:
        if main_grad is not None:
            error.add_note("main_grad may hold a part of this pass's gradient")
        raise


def backward(
    problem: Problem,
    steps: Steps,
    operands: Operands,
    request: Request,
    saved: Saved,
    upstream: list[Tensor],
    wanted: Wanted,
    main_grad: Tensor | None = None,
    overwrite: bool = False,
    may_reuse_saved: bool = False,
) -> list[Tensor]:
    """The gradients, as `new_gradients` lists them. The weight's may instead add to `main_grad`, or overwrite it.

    `upstream` has the gradient of each differentiable output. `may_reuse_saved` says that no later pass needs `saved`.
    """
    hidden, weight, _, lora_xa, lora_b, targets = operands
    gradients = grad_hidden, grad_weight, grad_bias, grad_xa, grad_b = new_gradients(operands, wanted)
    if not (len(hidden) and request.classes):
        with _writing(main_grad, overwrite):
            return [gradient.zero_() for gradient in gradients]

    # 1. Each token's coefficients.
    tokens = steps.pack(targets, saved.temperatures, request, check=False)
    grads = dict(zip(("logprob", "logsumexp", *request.optional_outputs), upstream, strict=True))
    coefficients = steps.coefficients(saved, grads, tokens, request)
    tokens = tokens._replace(row_params=coefficients)
    is_fp16 = hidden.dtype == torch.float16
    inv_scales = fp16_scaling.scale_coefficients(coefficients) if is_fp16 else fp16_scaling.InvScales()

    # 2. The GEMMs that dlogits enters. The bias and a LoRA have padded operands, and FP32 results to match.
    dgrads = [_Gemm(None, grad_hidden, inv_scales.by_row)] if wanted.hidden else []
    wgrads = []
    if wanted.bias:
        ones = hidden.new_ones(len(hidden), lora.PAD)
        bias_sums = coefficients.new_zeros(len(weight), lora.PAD)
        wgrads.append(_Gemm(ones, bias_sums, fp16_scaling.for_ones(inv_scales, ones)))
    if wanted.lora_xa and lora_b is not None:
        b, b_scale = lora.gemm_operand(lora_b[: request.classes], hidden.dtype)
        xa_sums = coefficients.new_zeros(len(hidden), b.shape[1])
        dgrads.append(_Gemm(b, xa_sums, inv_scales.by_row))
    if wanted.lora_b and lora_xa is not None:
        steps.gather(lora_xa, tokens, inv_scales.relative, packed := lora_xa.new_empty(lora_xa.shape))
        xa, xa_scale = lora.gemm_operand(packed, hidden.dtype)
        b_sums = coefficients.new_zeros(len(weight), xa.shape[1])
        wgrads.append(_Gemm(xa, b_sums, inv_scales.largest))
    hidden_scales = None
    if wanted.weight or main_grad is not None:
        hidden_scales, inv_scale = fp16_scaling.for_hidden(inv_scales, hidden, tokens.order)
        wgrads.append(_Gemm(None, grad_weight if main_grad is None else main_grad, inv_scale))
        grad_weight[request.classes :].zero_()

    # 3. Scratch memory.
    scales_hidden = hidden_scales is not None
    block_rows, chunks = blocking.backward_blocks(problem, len(hidden), request.classes, scales_hidden, wanted.weight)
    height = block_rows[0].stop
    in_place = request.saves_exp and may_reuse_saved and steps.works_in_place and len(block_rows) == 1
    chunks = [slice(0, request.classes)] if in_place else chunks
    dlogits_buffer = saved.exp if in_place else hidden.new_empty(height, blocking.align_up(chunks[0].stop))
    dgrad_buffers = [coefficients.new_empty(height, gemm.out.shape[1]) for gemm in dgrads]
    blocks = _Blocks(steps, operands, request, saved, tokens, height)
    scaled_hidden = torch.empty_like(blocks.hidden) if scales_hidden else blocks.hidden
    workspace = coefficients.new_empty(steps.workspace_size if dgrads else 0)
    if in_place:  # should the pass be interrupted, autograd then refuses to run it again
        torch.autograd.graph.increment_version(saved.exp)

    def load(rows: slice) -> tuple[Tokens, Panel, Tensor]:
        """A block, and its hidden states as the weight's wgrad takes them."""
        block_tokens, block = blocks.load(rows)
        if hidden_scales is None:
            return block_tokens, block, block.hidden
        steps.gather(hidden, block_tokens, hidden_scales[rows], scaled := scaled_hidden[: len(block.hidden)])
        return block_tokens, block, scaled

    def sweep(swept: list[slice], wgrads: list[_Gemm]) -> None:
        """Through all chunks of these blocks. The wgrads sum over them all; the dgrads are for the first alone."""
        first = swept[0]
        dgrad_sums = [buffer[: first.stop - first.start].zero_() for buffer in dgrad_buffers]
        only_block = load(first) if len(swept) == 1 else None  # a lone block is loaded once, for all chunks
        for chunk in chunks:
            outs = [gemm.out[chunk] for gemm in wgrads]
            # A 16-bit result is written once, so over several blocks it is summed in FP32 beside it.
            sums = [out if only_block or out.dtype == _FP32 else torch.zeros_like(out, dtype=_FP32) for out in outs]
            for rows in swept:
                block_tokens, block, wgrad_hidden = only_block or load(rows)
                panel, live_count = block.cut(chunk), block_tokens.live_count
                dlogits = dlogits_buffer[: len(panel.hidden), : blocking.align_up(len(panel.weight))]
                steps.logit_gradient(block_tokens, panel, request, dlogits)
                if rows == first:
                    for gemm, acc in zip(dgrads, dgrad_sums, strict=True):
                        b = panel.weight if gemm.b is None else gemm.b[chunk]
                        steps.dgrad(dlogits, b, acc, live_count, workspace)
                for gemm, acc in zip(wgrads, sums, strict=True):
                    steps.wgrad(
                        dlogits, wgrad_hidden if gemm.b is None else gemm.b[rows], acc, live_count, gemm.inv_scale
                    )
            for out, acc in zip(outs, sums, strict=True):
                if acc is not out:
                    out.copy_(acc)
            del sums, acc  # or two chunks' FP32 sums would be alive at once
        for gemm, acc in zip(dgrads, dgrad_sums, strict=True):
            scales = None if gemm.inv_scale is None else gemm.inv_scale[first]
            steps.scatter(acc, tokens.order[first], scales, gemm.out, staging=blocks.hidden[: len(acc)])

    # 4. The sweeps: one for each block, and usually there is one block. With more, a 16-bit weight gradient must still
    # be rounded only once, and its FP32 sums fit only a chunk at a time. So a sweep over all blocks makes it, and the
    # later blocks' dlogits are made again for their dgrads.
    with _writing(main_grad, overwrite):
        if wanted.weight and len(block_rows) > 1:
            sweep(block_rows, wgrads)
            block_rows, wgrads = block_rows[1:], []
        for rows in block_rows if dgrads or wgrads else ():
            sweep([rows], wgrads)

    # 5. The padded FP32 results.
    if wanted.bias:
        grad_bias.copy_(bias_sums[:, 0])
    if wanted.lora_xa:
        grad_xa.copy_(xa_sums[:, : problem.rank].div_(b_scale))
    if wanted.lora_b:
        grad_b.copy_(b_sums[:, : problem.rank].div_(xa_scale))
    return list(gradients)


def bind(problem: Problem, steps: Steps) -> Callable[..., list[Tensor]]:
    """A plan's launcher: the problem's pass, on a route's steps."""
    run: Callable[..., list[Tensor]] = backward if problem.backward else forward
    return functools.partial(run, problem, steps)
