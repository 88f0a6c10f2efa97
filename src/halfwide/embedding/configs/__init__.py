"""Which tiles, sort and launch sizes each backend uses. They follow from the widths, the types and the wave size."""
