"""`hw.nn.Embedding` and `hw.nn.EmbeddingBag`: torch's modules on the ops of `EmbeddingBags`."""
