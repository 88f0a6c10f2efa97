"""Models with a `LogitsProcessor` of their own, whose forward may go around `_apply_head` and ignore `head_dtype`.

Such a class is imported with its model, after the plugin has loaded, so each processor is looked at as it is built.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfwide.integrations.hosts import VLLM
from halfwide.integrations.vllm.host import Parts
from halfwide.tiling.operands import HALF_TYPES


def _inkling_forward(base: Any, processor: Any, *args: Any, **kwargs: Any) -> Any:
    """Inkling multiplies by the weight itself, in 16 bits, so as to fold this divisor into the GEMM."""
    logits = base.forward(processor, *args, **kwargs)
    divisor = VLLM.read(processor, "logits_mup_width_multiplier")
    return logits / divisor if logits is not None and divisor else logits


def _check_logits(processor: Any, args: Any, logits: Any) -> None:
    if isinstance(logits, Tensor) and logits.dtype in HALF_TYPES and not processor.logits_as_input:
        raise RuntimeError(
            f"head_dtype is float32, but {type(processor).__name__} computes {logits.dtype} logits by itself; "
            f"remove head_dtype for this model {VLLM.versions()}"
        )


def watching(host: Parts, stock: Callable[..., None]) -> Callable[..., None]:
    """`LogitsProcessor.__init__`. Processors without an FP32 head, and other plugins' own, are left as they are."""

    @functools.wraps(stock)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        own_forward = type(self).forward is not host.processor.forward
        wide = getattr(self, "head_dtype", None) == torch.float32
        if own_forward and wide and not host.replacements.get("LogitsProcessor"):
            if type(self).__name__ == "InklingLogitsProcessor":
                self._base_forward = functools.partial(_inkling_forward, host.processor, self)
            self.register_forward_hook(_check_logits)

    return __init__
