"""The checks on what `token_statistics` is given. Sizes may be symbolic."""

from collections.abc import Collection

import torch
from torch import Tensor

from halfwide.dispatch.arguments import as_float, as_integer, check_kind, check_tensor
from halfwide.head.api import as_positive
from halfwide.head.lora import LoRA
from halfwide.head.statistics import OPTIONAL
from halfwide.tiling.operands import HALF_TYPES, OUTPUT_TYPES, check_half

MAX_SIZE = 2**30  # of tokens and of classes: kernels count both in 32 bits


def check_local(name: str, tensor: Tensor) -> None:
    if type(tensor).__name__ == "DTensor":
        remedy = "call this inside the forward of its FSDP unit, or pass the local rows with group="
        raise TypeError(f"{name} is a DTensor, which is not gathered here; {remedy}")


def check_like(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: Collection[torch.dtype], hidden: Tensor
) -> None:
    check_tensor(name, tensor)
    check_local(name, tensor)
    if tensor.dtype not in dtypes:
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
        raise TypeError(f"{name} must be {names}, got {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.device != hidden.device:
        raise ValueError(f"{name} is on {tensor.device}, but hidden is on {hidden.device}")


def check_head(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None) -> None:
    if hidden.dim() == 0 or weight.dim() != 2:
        got = f"{tuple(hidden.shape)} and {tuple(weight.shape)}"
        raise ValueError(f"hidden and weight must have shapes [..., features] and [vocabulary, features], got {got}")
    check_half("hidden", hidden)
    check_half("weight", weight)
    if hidden.dtype != weight.dtype:
        raise TypeError(f"hidden and weight must have the same dtype, got {hidden.dtype} and {weight.dtype}")
    if hidden.shape[-1] != weight.shape[1]:
        takes = f"weight of shape {tuple(weight.shape)} takes {weight.shape[1]}"
        raise ValueError(f"hidden has {hidden.shape[-1]} features, but {takes}")
    check_local("hidden", hidden)
    check_like("weight", weight, weight.shape, HALF_TYPES, hidden)
    check_like("targets", targets, hidden.shape[:-1], (torch.int64, torch.int32), hidden)
    if bias is not None:
        check_like("bias", bias, weight.shape[:1], OUTPUT_TYPES, hidden)
    if targets.numel() > MAX_SIZE:
        raise ValueError(f"a call takes at most {MAX_SIZE} tokens, got {targets.numel()}")


def as_comparable(targets: Tensor, ignore_index: int) -> Tensor:
    """torch would cut `ignore_index` to 32 bits, to compare it with int32 targets."""
    return targets if -(2**31) <= ignore_index < 2**31 else targets.long()


def as_temperatures(temperature: float | Tensor, targets: Tensor) -> Tensor:
    if not isinstance(temperature, Tensor):
        value = as_positive("temperature", temperature)
        return torch.full((targets.numel(),), value, dtype=torch.float32, device=targets.device)
    shape = targets.shape if temperature.dim() else ()
    check_like("temperature", temperature, shape, (*OUTPUT_TYPES, torch.float64), targets)
    if temperature.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature gets no gradient, but it requires one; detach it")
    return temperature.float().expand(targets.shape).reshape(-1)


def as_lora(lora: LoRA, hidden: Tensor, weight: Tensor) -> LoRA:
    if not isinstance(lora, tuple | list) or not 2 <= len(lora) <= 4:
        raise TypeError(f"lora must be a halfwide.LoRA or a tuple (a, b, scaling), got {type(lora).__name__}")
    a, b, scaling, own_input = LoRA(*lora)
    check_tensor("lora.a", a)
    if a.dim() != 2 or not a.shape[0]:
        raise ValueError(f"lora.a must have shape [rank, features] with a rank of 1 or more, got {tuple(a.shape)}")
    check_like("lora.a", a, (a.shape[0], weight.shape[1]), OUTPUT_TYPES, hidden)
    check_like("lora.b", b, (weight.shape[0], a.shape[0]), OUTPUT_TYPES, hidden)
    if own_input is not None:
        check_like("lora.input", own_input, hidden.shape, OUTPUT_TYPES, hidden)
    return LoRA(a, b, as_float("lora.scaling", scaling), own_input)


def as_outputs(outputs: Collection[str]) -> tuple[str, ...]:
    check_kind("outputs", outputs, Collection, "a list of names")
    always = ("logprob", "logsumexp", "is_top")
    if isinstance(outputs, str) or any(name not in (*always, *OPTIONAL) for name in outputs):
        raise ValueError(f"outputs must list some of {', '.join(OPTIONAL)}, got {outputs!r}")
    return tuple([name for name in OPTIONAL if name in outputs])


def real_rows(sizes: tuple[int, ...], vocab_size: int | None) -> tuple[int, ...]:
    """How many of each rank's rows lie within the vocabulary."""
    rows = sizes[0] if len(sizes) == 1 else sum(sizes)
    if not 0 < rows <= MAX_SIZE:
        raise ValueError(f"the vocabulary must have 1 to {MAX_SIZE} rows of weight, got {rows}")
    if vocab_size is None:
        return sizes
    vocab_size = as_integer("vocab_size", vocab_size)
    if not 0 < vocab_size <= rows:
        raise ValueError(f"vocab_size must be between 1 and the {rows} rows of weight, got {vocab_size}")
    return tuple([max(0, min(size, vocab_size - sum(sizes[:rank]))) for rank, size in enumerate(sizes)])
