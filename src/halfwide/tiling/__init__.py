"""What all GEMM-shaped ops share: operand records, tile configs, autocast and `main_grad`."""
