"""The language-model head, with FP32 logits."""
