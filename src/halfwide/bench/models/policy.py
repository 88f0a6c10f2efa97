"""A microbatch of policy-gradient training: each token's log-prob, GRPO's clipped objective, and backward."""

import functools
import warnings
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import halfwide as hw
from halfwide.bench.gemm.peers import CAST, NARROW
from halfwide.bench.models import qwen, rows
from halfwide.bench.reports import OURS, Row
from halfwide.testing import judging

CHUNKED = f"{NARROW}, chunked"

_CLIP = 0.2
# Of the old policy's log-probs from the new. Two are clipped, and none is so near the edge that rounding decides.
_DRIFTS = -0.4, -0.05, 0.0, 0.05, 0.4
# On the largest error of a log-prob, and on the gradients' relative L2 error: both sides round to BF16 a few times.
_BOUNDS = {"log-probs": 2e-4, "head's gradient": 2**-7, "body's gradient": 2**-6}

Logprobs = Callable[[Tensor, Tensor, Tensor], Tensor]


def _from_logits(dtype: torch.dtype, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = F.linear(hidden.to(dtype), weight.to(dtype)).float()
    return -F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").view_as(targets)


def _in_chunks(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """How trainers save memory: one sequence's logits at a time, made again in the backward pass."""
    chunks = zip(hidden.split(1), targets.split(1), strict=True)
    return torch.cat([checkpoint(_from_logits, hidden.dtype, x, weight, y, use_reentrant=False) for x, y in chunks])


def measure(device: torch.device, shrunk: bool, skipped: list[str]) -> Iterator[Row]:
    model = qwen.build(qwen.QWEN3_8B, shrunk, device)
    sequences, length = 4, 16 if shrunk else 1024
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # only the newest have its successor
        model.gradient_checkpointing_enable()
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)  # as in every microbatch but the first
    tokens = qwen.random_tokens(model, sequences, length + 1)
    head = model.lm_head.weight
    advantages = torch.linspace(-1.5, 1.5, sequences, device=device)[:, None]
    heads: dict[str, Logprobs] = {
        CAST: functools.partial(_from_logits, torch.float32),  # first, as the others are checked against it
        NARROW: functools.partial(_from_logits, torch.bfloat16),
        CHUNKED: _in_chunks,
        OURS: hw.logprobs,
    }

    def score(logprobs: Logprobs) -> Tensor:
        return logprobs(model.model(tokens[:, :-1]).last_hidden_state, head, tokens[:, 1:])

    with torch.no_grad():
        old = score(heads[CAST])
        old += old.new_tensor(_DRIFTS)[torch.randint(len(_DRIFTS), old.shape, device=device)]

    def step(logprobs: Logprobs) -> Tensor:
        new = score(logprobs)
        ratio = (new - old).exp()
        (-torch.minimum(ratio * advantages, ratio.clamp(1 - _CLIP, 1 + _CLIP) * advantages).mean()).backward()
        return new.detach()

    watched = {"head's gradient": head.grad[::16], "body's gradient": model.model.layers[-1].mlp.down_proj.weight.grad}
    reference: dict[str, Tensor] = {}

    def check(logprobs: Logprobs) -> rows.Errors:
        model.zero_grad(set_to_none=False)
        found = {"log-probs": step(logprobs), **watched}
        if not reference:
            reference.update({name: tensor.double() for name, tensor in found.items()})
        errors = {name: judging.relative_error(found[name], reference[name]) for name in watched}
        return {"log-probs": float((found["log-probs"] - reference["log-probs"]).abs().max()), **errors}

    held = rows.bytes_of(model, [weight.grad for weight in model.parameters()])
    variants = {name: rows.variant_of(step, check, [logprobs], held) for name, logprobs in heads.items()}
    description = (
        f"{qwen.describe('Qwen3-8B', model, shrunk)}, checkpointed: forward and backward on {sequences} sequences of "
        f"{length} tokens, added to BF16 gradients, with no optimizer."
    )
    yield rows.make("Policy gradient", description, rows.benchmark(variants, device), _BOUNDS)
