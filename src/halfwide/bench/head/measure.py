"""The measurements of `halfwide bench logprobs`: a language model's loss from its hidden states, in BF16."""

import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import halfwide as hw
from halfwide.bench import meters, timing
from halfwide.bench.gemm import peers
from halfwide.bench.progress import Track, measured, unless_out_of_memory, untracked
from halfwide.bench.reports import OURS, Limits, Report, Row, installed_version, route_and_config
from halfwide.bench.variants import PORTABLE, on_portable
from halfwide.testing import judging

Shape = tuple[int, int, int]  # tokens, vocabulary, hidden

WORKLOADS = {"Qwen3-8B": (8192, 151936, 4096), "Gemma 2 2B": (8192, 256000, 2304)}

KEEPING = "halfwide, recompute=False"
GEMM = "one vendor GEMM"
LIGER = "Liger"
COMPILED = "compiled BF16 logits"
EAGER = "eager BF16 logits"

_HOST_SHAPE = 256, 4096, 256  # so small that the device keeps up with the host
_CHECKED_TOKENS = 256
# On the largest error of a log-prob, and on the relative L2 error of the gradients, which are rounded to BF16 twice.
_BOUNDS = {"logprob": 2e-4, "hidden": 2**-7, "weight": 2**-7}

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


class Batch(NamedTuple):
    hidden: Tensor
    weight: Tensor
    targets: Tensor


def shrunk(shape: Shape, most_tokens: int = 33) -> Shape:
    tokens, vocabulary, features = shape
    return min(tokens, most_tokens), vocabulary // 256, features // 32


def make_batch(tokens: int, vocabulary: int, features: int, device: torch.device) -> Batch:
    """Logits have a trained model's spread, of about 3."""
    hidden, weight = (torch.randn(rows, features, dtype=torch.bfloat16, device=device) for rows in (tokens, vocabulary))
    weight *= 3 / features**0.5
    return Batch(hidden.requires_grad_(), weight.requires_grad_(), torch.randint(vocabulary, (tokens,), device=device))


def stepper(loss: Loss, batch: Batch) -> timing.Run:
    trained = [tensor for tensor in batch if tensor.requires_grad]
    return lambda: torch.autograd.grad(loss(*batch), trained, allow_unused=True)


def scorer(loss: Loss, batch: Batch) -> timing.Run:
    return torch.no_grad()(lambda: loss(*batch))


def errors_of(batch: Batch, recompute: bool | None) -> dict[str, float]:
    """Of a whole step, against float64. Only some tokens, spread over the batch, get an upstream gradient."""
    hidden, weight, targets = batch
    some = judging.spread(len(hidden), _CHECKED_TOKENS)
    found = hw.logprobs(*batch, recompute=recompute)[some]
    grad_hidden, grad_weight = torch.autograd.grad(found.sum(), (hidden, weight))
    with torch.no_grad():
        exact = judging.exact_matmul(hidden[some], weight.t()).log_softmax(1)
        grad_logits = F.one_hot(targets[some], len(weight)) - exact.exp()
        classes = torch.cat([torch.arange(0, len(weight), 61, device=targets.device), targets[some]])
        return {
            "logprob": float((found - exact.gather(1, targets[some, None])[:, 0]).abs().max()),
            "hidden": judging.relative_error(grad_hidden[some], judging.exact_matmul(grad_logits, weight)),
            "weight": judging.relative_error(grad_weight[classes], grad_logits.t()[classes] @ hidden[some].double()),
        }


@torch.no_grad()
def _forward_errors(logprobs: Loss, batch: Batch) -> dict[str, float]:
    hidden, weight, targets = batch
    some = judging.spread(len(hidden), _CHECKED_TOKENS)
    exact = judging.exact_matmul(hidden[some], weight.t()).log_softmax(1).gather(1, targets[some, None])[:, 0]
    return {"logprob": float((logprobs(*batch)[some] - exact).abs().max())}


def are_small(errors: dict[str, float]) -> bool:
    return all(error < _BOUNDS[name] for name, error in errors.items())


def _liger_version(device: torch.device) -> str | None:
    return installed_version("liger_kernel") if device.type == "cuda" else None


def liger(device: torch.device) -> dict[str, Loss]:
    if not _liger_version(device):
        return {}
    fused = importlib.import_module("liger_kernel.ops.fused_linear_cross_entropy")
    return {LIGER: lambda x, w, y: fused.LigerFusedLinearCrossEntropyFunction.apply(x, w, y)[0]}


