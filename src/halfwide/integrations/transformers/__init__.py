"""FP32 logits, a fused loss, fused sampling, fused experts and FP32 routers for transformers models."""

from halfwide.integrations.transformers.experts import register_experts, use_experts
from halfwide.integrations.transformers.head import check_fp32_head, use_fp32_head
from halfwide.integrations.transformers.loss import use_fused_loss
from halfwide.integrations.transformers.router import use_fp32_router
from halfwide.integrations.transformers.sampling import use_fused_sampling

__all__ = [
    "check_fp32_head",
    "register_experts",
    "use_experts",
    "use_fp32_head",
    "use_fp32_router",
    "use_fused_loss",
    "use_fused_sampling",
]
