"""For megatron-core: expert layers in place of TransformerEngine's, and an output layer that stores no logits."""

from halfwide.integrations.megatron.layers import ColumnParallelGroupedLinear, RowParallelGroupedLinear
from halfwide.integrations.megatron.processors import logprobs_processor, loss_processor
from halfwide.integrations.megatron.specs import experts_spec, with_experts

__all__ = [
    "ColumnParallelGroupedLinear",
    "RowParallelGroupedLinear",
    "experts_spec",
    "logprobs_processor",
    "loss_processor",
    "with_experts",
]
