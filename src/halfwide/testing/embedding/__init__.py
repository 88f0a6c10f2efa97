"""Cases and the float64 reference for embedding bags."""
