"""`logits`, and what follows from FP32 logits without storing them: `logprobs`, `cross_entropy`, `token_statistics`."""

import math
from collections.abc import Collection, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from halfwide.dispatch.arguments import as_float, as_integer, check_tensors
from halfwide.dispatch.options import active
from halfwide.gemm.api import project
from halfwide.gemm.problem import Request as GemmRequest
from halfwide.head import arguments, sharding
from halfwide.head.autograd import MainGrad, evaluate
from halfwide.head.lora import LoRA, project_down
from halfwide.head.problem import MIN_CAP_TO_SAVE, Operands, Request
from halfwide.head.statistics import TokenStatistics
from halfwide.tiling.autocast import autocast


def logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    group: Any = None,
    precise: bool = False,
    batch_invariant: bool = False,
    shard_sizes: Sequence[int] | None = None,
    reduce_hidden_grad: bool | None = None,
) -> Tensor:
    """Compute `softcap * tanh(scale * (hidden @ weight.T + bias) / softcap)` in FP32, from 16-bit operands.

    Args:
        hidden: [..., features], float16 or bfloat16.
        weight: [vocabulary, features], of the same type.
        bias: [vocabulary]. A class whose bias is -inf stays at -inf, whatever the scale and the cap.
        scale: Multiplies the logits before the cap.
        softcap: The bound of the logits, or None for no cap.
        group: A process group whose ranks each hold consecutive rows of weight and bias, and the same hidden states.
            Every rank gets the whole vocabulary's logits, and must take the same gradient of them.
        precise: Hold FP32 accuracy however many features there are.
        batch_invariant: Give a token the same bits in any batch.
        shard_sizes: Each rank's number of rows. Giving it spares an exchange that waits for the device.
        reduce_hidden_grad: Whether to sum the gradient of hidden over the group. By default it is summed, unless hidden
            comes from a collective whose backward pass does that, such as Megatron's sequence-parallel gather.

    Returns:
        [..., vocabulary] in FP32.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices don't fit, the cap is not positive, or it is unclear who sums over the group.
    """
    check_tensors(("hidden", "weight"), hidden, weight, bias)
    scale, softcap = as_float("scale", scale), arguments.as_softcap(softcap)
    request = GemmRequest(torch.float32, True, precise, batch_invariant, active.key, scale=scale, softcap=softcap)
    if group is not None or shard_sizes is not None:
        shard_sizes = sharding.as_shard_sizes(shard_sizes, group)
        hidden = sharding.replicate(hidden, group, reduce_hidden_grad)
    result = project(hidden, weight, bias, request)
    if bias is not None and not scale > 0:  # such a scale would turn a mask into NaN or +inf
        result = result.masked_fill(bias == -math.inf, -math.inf)
    return result if group is None else sharding.gather_logits(result, group, shard_sizes)


def _can_save_exp(softcap: float | None, temperature: float | Tensor, mean_logprob: bool) -> bool:
    """Whether saved exponentials are enough for backward, which reads the soft cap's derivative back from them.

    That is off by 2 * temperature / softcap times their rounding. The mean needs it even where they are zero.
    """
    if softcap is None:
        return True
    return not (mean_logprob or isinstance(temperature, Tensor)) and softcap >= MIN_CAP_TO_SAVE * temperature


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
    """Compute statistics of each token's distribution. The arguments that are not listed here are those of `logprobs`.

    Args:
        hidden: [..., features].
        weight: [vocabulary, features].
        targets: [...].
        outputs: The optional statistics to compute: any of "entropy", "mean_logprob" and "log_collision".

    Returns:
        A `TokenStatistics` of tensors in the shape of `targets`.

    Raises:
        TypeError, ValueError: As `logprobs` does, or `outputs` holds an unknown name.
    """
    check_tensors(("hidden", "weight"), hidden, weight, bias)
    parameter = weight
    has_main_grad = main_grad is not None and main_grad is not False
    if has_main_grad and torch.compiler.is_compiling():
        weight = weight.detach()  # or a compiled cast's backward pass would give the weight a gradient of zeros
    hidden, weight = autocast(hidden, weight)
    arguments.check_head(hidden, weight, targets, bias)
    names = arguments.as_outputs(outputs)
    temperatures = arguments.as_temperatures(temperature, targets)
    scale, softcap = as_float("scale", scale), arguments.as_softcap(softcap)
    lora = None if lora is None else arguments.as_lora(lora, hidden, weight)
    ignore_index = as_integer("ignore_index", ignore_index)
    into = MainGrad(parameter, arguments.as_buffer(main_grad, parameter)) if has_main_grad else None
    vocab_start, classes, counts = sharding.place(weight, group, shard_sizes, vocab_size)
    request = Request(
        options_key=active.key,
        scale=scale,
        softcap=softcap,
        ignore_index=ignore_index,
        vocab_start=vocab_start,
        classes=classes,
        vocab_size=sum(counts),
        entropy="entropy" in names,
        mean_logprob="mean_logprob" in names,
        log_collision="log_collision" in names,
        batch_invariant=bool(batch_invariant),
        saves_exp=not recompute and _can_save_exp(softcap, temperature, "mean_logprob" in names),
    )
    shape = targets.shape
    hidden = hidden.reshape(targets.numel(), weight.shape[1])
    targets = arguments.as_comparable(targets, ignore_index).reshape(-1)
    lora_xa = None
    if lora is not None:
        lora_xa = project_down(lora, hidden, targets != ignore_index, request, group, reduce_hidden_grad)
    if group is not None:
        hidden = sharding.replicate(hidden, group, reduce_hidden_grad)
    operands = Operands(hidden, weight, bias, lora_xa, None if lora is None else lora.b, targets)
    results = evaluate(operands, request, temperatures, None if group is None else (group, counts), into)
    logprob, logsumexp, is_top, *optional = [values.view(shape) for values in results]
    return TokenStatistics(logprob, logsumexp, is_top, **dict(zip(names, optional, strict=True)))


