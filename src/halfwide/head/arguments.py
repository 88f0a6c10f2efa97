"""The checks on what the head's functions are given. Sizes may be symbolic."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from halfwide import _compat
from halfwide.dispatch import assertions
from halfwide.dispatch.aliasing import check_no_alias
from halfwide.dispatch.arguments import as_float, check_kind, check_tensor
from halfwide.dispatch.library import computes
from halfwide.dispatch.records import type_name
from halfwide.gemm.dtensor import is_dtensor
from halfwide.head.lora import LoRA
from halfwide.head.problem import MAX_SIZE, Operands, Request
from halfwide.head.statistics import FP32_MAX, OPTIONAL, TokenStatistics
from halfwide.tiling.main_grad import check_main_grad
from halfwide.tiling.operands import HALF_TYPES, OUTPUT_TYPES, check_half

INDEX_TYPES = torch.int64, torch.int32
REAL_TYPES = *OUTPUT_TYPES, torch.float64


def _as_positive(name: str, value: float, otherwise: str = "") -> float:
    value = as_float(name, value)
    if not 0 < value <= FP32_MAX:
        raise ValueError(f"{name} must be positive and finite{otherwise}, got {value}")
    return value


def as_softcap(softcap: float | None) -> float | None:
    return None if softcap is None else _as_positive("softcap", softcap, ", or None")


def _check_local(name: str, tensor: Tensor) -> None:
    if is_dtensor(tensor):
        rule = "only hidden, bias, lora and main_grad may be, and only if weight is"
        raise TypeError(f"{name} is a DTensor, but {rule}; pass {name}.full_tensor()")


def _check_like(name: str, tensor: Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype], hidden: Tensor) -> None:
    check_tensor(name, tensor)
    _check_local(name, tensor)
    if tensor.dtype not in dtypes:
        names = " or ".join(type_name(dtype) for dtype in dtypes)
        raise TypeError(f"{name} must be {names}, got {tensor.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.device != hidden.device:
        raise ValueError(f"{name} is on {tensor.device}, but hidden is on {hidden.device}")


def check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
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
    _check_local("hidden", hidden)
    _check_like("weight", weight, weight.shape, HALF_TYPES, hidden)
    if bias is not None:
        _check_like("bias", bias, weight.shape[:1], OUTPUT_TYPES, hidden)
    if (tokens := math.prod(hidden.shape[:-1])) > MAX_SIZE:
        raise ValueError(f"a call takes at most {MAX_SIZE} tokens, got {tokens}")


def check_targets(targets: Tensor, hidden: Tensor) -> None:
    _check_like("targets", targets, hidden.shape[:-1], INDEX_TYPES, hidden)


def as_id_lists(name: str, ids: Tensor, hidden: Tensor) -> Tensor:
    """From [..., K] to [tokens, K]."""
    check_tensor(name, ids)
    if ids.dim() != hidden.dim() or not ids.shape[-1]:
        wanted = ", ".join([*map(str, hidden.shape[:-1]), "K"])
        raise ValueError(f"{name} must have shape [{wanted}] with K of 1 or more, got {list(ids.shape)}")
    _check_like(name, ids, (*hidden.shape[:-1], ids.shape[-1]), INDEX_TYPES, hidden)
    return ids.reshape(-1, ids.shape[-1])


def as_per_token(name: str, values: Tensor, dtypes: Sequence[torch.dtype], hidden: Tensor) -> Tensor:
    """A tensor with one value for each token, or one for all, as a vector."""
    _check_like(name, values, hidden.shape[:-1] if values.dim() else (), dtypes, hidden)
    return values.expand(hidden.shape[:-1]).reshape(-1)


def as_comparable(targets: Tensor, ignore_index: int) -> Tensor:
    """torch would cut `ignore_index` to 32 bits, to compare it with int32 targets."""
    return targets if -(2**31) <= ignore_index < 2**31 else targets.long()


def as_temperatures(temperature: float | Tensor, hidden: Tensor) -> Tensor:
    if not isinstance(temperature, Tensor):
        value = _as_positive("temperature", temperature)
        return torch.full((math.prod(hidden.shape[:-1]),), value, dtype=torch.float32, device=hidden.device)
    temperatures = as_per_token("temperature", temperature, REAL_TYPES, hidden)
    if temperature.requires_grad and torch.is_grad_enabled():
        raise ValueError("temperature gets no gradient, but it requires one; detach it")
    return temperatures.float()


def as_lora_record(lora: LoRA) -> LoRA:
    if not isinstance(lora, tuple | list) or not 2 <= len(lora) <= 4:
        raise TypeError(f"lora must be a halfwide.LoRA or a tuple (a, b, scaling), got {type(lora).__name__}")
    return LoRA(*lora)


def as_lora(lora: LoRA, hidden: Tensor, weight: Tensor) -> LoRA:
    a, b, scaling, own_input = as_lora_record(lora)
    check_tensor("lora.a", a)
    if a.dim() != 2 or not a.shape[0]:
        raise ValueError(f"lora.a must have shape [rank, features] with a rank of 1 or more, got {tuple(a.shape)}")
    _check_like("lora.a", a, (a.shape[0], weight.shape[1]), OUTPUT_TYPES, hidden)
    _check_like("lora.b", b, (weight.shape[0], a.shape[0]), OUTPUT_TYPES, hidden)
    if own_input is not None:
        _check_like("lora.input", own_input, hidden.shape, OUTPUT_TYPES, hidden)
    return LoRA(a, b, as_float("lora.scaling", scaling), own_input)


def as_outputs(outputs: Collection[str]) -> list[str]:
    check_kind("outputs", outputs, Collection, "a list of names")
    if isinstance(outputs, str) or any(name not in TokenStatistics._fields for name in outputs):
        raise ValueError(f"outputs must list some of {', '.join(OPTIONAL)}, got {outputs!r}")
    return [name for name in OPTIONAL if name in outputs]


def as_buffer(main_grad: Any, weight: Tensor) -> Tensor | None:
    """The tensor that `main_grad` is, or None if it is True."""
    if main_grad is not True:
        check_tensor("main_grad", main_grad)
        check_main_grad(main_grad, weight.shape, weight.device)
    if torch.is_grad_enabled() and not weight.requires_grad:
        raise ValueError("main_grad is given, but weight does not require a gradient")
    return None if main_grad is True else main_grad


def check_writable(buffer: Tensor, weight: Tensor, operands: Operands, temperatures: Tensor) -> None:
    """`weight` is the parameter, which under autocast is not the operand."""
    if buffer.is_neg():
        raise ValueError("main_grad is a lazily negated view, which can't be added to; use main_grad.resolve_neg()")
    if computes(buffer, operands.hidden):
        inputs = {"hidden": operands.hidden, "weight": weight, "bias": operands.bias, "lora.b": operands.lora_b}
        check_no_alias("main_grad", buffer, inputs | {"targets": operands.targets, "temperature": temperatures})


def value_rules(request: Request) -> tuple[str, str]:
    """What a live token's target and its temperature must be."""
    target_rule = f"targets must be in [0, {request.vocab_size}) or be ignore_index={request.ignore_index}"
    return target_rule, "temperature must be positive and finite"


