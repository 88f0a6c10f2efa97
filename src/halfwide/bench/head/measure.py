"""The measurements of `halfwide bench logprobs`: a language model's loss from its hidden states, in BF16."""

import functools
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import halfwide as hw
from halfwide.bench import meters, timing
from halfwide.bench.gemm import peers
from halfwide.cli import output
from halfwide.testing import judging

# (tokens, vocabulary, hidden)
WORKLOADS = {"Qwen3-8B": (8192, 151936, 4096), "Gemma 2 2B": (8192, 256000, 2304)}

OURS, KEEPING = "halfwide", "halfwide, recompute=False"
GEMM, LIGER, COMPILED = "one vendor GEMM", "Liger", "compiled BF16 logits"
EAGER = "eager BF16 logits"

_HOST_SHAPE = 256, 4096, 256  # so small that the device keeps up with the host
_CHECKED_TOKENS = 256
_BOUNDS = {"logprob": 2e-4, "hidden": 2**-7, "weight": 2**-7}  # the largest error; then two roundings to BF16, in L2

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


class Batch(NamedTuple):
    hidden: Tensor
    weight: Tensor
    targets: Tensor


def make_batch(tokens: int, vocabulary: int, features: int, device: torch.device) -> Batch:
    """Logits have a trained model's spread, of about 3."""
    hidden, weight = (torch.randn(rows, features, dtype=torch.bfloat16, device=device) for rows in (tokens, vocabulary))
    weight *= 3 / features**0.5
    return Batch(hidden.requires_grad_(), weight.requires_grad_(), torch.randint(vocabulary, (tokens,), device=device))


def stepper(loss: Loss, batch: Batch) -> Callable[[], object]:
    trained = [tensor for tensor in batch if tensor.requires_grad]
    return lambda: torch.autograd.grad(loss(*batch), trained, allow_unused=True)


def scorer(loss: Loss, batch: Batch) -> Callable[[], object]:
    return torch.no_grad()(lambda: loss(*batch))


