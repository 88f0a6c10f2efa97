"""Expert layers: their cases, and the float64 reference that judges them."""