def assert_on_gpu(holds: Tensor, rule: str, exp2_scales: Tensor) -> None:
    """Reading a GPU's answer would wait for it. There a breach is a device-side assertion, as in torch's own loss.

    On ROCm it is a deferred one, which spoils `exp2_scales`, and with them every result.
    """
    if assertions.DEFERRED:
        assertions.defer(holds, rule, exp2_scales)
    else:
        _compat.assert_async(holds, rule)


def require(is_valid: Tensor, values: Tensor, rule: str, exp2_scales: Tensor) -> None:
    """Refuse `values`, whose first dimension is the tokens, unless `is_valid` holds for each."""
    if not is_valid.is_cpu:
        assert_on_gpu(is_valid.all(), rule, exp2_scales)
    elif not is_valid.all():
        place = (~is_valid).nonzero()[0].tolist()
        raise ValueError(f"{rule}, got {values[tuple(place)].item()} for token {place[0]}")


def check_values(targets: Tensor, temperatures: Tensor, request: Request, exp2_scales: Tensor) -> None:
    ignored = targets == request.ignore_index
    target_rule, temperature_rule = value_rules(request)
    require(ignored | (targets.clamp(0, request.vocab_size - 1) == targets), targets, target_rule, exp2_scales)
    require(ignored | (temperatures.log().abs() < math.inf), temperatures, temperature_rule, exp2_scales)
