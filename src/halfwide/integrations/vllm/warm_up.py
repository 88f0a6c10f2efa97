"""Compiling a head's kernels before the first request.

The tile depends on the batch size, and Triton compiles a tile when it first runs, which would stall a request for
seconds. A head's first call is vLLM's memory profile, ahead of its graph capture and of its watch for late compiles.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

import halfwide as hw
from halfwide.integrations.vllm.dependency import log

MOST_ROWS = 8192
MOST_BYTES = 2**30  # of logits: vLLM takes whatever the warm-up adds to its peak memory from the KV cache
ROW_STEP = 16  # every BLOCK_M, and so every change of tile, is a multiple of this

_warm: set[Hashable] = set()  # shapes and types, never tensors


def first_rows(weight: Tensor, bias: Tensor | None, batch_invariant: bool, most_rows: int) -> list[int]:
    """The smallest batch that takes each kernel, among batches of up to `most_rows`."""
    hidden = weight.new_empty(most_rows, weight.shape[1])
    found: dict[Hashable, int] = {}
    # A tuning table has entries for 1, 2, 4 and 8 rows too.
    for rows in [*range(1, min(ROW_STEP, most_rows) + 1), *range(ROW_STEP + 1, most_rows + 1, ROW_STEP)]:
        call = hw.explain(hw.logits, hidden[:rows], weight, bias, batch_invariant=batch_invariant)
        found.setdefault((call.route, call.config if call.route == "triton" else None), rows)
    return list(found.values())


def warm_up(hidden: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool) -> None:
    """Run each kernel that this head can need, unless that was done."""
    if torch.compiler.is_compiling():
        return
    key = weight.shape, weight.stride(), weight.dtype, weight.device, bias is None or bias.dtype, batch_invariant
    # A graph would replay these GEMMs at every step.
    if key in _warm or (weight.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    vocabulary, features = weight.shape
    most_rows = max(hidden.shape[:-1].numel(), min(MOST_ROWS, MOST_BYTES // (4 * vocabulary)))
    for rows in first_rows(weight, bias, batch_invariant, most_rows):
        hw.logits(hidden.new_zeros(rows, features), weight, bias, batch_invariant=batch_invariant)
    _warm.add(key)
    head = f"{vocabulary} x {features}, batch_invariant={batch_invariant}"
    log.info("halfwide serves the FP32 head (%s), warmed up for batches of up to %d rows", head, most_rows)
