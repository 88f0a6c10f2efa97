"""`logprobs`, `cross_entropy` and `token_statistics`: what follows from FP32 logits, without storing them."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfwide.dispatch.arguments import as_float, as_integer, check_tensor, check_tensors
from halfwide.dispatch.library import outside_graph
from halfwide.dispatch.options import active
from halfwide.head import arguments, sharding
from halfwide.head.api import as_softcap
from halfwide.head.autograd import Destination, Job, Statistics, check_main_grad, evaluate, with_main_grad
from halfwide.head.lora import LoRA, down
from halfwide.head.problem import KEPT_CAP, Operands, Request
from halfwide.head.statistics import OPTIONAL, TokenStatistics
from halfwide.tiling.autocast import autocast


def _destination(main_grad: Tensor | bool | None, weight: Tensor) -> Destination | None:
    if main_grad is None or main_grad is False:
        return None
    if main_grad is not True:
        check_tensor("main_grad", main_grad)
        check_main_grad(main_grad, weight)
    if torch.is_grad_enabled() and not weight.requires_grad:
        raise ValueError("main_grad is given, but weight does not require a gradient")
    return Destination(weight, None if main_grad is True else main_grad)


def _can_keep(softcap: float | None, temperature: float | Tensor, mean_logprob: bool) -> bool:
    """Whether the kept exponentials are enough for backward, which reads the soft cap's slope back from them.

    That slope is off by 2 * temperature / softcap times their rounding. The mean needs it even where they are zero.
    """
    if softcap is None:
        return True
    return not (mean_logprob or isinstance(temperature, Tensor)) and softcap >= KEPT_CAP * temperature


def _low_rank(
    lora: LoRA, hidden: Tensor, counted: Tensor, batch_invariant: bool, group: Any, reduce_hidden_grad: bool | None
) -> Tensor:
    """The LoRA's input through its first factor. Where the host sums that input's gradient, only a's is summed here."""
    source = hidden if lora.input is None else lora.input.reshape(hidden.shape).to(hidden.dtype)
    reduces = group is not None and sharding.reduces(source, group, reduce_hidden_grad)
    a = lora.a if group is None or reduces else sharding.share(lora.a, group, True)
    low = down(source, a, counted, batch_invariant, active.key) * lora.scaling
    return sharding.share(low, group, True) if reduces else low


def _evaluate(operands: Operands, temperatures: Tensor, job: Job, destination: Destination | None) -> Any:
    tensors = operands if destination is None else (*operands, destination.weight)
    if not (torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)):
        if job.request.keeps:
            job = job._replace(request=job.request._replace(keeps=False))
        return evaluate(operands, temperatures, job)[0]
    if destination is not None:  # a graph can't fetch a buffer during backward
        return outside_graph(with_main_grad, operands, temperatures, job, destination)
    return Statistics.apply(*operands, temperatures, job, None, None)


def token_statistics(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    outputs: Collection[str] = (),
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    group: Any = None,
    batch_invariant: bool = False,
    recompute: bool = True,
    lora: LoRA | None = None,
    main_grad: Tensor | bool | None = None,
    vocab_size: int | None = None,
    shard_sizes: Sequence[int] | None = None,
    reduce_hidden_grad: bool | None = None,
) -> TokenStatistics:
    """Return statistics of each token's distribution. `outputs` names the optional ones. See `logprobs`."""
    check_tensors(("hidden", "weight"), hidden, weight, bias)
    parameter = weight
    if torch.compiler.is_compiling() and main_grad is not None and main_grad is not False:
        weight = weight.detach()  # or a compiled cast's backward pass would give the weight a gradient of zeros
    hidden, weight = autocast(hidden, weight)
    arguments.check_head(hidden, weight, targets, bias)
    asked, temperatures = arguments.as_outputs(outputs), arguments.as_temperatures(temperature, targets)
    scale, softcap = as_float("scale", scale), as_softcap(softcap)
    lora = None if lora is None else arguments.as_lora(lora, hidden, weight)
    ignore_index = as_integer("ignore_index", ignore_index)
    targets = arguments.as_comparable(targets, ignore_index)
    destination = _destination(main_grad, parameter)
    shard_sizes = sharding.as_shard_sizes(shard_sizes, group)
    sizes = sharding.sizes_of(weight.shape[0], hidden.device, group, shard_sizes)
    counts, rank = arguments.real_rows(sizes, vocab_size), 0 if group is None else dist.get_rank(group)

    shape, hidden, targets = targets.shape, hidden.reshape(targets.numel(), weight.shape[1]), targets.reshape(-1)
    low = None
    if lora is not None:
        low = _low_rank(lora, hidden, targets != ignore_index, bool(batch_invariant), group, reduce_hidden_grad)
    if group is not None:
        hidden = sharding.share(hidden, group, reduce_hidden_grad)
    entropy, mean_logprob, log_collision = (name in asked for name in OPTIONAL)
    keeps = not recompute and _can_keep(softcap, temperature, mean_logprob)
    place = (0, counts[0], counts[0]) if group is None else (sum(sizes[:rank]), counts[rank], sum(counts))
    flags = entropy, mean_logprob, log_collision, bool(batch_invariant), keeps
    job = Job(Request(active.key, scale, softcap, ignore_index, *place, *flags), group, counts)
    operands = Operands(hidden, weight, bias, low, None if lora is None else lora.b, targets)
    found = [values.view(shape) for values in _evaluate(operands, temperatures, job, destination)]
    return TokenStatistics(*found[:3], **dict(zip(asked, found[3:], strict=True)))


def logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
    group: Any = None,
    batch_invariant: bool = False,
    recompute: bool = True,
    lora: LoRA | None = None,
    main_grad: Tensor | bool | None = None,
    vocab_size: int | None = None,
    shard_sizes: Sequence[int] | None = None,
    reduce_hidden_grad: bool | None = None,
) -> Any:
    """Return `log_softmax(z)[target]` for each token in FP32, and with `return_entropy` the entropy too.

    Here `z = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap) / temperature`, which is never stored.

    hidden, weight: [..., features] and [vocabulary, features], both float16 or both bfloat16.
    targets: [...]. A token whose target is `ignore_index` gives 0, has no gradient, and costs the kernels no work.
    temperature: a number, or one for each token.
    group, shard_sizes, reduce_hidden_grad: as for `logits`. Only a few numbers for each token are exchanged.
    batch_invariant: give a token the same bits in any batch, with or without gradients.
    recompute: when False, keep 2 bytes for each logit, and spare the backward pass one of its three products.
    lora: a low-rank adapter on the head.
    main_grad: an FP32 tensor that the weight's gradient is added to, or True for `weight.main_grad`.
    vocab_size: rows from here on are padding.
    """
    found = token_statistics(
        hidden,
        weight,
        targets,
        bias,
        outputs=("entropy",) if return_entropy else (),
        scale=scale,
        softcap=softcap,
        temperature=temperature,
        ignore_index=ignore_index,
        group=group,
        batch_invariant=batch_invariant,
        recompute=recompute,
        lora=lora,
        main_grad=main_grad,
        vocab_size=vocab_size,
        shard_sizes=shard_sizes,
        reduce_hidden_grad=reduce_hidden_grad,
    )
    return (found.logprob, found.entropy) if return_entropy else found.logprob


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    ignore_index: int = -100,
    return_entropy: bool = False,
    group: Any = None,
    batch_invariant: bool = False,
    recompute: bool = True,
    lora: LoRA | None = None,
    main_grad: Tensor | bool | None = None,
    vocab_size: int | None = None,
    shard_sizes: Sequence[int] | None = None,
    reduce_hidden_grad: bool | None = None,
) -> Any:
    """Return the FP32 loss, and with `return_entropy` each token's entropy too. See `logprobs`.

    reduction: "none", "sum", or "mean" over the tokens that are not ignored, which is 0 if all are.
    label_smoothing: as in torch.
    z_loss: adds `z_loss * logsumexp(z) ** 2` for each token.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
    label_smoothing, z_loss = as_float("label_smoothing", label_smoothing), as_float("z_loss", z_loss)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, got {z_loss}")
    found = token_statistics(
        hidden,
        weight,
        targets,
        bias,
        outputs=["entropy"] * bool(return_entropy) + ["mean_logprob"] * (label_smoothing > 0),
        scale=scale,
        softcap=softcap,
        temperature=temperature,
        ignore_index=ignore_index,
        group=group,
        batch_invariant=batch_invariant,
        recompute=recompute,
        lora=lora,
        main_grad=main_grad,
        vocab_size=vocab_size,
        shard_sizes=shard_sizes,
        reduce_hidden_grad=reduce_hidden_grad,
    )
    loss = -found.logprob
    if found.mean_logprob is not None:
        loss = (1 - label_smoothing) * loss - label_smoothing * found.mean_logprob
    if z_loss:
        loss = loss + z_loss * found.logsumexp.square()
    if reduction != "none":
        loss = loss.sum()
    if reduction == "mean":
        loss = loss / (arguments.as_comparable(targets, ignore_index) != ignore_index).sum().clamp(min=1)
    return (loss, found.entropy) if return_entropy else loss
