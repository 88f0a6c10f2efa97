"""A training step of a mixture of experts: several microbatches into FP32 gradients, then AdamW."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfwide.bench.grouped import rehearsal
from halfwide.bench.models import mixed, qwen, rows
from halfwide.bench.reports import OURS, Row
from halfwide.bench.variants import unless_it_fails
from halfwide.integrations.transformers import use_experts, use_fused_loss
from halfwide.testing import judging

STOCK = "grouped_mm"
COMPILED = f"{STOCK}, compiled"

_BOUNDS = {"output": 2**-6, "gradients": 2**-6}  # in L2. Each has been through about six roundings to BF16.
_COMPILED_BOUNDS = {"loss": 2**-8, "gradient norms": 2**-6}
_CHECKED_TOKENS = 32  # of each microbatch, for the output


def _exact_share(expert: int, weights: Sequence[Tensor], hidden: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
    """What one expert adds to the layer's output, in float64."""
    gate_up, down = weights
    gate, up = F.linear(hidden.double(), gate_up.double()).chunk(2, 1)
    return F.linear(F.silu(gate) * up, down.double()) * (scores * (ids == expert)).sum(1, keepdim=True).double()


def _check(model: Any, optimizer: torch.optim.Optimizer, microbatches: Tensor) -> rows.Errors:
    """The errors of the first layer's experts, against float64 from their own inputs.

    Whole models can't be compared so closely: a rounding in one layer sends some tokens to other experts in the next.
    """
    experts = model.model.layers[0].mlp.experts
    calls, upstream = [], []

    def watch(module: Any, inputs: tuple[Tensor, ...], out: Tensor) -> None:
        calls.append([tensor.detach() for tensor in (*inputs, out)])
        out.register_hook(lambda grad: upstream.append(grad.clone()))

    optimizer.zero_grad(set_to_none=False)
    with experts.register_forward_hook(watch):
        mixed.accumulate(model, microbatches)
    hidden, ids, scores, out = map(torch.cat, zip(*calls, strict=True))
    weights = experts.gate_up_proj, experts.down_proj
    some = judging.spread(len(hidden) // len(calls), _CHECKED_TOKENS)
    pairs = enumerate(zip(*(weight.detach() for weight in weights), strict=True))
    exact = torch.stack([_exact_share(expert, pair, hidden[some], ids[some], scores[some]) for expert, pair in pairs])

    busiest = int(ids.flatten().bincount().argmax())
    own = [weight[busiest].detach().double().requires_grad_() for weight in weights]
    wanted = torch.autograd.grad(_exact_share(busiest, own, hidden, ids, scores), own, torch.cat(upstream))
    errors = map(judging.relative_error, [weight.main_grad[busiest] for weight in weights], wanted)
    return {"output": judging.relative_error(out[some], exact.sum(0)), "gradients": judging.worst(errors)}


def our_model(stock: Any) -> Any:
    return use_fused_loss(use_experts(qwen.twin(stock), fuse_wgrad_accumulation=True))


def compiled_variant(eager: Any, optimizer: torch.optim.Optimizer, microbatches: Tensor, held: int) -> rows.Variant:
    """A model with each decoder layer compiled. The layers are alike, so they share their compilations.

    A hook on the experts would change what is compiled. So it is checked against the eager model, on one microbatch.
    """
    compiled = qwen.twin(eager)
    for layer in compiled.model.layers:
        layer.compile(dynamic=False)

    def results(model: Any) -> dict[str, Tensor]:
        optimizer.zero_grad(set_to_none=False)
        loss = mixed.accumulate(model, microbatches[:1])
        norms = [weight.main_grad.norm() for weight in model.model.layers[0].mlp.experts.parameters()]
        return {"loss": loss, "gradient norms": torch.stack(norms)}

    def check() -> rows.Errors:
        found = results(compiled)
        return {of: judging.relative_error(found[of], wanted.double()) for of, wanted in results(eager).items()}

    results(compiled)  # whatever fails to compile does so now
    return rows.Variant(functools.partial(mixed.step, compiled, optimizer, microbatches), check, held)


def measure(device: torch.device, shrunk: bool, skipped: list[str]) -> Iterator[Row]:
    stock = qwen.build(qwen.QWEN3_MOE, shrunk, device)
    count, length = (3, 32) if shrunk else (8, 4096)
    baseline = "eager" if rehearsal.is_fatal(device) else STOCK
    stock.set_experts_implementation(baseline)
    masters = mixed.make_masters(stock)
    microbatches = qwen.random_tokens(stock, count, 1, length)
    optimizer = torch.optim.AdamW(masters, lr=1e-6, fused=True)  # so low that the routing stays as it is
    held = rows.bytes_of(stock) + 4 * rows.bytes_of(masters)  # with their gradients and AdamW's two moments
    ours = our_model(stock)
    given = {OURS: (ours, optimizer, microbatches), baseline: (stock, optimizer, microbatches)}
    variants = {name: rows.variant_of(mixed.step, _check, own, held) for name, own in given.items()}
    compiles = device.type == "cuda" and baseline == STOCK
    if compiles:
        variants[f"{OURS}, compiled"] = compiled_variant(ours, optimizer, microbatches, held)
        with unless_it_fails(f"{COMPILED}, in the mixture of experts", skipped):
            variants[COMPILED] = compiled_variant(stock, optimizer, microbatches, held)
    config = stock.config
    description = (
        f"{qwen.describe('Qwen3-30B-A3B', stock, shrunk)}, and {config.num_experts_per_tok} of {config.num_experts} "
        f"experts for a token: {count} microbatches of {length} tokens into FP32 gradients, then AdamW."
    )
    bounds = _BOUNDS | _COMPILED_BOUNDS if compiles else _BOUNDS
    yield rows.make("Mixture of experts", description, rows.benchmark(variants, device), bounds)
