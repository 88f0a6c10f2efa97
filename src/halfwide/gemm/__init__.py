"""GEMMs of 16-bit operands with FP32 accumulation."""
