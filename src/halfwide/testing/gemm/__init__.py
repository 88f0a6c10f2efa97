"""Cases and the float64 reference for `mm`."""
