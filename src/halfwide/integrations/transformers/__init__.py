"""FP32 logits, a fused loss and grouped experts for transformers models."""

from halfwide.integrations.transformers.experts import register_experts, use_experts
from halfwide.integrations.transformers.head import check_fp32_head, use_fp32_head
from halfwide.integrations.transformers.loss import use_fused_loss

__all__ = ["check_fp32_head", "register_experts", "use_experts", "use_fp32_head", "use_fused_loss"]
