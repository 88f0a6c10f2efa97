"""Expert layers for megatron-core's MoE, in place of TransformerEngine's."""

from halfwide.integrations.megatron.layers import ColumnParallelGroupedLinear, RowParallelGroupedLinear
from halfwide.integrations.megatron.specs import experts_spec, with_experts

__all__ = ["ColumnParallelGroupedLinear", "RowParallelGroupedLinear", "experts_spec", "with_experts"]
