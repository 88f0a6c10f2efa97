"""What the head's public functions share: from their arguments to the operands and the request of a pass."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfwide.dispatch.arguments import as_float, as_integer, check_tensors
from halfwide.dispatch.library import outside_graph
from halfwide.dispatch.options import active
from halfwide.gemm.dtensor import is_dtensor
from halfwide.head import arguments, dtensor, repeats, schedule, sharding
from halfwide.head.autograd import MainGrad, evaluate
from halfwide.head.lora import LoRA, project_down
from halfwide.head.problem import MIN_CAP_TO_SAVE, Operands, Request, Wanted
from halfwide.head.sharding import Shards
from halfwide.tiling.autocast import autocast


class Keywords(NamedTuple):
    """As the caller gave them. `logprobs` describes each."""

    scale: float
    softcap: float | None
    temperature: float | Tensor
    batch_invariant: bool
    max_scratch: int
    lora: LoRA | None
    main_grad: Tensor | bool | None
    vocab_size: int | None
    group: Any
    shard_sizes: Sequence[int] | None
    reduce_hidden_grad: bool | None


class Loss(NamedTuple):
    """The fields of a Request that `losses` reads."""

    reduction: str = ""
    label_smoothing: float = 0.0
    z_loss: float = 0.0


class Head(NamedTuple):
    """A call's checked arguments, after autocast."""

    hidden: Tensor  # [..., features]
    weight: Tensor
    bias: Tensor | None
    lora: LoRA | None
    into: MainGrad | None
    scale: float
    softcap: float | None
    max_scratch: int
    keywords: Keywords


class Prepared(NamedTuple):
    operands: Operands
    request: Request
    shards: Shards | None


def _check_shards(hidden: Tensor, weight: Any, bias: Tensor | None, keywords: Keywords) -> Head:
    """For a DTensor weight."""
    dtensor.check_no_group(keywords.group, keywords.shard_sizes)
    local = dtensor.localize(hidden, weight, bias, keywords.reduce_hidden_grad)
    lora: Any = keywords.lora
    main_grad: Any = keywords.main_grad
    if main_grad is True:
        raise ValueError("main_grad=True needs a plain weight; for a DTensor, pass the FP32 buffer itself")
    if is_dtensor(main_grad):
        if (main_grad.device_mesh, main_grad.placements) != (weight.device_mesh, weight.placements):
            raise ValueError(f"main_grad must be placed as weight is, {weight.placements}, got {main_grad.placements}")
        main_grad = main_grad.to_local()
    keywords = keywords._replace(
        lora=None if lora is None else dtensor.localize_lora(arguments.as_lora_record(lora), weight),
        main_grad=main_grad,
        group=local.group,
        shard_sizes=local.shard_sizes,
        reduce_hidden_grad=local.reduce_hidden_grad,
    )
    return check(local.hidden, local.weight, local.bias, keywords)


def check(hidden: Tensor, weight: Tensor, bias: Tensor | None, keywords: Keywords) -> Head:
    check_tensors(("hidden", "weight"), hidden, weight, bias)
    if is_dtensor(weight):
        return _check_shards(hidden, weight, bias, keywords)
    parameter, main_grad = weight, keywords.main_grad
    has_main_grad = main_grad is not None and main_grad is not False
    if has_main_grad and torch.compiler.is_compiling():
        weight = weight.detach()  # or a compiled cast's backward pass would give the weight a gradient of zeros
    hidden, weight = autocast(hidden, weight)
    arguments.check_head(hidden, weight, bias)
    return Head(
        hidden=hidden,
        weight=weight,
        bias=bias,
        lora=None if keywords.lora is None else arguments.as_lora(keywords.lora, hidden, weight),
        into=MainGrad(parameter, arguments.as_buffer(main_grad, parameter)) if has_main_grad else None,
        scale=as_float("scale", keywords.scale),
        softcap=arguments.as_softcap(keywords.softcap),
        max_scratch=as_integer("max_scratch", keywords.max_scratch, least=1),
        keywords=keywords,
    )


