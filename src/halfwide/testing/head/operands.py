"""One call of a differentiable op of the head, and its tensors, each between guard zones."""

from dataclasses import MISSING, dataclass, fields
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import halfwide as hw
from halfwide.head.problem import DEFAULT_SCRATCH, PADDING
from halfwide.testing.gemm.cases import Layout, randomise
from halfwide.testing.grouped.operands import Allocator

IGNORE = -100
LORA_SCALING = 0.75
SPREAD = 2.0  # the logits' deviation: a few entries hold much of the mass, as in a trained model


@dataclass(frozen=True)
class LogprobCase:
    function: Literal["logprobs", "cross_entropy", "token_statistics", "logprobs_at", "top_logprobs"]
    tokens: int
    vocabulary: int
    features: int
    dtype: torch.dtype = torch.bfloat16
    outputs: tuple[str, ...] = ()  # the optional ones; only `token_statistics` has more than "entropy"
    listed: int = 0  # ids for each token, in `logprobs_at` and `top_logprobs`
    support: int = 0  # ids for each token, with repeats and padding among them
    reduction: Literal["mean", "sum", "none"] = "mean"
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    scale: float = 1.0
    softcap: float | None = None
    temperature: float | Literal["each", "0-d"] = 1.0
    bias: torch.dtype | None = None
    banned: bool = False  # the bias is -inf here and there, and over the first 256 entries
    ignored: Literal["scattered", "runs", "all"] | None = None  # all else that these tokens are given is NaN
    frozen: tuple[str, ...] = ()
    rank: int = 0  # of a LoRA
    fp32_lora: bool = True
    dropout: bool = False  # the LoRA has an input of its own
    main_grad: bool = False
    recompute: bool | None = True  # None leaves the schedule to `scratch`
    batch_invariant: bool = False
    offset: float = 0.0  # added to the logits of even tokens, and taken from those of odd ones
    confident: bool = False  # targets have probabilities from about a half to 1 - 1e-9
    upstream: float = 1.0  # the size of the outputs' gradients
    padding: int = 0  # rows of NaN past the vocabulary
    hidden: Layout = "rows"
    weight: Layout = "rows"
    int32: bool = False  # the targets
    scratch: int = DEFAULT_SCRATCH  # bytes; few of them make several blocks of tokens and chunks of vocabulary

    def __str__(self) -> str:
        return name_of(self.function, self)


def name_of(function: str, case: Any) -> str:
    """A case's sizes, and its fields that are not as by default."""
    defaults = {field.name: field.default for field in fields(case) if field.default is not MISSING}
    changed = [f"{name}={value}" for name, usual in defaults.items() if (value := getattr(case, name)) != usual]
    words = [function, f"{case.tokens}x{case.vocabulary}x{case.features}", *changed]
    return " ".join(word.replace(" ", "") for word in words).replace("torch.", "").replace("'", "")


class Operands(NamedTuple):
    inputs: dict[str, Tensor]  # what can have a gradient: hidden, weight, and perhaps bias, a, b and input
    targets: Tensor
    temperature: Tensor | float
    upstream: dict[str, Tensor]  # each output's gradient
    main_grad: Tensor | None
    buffers: list[Tensor]  # the inputs and main_grad, with their guard zones
    ids: Tensor | None = None  # [tokens, listed]
    support: Tensor | None = None


def _ignored(case: LogprobCase, device: torch.device | str) -> Tensor:
    token = torch.arange(case.tokens, device=device)
    if case.ignored == "scattered":
        return token * token % 7 < 2
    if case.ignored == "runs":  # a prompt, and padding at the end
        return (token < case.tokens * 0.45) | (token >= case.tokens - 3)
    return torch.full_like(token, case.ignored == "all", dtype=torch.bool)


def _targets(case: LogprobCase, allowed: Tensor, generator: torch.Generator) -> Tensor:
    """Spread evenly from the first entry to the last, so that every tile has some, and shuffled."""
    places = torch.linspace(len(allowed) - 1, 0, case.tokens, dtype=torch.float64, device=allowed.device)
    return allowed[places.round().long()][torch.randperm(case.tokens, generator=generator, device=allowed.device)]


def _output_names(case: LogprobCase) -> tuple[str, ...]:
    always = {"logprobs": ("logprob",), "cross_entropy": ("loss",), "token_statistics": ("logprob", "logsumexp")}
    return *always.get(case.function, ("logprob",)), *case.outputs


def _id_lists(count: int, allowed: Tensor, targets: Tensor, generator: torch.Generator) -> Tensor:
    """[tokens, count], from each token's row of `allowed`. Some repeat, some are padding, and one is the target."""
    tokens, device = len(targets), targets.device
    ids = allowed.gather(1, torch.randint(allowed.shape[1], (tokens, count), generator=generator, device=device))
    kind = torch.randint(6, (tokens, count), generator=generator, device=device)
    ids = torch.where(
        kind == 0, PADDING, torch.where(kind == 1, ids[:, :1], torch.where(kind == 2, targets[:, None], ids))
    )
    return ids.scatter_(1, torch.arange(tokens, device=device)[:, None] % count, targets[:, None])


