"""FP32 logits and grouped experts for transformers models."""

from halfwide.integrations.transformers.experts import register_experts, use_experts

# The private names stay here too: a pickled model refers to its head's forward by this module's name.
from halfwide.integrations.transformers.head import (  # noqa: F401
    _HEAD_NAME,
    _PROMISES,
    _base_layer,
    _head_of,
    _make_fp32,
    _on_new_child,
    _promises_of,
    _wide_forward,
    _WideLinear,
    check_fp32_head,
    use_fp32_head,
)

__all__ = ["check_fp32_head", "register_experts", "use_experts", "use_fp32_head"]
