"""The loss on other models' heads, at odd counts of tokens."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F

import halfwide as hw
from halfwide.bench.head import measure
from halfwide.bench.shapes.entry import Entry

Shape = tuple[int, int, int]  # tokens, vocabulary, hidden

SHAPES: dict[str, Shape] = {
    "Llama 3 8B, 7 tokens": (7, 128256, 4096),
    "Llama 3 8B, 99 tokens": (99, 128256, 4096),
    "Llama 3 8B, 601 tokens": (601, 128256, 4096),
    "Llama 3 70B, 1999 tokens": (1999, 128256, 8192),
    "Qwen3-0.6B, 4099 tokens": (4099, 151936, 1024),
    "gpt-oss, 1501 tokens": (1501, 201088, 2880),
    "Mistral 7B, 2047 tokens": (2047, 32768, 4096),
    "GPT-2, 8191 tokens": (8191, 50257, 768),
    "SmolLM2-135M, 16001 tokens": (16001, 49152, 576),
}
# These keep the logits for the backward pass, so with one their rival is `recompute=False`.
_STORING: dict[str, measure.Loss] = {
    "stored BF16 logits": measure.narrow_loss,
    "stored FP32 logits": lambda hidden, weight, targets: F.cross_entropy(hw.logits(hidden, weight), targets),
}


def shrunk(shape: Shape) -> Shape:
    return min(shape[0], 33), shape[1] // 256, shape[2] // 32


def entries(name: str, shape: Shape, device: torch.device) -> Iterator[Entry]:
    batch, liger = measure.make_batch(*shape, device), measure.liger(device)
    operand_bytes, product = batch.hidden.nbytes + batch.weight.nbytes, 2 * shape[0] * shape[1] * shape[2]
    right, right_if_kept = (measure.are_small(measure.errors_of(batch, recompute)) for recompute in (True, False))
    keeping = functools.partial(hw.cross_entropy, recompute=False)
    # Operands are read for the logits each time those are made, read for the gradients, and written as gradients.
    for part, make, ours, others, passes, products, is_right in (
        ("forward", measure.scorer, hw.cross_entropy, liger | _STORING, 1, 1, right),
        ("with backward", measure.stepper, hw.cross_entropy, liger, 4, 4, right),
        ("recompute=False", measure.stepper, keeping, liger | _STORING, 3, 3, right_if_kept),
    ):
        peers = {peer: make(loss, batch) for peer, loss in others.items()}
        work = passes * operand_bytes, products * product
        yield Entry(f"{name}, {part}", make(ours, batch), peers, is_right, *work, many_kernels=True)
