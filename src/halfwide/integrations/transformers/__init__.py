"""FP32 logits, a fused loss and grouped experts for transformers models."""

from halfwide.integrations.transformers import head
from halfwide.integrations.transformers.experts import register_experts, use_experts
from halfwide.integrations.transformers.head import check_fp32_head, use_fp32_head
from halfwide.integrations.transformers.loss import use_fused_loss

__all__ = ["check_fp32_head", "register_experts", "use_experts", "use_fp32_head", "use_fused_loss"]


def __getattr__(name: str) -> object:
    """All of `head` is found here too: a pickled model may refer to its head's forward by this module's name."""
    if name not in vars(head):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return vars(head)[name]
