"""`provide_fbgemm_gpu()`: its operators, and TorchRec on them."""