def narrow_loss(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


def _peers(device: torch.device) -> dict[str, Loss]:
    return {COMPILED: torch.compile(narrow_loss, dynamic=False), **liger(device)} if device.type == "cuda" else {}


def _variants(batch: Batch) -> dict[str, tuple[Loss, Batch]]:
    """Our loss with other arguments, each with its batch."""
    hidden, weight, targets = batch
    main_grad = torch.zeros_like(weight, dtype=torch.float32)
    halved = targets.clone()
    halved[torch.rand_like(targets, dtype=torch.float32) < 0.5] = -100
    a, b = (torch.randn(shape, device=weight.device) / 64 for shape in ((16, weight.shape[1]), (len(weight), 16)))
    lora = hw.LoRA(a.requires_grad_(), b.requires_grad_())
    fp16 = Batch(hidden.detach().half().requires_grad_(), weight.detach().half().requires_grad_(), targets)
    loss = hw.cross_entropy
    return {
        "plain": (loss, batch),
        "with entropy": (lambda *args: torch.add(*loss(*args, return_entropy=True)).sum(), batch),
        "soft cap": (functools.partial(loss, softcap=30.0), batch),
        "half the tokens ignored": (loss, batch._replace(targets=halved)),
        "into main_grad": (functools.partial(loss, main_grad=main_grad), batch),
        "frozen weight, LoRA of rank 16": (functools.partial(loss, lora=lora), batch._replace(weight=weight.detach())),
        "FP16": (loss, fp16),
    }


def _benchmark(losses: dict[str, tuple[Loss, Batch]], device: torch.device) -> dict[str, Row]:
    steps = {name: stepper(*both) for name, both in losses.items()}
    forward = timing.sustained_microseconds({name: scorer(*both) for name, both in losses.items()}, device)
    whole = timing.sustained_microseconds(steps, device)
    return {
        name: {"forward": forward[name], "step": whole[name], "peak_bytes": meters.peak_bytes(step, device)}
        for name, step in steps.items()
    }


def _measure(shape: Shape, device: torch.device, limits: Limits, varied: bool) -> Row:
    tokens, vocabulary, features = shape
    batch = make_batch(tokens, vocabulary, features, device)
    with hw.trace() as calls:
        errors = {OURS: errors_of(batch, None), KEEPING: errors_of(batch, False)}
    portable = on_portable(hw.logprobs)
    with hw.trace() as portable_calls:
        errors[PORTABLE] = _forward_errors(portable, batch)
    losses: dict[str, Loss] = {OURS: hw.cross_entropy, KEEPING: functools.partial(hw.cross_entropy, recompute=False)}
    losses |= _peers(device)
    results = _benchmark({name: (loss, batch) for name, loss in losses.items()}, device)
    bare = {OURS: scorer(hw.logprobs, batch), PORTABLE: scorer(portable, batch)}
    if vendor := peers.available(device, torch.bfloat16).get(peers.VENDOR):
        bare[GEMM] = scorer(lambda x, w, y: vendor(x, w), batch)
    cast = stepper(lambda x, w, y: F.cross_entropy(F.linear(x.float(), w.float()), y), batch)
    many = make_batch(10 * tokens, 1, features, device)._replace(weight=batch.weight, targets=batch.targets.repeat(10))
    slow = {peers.CAST: cast, "halfwide, ten times the tokens": stepper(hw.cross_entropy, many)}
    for name, step in slow.items():
        results[name] = {"peak_bytes": meters.peak_bytes(step, device), "step": timing.once_microseconds(step, device)}
    return {
        "shape": list(shape),
        **route_and_config(calls[0]),
        "portable": route_and_config(portable_calls[0]),
        "errors": errors,
        "right": all(map(are_small, errors.values())),
        "product_floor_microseconds": meters.floor_microseconds(limits, 0, 2 * tokens * vocabulary * features),
        "gradient_bytes": batch.hidden.nbytes + batch.weight.nbytes,
        "gradient_bytes_at_ten_times": many.hidden.nbytes + batch.weight.nbytes,
        "forward_microseconds": timing.sustained_microseconds(bare, device),
        "ways": results,
        "variants": _benchmark(_variants(batch), device) if varied else {},
    }


def _host_times(device: torch.device) -> list[Row]:
    batch = make_batch(*_HOST_SHAPE, device)
    rows = []
    for call, make in (("forward", scorer), ("with backward", stepper)):
        variants = {OURS: make(hw.cross_entropy, batch), EAGER: make(narrow_loss, batch)}
        rows.append({"call": call, "microseconds": timing.host_microseconds(variants, device, repeats=10)})
    return rows


def run(device: torch.device, small: bool, limits: Limits, skipped: list[str], track: Track = untracked) -> Report:
    """The report's "logprobs" section. Workloads that don't fit in the device's memory are added to `skipped`."""
    rows: list[Row] = []
    for name, shape in track(WORKLOADS.items(), "Log-probs"):
        own = shrunk(shape, most_tokens=32) if small or device.type != "cuda" else shape
        with unless_out_of_memory(name, skipped):
            rows.append(measured({"workload": name, **_measure(own, device, limits, varied=not rows)}))
    return {"liger": _liger_version(device), "rows": rows, "host": _host_times(device) if device.type == "cuda" else []}
