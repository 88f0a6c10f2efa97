"""Cases and the float64 reference for grouped GEMMs."""