def _trained(operands: Operands, into: MainGrad | None) -> str:
    if not torch.is_grad_enabled():
        return ""
    pairs = zip(Wanted._fields, operands, strict=False)
    names = [name for name, tensor in pairs if tensor is not None and tensor.requires_grad]
    return " ".join(names if into is None else [name for name in names if name != "weight"] + ["main_grad"])


def prepare(head: Head, targets: Tensor, ignore_index: int, names: Sequence[str] = (), **fields: Any) -> Prepared:
    """`targets` is a vector, `names` are the optional statistics, and `fields` are more of the request's."""
    hidden, weight, lora, keywords = head.hidden, head.weight, head.lora, head.keywords
    group, reduce, is_invariant = keywords.group, keywords.reduce_hidden_grad, bool(keywords.batch_invariant)
    vocab_start, classes, counts = sharding.place(weight, group, keywords.shard_sizes, keywords.vocab_size)
    if hidden.dim() != 2:
        hidden = hidden.reshape(targets.shape[0], weight.shape[1])
    lora_xa = None
    if lora is not None:
        lora_xa = project_down(lora, hidden, targets != ignore_index, is_invariant, group, reduce)
    if group is not None:
        hidden = sharding.replicate(hidden, group, reduce)
    operands = Operands(hidden, weight, head.bias, lora_xa, None if lora is None else lora.b, targets)
    request = Request(
        options_key=active.key,
        scale=head.scale,
        softcap=head.softcap,
        ignore_index=ignore_index,
        vocab_start=vocab_start,
        classes=classes,
        vocab_size=sum(counts),
        entropy="entropy" in names,
        mean_logprob="mean_logprob" in names,
        log_collision="log_collision" in names,
        batch_invariant=is_invariant,
        max_scratch=head.max_scratch,
        trained=_trained(operands, head.into),
        **fields,
    )
    return Prepared(operands, request, None if group is None else Shards(group, counts))


def _can_save_exp(softcap: float | None, temperature: float | Tensor, mean_logprob: bool) -> bool:
    """Whether kept exponentials are enough for backward, which reads the soft cap's derivative back from them.

    That is off by 2 * temperature / softcap times their rounding. The mean needs it even where they are zero.
    """
    if softcap is None:
        return True
    return not (mean_logprob or isinstance(temperature, Tensor)) and softcap >= MIN_CAP_TO_SAVE * temperature


def _on_fastest_schedule(
    prepared: Prepared, temperatures: Tensor, into: MainGrad | None, recompute: bool | None
) -> Sequence[Tensor]:
    operands, request, shards = prepared
    request = schedule.choose(operands, request, recompute, is_sharded=shards is not None)
    return evaluate(operands, request, temperatures, None, shards, into)


def statistics(
    head: Head,
    targets: Tensor,
    ignore_index: int,
    names: list[str],
    loss: Loss,
    recompute: bool | None,
    key: Hashable | None,
) -> Sequence[Tensor]:
    """The results of `evaluate` over the whole vocabulary, by the fastest schedule. `key` is from `repeats`."""
    temperature = head.keywords.temperature
    temperatures = arguments.as_temperatures(temperature, head.hidden)
    reduction, label_smoothing, z_loss = loss
    prepared = prepare(
        head, targets, ignore_index, names, reduction=reduction, label_smoothing=label_smoothing, z_loss=z_loss
    )
    if not _can_save_exp(head.softcap, temperature, prepared.request.mean_logprob):
        recompute = True
    if key is not None and head.into is None:
        operands, request, _ = prepared
        request = schedule.choose(operands, request, recompute, is_sharded=False)
        repeats.remember(key, operands, request, temperature)
        return evaluate(operands, request, temperatures, None, None, None)
    if head.into is None or not prepared.request.trained:
        return _on_fastest_schedule(prepared, temperatures, head.into, recompute)
    # This call leaves a compiled graph anyway. Leaving before the choice gives it eager code's schedules.
    return outside_graph(_on_fastest_schedule, prepared, temperatures, head.into, recompute)
