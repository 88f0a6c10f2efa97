"""`logits`, and what follows from FP32 logits without storing them: `logprobs`, `cross_entropy`, `token_statistics`."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from halfwide.dispatch.arguments import as_float, as_integer, check_tensors
from halfwide.dispatch.options import active
from halfwide.gemm.api import project
from halfwide.gemm.dtensor import is_dtensor, linear_on_shards
from halfwide.gemm.problem import Request as GemmRequest
from halfwide.head import arguments, calls, dtensor, losses, repeats, sharding, statistics
from halfwide.head.lora import LoRA
from halfwide.head.problem import DEFAULT_SCRATCH
from halfwide.head.statistics import TokenStatistics
from halfwide.head.support import over_support


def _logits_on_shards(hidden: Tensor, weight: Any, bias: Tensor | None, settings: dict[str, Any]) -> Tensor:
    """From DTensors to a DTensor."""
    if not any(place.is_shard(1) for place in weight.placements):
        bias = None if bias is None else dtensor.placed_like("bias", bias, weight)
    elif (settings["scale"], settings["softcap"]) != (1, None):
        raise TypeError(
            "with a scale or a soft cap, a DTensor weight must be split by its vocabulary, not its features"
        )
    return linear_on_shards(functools.partial(logits, **settings), hidden, weight, bias)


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
        weight: [vocabulary, features], of the same type. A DTensor that is split by its vocabulary implies `group`.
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
        [..., vocabulary] in FP32. If hidden and weight are DTensors, so is this, and its vocabulary stays split.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices don't fit, the cap is not positive, or it is unclear who sums over the group.
    """
    check_tensors(("hidden", "weight"), hidden, weight, bias)
    scale, softcap = as_float("scale", scale), arguments.as_softcap(softcap)
    if is_dtensor(weight):
        dtensor.check_no_group(group, shard_sizes)
        if is_dtensor(hidden):
            settings = {"scale": scale, "softcap": softcap, "precise": precise, "batch_invariant": batch_invariant}
            return _logits_on_shards(hidden, weight, bias, settings)
        hidden, weight, bias, group, shard_sizes, reduce_hidden_grad = dtensor.localize(
            hidden, weight, bias, reduce_hidden_grad
        )
    request = GemmRequest(torch.float32, True, precise, batch_invariant, active.key, scale=scale, softcap=softcap)
    if group is not None or shard_sizes is not None:
        shard_sizes = sharding.as_shard_sizes(shard_sizes, group)
        hidden = sharding.replicate(hidden, group, reduce_hidden_grad)
    result = project(hidden, weight, bias, request)
    if bias is not None and not scale > 0:  # such a scale would turn a mask into NaN or +inf
        result = result.masked_fill(bias == -math.inf, -math.inf)
    return result if group is None else sharding.gather_logits(result, group, shard_sizes)


def _shaped(results: Sequence[Tensor], targets: Tensor) -> list[Tensor]:
    return list(results) if targets.dim() == 1 else [own.view(targets.shape) if own.dim() else own for own in results]


def _statistics(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    support: Tensor | None,
    ignore_index: int,
    recompute: bool | None,
    keywords: calls.Keywords,
    names: list[str],
    loss: calls.Loss,
) -> list[Tensor]:
    """The results of `autograd.evaluate`, in the shape of the targets."""
    key = repeats.key_of(hidden, weight, targets, bias, (support, ignore_index, recompute, *keywords, *loss, *names))
    if key is not None and (repeat := repeats.known.get(key)):
        return _shaped(repeat(hidden, weight, targets, bias), targets)
    head = calls.check(hidden, weight, bias, keywords)
    arguments.check_targets(targets, head.hidden)
    ignore_index = as_integer("ignore_index", ignore_index)
    flat = arguments.as_comparable(targets, ignore_index)
    flat = flat if targets.dim() == 1 else flat.reshape(-1)
    if support is None:
        return _shaped(calls.statistics(head, flat, ignore_index, names, loss, recompute, key), targets)
    ids = arguments.as_id_lists("support", support, head.hidden)
    return _shaped(over_support(head, flat, ignore_index, ids, names, loss), targets)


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
    support: Tensor | None = None,
    max_scratch: int = DEFAULT_SCRATCH,
    recompute: bool | None = None,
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
    keywords = calls.Keywords(
        scale, softcap, temperature, batch_invariant, max_scratch, lora, main_grad,
        vocab_size, group, shard_sizes, reduce_hidden_grad,
    )  # fmt: skip
    names = arguments.as_outputs(outputs)
    results = _statistics(
        hidden, weight, targets, bias, support, ignore_index, recompute, keywords, names, calls.Loss()
    )
    return statistics.named(results, names)


