"""The sharders under the real TorchRec, beside its own on FBGEMM."""
