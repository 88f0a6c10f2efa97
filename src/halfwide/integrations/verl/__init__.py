"""Log-probs and entropy from FP32 logits that are never stored, for verl's FSDP and Megatron workers."""

from halfwide.integrations.verl.registry import restore_verl, use_fp32_logprobs

__all__ = ["restore_verl", "use_fp32_logprobs"]