def make(case: LogprobCase, device: torch.device | str, seed: int = 0) -> Operands:
    new, generator = Allocator(device), torch.Generator(device).manual_seed(seed)
    tokens, rows, features = case.tokens, case.vocabulary + case.padding, case.features

    def random(rows: int, columns: int, deviation: float, dtype: torch.dtype, layout: Layout = "rows") -> Tensor:
        return randomise(new.matrix(rows, columns, layout, dtype), deviation, generator)

    hidden = random(tokens, features, 1.0, case.dtype, case.hidden)
    weight = random(rows, features, SPREAD * features**-0.5, case.dtype, case.weight)
    inputs = {"hidden": hidden, "weight": weight}
    entry = torch.arange(case.vocabulary, device=device)
    banned = ((entry < 256) | (entry % 5 == 2)) & case.banned
    targets = _targets(case, entry[~banned], generator)
    if case.bias:
        inputs["bias"] = random(1, rows, 1.0, case.bias)[0]
        inputs["bias"][entry[banned]] = -torch.inf
    if case.rank:
        dtype = torch.float32 if case.fp32_lora else case.dtype
        inputs["a"] = random(case.rank, features, features**-0.5, dtype)
        inputs["b"] = random(rows, case.rank, case.rank**-0.5, dtype)
        if case.dropout:
            inputs["input"] = random(tokens, features, 1.0, case.dtype)
    if case.confident:
        hidden += weight[targets] * torch.linspace(2, 8, tokens, device=device)[:, None]
    if case.offset:
        weight[:, 0], hidden[0::2, 0], hidden[1::2, 0] = 8, case.offset / 8, -case.offset / 8

    ignored = _ignored(case, device)
    upstream = {name: random(1, tokens, case.upstream, torch.float32)[0] for name in _output_names(case)}
    index_type, allowed, ids, support = torch.int32 if case.int32 else torch.int64, entry[~banned], None, None
    if case.support:
        allowed = _id_lists(case.support, allowed.expand(tokens, -1), targets, generator)
        support = allowed.masked_fill(ignored[:, None], case.vocabulary).to(index_type)  # which nothing may read
    if case.listed:
        upstream["logprob"] = random(tokens, case.listed, case.upstream, torch.float32)
    if case.function == "logprobs_at":
        ids = _id_lists(case.listed, allowed.expand(tokens, -1), targets, generator).to(index_type)
        upstream["logprob"][ids.masked_fill_(ignored[:, None], PADDING) == PADDING] = torch.nan
    each = 0.5 + torch.rand(tokens, generator=generator, device=device)
    for tensor in (hidden, inputs.get("input", hidden), each, *upstream.values()):
        tensor[ignored] = torch.nan
    for name in {"weight", "bias", "b"} & set(inputs):
        inputs[name][case.vocabulary :] = torch.nan
    if "loss" in upstream and case.reduction != "none":
        upstream["loss"] = torch.full((), 1.5 * case.upstream, device=device)

    temperatures = {"each": each, "0-d": torch.full((), 0.8, device=device)}
    return Operands(
        {name: tensor.detach().requires_grad_(name not in case.frozen) for name, tensor in inputs.items()},
        targets.masked_fill(ignored, IGNORE).to(index_type),
        temperatures[case.temperature] if isinstance(case.temperature, str) else case.temperature,
        upstream,
        random(rows, features, case.upstream / 64, torch.float32) if case.main_grad else None,
        new.buffers,
        ids,
        support,
    )


def forward(case: LogprobCase, operands: Operands, **more: Any) -> dict[str, Tensor]:
    """The call's outputs by name."""
    given = operands.inputs
    third = {"logprobs_at": operands.ids, "top_logprobs": case.listed}.get(case.function, operands.targets)
    arguments: Any = given["hidden"], given["weight"], third, given.get("bias")
    keywords: dict[str, Any] = {
        "scale": case.scale,
        "softcap": case.softcap,
        "temperature": operands.temperature,
        "batch_invariant": case.batch_invariant,
        "max_scratch": case.scratch,
        "lora": hw.LoRA(given["a"], given["b"], LORA_SCALING, given.get("input")) if case.rank else None,
        "main_grad": operands.main_grad,
        "vocab_size": case.vocabulary if case.padding else None,
        **({} if case.listed else {"recompute": case.recompute}),
        **({"support": operands.support} if case.support else {}),
        **more,
    }
    if case.function == "logprobs_at":
        return {"logprob": hw.logprobs_at(*arguments, **keywords)}
    if case.function == "top_logprobs":
        return dict(zip(("logprob", "ids"), hw.top_logprobs(*arguments, **keywords), strict=True))
    if case.function == "token_statistics":
        statistics = hw.token_statistics(*arguments, outputs=case.outputs, **keywords)
        return {name: value for name, value in zip(statistics._fields, statistics, strict=True) if value is not None}
    if case.function == "cross_entropy":
        keywords |= {"reduction": case.reduction, "label_smoothing": case.label_smoothing, "z_loss": case.z_loss}
    result = getattr(hw, case.function)(*arguments, return_entropy=bool(case.outputs), **keywords)
    return dict(zip(_output_names(case), result if case.outputs else [result], strict=True))


def run(case: LogprobCase, operands: Operands, **more: Any) -> dict[str, Tensor]:
    """Both passes. Returns the outputs by name, and each gradient that arrived as "grad_" and its input's name."""
    for tensor in operands.inputs.values():
        tensor.grad = None
    outputs = forward(case, operands, **more)
    if any(tensor.requires_grad for tensor in operands.inputs.values()):
        torch.autograd.backward([outputs[name] for name in operands.upstream], list(operands.upstream.values()))
    gradients = {f"grad_{name}": tensor.grad for name, tensor in operands.inputs.items() if tensor.grad is not None}
    main_grad = {} if operands.main_grad is None else {"main_grad": operands.main_grad}
    return {name: tensor.detach() for name, tensor in (outputs | gradients | main_grad).items()}
