"""The vLLM plugin. Tests marked `vllm` run under the real wheel, on the CPU."""