class Keywords(TypedDict, total=False):
    """The keywords of `logprobs` that leave its return type alone, for the overloads."""

    scale: float
    softcap: float | None
    temperature: float | Tensor
    ignore_index: int
    group: Any
    batch_invariant: bool
    recompute: bool
    lora: LoRA | None
    main_grad: Tensor | bool | None
    vocab_size: int | None
    shard_sizes: Sequence[int] | None
    reduce_hidden_grad: bool | None


class LossKeywords(Keywords, total=False):
    reduction: str
    label_smoothing: float
    z_loss: float


# fmt: off
@overload
def logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, *,
             return_entropy: Literal[False] = False, **keywords: Unpack[Keywords]) -> Tensor: ...
@overload
def logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, *,
             return_entropy: Literal[True], **keywords: Unpack[Keywords]) -> tuple[Tensor, Tensor]: ...
@overload
def logprobs(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, *,
             return_entropy: bool, **keywords: Unpack[Keywords]) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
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
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `log_softmax(z)[target]` for each token in FP32, without storing z.

    Here `z = softcap * tanh(scale * (hidden @ weight.T + bias) / softcap) / temperature`.

    Args:
        hidden: [..., features], float16 or bfloat16, or under autocast.
        weight: [vocabulary, features], of the same type.
        targets: [...], int32 or int64. They are not shifted: targets[i] is scored under hidden[i].
        bias: [vocabulary], in FP32 or a 16-bit type. A -inf masks a class.
        scale: Multiplies the logits before the cap.
        softcap: The bound of the logits, or None for no cap.
        temperature: A positive number, or a tensor with one for each token. It gets no gradient.
        ignore_index: A token with this target gives 0, has no gradient, and costs the kernels no work.
        return_entropy: Also return the entropy of each token's distribution.
        group: As for `logits`, but the ranks exchange only a few numbers for each token.
        batch_invariant: Give a token the same bits in any batch, with or without gradients.
        recompute: When False, save 2 bytes for each logit, and spare the backward pass one of its three GEMMs.
        lora: A low-rank adapter on the head.
        main_grad: An FP32 tensor that the weight's gradient is added to, or True for `weight.main_grad`.
        vocab_size: Rows of the weight from here on are padding.
        shard_sizes: As for `logits`.
        reduce_hidden_grad: As for `logits`.

    Returns:
        The log-probs, [...] in FP32. With `return_entropy`, a pair of them and the entropies.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices don't fit, or a value is out of range. On a GPU, a bad value in `targets` or in
            a tensor of temperatures is a device-side assertion instead. On ROCm that call's results and gradients
            are NaN, and a later call raises this error.
    """
    found = token_statistics(
        hidden, weight, targets, bias, outputs=("entropy",) if return_entropy else (),
        scale=scale, softcap=softcap, temperature=temperature, ignore_index=ignore_index, vocab_size=vocab_size,
        batch_invariant=batch_invariant, recompute=recompute, lora=lora, main_grad=main_grad,
        group=group, shard_sizes=shard_sizes, reduce_hidden_grad=reduce_hidden_grad,
    )  # fmt: skip
    return found.logprob if found.entropy is None else (found.logprob, found.entropy)


# fmt: off
@overload
def cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, *,
                  return_entropy: Literal[False] = False, **keywords: Unpack[LossKeywords]) -> Tensor: ...
@overload
def cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, *,
                  return_entropy: Literal[True], **keywords: Unpack[LossKeywords]) -> tuple[Tensor, Tensor]: ...
@overload
def cross_entropy(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, *,
                  return_entropy: bool, **keywords: Unpack[LossKeywords]) -> Tensor | tuple[Tensor, Tensor]: ...
# fmt: on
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
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute the fused linear cross-entropy in FP32. The arguments that are not listed here are those of `logprobs`.

    Args:
        hidden: [..., features].
        weight: [vocabulary, features].
        targets: [...].
        reduction: "none", "sum", or "mean" over the tokens that are not ignored, which is 0 if all are.
        label_smoothing: As in `torch.nn.functional.cross_entropy`.
        z_loss: Adds `z_loss * logsumexp(z) ** 2` to each token's loss.

    Returns:
        The loss: a scalar, or [...] for "none". With `return_entropy`, a pair of it and each token's entropy.

    Raises:
        TypeError, ValueError: As `logprobs` does, or one of the three settings above is out of range.
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
    label_smoothing, z_loss = as_float("label_smoothing", label_smoothing), as_float("z_loss", z_loss)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, got {z_loss}")
    outputs = ["entropy"] * bool(return_entropy) + ["mean_logprob"] * (label_smoothing > 0)
    found = token_statistics(
        hidden, weight, targets, bias, outputs=outputs,
        scale=scale, softcap=softcap, temperature=temperature, ignore_index=ignore_index, vocab_size=vocab_size,
        batch_invariant=batch_invariant, recompute=recompute, lora=lora, main_grad=main_grad,
        group=group, shard_sizes=shard_sizes, reduce_hidden_grad=reduce_hidden_grad,
    )  # fmt: skip
    loss = -found.logprob
    if found.mean_logprob is not None:
        loss = (1 - label_smoothing) * loss - label_smoothing * found.mean_logprob
    if z_loss:
        loss = loss + z_loss * found.logsumexp.square()
    if reduction != "none":
        loss = loss.sum()
    if reduction == "mean":
        loss = loss / (arguments.as_comparable(targets, ignore_index) != ignore_index).sum().clamp(min=1)
    return loss if found.entropy is None else (loss, found.entropy)