class Keywords(TypedDict, total=False):
    """The keywords of `logprobs` that leave its return type alone, for the overloads."""

    scale: float
    softcap: float | None
    temperature: float | Tensor
    ignore_index: int
    group: Any
    batch_invariant: bool
    support: Tensor | None
    max_scratch: int
    recompute: bool | None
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
    support: Tensor | None = None,
    max_scratch: int = DEFAULT_SCRATCH,
    recompute: bool | None = None,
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
        weight: [vocabulary, features], of the same type. A DTensor that is split by its vocabulary implies `group`.
            Then hidden, bias and a LoRA may be DTensors too, and the results are plain tensors.
        targets: [...], int32 or int64. They are not shifted: targets[i] is scored under hidden[i].
        bias: [vocabulary], in FP32 or a 16-bit type. A -inf masks a class.
        scale: Multiplies the logits before the cap.
        softcap: The bound of the logits, or None for no cap.
        temperature: A positive number, or a tensor with one for each token. It gets no gradient.
        ignore_index: A token with this target gives 0, has no gradient, and costs the kernels no work.
        return_entropy: Also return the entropy of each token's distribution.
        group: As for `logits`, but the ranks exchange only a few numbers for each token.
        batch_invariant: Give a token the same bits in any batch, with or without gradients.
        support: [..., S], int32 or int64, with -1 for padding. The softmax is over these ids alone, and each token's
            target must be among them. An id that is repeated counts once.
        max_scratch: A bound on the bytes beyond the gradients. The call takes the fastest schedule that fits.
        recompute: True holds nothing large until the backward pass, which computes the logits again. False keeps 2
            bytes for each logit, even past `max_scratch`.
        lora: A low-rank adapter on the head.
        main_grad: An FP32 tensor that the weight's gradient is added to, or True for `weight.main_grad`.
        vocab_size: Rows of the weight from here on are padding.
        shard_sizes: As for `logits`.
        reduce_hidden_grad: As for `logits`.

    Returns:
        The log-probs, [...] in FP32. With `return_entropy`, a pair of them and the entropies.

    Raises:
        TypeError: An argument has the wrong type or dtype.
        ValueError: Shapes or devices don't fit, or a value is out of range. On a GPU, a bad value in a tensor of
            ids or of temperatures is a device-side assertion instead. On ROCm that call's results and gradients are
            NaN, and a later call raises this error.
    """
    keywords = calls.Keywords(
        scale, softcap, temperature, batch_invariant, max_scratch, lora, main_grad,
        vocab_size, group, shard_sizes, reduce_hidden_grad,
    )  # fmt: skip
    names, loss = ["entropy"] * bool(return_entropy), calls.Loss(losses.LOGPROB)
    value, *entropy = _statistics(
        hidden, weight, targets, bias, support, ignore_index, recompute, keywords, names, loss
    )
    return (value, entropy[0]) if entropy else value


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
    support: Tensor | None = None,
    max_scratch: int = DEFAULT_SCRATCH,
    recompute: bool | None = None,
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
    if reduction not in losses.REDUCTIONS:
        raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
    label_smoothing, z_loss = as_float("label_smoothing", label_smoothing), as_float("z_loss", z_loss)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be finite and not negative, got {z_loss}")
    keywords = calls.Keywords(
        scale, softcap, temperature, batch_invariant, max_scratch, lora, main_grad,
        vocab_size, group, shard_sizes, reduce_hidden_grad,
    )  # fmt: skip
    names = ["entropy"] if return_entropy else []
    if label_smoothing > 0:  # a branch, since a compiler may have made the number symbolic
        names.append("mean_logprob")
    loss = calls.Loss(reduction, label_smoothing, z_loss)
    value, *entropy = _statistics(
        hidden, weight, targets, bias, support, ignore_index, recompute, keywords, names, loss
    )
    return (value, entropy[0]) if entropy else value