def errors_of(batch: Batch, recompute: bool) -> dict[str, float]:
    """Of a whole step, against float64. Only some tokens, spread over the batch, get an upstream gradient."""
    hidden, weight, targets = batch
    some = slice(None, None, max(1, len(hidden) // _CHECKED_TOKENS))
    found = hw.logprobs(*batch, recompute=recompute)[some]
    grad_hidden, grad_weight = torch.autograd.grad(found.sum(), (hidden, weight))
    with torch.no_grad():
        exact = judging.product(hidden[some], weight.t()).log_softmax(1)
        slopes = F.one_hot(targets[some], len(weight)) - exact.exp()
        classes = torch.cat([torch.arange(0, len(weight), 61, device=targets.device), targets[some]])
        return {
            "logprob": float((found - exact.gather(1, targets[some, None])[:, 0]).abs().max()),
            "hidden": judging.relative_error(grad_hidden[some], judging.product(slopes, weight)),
            "weight": judging.relative_error(grad_weight[classes], slopes.t()[classes] @ hidden[some].double()),
        }


def are_small(errors: dict[str, float]) -> bool:
    return all(error < _BOUNDS[name] for name, error in errors.items())


def _liger_version(device: torch.device) -> str | None:
    found = device.type == "cuda" and importlib.util.find_spec("liger_kernel")
    return importlib.metadata.version("liger_kernel") if found else None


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
    hidden, weight, targets = batch
    main_grad, halved = torch.zeros_like(weight, dtype=torch.float32), targets.clone()
    halved[torch.rand_like(targets, dtype=torch.float32) < 0.5] = -100
    a, b = (torch.randn(shape, device=weight.device) / 64 for shape in ((16, weight.shape[1]), (len(weight), 16)))
    lora, frozen = hw.LoRA(a.requires_grad_(), b.requires_grad_()), batch._replace(weight=weight.detach())
    fp16 = Batch(hidden.detach().half().requires_grad_(), weight.detach().half().requires_grad_(), targets)
    loss = hw.cross_entropy
    return {
        "plain": (loss, batch),
        "with entropy": (lambda *args: torch.add(*loss(*args, return_entropy=True)).sum(), batch),
        "soft cap": (functools.partial(loss, softcap=30.0), batch),
        "half the tokens ignored": (loss, batch._replace(targets=halved)),
        "into main_grad": (functools.partial(loss, main_grad=main_grad), batch),
        "frozen weight, LoRA of rank 16": (functools.partial(loss, lora=lora), frozen),
        "FP16": (loss, fp16),
    }


def _race(losses: dict[str, tuple[Loss, Batch]], device: torch.device) -> dict[str, dict[str, Any]]:
    steps = {name: stepper(*both) for name, both in losses.items()}
    forward = timing.sustained_microseconds({name: scorer(*both) for name, both in losses.items()}, device)
    whole = timing.sustained_microseconds(steps, device)
    return {
        name: {"forward": forward[name], "step": whole[name], "peak_bytes": meters.peak_bytes(step, device)}
        for name, step in steps.items()
    }


def _measure(shape: tuple[int, ...], device: torch.device, limits: dict[str, float], varied: bool) -> dict[str, Any]:
    tokens, vocabulary, features = shape
    batch = make_batch(tokens, vocabulary, features, device)
    with hw.trace() as calls:
        errors = {OURS: errors_of(batch, True), KEEPING: errors_of(batch, False)}
    losses: dict[str, Loss] = {OURS: hw.cross_entropy, KEEPING: functools.partial(hw.cross_entropy, recompute=False)}
    losses |= _peers(device)
    ways = _race({name: (loss, batch) for name, loss in losses.items()}, device)
    bare = {OURS: scorer(hw.logprobs, batch)}
    if vendor := peers.available(device, torch.bfloat16).get(peers.VENDOR):
        bare[GEMM] = scorer(lambda x, w, y: vendor(x, w), batch)
    cast = stepper(lambda x, w, y: F.cross_entropy(F.linear(x.float(), w.float()), y), batch)
    many = make_batch(10 * tokens, 1, features, device)._replace(weight=batch.weight, targets=batch.targets.repeat(10))
    slow = {peers.CAST: cast, "halfwide, ten times the tokens": stepper(hw.cross_entropy, many)}
    for name, step in slow.items():
        ways[name] = {"peak_bytes": meters.peak_bytes(step, device), "step": timing.once_microseconds(step, device)}
    return {
        "shape": list(shape),
        "route": calls[0].route,
        "config": calls[0].config and str(calls[0].config),
        "errors": errors,
        "right": all(map(are_small, errors.values())),
        "product_floor_microseconds": meters.floor_microseconds(limits, 0, 2 * tokens * vocabulary * features),
        "gradient_bytes": batch.hidden.nbytes + batch.weight.nbytes,
        "gradient_bytes_at_ten_times": many.hidden.nbytes + batch.weight.nbytes,
        "forward_microseconds": timing.sustained_microseconds(bare, device),
        "ways": ways,
        "variants": _race(_variants(batch), device) if varied else {},
    }


def _host_times(device: torch.device) -> list[dict[str, Any]]:
    batch, losses = make_batch(*_HOST_SHAPE, device), {OURS: hw.cross_entropy, EAGER: narrow_loss}
    rows = []
    for call, make in (("forward", scorer), ("with backward", stepper)):
        rivals = {name: make(loss, batch) for name, loss in losses.items()}
        rows.append({"call": call, "microseconds": timing.host_microseconds(rivals, device, repeats=10)})
    return rows


def run(device: torch.device, small: bool, limits: dict[str, float], skipped: list[str]) -> dict[str, Any]:
    """The report's "logprobs" section. Workloads that don't fit in the device's memory are added to `skipped`."""
    rows: list[dict[str, Any]] = []
    for name, shape in output.progress(list(WORKLOADS.items()), "Log-probs"):
        own = (32, shape[1] // 256, shape[2] // 32) if small or device.type != "cuda" else shape
        with output.unless_out_of_memory(name, skipped):
            rows.append({"workload": name, **_measure(own, device, limits, varied=not rows)})
    return {"liger": _liger_version(device), "rows": rows, "host": _host_times(device) if device.type == "cuda" else []}


def _print_ways(title: str, ways: dict[str, dict[str, Any]]) -> None:
    output.print_table(
        title,
        ["", "forward", "with backward", "peak memory"],
        [
            (
                name,
                *(output.microseconds(way.get(part)) for part in ("forward", "step")),
                output.mebibytes(way["peak_bytes"]),
            )
            for name, way in ways.items()
        ],
    )


def print_report(logprobs: dict[str, Any]) -> None:
    for row in logprobs["rows"]:
        verdict = f"largest log-prob error {row['errors'][OURS]['logprob']:.1e}" if row["right"] else "WRONG"
        title = f"Loss of {row['workload']}, {'x'.join(map(str, row['shape']))}, on {row['route']}: {verdict}"
        _print_ways(title, row["ways"])
        if GEMM in (times := row["forward_microseconds"]):
            ours, bare = (output.microseconds(times[name]) for name in (OURS, GEMM))
            output.console.print(
                f"Forward: {ours} beside {bare} for {GEMM}, {times[GEMM] / times[OURS]:.2f}x its speed\n"
            )
        if row["variants"]:
            _print_ways(f"halfwide on {row['workload']}, with other arguments", row["variants"])
    if logprobs["host"]:
        times = [(row["call"], *map(output.microseconds, row["microseconds"].values())) for row in logprobs["host"]]
        output.print_table("Host time of a loss", ["", OURS, EAGER], times)
