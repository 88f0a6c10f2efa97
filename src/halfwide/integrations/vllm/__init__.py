"""A vLLM plugin that serves an FP32 head, and on request the sampler too. vLLM finds it by its entry point."""

from halfwide.integrations.vllm.head import register

__all__ = ["register"]
