"""A vLLM plugin that serves `head_dtype=float32` through `halfwide.logits`. vLLM finds it by its entry point."""

from halfwide.integrations.vllm.head import register

__all__ = ["register"]
