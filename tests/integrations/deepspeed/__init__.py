"""The fused loss and TRL under the real DeepSpeed."""
