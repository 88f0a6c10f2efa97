"""Every kernel under NVIDIA's compute-sanitizer."""
