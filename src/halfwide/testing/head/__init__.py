"""Cases and the float64 reference for the fused head."""
