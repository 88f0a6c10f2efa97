"""The loss and the log-probs, each as an `output_processor` of Megatron's `GPTModel.forward`."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

import halfwide as hw
from halfwide.integrations.dependencies import MEGATRON
from halfwide.integrations.megatron.output_layer import batch_first, read_output_layer

Processor = Callable[..., Tensor | tuple[Tensor, Tensor]]


def _check_hook() -> None:
    MEGATRON.check_takes(MEGATRON.find("models.gpt.gpt_model", "GPTModel").forward, "output_processor")


def _process(op: Callable[..., Any], options: dict[str, Any], /, **given: Any) -> Tensor | tuple[Tensor, Tensor]:
    if given.get("labels") is None:
        raise ValueError("halfwide's output_processor needs labels; to get logits, call the model without it")
    found = read_output_layer(**given).run(op, given["labels"], **options)
    if isinstance(found, Tensor):
        return batch_first(found)
    values, entropy = found
    return batch_first(values), batch_first(entropy)


def _process_loss(options: dict[str, Any], /, **given: Any) -> Tensor | tuple[Tensor, Tensor]:
    module = MEGATRON.find("models.common.language_module.language_module", "LanguageModule")
    stock = MEGATRON.read(module, "compute_language_model_loss")
    if getattr(given.get("compute_language_model_loss"), "__func__", None) is not stock:
        raise TypeError(
            "the model has a compute_language_model_loss of its own, which halfwide would not run; "
            "compute that loss from logprobs_processor's results"
        )
    return _process(hw.cross_entropy, options, **given)


def loss_processor(
    *,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    batch_invariant: bool = False,
    recompute: bool | None = None,
    max_scratch: int = hw.DEFAULT_SCRATCH,
) -> Processor:
    """Make an `output_processor` that computes the model's loss from FP32 logits, without storing them.

    Args:
        label_smoothing, z_loss, ignore_index: As for `halfwide.cross_entropy`.
        vocab_size: Rows of the whole weight from here on are padding. By default all are in the softmax, as in
            Megatron's own loss.
        batch_invariant: Give a token the same bits in any batch. Megatron's `batch_invariant_mode` turns it on too.
        recompute, max_scratch: As for `halfwide.logprobs`.

    Returns:
        The processor. Given it and `labels`, the model returns each token's loss, [batch, sequence] in FP32, as it
        does without it. The call raises a TypeError or a ValueError for a layer or a setting that is not served.

    Raises:
        ImportError: megatron-core can't be imported.
        HostChangedError: Its `GPTModel` takes no `output_processor`.
    """
    _check_hook()
    options = {
        "reduction": "none",
        "temperature": 1.0,
        "label_smoothing": label_smoothing,
        "z_loss": z_loss,
        "ignore_index": ignore_index,
        "vocab_size": vocab_size,
        "batch_invariant": batch_invariant,
        "recompute": recompute,
        "max_scratch": max_scratch,
    }
    return functools.partial(_process_loss, options)


def logprobs_processor(
    *,
    temperature: float | Tensor = 1.0,
    return_entropy: bool = False,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    batch_invariant: bool = False,
    recompute: bool | None = None,
    max_scratch: int = hw.DEFAULT_SCRATCH,
) -> Processor:
    """Make an `output_processor` for the labels' log-probs. The arguments not listed are those of `loss_processor`.

    Args:
        temperature: A positive number, or a tensor in the shape of the labels.
        return_entropy: Also return the entropy of each token's distribution.

    Returns:
        The processor. Given it and `labels`, the model returns their log-probs, [batch, sequence] in FP32. With
        `return_entropy` it returns a pair of them and the entropies.

    Raises:
        ImportError, HostChangedError: As `loss_processor` does.
    """
    _check_hook()
    options = {
        "temperature": temperature,
        "return_entropy": return_entropy,
        "ignore_index": ignore_index,
        "vocab_size": vocab_size,
        "batch_invariant": batch_invariant,
        "recompute": recompute,
        "max_scratch": max_scratch,
    }
    return functools.partial(_process, hw.logprobs, options)
